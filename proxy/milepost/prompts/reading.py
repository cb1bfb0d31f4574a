"""Convert a request to one form for all dialects, and hash its messages.

This needs neither template nor tokenizer, so the hashes recognise a conversation whatever counts
its tokens. Of a long history, only the items that are new are converted and hashed. They are
converted in *runs* of several items, and the next turn keeps the runs that it has not changed.
"""

import json
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_64, xxh3_64_intdigest

from milepost.dialects import SYSTEM_ROLES, Chat, Dialect, Raw, Uninterpretable
from milepost.dialects.request import LABELS, UNKNOWN, Json, Message, texts, utf8
from milepost.prompts.bodies import Body
from milepost_tokenizers.steps import Steps

_MAX_RUN_ITEMS = 32
_FIRST_MARK_SPACING = 256  # bytes of a raw prompt
_MARKS_PER_SPACING = 16  # after which the spacing doubles


class _RunEnd(NamedTuple):
    """How much of a history had been read at the end of one run."""

    items: int  # of the body's history
    messages: int  # of the chat; an item may give several messages, or several items one
    media: bool  # some message so far has media


@dataclass(slots=True)
class _Frame:
    """All that a body says besides its history. Turns with equal frames can share messages."""

    dialect: str
    scope: bytes
    settings: int
    unknown: str
    skipped: str
    leading_messages: Sequence[Message]  # such as a system prompt that has a field of its own


@dataclass(slots=True)
class _Resume:
    """What the conversation's next turn needs, to read only what is new."""

    frame: _Frame
    empty_chat: Chat  # the request, with one empty message in place of its history
    run_ends: Sequence[_RunEnd]


@dataclass(slots=True)
class Reading:
    """A request in its common form, with the hashes by which its conversation is recognised."""

    scope: bytes
    request: Chat | Raw
    message_hashes: list[int]
    settings: int = 0  # a hash of a chat's tools and options
    # How many of the first messages are the earlier turn's. None unless all else is the same too.
    kept_messages: int | None = None
    resume: _Resume | None = None


def read(dialect: Dialect, body: Json, scope: bytes, earlier: Reading | None) -> Steps[Reading]:
    """Convert and hash a request. `earlier` is the reading of a `Body`'s earlier body, if any."""
    if isinstance(body, Body) and body.has_items(dialect.history):
        with suppress(Uninterpretable):  # a run may make no sense alone, so try the whole
            return (yield from _read_in_runs(dialect, body, scope, earlier))
    request = dialect.read(body)
    if isinstance(request, Raw):
        return Reading(scope, request, _raw_hashes(scope, request))
    hashes: list[int] = []
    yield from _extend_hashes(hashes, scope, request.messages)
    return Reading(scope, request, hashes, _settings_hash(request))


def serialised(value: Any) -> bytes:
    """Return a value as JSON, quickly, for a hash.

    The result must never reach a key, since it follows one library's spelling of numbers.
    """
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # half of a surrogate pair
        return json.dumps(value).encode()


def _read_in_runs(
    dialect: Dialect,
    body: Body,
    scope: bytes,
    earlier: Reading | None,
) -> Steps[Reading]:
    """Read a body without its history, and then the history from the first run that has changed."""
    empty_chat, settings = _read_without_history(dialect, body, earlier)
    frame = _Frame(
        dialect.name,
        scope,
        settings,
        empty_chat.unknown,
        empty_chat.skipped,
        leading_messages=empty_chat.messages[:-1],
    )

    run_ends = _unchanged_runs(earlier, frame, body.shared(dialect.history))
    if earlier is not None and run_ends:
        kept_messages = run_ends[-1].messages
        messages, hashes = _first_messages(earlier, kept_messages)
    else:
        kept_messages = None
        messages = list(frame.leading_messages)
        hashes = []
        run_ends = [_RunEnd(items=0, messages=len(messages), media=False)]

    media = yield from _read_new_runs(dialect, body[dialect.history], messages, run_ends)
    yield from _extend_hashes(hashes, scope, messages[kept_messages or 0 :])
    if earlier is not None and earlier.request.media != media:
        kept_messages = None  # text that looks like a media marker has changed its meaning
    chat = replace(empty_chat, messages=messages, media=media)
    resume = _Resume(frame, empty_chat, run_ends)
    return Reading(scope, chat, hashes, settings, kept_messages, resume)


def _read_without_history(
    dialect: Dialect,
    body: Body,
    earlier: Reading | None,
) -> tuple[Chat, int]:
    """Return the chat with one empty message in place of its history, and its settings' hash.

    They are the earlier turn's if nothing else has changed, so an agent's tools are read only once.
    """
    if earlier is not None and earlier.resume is not None:
        same_dialect = earlier.resume.frame.dialect == dialect.name
        only_history_changed = body.changed_fields() - LABELS <= {dialect.history}
        if same_dialect and only_history_changed:
            return earlier.resume.empty_chat, earlier.settings
    chat = _read_chat(dialect, {**body, dialect.history: [{"role": "user", "content": ""}]})
    return chat, _settings_hash(chat)


def _unchanged_runs(earlier: Reading | None, frame: _Frame, shared_items: int) -> list[_RunEnd]:
    """Return the earlier turn's runs that lie within the shared items, if it has the same frame."""
    if earlier is None or earlier.resume is None:
        return []
    if earlier.resume.frame != frame:
        return []
    run_ends = earlier.resume.run_ends
    count = bisect_right(run_ends, shared_items, key=attrgetter("items"))
    return list(run_ends[:count])


def _first_messages(reading: Reading, count: int) -> tuple[list[Message], list[int]]:
    """Return the first messages of a chat's reading, and their hashes."""
    messages = _as_chat(reading.request).messages
    dropped_hashes = sum(1 for message in messages[count:] if message["role"] not in SYSTEM_ROLES)
    kept_hashes = len(reading.message_hashes) - dropped_hashes
    return list(messages[:count]), reading.message_hashes[:kept_hashes]


def _read_new_runs(
    dialect: Dialect,
    items: Sequence[Any],
    messages: list[Message],
    run_ends: list[_RunEnd],
) -> Steps[bool]:
    """Extend `messages` and `run_ends` to the end of the history. Return whether it has media."""
    joins_next = dialect.joins_next or _never_joins
    start = run_ends[-1].items
    media = run_ends[-1].media
    while start < len(items):
        # Runs shorten towards the end, where the next turn is likely to differ.
        half_of_rest = max((len(items) - start) // 2, 1)
        end = start + min(half_of_rest, _MAX_RUN_ITEMS)
        while end < len(items) and joins_next(items[end - 1]):
            end += 1
        run = _read_chat(dialect, {dialect.history: items[start:end]})
        messages.extend(run.messages)
        if run.media:
            media = True
        may_grow = joins_next(items[end - 1])  # the next turn's first item may join its message
        if not may_grow:
            run_ends.append(_RunEnd(end, len(messages), media))
        start = end
        yield
    return media


def _never_joins(_item: Any) -> bool:
    return False


def _read_chat(dialect: Dialect, body: Json) -> Chat:
    return _as_chat(dialect.read(body))


def _as_chat(request: Chat | Raw) -> Chat:
    if not isinstance(request, Chat):
        raise Uninterpretable("the request is no chat")
    return request


def _settings_hash(chat: Chat) -> int:
    if not chat.tools and not chat.options:
        return 0
    return xxh3_64_intdigest(serialised([chat.tools, chat.options]))


def _extend_hashes(hashes: list[int], scope: bytes, messages: Sequence[Message]) -> Steps[None]:
    """Append a hash for each message but system messages. Each is seeded with the one before it."""
    if hashes:
        previous = hashes[-1]
    else:
        previous = xxh3_64_intdigest(scope)
    for message in messages:
        if message["role"] not in SYSTEM_ROLES:
            contents = texts(message) or [""]
            words = [message["role"], *contents]
            for call in message.get("tool_calls", ()):
                words += call["function"].values()
            if UNKNOWN in message:
                words.append(message[UNKNOWN])
            previous = xxh3_64_intdigest(utf8("\0".join(words)), seed=previous)
            hashes.append(previous)
        yield


def _raw_hashes(scope: bytes, request: Raw) -> list[int]:
    """Return a hash of a raw prompt up to each mark. These stand in for the hashes of messages."""
    data = memoryview(raw_bytes(request))
    digest = xxh3_64(scope + request.unknown.encode())
    hashes = []
    start = 0
    for mark in raw_marks(len(data)):
        digest.update(data[start:mark])
        hashes.append(digest.intdigest())
        start = mark
    return hashes


def raw_bytes(request: Raw) -> bytes:
    """Return a raw prompt's text and token ids as one run of bytes."""
    return b"".join(map(_part_bytes, request.parts))


def _part_bytes(part: str | list[int]) -> bytes:
    if isinstance(part, str):
        return utf8(part)
    return array("I", part).tobytes()


def raw_marks(length: int) -> Iterator[int]:
    """Yield byte offsets up to `length`, ever further apart, that stay put as a prompt grows."""
    mark = 0
    spacing = _FIRST_MARK_SPACING
    while True:
        for _ in range(_MARKS_PER_SPACING):
            mark += spacing
            if mark > length:
                return
            yield mark
        spacing *= 2
