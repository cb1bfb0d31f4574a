"""The APIs that Milepost routes: what a request asks the model to prefill, and what came of it.

A *dialect* is one such API. Its module describes it in a `Dialect`, and `ROUTED` below gives it its
paths. Every request is reduced to a `Chat`, which is OpenAI's chat form, or to a `Raw` prompt.

    chat, completions, messages, responses, ollama    the dialects
    request, parsing, known_fields    the two forms, and what the dialects' parsers share
    replies, errors, next_turn        reading a response: its usage, its error, its text
    event_stream                      when a heartbeat or an error may be added to a stream
    folding, repairs                  the changes that Milepost may make to a request
    system_prompt                     the repair that keeps a conversation's first system prompt
    turn_reader, reminders            what that repair reads of a request
    line_changes                      how it finds a change, and words it
    raw_json, outline                 reading and changing JSON without writing it again
    billing_line                      the line with which Claude Code opens its system prompt
    traits                            hashes of a chat's parts, which explain a miss
"""

from collections.abc import Mapping

from milepost.dialects import chat, completions, messages, ollama, responses
from milepost.dialects.dialect import Dialect, Reply
from milepost.dialects.event_stream import EventStream, expected_stream
from milepost.dialects.raw_json import add_fields
from milepost.dialects.repairs import repaired
from milepost.dialects.replies import ReplyWatcher
from milepost.dialects.request import SYSTEM_ROLES, Chat, Raw, Uninterpretable
from milepost.dialects.traits import System, Traits

__all__ = [
    "ROUTED",
    "SYSTEM_ROLES",
    "Chat",
    "Dialect",
    "EventStream",
    "Raw",
    "Reply",
    "ReplyWatcher",
    "System",
    "Traits",
    "Uninterpretable",
    "add_fields",
    "dialect_for",
    "expected_stream",
    "repaired",
]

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
    """Return the dialect in which to word an error on any path, routed or not."""
    if path in ROUTED:
        return ROUTED[path]
    for dialect in ROUTED.values():
        if path.startswith(dialect.other_paths):
            return dialect
    return chat.CHAT
