"""What the identify phase knows about a request, and the engine routes that it may call."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from milepost.core.prompt import Prompt
from milepost.dialects.traits import Traits


@dataclass(slots=True)
class Identity:
    prompt: Prompt
    # One chained 64-bit hash for each message, over scope, roles, text and tool calls. System messages, tools
    # and reasoning are left out, so a conversation is recognised even when its prompt changed near the start.
    message_hashes: Sequence[int] = ()
    exact: bool = False  # the count is the engine's own
    media: bool = False
    pieces: "Sequence[array[int]]" = ()  # token ids, piece by piece; only when exact and without media
    traits: Traits | None = None
    # The ascending positions at which llama.cpp sees a user's message start, and so may take a checkpoint. A tool's
    # result counts only where the engine takes it for a user's turn. Estimated unless a template was rendered.
    user_starts: Sequence[int] = ()

    def token_ids(self) -> "array[int]":
        ids = array("I")
        for piece in self.pieces:
            ids.extend(piece)
        return ids


class EngineUnavailable(Exception):
    """No backend answered; asking again later may work."""


class EngineRefused(Exception):
    """A backend answered with an error."""


class EngineRoutes(Protocol):
    """An engine's template and tokenize routes, on any healthy backend of one model."""

    @property
    def props(self) -> Mapping[str, Any]:
        """llama.cpp's answer to `GET /props`, or `{"tokenize": "vllm" or "sglang", "model": ID}`."""

    async def post(self, path: str, body: bytes) -> Any:
        """Send JSON and return the parsed answer, or raise one of the two errors above."""
