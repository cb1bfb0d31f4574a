"""What a dialect's module must provide."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from milepost.dialects.request import SYSTEM_ROLES, Chat, Json, Raw

# The first output token is never fed back, and an older llama.cpp that holds just the prompt may abort on it.
WARM_TOKENS = 2
_LIMITS = ("max_completion_tokens", "max_tokens", "n_predict", "stream_options")


@dataclass(slots=True)
class Reply:
    """What Milepost learns from a response. A count that the backend did not give is None, not zero."""

    prompt_tokens: int | None = None  # the whole prompt, cached part included
    cached_tokens: int | None = None
    inferred: bool = False  # cached_tokens comes from timing, not from the backend
    output_tokens: int | None = None
    prefill_seconds: float | None = None
    first_output: float | None = None  # when a stream's first event with output came, or its end if none had any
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
    """One API: how to parse its requests, read its usage, keep its streams alive and word its errors."""

    name: str  # it is part of some keys, so it never changes

    read: Callable[[Json], Chat | Raw]  # raises Uninterpretable, and never changes the body
    history: str = ""  # the field of a list that grows turn by turn, if runs of its items can be read apart
    system: str = ""  # the field that holds a system prompt ahead of that list
    text_part: str = "text"  # the type of a part of a user's message that is text
    joins_next: Callable[[Any], bool] | None = None  # tells if the next item of that list may join this one's message
    adapters: Callable[[Json], Any] = lambda body: body.get("lora")  # the LoRA adapters that an engine will apply
    warm_fields: Callable[[Json], dict[str, Any]]  # gives the request that prefills a prompt with the least output

    reply_marks: re.Pattern[bytes]  # finds the events of a stream that are worth parsing; see `replies.marks`
    reply_fields: tuple[str, ...]  # what `read_usage` needs from a response that is too long to parse whole
    # Takes a whole response or one event. The dict lasts for the response, for counts that come in several events.
    read_usage: Callable[[Reply, Json, dict[str, int]], None]
    # Tells whether an event holds something that the model made. Some engines open a stream before they prefill.
    has_output: Callable[[Json], bool]
    read_said: Callable[[Json], Said] | None = None  # takes a whole response or one event; see `next_turn`

    heartbeat: bytes = b""  # an event that clients ignore; without one, a comment is sent
    sdk_takes_early_heartbeat: bool = True  # the official SDKs accept it before the backend's first event
    error: Callable[[int, str, str], bytes]  # makes an error's body from its status, message and code
    error_event: Callable[[Json], bytes] | None  # wraps that body's `error` object; None if streams are not SSE
    other_paths: tuple[str, ...] = ()  # how the unrouted paths start whose errors take this form


def warm_body(
    fields: Json, *, limit: str = "max_tokens", history: str = "", item: Json | None = None
) -> dict[str, Any]:
    """Returns the request unstreamed, and with its output cut short by the field `limit`.

    Most templates refuse a chat with no user, so a `history` that has none gets one, with any fields in `item`.
    """
    body = {name: value for name, value in fields.items() if name not in _LIMITS} | {"stream": False}
    if limit:
        body[limit] = WARM_TOKENS
    items = body.get(history, [] if body.keys() & {"system", "instructions"} else None) if history else None
    if isinstance(items, list) and all(isinstance(each, dict) and each.get("role") in SYSTEM_ROLES for each in items):
        body[history] = [*items, {"role": "user", "content": ".", **(item or {})}]
    return body
