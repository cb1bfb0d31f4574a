"""Parses a long body only from where its bytes differ from a recent one's. `Bodies.parse` is the one way in.

An object is parsed field by field, and its history item by item. A string, array or object ends with its own closing
mark, so the same bytes give the same value whatever follows.
"""

import json
import re
from bisect import bisect_left, bisect_right
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter
from sys import getsizeof
from typing import Any

from cachetools import FIFOCache

from milepost.dialects import ROUTED
from milepost.prompts.pieces import common_length
from milepost_tokenizers.steps import Steps, sliced

_HISTORY_FIELDS = sorted({dialect.history for dialect in ROUTED.values() if dialect.history})
_HISTORY_NAME = re.compile(f'"(?:{"|".join(_HISTORY_FIELDS)})"'.encode())
_MARK = re.compile(rb"[ \t\r\n]*+(.)[ \t\r\n]*+")
_CLOSED = (dict, list, str)  # unlike a number, which may have more digits next time
_REWRITTEN_ITEMS = 3  # clients move `cache_control` along, which changes the last few messages of the turn before
_SHORT_BYTES = 256
_VALUES_PER_STEP = 1024
_MOST_FIELDS = 1024  # a plain parser is far quicker with more
_SPAN_BYTES = 400  # what a `_Span` and its place in the table cost


@dataclass(slots=True)
class _Span:
    """One top-level value, and where its bytes lie."""

    start: int
    end: int
    value: Any
    weights: list[int]  # the memory that the value takes, so far after each item of a history
    ends: list[int] = field(default_factory=list)  # of a history's items, counted from `start`
    shared: int = 0  # how many of those items are the earlier body's own
    unchanged: bool = False  # the earlier body has the same bytes for it


class Body(dict[str, Any]):
    """A parsed body. Its values are shared with other requests, and must not be changed."""

    def __init__(self, data: bytes, spans: dict[str, _Span], earlier: "Body | None", owner: "Bodies") -> None:
        super().__init__({name: span.value for name, span in spans.items()})
        self.data, self.spans, self._owner = data, spans, owner
        self.earlier = earlier  # the most similar recent body, until this one is kept
        self.notes: Any = None
        self.weight = len(data) + sum(_SPAN_BYTES + span.weights[-1] for span in spans.values())

    def shared(self, history: str) -> int:
        """Returns how many of this list's first items the earlier body had too."""
        return self.spans[history].shared

    def changed_fields(self) -> set[str]:
        """Names the fields that the earlier body lacks, has besides, or writes otherwise."""
        earlier = self.earlier.spans if self.earlier else {}
        return {name for name, span in self.spans.items() if not span.unchanged} | (earlier.keys() - self.spans.keys())

    def keep(self, notes: object, weight: int) -> None:
        """Keeps the body for the conversation's next turn, with notes that take `weight` bytes."""
        if self.notes is None:
            self.notes = notes
            self.weight += weight
            self._owner.add(self)
            self.earlier = None

    def supersedes(self, other: "Body") -> bool:
        """Tells whether this is the next turn of the other's conversation, and not another with the same start."""
        for name in _HISTORY_FIELDS:
            if name in self.spans and name in other.spans and other.spans[name].ends:
                items = len(other.spans[name].ends)
                return items - self.shared(name) <= min(_REWRITTEN_ITEMS, items // 4)
        return False


class Bodies:
    """Holds recent long bodies within a bound in bytes, notes included. It is for use on the event loop only."""

    def __init__(self, capacity: int = 64 << 20, shortest: int = 16 << 10) -> None:
        self._shortest = shortest  # a shorter body is parsed sooner than it could be looked up
        self._sorted: list[Body] = []  # by their bytes, so that a body's neighbours share the most with it
        self._by_age: FIFOCache[int, Body] = FIFOCache(capacity, attrgetter("weight"))

    @property
    def weight(self) -> float:
        return self._by_age.currsize

    async def parse(self, data: bytes) -> Body | None:
        """Returns the body, or None if it is short, has no history or is faulty, and so is for a plain parser."""
        if len(data) < self._shortest or not _HISTORY_NAME.search(data):
            return None
        place = self._place(data)
        neighbours = self._sorted[max(place - 1, 0) : place + 1]
        if len(neighbours) == 2:  # the turn before nearly always sorts first, so only the other is compared in full
            start = memoryview(data)[: common_length(neighbours[1].data, data)]
            if not neighbours[0].data.startswith(start):
                neighbours.reverse()
        earlier = neighbours[0] if neighbours else None
        try:
            return Body(data, await sliced(_scan(data, earlier)), earlier, self)
        except (ValueError, RecursionError):
            return None

    def add(self, body: Body) -> None:
        """Takes in a body, in place of the turn before it."""
        if body.earlier and body.supersedes(body.earlier):
            self._forget(body.earlier)
        is_giant = body.weight > self._by_age.maxsize // 2  # it would flush everyone else
        if is_giant or not any(span.ends for span in body.spans.values()):
            return
        while self.weight + body.weight > self._by_age.maxsize:
            del self._sorted[self._place(self._by_age.popitem()[1].data)]
        place = self._place(body.data)
        if place < len(self._sorted) and self._sorted[place].data == body.data:
            self._forget(self._sorted[place])
        self._sorted.insert(place, body)
        self._by_age[id(body)] = body

    def _place(self, data: bytes) -> int:
        return bisect_left(self._sorted, data, key=attrgetter("data"))

    def _forget(self, body: Body) -> None:
        if self._by_age.pop(id(body), None) is not None:
            del self._sorted[self._place(body.data)]


def read_integer(digits: str) -> int | float:
    """Reads an integer beyond 64 bits as a float, as llama.cpp does. `int` would also take quadratic time."""
    return int(digits) if len(digits) <= 20 and -(2**63) <= int(digits) < 2**64 else float(digits)


_decode = json.JSONDecoder(parse_int=read_integer).raw_decode


class _Source:
    """Reads values from bytes. Only Python's own parser says where a value ends, and it needs text."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self._text, self._base = "", 0  # in Latin-1, so that a position is the same in both

    def value(self, start: int) -> tuple[Any, int]:
        """Returns the value that starts there, and where it ends."""
        if not self._text:
            with suppress(ValueError):  # the fields before a history are short, and not worth a copy of it all
                short = self.data[start : start + _SHORT_BYTES].decode("ascii")
                value, length = _decode(short)
                if length < _SHORT_BYTES // 2 or type(value) in _CLOSED:  # a number may have been cut
                    return value, start + length
            self._text, self._base = str(memoryview(self.data)[start:], "latin-1"), start
        value, end = _decode(self._text, start - self._base)
        end += self._base
        if not self._text.isascii() and not self.data[start:end].isascii():  # that only found the end
            del value
            value = _decode(self.data[start:end].decode())[0]
        return value, end

    def past(self, at: int, marks: bytes) -> tuple[int, bytes]:
        """Returns where the next thing starts after one of the marks, and which mark it was."""
        found = _MARK.match(self.data, at)
        if not found or found[1] not in marks:
            raise ValueError(f"unexpected text at byte {at}")
        return found.end(), found[1]


def _scan(data: bytes, earlier: Body | None) -> Steps[dict[str, _Span]]:
    """Returns an object's fields. Raises ValueError or RecursionError for anything else, or for too many fields."""
    source, spans = _Source(data), {}
    old_data, old_spans = (earlier.data, earlier.spans) if earlier else (b"", {})
    at, mark = source.past(0, b"{")
    for _ in range(_MOST_FIELDS):
        name, at = source.value(at)
        if not isinstance(name, str):
            raise ValueError("a field's name is not a string")
        at = source.past(at, b":")[0]
        before = old_spans.get(name)
        old = memoryview(old_data)[before.start : before.end] if before else b""
        if name in _HISTORY_FIELDS and data.startswith(b"[", at):
            same = common_length(old_data, data, before.start, at) if before else 0
            span = yield from _scan_history(source, at, before, same)
        elif before and type(before.value) in _CLOSED and data.startswith(old, at):
            span = _Span(at, at + len(old), before.value, before.weights, unchanged=True)
        else:
            value, end = source.value(at)
            unchanged = len(old) == end - at and data.startswith(old, at)
            span = _Span(at, end, value, [(yield from _weigh(value))], unchanged=unchanged)
        spans[name] = span
        at, mark = source.past(span.end, b",}")
        if mark == b"}":
            break
        yield
    if mark != b"}" or at != len(data):
        raise ValueError("the object has too many fields, or something follows it")
    return spans


def _scan_history(source: _Source, start: int, before: _Span | None, same: int) -> Steps[_Span]:
    """Parses a list whose first `same` bytes are those of the list `before`."""
    shared = bisect_right(before.ends, same) if before else 0
    if before and shared and type(before.value[shared - 1]) not in _CLOSED:
        shared = 0
    if before and shared:
        span = _Span(start, start + before.ends[shared - 1], before.value[:shared], before.weights[: shared + 1])
        span.ends, span.shared = before.ends[:shared], shared
        at, mark = source.past(span.end, b",]")
    else:
        span = _Span(start, start + 1, [], [0])
        at, mark = source.past(start, b"[")
        mark = b"]" if source.data.startswith(b"]", at) else mark
    while mark != b"]":
        item, span.end = source.value(at)
        span.value.append(item)
        span.ends.append(span.end - start)
        span.weights.append(span.weights[-1] + _SPAN_BYTES + (yield from _weigh(item)))
        at, mark = source.past(span.end, b",]")
    span.end = source.data.index(b"]", span.end) + 1
    return span


def _weigh(value: Any) -> Steps[int]:
    """Measures the memory that a value takes, which is from one to thirty times the bytes of its text."""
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
