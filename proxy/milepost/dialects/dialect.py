"""What a dialect's module must provide."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from milepost.dialects.request import SYSTEM_ROLES, Chat, Json, Raw

# The output that a warming request asks for. The first output token is never fed back, so with one
# the slot would hold just the prompt, and an older llama.cpp may abort when that is sent again.
WARM_TOKENS = 2
_DROPPED_WHEN_WARMING = ("max_completion_tokens", "max_tokens", "n_predict", "stream_options")


@dataclass(slots=True)
class Reply:
    """What Milepost learns from a response. A count that the backend omits is None, not zero."""

    prompt_tokens: int | None = None  # the whole prompt, cached part included
    cached_tokens: int | None = None
    inferred: bool = False  # cached_tokens comes from timing, not from the backend
    output_tokens: int | None = None
    prefill_seconds: float | None = None
    output_seconds: float | None = None  # from its first token to its last
    # When a stream's first event with output came, or its end if none had any.
    first_output: float | None = None
    first_token: float | None = None  # the same, unless the engine may have held that output back
    response_id: str | None = None  # Responses only
    completion_id: str | None = None  # of a chat stream, which llama.cpp's control route takes
    finished: bool = False  # the dialect's own end of answer, or an error event, was seen
    failed: bool = False  # an error arrived inside a 200


class Said(NamedTuple):
    """What the model said in a whole response, or in one event, besides its reasoning."""

    text: str = ""
    calls_tool: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Dialect:
    """One API: how to parse its requests, read its usage, keep its streams alive and word errors.

    Attributes:
        name: Part of some keys, so it never changes.
        read: Parses a body, and never changes it. Raises Uninterpretable.
        history: The field of a list that grows turn by turn, if runs of its items can be read
            apart.
        system: The field that holds a system prompt ahead of the history.
        text_part: The type of a part of a user's message that is text.
        joins_next: Tells whether the history's next item may join this item's message.
        adapters: Returns the LoRA adapters that an engine will apply to a body.
        warm_fields: Returns the request that prefills a body's prompt with the least output.
        reply_marks: Finds the events of a stream that are worth parsing; see `replies.marks`.
        reply_fields: What `read_usage` needs from a response that is too long to parse whole.
        read_usage: Updates a `Reply` from a whole response or one event. The dict lasts for the
            response, for counts that come in several events.
        has_output: Tells whether an event holds something that the model made. Some engines open
            a stream before they prefill.
        read_said: Reads a whole response or one event; see `next_turn`.
        heartbeat: An event that clients ignore. Without one, a comment is sent.
        sdk_takes_early_heartbeat: The official SDKs accept it before the backend's first event.
        error: Makes an error's body from its status, message and code.
        error_event: Wraps that body's `error` object. None if streams are not server-sent events.
        other_paths: The starts of the unrouted paths whose errors take this dialect's form.
    """

    name: str

    # Requests
    read: Callable[[Json], Chat | Raw]
    history: str = ""
    system: str = ""
    text_part: str = "text"
    joins_next: Callable[[Any], bool] | None = None
    adapters: Callable[[Json], Any] = lambda body: body.get("lora")
    warm_fields: Callable[[Json], dict[str, Any]]

    # Responses
    reply_marks: re.Pattern[bytes]
    reply_fields: tuple[str, ...]
    read_usage: Callable[[Reply, Json, dict[str, int]], None]
    has_output: Callable[[Json], bool]
    read_said: Callable[[Json], Said] | None = None

    # What Milepost itself sends
    heartbeat: bytes = b""
    sdk_takes_early_heartbeat: bool = True
    error: Callable[[int, str, str], bytes]
    error_event: Callable[[Json], bytes] | None
    other_paths: tuple[str, ...] = ()


def warm_body(
    fields: Json,
    *,
    limit: str = "max_tokens",
    history: str = "",
    item: Json | None = None,
) -> dict[str, Any]:
    """Return a request unstreamed, and with its output cut short by the field `limit`.

    Most templates refuse a chat with no user. So a `history` that has only system messages gets a
    user's message, which also has the fields in `item`.
    """
    body = {name: value for name, value in fields.items() if name not in _DROPPED_WHEN_WARMING}
    body["stream"] = False
    if limit:
        body[limit] = WARM_TOKENS
    if history and _has_only_system_prompt(body, history):
        user_message = {"role": "user", "content": ".", **(item or {})}
        body[history] = [*body.get(history, []), user_message]
    return body


def _has_only_system_prompt(body: Json, history: str) -> bool:
    if history not in body:
        return "system" in body or "instructions" in body
    items = body[history]
    if not isinstance(items, list):
        return False
    return all(isinstance(item, dict) and item.get("role") in SYSTEM_ROLES for item in items)
