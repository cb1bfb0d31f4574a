"""Parse a long JSON body only from where it differs from a recent one, in `Bodies.parse`.

An agent's request is its last one with a few messages added, so most of it has been parsed before.
The body is therefore parsed field by field, and its *history*, the list of messages, item by item.
A field or an item that has the same bytes as in the *earlier* body takes that body's parsed value.

That is safe for a string, an array or an object, which ends with its own closing mark: the same
bytes give the same value, whatever follows. It is not safe for a number, which may have gained
digits.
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
_MARK = re.compile(rb"[ \t\r\n]*+(.)[ \t\r\n]*+")  # one character, with the white space around it
_SELF_CLOSING_TYPES = (dict, list, str)

# Clients move `cache_control` along, which changes the last few messages of the turn before.
_MAX_REWRITTEN_ITEMS = 3
_MAX_FIELDS = 1024  # a plain parser is far quicker with more
_MAX_INTEGER_DIGITS = 20  # of any that fits in 64 bits
_PEEK_BYTES = 256  # in which a short value is looked for, before the whole body is decoded
_VALUES_PER_STEP = 1024
_SPAN_BYTES = 400  # the memory that a `_Span` and its place in a table take


@dataclass(slots=True)
class _Span:
    """The value of one top-level field, and where its bytes lie in the body."""

    start: int
    end: int
    value: Any
    # The last is the memory that the value takes. A history has one for each count of items.
    weights: list[int]
    unchanged: bool = False  # it is no history, and the earlier body has the same bytes for it
    item_ends: list[int] = field(default_factory=list)  # of a history, counted from `start`
    shared_items: int = 0  # how many of a history's first items came from the earlier body


class Body(dict[str, Any]):
    """A parsed body. Its values are shared with other requests, and must not be changed."""

    def __init__(
        self,
        data: bytes,
        spans: dict[str, _Span],
        earlier: "Body | None",
        owner: "Bodies",
    ) -> None:
        super().__init__({name: span.value for name, span in spans.items()})
        self.data = data
        self.spans = spans
        self.earlier = earlier  # the most similar recent body, until this one is kept
        self.notes: Any = None  # what later stages worked out; see `keep`
        self.weight = len(data) + sum(_SPAN_BYTES + span.weights[-1] for span in spans.values())
        self._owner = owner

    def has_items(self, history: str) -> bool:
        """Tell whether the named field is a history with at least one item."""
        return history in self.spans and bool(self.spans[history].item_ends)

    def shared(self, history: str) -> int:
        """Return how many of the named history's first items the earlier body had too."""
        return self.spans[history].shared_items

    def changed_fields(self) -> set[str]:
        """Return the fields that were added, removed or rewritten since the earlier body."""
        changed = {name for name, span in self.spans.items() if not span.unchanged}
        if self.earlier is not None:
            changed |= self.earlier.spans.keys() - self.spans.keys()
        return changed

    def keep(self, notes: object, weight: int) -> None:
        """Keep the body for the conversation's next turn, with notes that take `weight` bytes."""
        if self.notes is not None:
            return
        self.notes = notes
        self.weight += weight
        self._owner.add(self)
        self.earlier = None  # or each turn would keep all those before it in memory

    def is_next_turn_of(self, earlier: "Body") -> bool:
        """Tell whether this continues the earlier body's conversation, or only starts like it."""
        for history in _HISTORY_FIELDS:
            if history in self.spans and earlier.has_items(history):
                earlier_items = len(earlier.spans[history].item_ends)
                rewritten_items = earlier_items - self.shared(history)
                return rewritten_items <= min(_MAX_REWRITTEN_ITEMS, earlier_items // 4)
        return False


class Bodies:
    """Recent long bodies and their notes, within a bound in bytes. For the event loop only."""

    def __init__(self, capacity: int = 64 << 20, shortest: int = 16 << 10) -> None:
        self._min_bytes = shortest  # a shorter body is parsed sooner than it could be looked up
        self._sorted: list[Body] = []  # by their bytes, so that the most similar are neighbours
        self._by_age: FIFOCache[int, Body] = FIFOCache(capacity, attrgetter("weight"))

    @property
    def weight(self) -> float:
        """Return the bytes of memory that the kept bodies take."""
        return self._by_age.currsize

    async def parse(self, data: bytes) -> Body | None:
        """Return the parsed body, or None to leave it to a plain parser.

        That is for a body that is short, has no history, or is not a valid JSON object.
        """
        if len(data) < self._min_bytes or not _HISTORY_NAME.search(data):
            return None
        earlier = self._most_similar(data)
        try:
            spans = await sliced(_parse_object(data, earlier))
        except (ValueError, RecursionError):
            return None
        return Body(data, spans, earlier, self)

    def add(self, body: Body) -> None:
        """Keep a body, in place of its conversation's previous turn. The oldest make room.

        One with no messages, or with over half of the capacity in bytes, is not kept. Its previous
        turn goes all the same.
        """
        if body.earlier is not None and body.is_next_turn_of(body.earlier):
            self._forget(body.earlier)
        is_giant = body.weight > self._by_age.maxsize // 2  # it would flush everyone else
        has_history = any(span.item_ends for span in body.spans.values())
        if is_giant or not has_history:
            return

        while self.weight + body.weight > self._by_age.maxsize:
            _, oldest = self._by_age.popitem()
            del self._sorted[self._sorted_index(oldest.data)]
        index = self._sorted_index(body.data)
        is_repeat = index < len(self._sorted) and self._sorted[index].data == body.data
        if is_repeat:
            self._forget(self._sorted[index])
        self._sorted.insert(index, body)
        self._by_age[id(body)] = body

    def _most_similar(self, data: bytes) -> Body | None:
        """Return the kept body that starts most like `data`, which is one that sorts next to it."""
        if not self._sorted:
            return None
        index = self._sorted_index(data)
        if index == 0:
            return self._sorted[0]
        before = self._sorted[index - 1]
        if index == len(self._sorted):
            return before
        # The previous turn nearly always sorts after, since its "]" stands where this has a ",".
        # So only the other is measured in full.
        after = self._sorted[index]
        shared_with_before = common_length(before.data, data)
        if after.data.startswith(memoryview(data)[: shared_with_before + 1]):
            return after
        return before

    def _sorted_index(self, data: bytes) -> int:
        return bisect_left(self._sorted, data, key=attrgetter("data"))

    def _forget(self, body: Body) -> None:
        was_kept = self._by_age.pop(id(body), None) is not None
        if was_kept:
            del self._sorted[self._sorted_index(body.data)]


def read_integer(digits: str) -> int | float:
    """Return a JSON integer, as a float if it is beyond 64 bits, which is how llama.cpp reads it.

    The length is checked first, because `int` takes quadratic time on a long string.
    """
    if len(digits) <= _MAX_INTEGER_DIGITS:
        number = int(digits)
        if -(2**63) <= number < 2**64:
            return number
    return float(digits)


_decode = json.JSONDecoder(parse_int=read_integer).raw_decode


class _Source:
    """A body's bytes, from which JSON values are read at given offsets.

    Only Python's own parser says where a value ends, and it needs text. So the bytes are decoded as
    Latin-1, in which an offset is the same in the text as in the bytes.
    """

    def __init__(self, data: bytes) -> None:
        self.data = data
        self._text = ""  # the data from `_text_start` on, once a long value has needed it
        self._text_start = 0

    def read_value(self, start: int) -> tuple[Any, int]:
        """Return the value that starts at an offset, and its end. Offsets must not go back."""
        if not self._text:
            # The fields before a history are short, and not worth decoding the whole body for.
            with suppress(ValueError):
                value, length = _decode(self.data[start : start + _PEEK_BYTES].decode("ascii"))
                is_surely_whole = length < _PEEK_BYTES // 2 or type(value) in _SELF_CLOSING_TYPES
                if is_surely_whole:
                    return value, start + length
            self._text = str(memoryview(self.data)[start:], "latin-1")
            self._text_start = start

        value, end = _decode(self._text, start - self._text_start)
        end += self._text_start
        is_ascii = self._text.isascii() or self.data[start:end].isascii()
        if not is_ascii:  # Latin-1 found the value's end, but garbled its text
            del value  # so that a large one is not in memory twice
            value, _ = _decode(self.data[start:end].decode())
        return value, end

    def read_mark(self, start: int, allowed: bytes) -> tuple[bytes, int]:
        """Return the punctuation mark that comes next, and where the thing after it starts."""
        found = _MARK.match(self.data, start)
        if not found or found[1] not in allowed:
            raise ValueError(f"unexpected text at byte {start}")
        return found[1], found.end()


def _parse_object(data: bytes, earlier: Body | None) -> Steps[dict[str, _Span]]:
    """Return the fields of a JSON object. Raise ValueError or RecursionError for anything else."""
    source = _Source(data)
    spans = {}
    _, offset = source.read_mark(0, b"{")
    for _field_number in range(_MAX_FIELDS):
        name, offset = source.read_value(offset)
        if not isinstance(name, str):
            raise ValueError("a field's name is not a string")
        _, offset = source.read_mark(offset, b":")
        if name in _HISTORY_FIELDS and data.startswith(b"[", offset):
            span = yield from _parse_history(source, offset, name, earlier)
        else:
            span = yield from _parse_field(source, offset, name, earlier)
        spans[name] = span

        mark, offset = source.read_mark(span.end, b",}")
        if mark == b"}":
            if offset != len(data):
                raise ValueError("something follows the object")
            return spans
        yield
    raise ValueError("the object has too many fields")


def _parse_field(source: _Source, start: int, name: str, earlier: Body | None) -> Steps[_Span]:
    """Return the value of a field that is no history. It is the earlier body's, if that is safe."""
    same_until = None  # where the earlier body's bytes for the field end, if this one has them too
    if earlier is not None and name in earlier.spans:
        old = earlier.spans[name]
        old_bytes = memoryview(earlier.data)[old.start : old.end]
        if source.data.startswith(old_bytes, start):
            same_until = start + len(old_bytes)
            if type(old.value) in _SELF_CLOSING_TYPES:
                return _Span(start, same_until, old.value, old.weights, unchanged=True)

    value, end = source.read_value(start)
    weight = yield from _weigh(value)
    return _Span(start, end, value, [weight], unchanged=end == same_until)


def _parse_history(source: _Source, start: int, name: str, earlier: Body | None) -> Steps[_Span]:
    """Return a history, of which only the items after those of the earlier body are parsed."""
    span = _shared_start(source.data, start, name, earlier)
    if span is not None:
        mark, offset = source.read_mark(span.end, b",]")
        has_more = mark == b","
    else:
        span = _Span(start, start + 1, value=[], weights=[0])
        _, offset = source.read_mark(start, b"[")
        has_more = not source.data.startswith(b"]", offset)

    while has_more:
        item, span.end = source.read_value(offset)
        weight = yield from _weigh(item)
        span.value.append(item)
        span.item_ends.append(span.end - start)
        span.weights.append(span.weights[-1] + _SPAN_BYTES + weight)
        mark, offset = source.read_mark(span.end, b",]")
        has_more = mark == b","
    span.end = source.data.index(b"]", span.end) + 1
    return span


def _shared_start(data: bytes, start: int, name: str, earlier: Body | None) -> _Span | None:
    """Return the first items of a history, as far as the earlier body has the same, or None."""
    if earlier is None or name not in earlier.spans:
        return None
    old = earlier.spans[name]
    same_bytes = common_length(earlier.data, data, old.start, start)
    count = bisect_right(old.item_ends, same_bytes)
    if count == 0 or type(old.value[count - 1]) not in _SELF_CLOSING_TYPES:
        return None
    return _Span(
        start,
        end=start + old.item_ends[count - 1],
        value=old.value[:count],
        weights=old.weights[: count + 1],
        item_ends=old.item_ends[:count],
        shared_items=count,
    )


def _weigh(value: Any) -> Steps[int]:
    """Return the memory that a parsed value takes, which is 1 to 30 times the size of its JSON."""
    total = 0
    pending = [value]
    while pending:
        batch = pending[-_VALUES_PER_STEP:]
        del pending[-_VALUES_PER_STEP:]
        total += sum(map(getsizeof, batch))
        for item in batch:
            if type(item) is dict:
                pending += chain(item.keys(), item.values())
            elif type(item) is list:
                pending += item
        yield
    return total
