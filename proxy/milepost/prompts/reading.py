"""Works out all that needs neither template nor tokenizer, and so is the same in every mode.

That is a request's chat form, its scope, the hashes by which its conversation is recognised, and its traits. Of a long
history, only the items that are new are converted and hashed.
"""

import json
import re
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_64, xxh3_64_intdigest, xxh32_intdigest

from milepost.dialects import SYSTEM_ROLES, Chat, Dialect, Raw, System, Traits, Uninterpretable
from milepost.dialects.request import LABELS, SCOPE_FIELDS, UNKNOWN, Json, Message, child, texts, utf8
from milepost.prompts.bodies import Body
from milepost.prompts.pieces import SCOPE_BREAK
from milepost_tokenizers.steps import Steps

_ITEMS_PER_RUN = 32
_SCOPING = frozenset([*SCOPE_FIELDS, "extra_params"])
_RAW_STEP, _RAW_MARKS_PER_STEP = 256, 16
_MOST_TRAITS = 256  # of tools, and of system messages
ATTRIBUTION = re.compile(r"x-anthropic-billing-header:(?: *\w+=[^;\n]*;?)*")
_NAMES = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|mon|tue|wed|thu|fri|sat|sun"
_DATE_HINTS = ("date", "today", "time", " 20")
_MOST_MENTIONS = 64
_LONGEST_DATED = 200  # characters in a line
_DATE_WORD = re.compile(rf"\d+|\b(?:{_NAMES})[a-z]*|\b[ap]m\b")
_CLOCK_OR_DATE = re.compile(r"\d:\d\d|\d{4}-\d\d-\d")
_LONGEST_STUDIED = 128 * 1024  # characters of a system prompt


class _Run(NamedTuple):
    """How things stand after a run of a history's items."""

    items: int
    messages: int
    media: bool


@dataclass(slots=True)
class Reading:
    scope: bytes
    request: Chat | Raw
    message_hashes: list[int]
    settings: int = 0  # a fingerprint of a chat's tools and options
    kept: int | None = None  # how many messages are the earlier reading's; None unless all else is the same too
    frame: tuple[object, ...] = ()  # all else: what the body says besides its history
    runs: Sequence[_Run] = ()
    rest: Chat | None = None  # the body without its history


def scope_of(model: str, tenant: str, dialect: Dialect, body: Json) -> bytes:
    """Returns all that keeps equal prompts from sharing a cache."""
    if _SCOPING.isdisjoint(body):
        return _plain_scope(model, tenant)
    parts = [model, tenant, *(body.get(field) or None for field in SCOPE_FIELDS)]
    extra = child(body, "extra_params")  # kept apart, since in some dialects these are obeyed and not those at the top
    parts += [(field, extra[field]) for field in SCOPE_FIELDS if field in extra and (extra[field] or body.get(field))]
    if extra.get("lora", body.get("lora")) != dialect.adapters(body):  # ignored in this dialect, and obeyed in another
        parts.append(dialect.name)
    return scope_within(_plain_scope(model, tenant) if tenant else b"", json.dumps(parts).encode())


def scope_within(own: bytes, chosen: bytes) -> bytes:
    """Returns a scope that has a first block for a tenant's `own` part, and a second for what its client has `chosen`.

    Keys are short. In one block, a client could choose a salt that gives another tenant's key.
    """
    return own + SCOPE_BREAK + chosen if own and chosen else own + chosen


@lru_cache(maxsize=256)
def _plain_scope(model: str, tenant: str) -> bytes:
    return json.dumps([model, tenant, *[None] * len(SCOPE_FIELDS)]).encode()


def read(dialect: Dialect, body: Json, scope: bytes, earlier: Reading | None) -> Steps[Reading]:
    """Converts and hashes a request. `earlier` is the reading of a `Body`'s earlier body."""
    if isinstance(body, Body) and dialect.history in body and body.spans[dialect.history].ends:
        with suppress(Uninterpretable):  # of one run, perhaps: only the whole can tell
            return (yield from _read_history(dialect, body, scope, earlier))
    request = dialect.read(body)
    if isinstance(request, Raw):
        return Reading(scope, request, _raw_hashes(scope + request.unknown.encode(), raw_bytes(request)))
    hashes = yield from _message_hashes(scope, request.messages, [])
    return Reading(scope, request, hashes, _settings(request))


def _read_history(dialect: Dialect, body: Body, scope: bytes, earlier: Reading | None) -> Steps[Reading]:
    """Reads the body without its history, and then the history in runs, from the first run that has changed."""
    items, joins_next = body[dialect.history], dialect.joins_next or (lambda _: False)
    if (
        earlier
        and earlier.rest
        and earlier.frame[0] == dialect.name
        and body.changed_fields() - LABELS <= {dialect.history}
    ):
        rest, settings = earlier.rest, earlier.settings  # an agent's tools are not read again on every turn
    else:
        rest = _chat(dialect, {**body, dialect.history: [{"role": "user", "content": ""}]})
        settings = _settings(rest)
    messages = list(rest.messages[:-1])  # such as a system prompt with a field of its own
    frame = (dialect.name, scope, settings, rest.unknown, rest.skipped, messages.copy())
    runs, hashes, kept = [_Run(0, len(messages), False)], [], None
    if earlier and earlier.frame == frame and isinstance(earlier.request, Chat):
        runs = list(earlier.runs[: bisect_right(earlier.runs, body.shared(dialect.history), key=lambda run: run.items)])
        kept = runs[-1].messages
        messages = list(earlier.request.messages[:kept])
        dropped = sum(message["role"] not in SYSTEM_ROLES for message in earlier.request.messages[kept:])
        hashes = earlier.message_hashes[: len(earlier.message_hashes) - dropped]

    start, _, media = runs[-1]
    while start < len(items):
        # Runs shorten towards the end, where the next turn is likely to differ.
        end = start + min(max((len(items) - start) // 2, 1), _ITEMS_PER_RUN)
        while end < len(items) and joins_next(items[end - 1]):
            end += 1
        run = _chat(dialect, {dialect.history: items[start:end]})
        messages += run.messages
        start, media = end, media or run.media
        if not joins_next(items[end - 1]):
            runs.append(_Run(end, len(messages), media))
        yield
    hashes = yield from _message_hashes(scope, messages[kept or 0 :], hashes)
    if earlier and earlier.request.media != media:  # text that looks like a marker has changed its meaning
        kept = None
    chat = replace(rest, messages=messages, media=media)
    return Reading(scope, chat, hashes, settings=settings, kept=kept, frame=frame, runs=runs, rest=rest)


def _chat(dialect: Dialect, body: Json) -> Chat:
    request = dialect.read(body)
    if not isinstance(request, Chat):
        raise Uninterpretable("the request is no chat")
    return request


def _settings(chat: Chat) -> int:
    return xxh3_64_intdigest(serialised([chat.tools, chat.options])) if chat.tools or chat.options else 0


def serialised(value: Any) -> bytes:
    """Writes JSON quickly, for a hash. It follows a library's spelling of numbers, so it must never reach a key."""
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # half a character
        return json.dumps(value).encode()


def _message_hashes(scope: bytes, messages: Sequence[Message], hashes: list[int]) -> Steps[list[int]]:
    """Extends the chain of `hashes` by one for each of these messages that is not a system message."""
    link = hashes[-1] if hashes else xxh3_64_intdigest(scope)
    for message in messages:
        if message["role"] not in SYSTEM_ROLES:
            words = [message["role"], *(texts(message) or [""])]
            for call in message.get("tool_calls", ()):
                words += call["function"].values()
            if UNKNOWN in message:
                words.append(message[UNKNOWN])
            link = xxh3_64_intdigest(utf8("\0".join(words)), seed=link)
            hashes.append(link)
        yield
    return hashes


def raw_bytes(raw: Raw) -> bytes:
    return b"".join(utf8(part) if isinstance(part, str) else array("I", part).tobytes() for part in raw.parts)


def raw_marks(length: int) -> Iterator[int]:
    """Yields byte offsets, ever further apart, that stay the same as a prompt grows."""
    mark, step = 0, _RAW_STEP
    while True:
        for _ in range(_RAW_MARKS_PER_STEP):
            mark += step
            if mark > length:
                return
            yield mark
        step *= 2


def _raw_hashes(scope: bytes, data: bytes) -> list[int]:
    """Returns a hash of the prompt up to each mark. These stand in for the hashes of messages."""
    hashes, digest, view, start = [], xxh3_64(scope), memoryview(data), 0
    for mark in raw_marks(len(data)):
        digest.update(view[start:mark])
        hashes.append(digest.intdigest())
        start = mark
    return hashes


def traits_of(chat: Chat, similar: Traits | None, same_settings: bool) -> Traits:
    """Returns a chat's traits. Those of a `similar` chat spare the costly parts, where they are equal."""
    systems = [index for index, message in enumerate(chat.messages) if message["role"] in SYSTEM_ROLES]
    text = "\n".join(["\n".join(texts(chat.messages[index])) for place, index in enumerate(systems) if place == index])
    whole = xxh32_intdigest(utf8(text)) if text else 0
    system = similar.system if similar and similar.system.whole == whole else _system(text, whole)
    if similar and same_settings:
        tools, options = similar.tools, similar.options
    else:
        tools = tuple(map(_tool_hashes, chat.tools[:_MOST_TRAITS]))
        settings = {**chat.options, UNKNOWN: chat.unknown} if chat.unknown else chat.options
        options = xxh32_intdigest(serialised(settings)) if settings else 0
    return Traits(system, tools, options, tuple(systems[:_MOST_TRAITS]), _recent_reasoning(chat.messages))


def _system(text: str, whole: int) -> System:
    if not text:
        return System()
    head, rest = text[:_LONGEST_STUDIED], text[_LONGEST_STUDIED:]
    plain = ATTRIBUTION.sub("", head, count=1) if "x-anthropic-billing" in head else head
    lowered, undated, at = plain.lower(), [], 0
    for line in _lines_with_dates(lowered):
        end = lowered.find("\n", line) % (len(lowered) + 1)
        if end - line < _LONGEST_DATED:
            undated += [lowered[at:line], _DATE_WORD.sub("", lowered[line:end])]
            at = end
    # A time at the very end may close a long line. The cut is rounded, so that a longer date seldom moves it.
    tail = max(at, (len(lowered) // _LONGEST_DATED - 1) * _LONGEST_DATED)
    dated = _CLOCK_OR_DATE.search(lowered, tail)
    undated += [lowered[at:tail], _DATE_WORD.sub("", lowered[tail:]) if dated else lowered[tail:], rest]
    return System(whole, xxh32_intdigest(utf8(plain + rest)), xxh32_intdigest(utf8("".join(undated))))


def _lines_with_dates(text: str) -> list[int]:
    """Returns where each line starts that may hold a date. Plain searches cost far less than a pattern would."""
    starts: list[int] = []
    for word in _DATE_HINTS:
        at, most = text.find(word), len(starts) + _MOST_MENTIONS
        while at >= 0 and len(starts) < most:
            starts.append(text.rfind("\n", 0, at) + 1)
            at = text.find(word, at + 1)
    return sorted(set(starts))


def _recent_reasoning(messages: Sequence[Message]) -> int | None:
    found, users = None, 0
    for index in reversed(range(len(messages))):
        message = messages[index]
        users += message["role"] == "user"
        if users == 2:
            break
        if "reasoning_content" in message or "reasoning" in message:
            found = index
    return found


def _tool_hashes(tool: Json) -> tuple[int, int]:
    function = tool.get("function")
    name = function.get("name") if isinstance(function, dict) else tool.get("name") or tool.get("type")
    return xxh32_intdigest(utf8(str(name))), xxh32_intdigest(serialised(tool))
