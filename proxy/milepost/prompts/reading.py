"""A body in the form that every mode starts from. Of a long history, only the items that are new are converted."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from milepost.dialects import Chat, Dialect, Raw, Uninterpretable, responses
from milepost.dialects.request import SYSTEM_ROLES, Message
from milepost.prompts.bodies import Body
from milepost.prompts.message_hashes import chat_outline, fingerprint, raw_bytes, raw_outline
from milepost_tokenizers.steps import Steps

_ITEMS_PER_RUN = 32
_STAND_IN = {"role": "user", "content": ""}


class _History(NamedTuple):
    field: str
    stays_open: Callable[[Any], bool] = lambda _: False  # the next item may join this one's message


# The dialects whose history can be cut into runs that read apart just as they do together.
_HISTORIES = {
    "chat": _History("messages"),
    "messages": _History("messages"),
    "responses": _History("input", responses.is_part_of_reply),
}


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
    # How many messages are those of the earlier reading. None unless all the rest of the body is the same too.
    kept: int | None = None
    frame: tuple[object, ...] = ()
    runs: Sequence[_Run] = ()

    @property
    def whole(self) -> bool:
        """The backend will count just what we see."""
        request = self.request
        return not request.media and (request.verbatim if isinstance(request, Raw) else not request.continues)


def read(dialect: Dialect, body: Mapping[str, Any], scope: bytes, earlier: Reading | None) -> Steps[Reading]:
    history = _HISTORIES.get(dialect.name)
    if history and isinstance(body, Body) and isinstance(items := body.get(history.field), list) and items:
        with suppress(Uninterpretable):  # of one run, perhaps: only the whole can tell
            return (yield from _read_history(dialect, history, body, scope, earlier))
    request = dialect.read(body)
    if isinstance(request, Raw):
        return Reading(scope, request, raw_outline(scope + request.unknown.encode(), raw_bytes(request)))
    return Reading(scope, request, (yield from chat_outline(scope, request.messages, [])))


def _read_history(
    dialect: Dialect, history: _History, body: Body, scope: bytes, earlier: Reading | None
) -> Steps[Reading]:
    items, empty = body[history.field], _chat(dialect, {**body, history.field: [_STAND_IN]})
    messages: list[Message] = list(empty.messages[:-1])  # such as a system prompt with a field of its own
    settings = fingerprint([empty.tools, empty.options, empty.unknown, empty.skipped])
    frame = (dialect.name, scope, settings, messages.copy())
    runs, message_hashes, kept = [_Run(0, len(messages), False)], [], None
    if earlier and earlier.frame == frame and isinstance(earlier.request, Chat):
        runs = list(earlier.runs[: bisect_right(earlier.runs, body.shared(history.field), key=lambda run: run.items)])
        kept = runs[-1].messages
        messages = list(earlier.request.messages[:kept])
        dropped = sum(message["role"] not in SYSTEM_ROLES for message in earlier.request.messages[kept:])
        message_hashes = earlier.message_hashes[: len(earlier.message_hashes) - dropped]

    start, _, media = runs[-1]
    while start < len(items):
        end = _end_of_run(items, start, history)
        run = _chat(dialect, {history.field: items[start:end]})
        messages += run.messages
        start, media = end, media or run.media
        if not history.stays_open(items[end - 1]):
            runs.append(_Run(end, len(messages), media))
        yield
    message_hashes = yield from chat_outline(scope, messages[kept or 0 :], message_hashes)
    if earlier and earlier.request.media != media:  # text that looks like a marker has changed its meaning
        kept = None
    chat = Chat(messages, empty.tools, empty.options, media, empty.continues, empty.unknown, empty.skipped)
    return Reading(scope, chat, message_hashes, kept, frame, runs)


def _end_of_run(items: Sequence[Any], start: int, history: _History) -> int:
    """Runs shorten towards the end, where the next turn is likely to differ."""
    end = start + min(max((len(items) - start) // 2, 1), _ITEMS_PER_RUN)
    while end < len(items) and history.stays_open(items[end - 1]):
        end += 1
    return end


def _chat(dialect: Dialect, body: Mapping[str, Any]) -> Chat:
    request = dialect.read(body)
    if not isinstance(request, Chat):
        raise Uninterpretable("the request is no chat")
    return request
