"""Parses a JSON object field by field, and its history item by item, taking what it can from an earlier one.

A string, array or object ends with its own closing mark, so the same bytes give the same value whatever follows.
"""

import json
import re
from bisect import bisect_right
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from sys import getsizeof
from typing import Any

import orjson

from milepost.prompts.common import common_length
from milepost_tokenizers.steps import Steps

HISTORY_FIELDS = ("messages", "input")
LONGEST_FOR_ORJSON = 8 << 20  # bytes; it reserves twelve times the length of what it parses

_MARK = re.compile(rb"[ \t\r\n]*+(.)[ \t\r\n]*+")
_SHORT_BYTES = 256
_VALUES_PER_STEP = 1024
_MOST_FIELDS = 1024  # a plain parser is far quicker with more
_FIELD_BYTES = 400  # what a `Span` and its place in the table cost
_decode = json.JSONDecoder(parse_int=orjson.loads).raw_decode  # huge integers become floats, as in a plain parse


@dataclass(slots=True)
class Span:
    start: int
    end: int
    value: Any
    weights: list[int]  # the memory that the value takes, so far after each item of a history
    ends: list[int] = field(default_factory=list)  # of a history's items, counted from `start`
    shared: int = 0  # how many of those items are the earlier body's own


@dataclass(slots=True)
class Scan:
    data: bytes = b""
    spans: dict[str, Span] = field(default_factory=dict)

    @property
    def weight(self) -> int:
        return len(self.data) + sum(_FIELD_BYTES + span.weights[-1] for span in self.spans.values())


def scan(data: bytes, earlier: Scan) -> Steps[Scan]:
    """Raises ValueError or RecursionError for what is not a JSON object, or has over a thousand fields."""
    source = _Source(data)
    spans: dict[str, Span] = {}
    at, mark = source.past(0, b"{")
    fields = 0
    while mark != b"}":
        if (fields := fields + 1) > _MOST_FIELDS:
            raise ValueError("too many fields")
        name, at = source.value(at)
        if not isinstance(name, str):
            raise ValueError("a field's name is not a string")
        at, _ = source.past(at, b":")
        before = earlier.spans.get(name)
        old = memoryview(earlier.data)[before.start : before.end] if before else b""
        if name in HISTORY_FIELDS and data.startswith(b"[", at):
            same = common_length(earlier.data, data, before.start, at) if before else 0
            span = yield from _history(source, at, before, same)
        elif before and _is_closed(before.value) and data.startswith(old, at):
            span = Span(at, at + len(old), before.value, before.weights)
        else:
            value, end = source.value(at)
            span = Span(at, end, value, [(yield from _weigh(value))])
        spans[name] = span
        at, mark = source.past(span.end, b",}")
        yield
    if at != len(data):
        raise ValueError("something follows the object")
    return Scan(data, spans)


class _Source:
    """Bytes, read from the front. Python's parser says where a value ends, which orjson does not, but needs text."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self._text, self._base = "", 0  # in Latin-1, so that a position is the same in both

    def value(self, start: int) -> tuple[Any, int]:
        if not self._text:
            with suppress(ValueError):  # the fields before a history are short, and not worth a copy of it all
                short = self.data[start : start + _SHORT_BYTES].decode("ascii")
                value, length = _decode(short)
                if length < _SHORT_BYTES // 2 or _is_closed(value):  # a number may have been cut
                    return value, start + length
            self._text, self._base = str(memoryview(self.data)[start:], "latin-1"), start
        value, end = _decode(self._text, start - self._base)
        end += self._base
        if not self._text.isascii() and not (written := self.data[start:end]).isascii():  # that only found the end
            del value
            value = _parse_utf8(written)
        return value, end

    def past(self, at: int, marks: bytes) -> tuple[int, bytes]:
        """Where the next thing starts after one of the marks, and which it was."""
        found = _MARK.match(self.data, at)
        if not found or found[1] not in marks:
            raise ValueError(f"unexpected text at byte {at}")
        return found.end(), found[1]


def _parse_utf8(written: bytes) -> Any:
    if len(written) <= LONGEST_FOR_ORJSON:
        with suppress(orjson.JSONDecodeError):  # it refuses half a character, and the backend may not
            return orjson.loads(written)
    return _decode(written.decode())[0]


def _is_closed(value: Any) -> bool:
    """Unlike a number, which may have more digits next time."""
    return type(value) in (dict, list, str)


def _history(source: _Source, start: int, before: Span | None, same: int) -> Steps[Span]:
    shared = bisect_right(before.ends, same) if before else 0
    if before and shared and not _is_closed(before.value[shared - 1]):
        shared = 0
    if before and shared:
        span = Span(start, start + before.ends[shared - 1], before.value[:shared], before.weights[: shared + 1])
        span.ends, span.shared = before.ends[:shared], shared
        at, mark = source.past(span.end, b",]")
    else:
        span = Span(start, start + 1, [], [0])
        at, mark = source.past(start, b"[")
        mark = b"]" if source.data.startswith(b"]", at) else mark
    while mark != b"]":
        item, span.end = source.value(at)
        span.value.append(item)
        span.ends.append(span.end - start)
        span.weights.append(span.weights[-1] + _FIELD_BYTES + (yield from _weigh(item)))
        at, mark = source.past(span.end, b",]")
    span.end = source.data.index(b"]", span.end) + 1
    return span


def _weigh(value: Any) -> Steps[int]:
    """Parsed JSON takes from one to thirty times the bytes of its text, so it is measured."""
    total, pending = 0, [value]
    while pending:
        batch = pending[-_VALUES_PER_STEP:]
        del pending[-_VALUES_PER_STEP:]
        total += sum(map(getsizeof, batch))
        for each in batch:
            if type(each) is dict:
                pending += chain(each, each.values())
            elif type(each) is list:
                pending += each
        yield
    return total
