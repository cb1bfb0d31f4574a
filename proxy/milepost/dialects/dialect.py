"""Which path speaks which dialect."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from milepost.dialects import chat, completions, messages, ollama, responses
from milepost.dialects.errors import anthropic_error, ollama_error, openai_error
from milepost.dialects.request import Chat, Raw


@dataclass(frozen=True, slots=True)
class Dialect:
    name: str
    read: Callable[[Mapping[str, Any]], Chat | Raw]  # raises Uninterpretable; never changes the body
    _error: Callable[[int, str, str], bytes] = openai_error

    def error(self, status: int, message: str, code: str) -> bytes:
        return self._error(status, message, code)


_CHAT = Dialect("chat", chat.read)
_MESSAGES = Dialect("messages", messages.read, anthropic_error)
_RESPONSES = Dialect("responses", responses.read)
_OLLAMA = Dialect("ollama-chat", ollama.read_chat, ollama_error)
_NATIVE = Dialect("native", completions.read)

ROUTED: Mapping[str, Dialect] = {
    "/v1/chat/completions": _CHAT,
    "/chat/completions": _CHAT,
    "/v1/completions": Dialect("completions", completions.read),
    "/v1/messages": _MESSAGES,
    "/v1/responses": _RESPONSES,
    "/responses": _RESPONSES,
    "/completion": _NATIVE,
    "/completions": _NATIVE,
    "/infill": Dialect("infill", completions.read_infill),
    "/api/chat": _OLLAMA,
    "/api/generate": Dialect("ollama-generate", ollama.read_generate, ollama_error),
}


def dialect_for(path: str) -> Dialect:
    """The dialect in which to word an error, on any path."""
    if path.startswith("/api/"):
        return _OLLAMA
    return ROUTED.get(path) or (_MESSAGES if path.startswith("/v1/messages") else _CHAT)
