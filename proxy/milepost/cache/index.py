"""Prompts in sorted order, where the one that shares the most with any other is its neighbour."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class PrefixIndex(Generic[T]):
    """Values by a prompt's keys. Iterates from the least recently put."""

    def __init__(self) -> None:
        self._sorted: list[bytes] = []
        self._values: OrderedDict[bytes, T] = OrderedDict()

    def __len__(self) -> int:
        return len(self._values)

    def __iter__(self) -> Iterator[T]:
        return iter(self._values.values())

    def put(self, keys: bytes, value: T) -> None:
        if keys not in self._values:
            insort(self._sorted, keys)
        self._values[keys] = value
        self._values.move_to_end(keys)

    def remove(self, keys: bytes) -> None:
        del self._values[keys]
        del self._sorted[bisect_left(self._sorted, keys)]

    def near(self, keys: bytes, each_side: int = 1) -> list[T]:
        at = bisect_left(self._sorted, keys)
        return [self._values[found] for found in self._sorted[max(at - each_side, 0) : at + each_side]]
