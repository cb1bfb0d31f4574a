"""Follows a response as it is relayed: for its usage, for whether it really ended, and for where events may go."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from milepost.dialects.dialect import Dialect, Reply
from milepost.dialects.request import Json, child

_KEPT = 256 * 1024  # bytes at each end of a longer line or body; ids come first, and counts and endings last
_MOST_SALVAGED = 256  # fields at each end
_COMMENT = b": waiting\n"
_BARE_ENDING = re.compile(rb"\n(?:data: ?\[DONE\]|(error:|event: ?error\b))")
_EVENT = re.compile(rb"\n(?:data: ?)?(\{[^\n]*)")
_TOOL_CALL = re.compile(rb'"tool_calls"\s*:\s*\[\s*\{')
_COMPLETION_ID = re.compile(rb'"id"\s*:\s*"(chatcmpl-[\w-]{1,128})"')


def marks(endings: bytes) -> re.Pattern[bytes]:
    """Returns a pattern that finds usage, an error, or one of a dialect's `endings` after an opening quote.

    A quote inside generated text is escaped, so output cannot pass for one of these.
    """
    return re.compile(rb'"(?:(?:usage|timings)"\s*:\s*\{|error"|%s)' % endings)


def count(holder: Json, field: str, otherwise: int | None = None) -> int | None:
    """Returns the number of tokens in a field, if it holds a believable one."""
    value = holder.get(field)
    return value if type(value) is int and 0 <= value < 2**31 else otherwise


def has_any(holder: Json, *fields: str) -> bool:
    """Tell whether any of these fields holds something. Events that only open a reply have them empty, or null."""
    return any(holder.get(field) for field in fields)


def text_in(holder: Json, field: str) -> str:
    """Return the text in a field, or "" if it holds anything else."""
    value = holder.get(field)
    return value if isinstance(value, str) else ""


def objects_in(holder: Json, field: str) -> list[Json]:
    """Return the objects of the list in a field, and nothing for anything else."""
    value = holder.get(field)
    if not isinstance(value, list):
        return []
    return [item for item in value if isinstance(item, dict)]


def read_timings(reply: Reply, document: Json) -> None:
    """Reads the `timings` that llama.cpp adds to the responses of several dialects."""
    timings = child(document, "timings")
    if not timings:
        return
    cached, prefilled, elapsed = count(timings, "cache_n"), count(timings, "prompt_n"), timings.get("prompt_ms")
    if cached is not None and prefilled is not None:
        reply.prompt_tokens, reply.cached_tokens = cached + prefilled, cached
    reply.output_tokens = count(timings, "predicted_n", reply.output_tokens)
    if isinstance(elapsed, int | float) and 0 <= elapsed < 1e12:
        reply.prefill_seconds = elapsed / 1000


def named_event(document: Json) -> bytes:
    """Returns a server-sent event that is named for its document's type."""
    return f"event: {document['type']}\ndata: {json.dumps(document)}\n\n".encode()


class ReplyWatcher:
    """Reads a `Reply` from chunks that may be cut anywhere. It holds a bounded amount, and never raises."""

    def __init__(self, dialect: Dialect, streamed: bool) -> None:
        self.reply = Reply()  # what is known so far
        self._dialect, self._streamed = dialect, streamed
        self._counts: dict[str, int] = {}
        self._pending = bytearray()  # the unfinished line, or the unstreamed body
        self._shortened = self._begun = False

    def feed(self, chunk: bytes, now: float | None = None) -> None:
        end = chunk.rfind(b"\n") + 1 if self._streamed else 0
        if end:
            lines = b"".join((b"\n", self._pending, chunk[:end]))
            self._pending.clear()
            if not self._begun:
                self._note_first_output(lines, now)
            self._read_lines(lines, salvage=True)
            if self.reply.finished and not self._begun:
                self._begun = True
                self.reply.first_output = now
        self._pending += chunk[end:]
        if len(self._pending) > 3 * _KEPT:
            self._pending[_KEPT:-_KEPT] = b"\0"  # not JSON, so the two ends are never parsed as one document
            self._shortened = True

    def close(self) -> Reply:
        """Reads what is left, and returns the reply."""
        if self._streamed:  # a last line may lack its newline, but one that was cut short is no ending
            self._read_lines(b"\n" + self._pending + b"\n", salvage=False)
        elif self._pending:
            is_whole = self._read(bytes(self._pending), salvage=self._shortened)
            self.reply.finished |= is_whole or (self._shortened and self._pending.rstrip().endswith(b"}"))
        self._pending.clear()
        return self.reply

    def _note_first_output(self, lines: bytes, now: float | None) -> None:
        for event in _EVENT.findall(lines):
            if self.reply.completion_id is None and (named := _COMPLETION_ID.search(event)):
                self.reply.completion_id = named[1].decode()
            if self._has_output(event):
                self._begun = True
                self.reply.first_output = now
                if not _TOOL_CALL.search(event):  # SwiftLM and Ollama hold a call back, which hides when it began
                    self.reply.first_token = now
                return

    def _has_output(self, event: bytes) -> bool:
        if len(event) > 3 * _KEPT:
            return False
        document = parse_document(event)
        return isinstance(document, dict) and self._dialect.has_output(document)

    def _read_lines(self, lines: bytes, salvage: bool) -> None:
        """Reads lines that start and end with a newline. Nearly all are deltas, which cost two searches."""
        for bare in _BARE_ENDING.finditer(lines):
            self.reply.finished = True
            self.reply.failed |= bool(bare[1])
        end = 0
        while found := self._dialect.reply_marks.search(lines, end):
            start, end = lines.rfind(b"\n", 0, found.start()) + 1, lines.index(b"\n", found.end())
            if lines.startswith((b"data:", b"{"), start):
                self._read(lines[start:end].removeprefix(b"data:"), salvage)

    def _read(self, data: bytes, salvage: bool) -> bool:
        """Reads one document, and tells whether it was whole."""
        document = parse_document(data) if len(data) <= 3 * _KEPT else None
        is_whole = document is not None
        if salvage and not is_whole:
            document = _salvage(data, self._dialect.reply_fields)
        if isinstance(document, dict):
            if document.get("error") or document.get("type") == "error":
                self.reply.failed = self.reply.finished = True
            self._dialect.read_usage(self.reply, document, self._counts)
        return is_whole


def parse_document(data: bytes) -> Any:
    """Return a response or an event as JSON, or None if it is none."""
    try:
        return msgspec.json.decode(data)
    except (msgspec.DecodeError, ValueError, RecursionError):  # it also refuses half a character, and NaN
        with suppress(ValueError, RecursionError):
            return json.loads(data.decode(errors="replace"))
    return None


def _salvage(data: bytes, names: tuple[str, ...]) -> dict[str, Any]:
    """Returns the named fields, at any depth, of a document that is too long to parse or is spread over lines."""
    if len(data) > 2 * _KEPT:
        data = data[:_KEPT] + b"\0" + data[-_KEPT:]
    text, decoder = data.decode(errors="replace"), json.JSONDecoder()
    fields = list(re.finditer(rf'"({"|".join(names)})"\s*:\s*', text))
    document: dict[str, Any] = {}
    for field in fields[:_MOST_SALVAGED] + fields[_MOST_SALVAGED:][-_MOST_SALVAGED:]:
        with suppress(ValueError, RecursionError):
            name, (value, _) = field[1], decoder.raw_decode(text[field.end() : field.end() + 4096])
            if name in ("id", "type"):  # the outermost come first, unless the keys are sorted
                if name not in document or str(value).startswith(("resp_", "response.")):
                    document[name] = value
            elif value and not isinstance(value, list):  # `stop` also names a list of stop words
                document[name] = value
    return document


@dataclass(slots=True)
class EventStream:
    """Follows a backend's server-sent events closely enough to know when a heartbeat or an error may be added."""

    dialect: Dialect
    quiet_since: float
    sdk: bool = False  # the client is one of the official SDKs
    begun: bool = False  # the backend's data has reached the client
    _spoke: bool = False  # it has sent data since `beat` was last called
    _has_ids: bool = False
    _tail: bytes = b"\n\n"

    def note(self, chunk: bytes) -> None:
        seen = self._tail + chunk
        self._tail = seen[-4:]
        if b"data:" in seen:  # a backend's own comments do not hold off every client's timer
            self.begun = self._spoke = True
        if b"\nid:" in seen:
            self._has_ids = True

    @property
    def between_events(self) -> bool:
        return self._tail.endswith((b"\n\n", b"\n\r\n"))

    @property
    def untouched(self) -> bool:
        """Tells whether another backend's stream could follow what the client has had."""
        return not self.begun and self.between_events

    def beat(self, now: float, silence: float) -> bytes | None:
        """Returns the heartbeat to send now, if one is due. The time is noted here, so that a chunk needs no clock."""
        if self._spoke:
            self._spoke, self.quiet_since = False, now
        if now - self.quiet_since < silence or not self.between_events:
            return None
        self.quiet_since = now
        too_soon = self.sdk and not self.begun and not self.dialect.sdk_takes_early_heartbeat
        if self.dialect.heartbeat and not too_soon:
            return self.dialect.heartbeat
        # After an `id:`, openai-python takes a comment and a blank line for an event with empty JSON.
        return _COMMENT if self._has_ids else _COMMENT + b"\n"

    def failure(self, error: Json) -> bytes:
        """Returns the event that reports an error. `error` is the object under that key in an error's body."""
        return self.dialect.error_event(error) if self.dialect.error_event else b""


def expected_stream(dialect: Dialect, fields: Json, sdk: bool, now: float) -> EventStream | None:
    """Returns an `EventStream` if the answer to this request will be server-sent events."""
    if fields.get("stream") is True and dialect.error_event:
        return EventStream(dialect, now, sdk)
    return None
