"""What the identify phase knows about a request."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from milepost.core.prompt import Prompt
from milepost.dialects import Traits


@dataclass(slots=True)
class Identity:
    prompt: Prompt
    # One chained 64-bit hash for each message, over scope, roles, text and tool calls. System messages, tools
    # and reasoning are left out, so a conversation is recognised even when its prompt changed near the start.
    message_hashes: Sequence[int] = ()
    exact: bool = False  # the count is the engine's own
    media: bool = False
    pieces: "Sequence[array[int]]" = ()  # token ids, piece by piece. Unless exact, only the first, as far as known
    traits: Traits | None = None
    # The ascending positions at which llama.cpp sees a user's message start, and so may take a checkpoint. A tool's
    # result counts only where the engine takes it for a user's turn. Estimated unless a template was rendered.
    user_starts: Sequence[int] = ()
    unscaled: int = 0  # the count before calibration, or 0 if it cannot be compared with the backend's
    # The rest is for an engine whose counts are learnt behind the request; see `counts`.
    learns: bool = False
    counted: int = 0  # the tokens at its start that the engine has counted before, which `unscaled` leaves out
    wants_ids: bool = False  # its tokens are not all known, and have not been asked for
    closed_loop: int | None = None  # where the loop of tool calls starts that its new question ends
    earlier_ids: "array[int] | None" = None  # with a closed loop: the tokens of the turn before

    def token_ids(self) -> "array[int]":
        if len(self.pieces) == 1:
            return self.pieces[0]
        ids = array("I")
        for piece in self.pieces:
            ids.extend(piece)
        return ids
