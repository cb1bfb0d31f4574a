"""Reads a response as it is relayed, for its counts and for whether it really ended."""

import json
import re
from contextlib import suppress
from typing import Any

import orjson

from milepost.dialects.dialect import Dialect
from milepost.dialects.reply import Reply
from milepost.dialects.usage import Tally

# Of a longer line or body only this much of each end is kept. Ids come first, counts and endings last.
_KEPT = 256 * 1024

# A quote inside generated text is escaped, so text cannot pass for one of these keys.
_TELLING = re.compile(
    rb'"(?:(?:usage|timings|error)"\s*:\s*[{"]|finish_reason"\s*:\s*"|(?:stop|done)"\s*:\s*true|(?:error|message_stop)"'
    rb'|response\.(?:created|queued|completed|incomplete|failed)")'
)
_BARE = re.compile(rb"\n(?:data: ?\[DONE\]|(error:|event: ?error\b))")
_FIELD = re.compile(r'"(usage|timings|finish_reason|stop|type|id|done|(?:prompt_)?eval_(?:count|duration))"\s*:\s*')
_EVENT = re.compile(rb'\n(?:data: ?)?(\{(?![^\n]*"(?:n_past|prompt_progress)")[^\n]*)')
_TOOL_CALL = re.compile(rb'"tool_calls"\s*:\s*\[\s*\{')
_COMPLETION_ID = re.compile(rb'"id"\s*:\s*"(chatcmpl-[\w-]{1,128})"')
_MAX_FIELDS = 256


class ReplyWatcher:
    """Takes chunks cut anywhere, holds a bounded amount and never raises."""

    def __init__(self, dialect: Dialect, streamed: bool) -> None:
        self._tally = Tally(dialect.name)
        self._streamed = streamed
        self._pending = bytearray()  # the unfinished line, or the unstreamed body
        self._shortened = False
        self._begun = False

    @property
    def reply(self) -> Reply:
        """What is known so far."""
        return self._tally.reply

    def feed(self, chunk: bytes, now: float | None = None) -> None:
        end = chunk.rfind(b"\n") + 1 if self._streamed else 0
        if end:
            lines = b"".join((b"\n", self._pending, chunk[:end]))
            if not self._begun and (event := _EVENT.search(lines)):
                self._begun = True
                # SwiftLM and Ollama hold a tool call back until it is complete, which hides when it began.
                self.reply.first_token = None if _TOOL_CALL.search(event[1]) else now
                self.reply.completion_id = named[1].decode() if (named := _COMPLETION_ID.search(event[1])) else None
            self._read_lines(lines)
            self._pending.clear()
            self._shortened = False
        self._pending += chunk[end:]
        if len(self._pending) > 3 * _KEPT:
            self._pending[_KEPT:-_KEPT] = b"\0"  # not JSON, so the two ends are never parsed as one document
            self._shortened = True

    def close(self) -> Reply:
        if self._streamed:
            # A last line may lack its newline, but one that was cut short is no ending.
            self._read_lines(b"\n" + self._pending + b"\n", whole_only=True)
        elif self._pending:
            whole = self._read(bytes(self._pending), whole_only=not self._shortened)
            self.reply.finished |= whole or (self._shortened and self._pending.rstrip().endswith(b"}"))
        self._pending.clear()
        return self.reply

    def _read_lines(self, lines: bytes, whole_only: bool = False) -> None:
        """`lines` starts and ends with a newline. Nearly all are deltas, and cost two searches."""
        for bare in _BARE.finditer(lines):
            self.reply.finished = True
            self.reply.failed |= bool(bare[1])
        end = 0
        while found := _TELLING.search(lines, end):
            start, end = lines.rfind(b"\n", 0, found.start()) + 1, lines.index(b"\n", found.end())
            line = lines[start:end]
            if line.startswith((b"data:", b"{")):
                self._read(line.removeprefix(b"data:"), whole_only)

    def _read(self, data: bytes, whole_only: bool) -> bool:
        document = _parse(data) if len(data) <= 3 * _KEPT else None
        if isinstance(document, dict):
            self._tally.add(document)
        elif document is None and not whole_only:
            self._tally.add(_salvage(data))
        return document is not None


def _parse(data: bytes) -> Any:
    with suppress(ValueError):
        return orjson.loads(data)
    with suppress(ValueError, RecursionError):  # half a character or a NaN, which orjson refuses
        return json.loads(data.decode(errors="replace"))
    return None


def _salvage(data: bytes) -> dict[str, Any]:
    """The fields that matter, from a document that is too long to parse or is spread over several lines."""
    if len(data) > 2 * _KEPT:
        data = data[:_KEPT] + b"\0" + data[-_KEPT:]
    text, decoder = data.decode(errors="replace"), json.JSONDecoder()
    fields = list(_FIELD.finditer(text))
    document: dict[str, Any] = {}
    for field in fields[:_MAX_FIELDS] + fields[_MAX_FIELDS:][-_MAX_FIELDS:]:
        with suppress(ValueError, RecursionError):
            name, (value, _) = field[1], decoder.raw_decode(text[field.end() : field.end() + 4096])
            if name in ("id", "type"):  # the outermost come first, unless the keys are sorted
                if name not in document or str(value).startswith(("resp_", "response.")):
                    document[name] = value
            elif value and not isinstance(value, list):  # `stop` also names a list of stop words
                document[name] = value
    document["choices"] = [{"finish_reason": document.get("finish_reason")}]
    return document
