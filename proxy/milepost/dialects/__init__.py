"""The APIs that Milepost routes: what a request asks the model to prefill, and what a response says it did.

A *dialect* is one such API. Its module describes it in a `Dialect`, and `ROUTED` below gives it its paths. Every
request is reduced to a `Chat`, which is OpenAI's chat form, or to a `Raw` prompt (`request`). A `ReplyWatcher` reads a
response's usage as it passes, and an `EventStream` says when Milepost may add an event to it (`replies`).
"""

from collections.abc import Mapping

from milepost.dialects import chat, completions, messages, ollama, responses
from milepost.dialects.dialect import Dialect, Reply
from milepost.dialects.repairs import repaired
from milepost.dialects.replies import EventStream, ReplyWatcher, expected_stream
from milepost.dialects.request import SYSTEM_ROLES, Chat, Raw, Uninterpretable, add_fields
from milepost.dialects.traits import System, Traits

__all__ = [
    "ROUTED", "SYSTEM_ROLES", "Chat", "Dialect", "EventStream", "Raw", "Reply", "ReplyWatcher", "System", "Traits",
    "Uninterpretable", "add_fields", "dialect_for", "expected_stream", "repaired",
]  # fmt: skip

ROUTED: Mapping[str, Dialect] = {
    "/v1/chat/completions": chat.CHAT,
    "/chat/completions": chat.CHAT,
    "/v1/completions": completions.COMPLETIONS,
    "/v1/messages": messages.MESSAGES,
    "/v1/responses": responses.RESPONSES,
    "/responses": responses.RESPONSES,
    "/completion": completions.NATIVE,
    "/completions": completions.NATIVE,
    "/infill": completions.INFILL,
    "/api/chat": ollama.OLLAMA_CHAT,
    "/api/generate": ollama.OLLAMA_GENERATE,
}


def dialect_for(path: str) -> Dialect:
    """Returns the dialect in which to word an error on any path, routed or not."""
    owners = (dialect for dialect in ROUTED.values() if path.startswith(dialect.other_paths))
    return ROUTED.get(path) or next(owners, chat.CHAT)
