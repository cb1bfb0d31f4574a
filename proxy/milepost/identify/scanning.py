"""Parses a JSON object field by field, and its history item by item, taking what it can from an earlier one.

A string, array or object ends with its own closing mark, so the same bytes give the same value whatever follows.
"""

import json
import re
from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import chain
from sys import getsizeof
from typing import Any

import orjson

from milepost.identify.common import common_length
from milepost_tokenizers.steps import Steps

HISTORY_FIELDS = ("messages", "input")

_SPACE = re.compile(r"[ \t\r\n]*")
_VALUES_PER_STEP = 1024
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
    """Raises ValueError or RecursionError for what is not a JSON object."""
    text = data.decode("latin-1")  # one character for each byte, so that positions are the same in both
    spans: dict[str, Span] = {}
    at, mark = _past(text, 0, "{")
    while mark != "}":
        name, at = _value(text, at)
        if not isinstance(name, str):
            raise ValueError("a field's name is not a string")
        at, _ = _past(text, at, ":")
        before = earlier.spans.get(name)
        old = memoryview(earlier.data)[before.start : before.end] if before else memoryview(b"")
        if name in HISTORY_FIELDS and text.startswith("[", at):
            span = yield from _history(data, text, at, before, bytes(old))
        elif before and isinstance(before.value, str | list | dict) and data.startswith(old, at):
            span = Span(at, at + len(old), before.value, before.weights)
        else:
            value, end = _value(text, at)
            span = Span(at, end, value, [(yield from _weigh(value))])
        spans[name] = span
        at, mark = _past(text, span.end, ",}")
        yield
    if at != len(text):
        raise ValueError("something follows the object")
    return Scan(data, spans)


def _history(data: bytes, text: str, start: int, before: Span | None, old: bytes) -> Steps[Span]:
    shared = bisect_right(before.ends, common_length(old, data[start : start + len(old)])) if before else 0
    while before and shared and not isinstance(before.value[shared - 1], str | list | dict):
        shared -= 1  # a number may have more digits this time
    if before and shared:
        span = Span(start, start + before.ends[shared - 1], before.value[:shared], before.weights[: shared + 1])
        span.ends, span.shared = before.ends[:shared], shared
        at, mark = _past(text, span.end, ",]")
    else:
        span = Span(start, start + 1, [], [0])
        at, mark = _past(text, start, "[")
        mark = "]" if text.startswith("]", at) else mark
    while mark != "]":
        item, span.end = _value(text, at)
        span.value.append(item)
        span.ends.append(span.end - start)
        span.weights.append(span.weights[-1] + _FIELD_BYTES + (yield from _weigh(item)))
        at, mark = _past(text, span.end, ",]")
    span.end = text.index("]", span.end) + 1
    return span


def _value(text: str, start: int) -> tuple[Any, int]:
    value, end = _decode(text, start)
    if not text.isascii() and not (written := text[start:end]).isascii():  # that only found the end
        data = written.encode("latin-1")
        try:
            value = orjson.loads(data)
        except orjson.JSONDecodeError:  # it refuses half a character, and the backend may not
            value, _ = _decode(data.decode())
    return value, end


def _past(text: str, at: int, marks: str) -> tuple[int, str]:
    """Where the next thing starts after one of the marks, and which it was."""
    at = _skip(text, at)
    mark = text[at : at + 1]
    if not mark or mark not in marks:
        raise ValueError(f"expected one of {marks} at byte {at}")
    return _skip(text, at + 1), mark


def _skip(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at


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
