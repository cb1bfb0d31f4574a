"""Find the cached prompts that share the most with a new one, without looking at the rest."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile
from typing import Generic, TypeVar

from milepost.core.prompt import KEY_BYTES, common_blocks

T = TypeVar("T")


class PrefixIndex(Generic[T]):
    """Keeps items in the order of their prompts' keys, where those that share the most are neighbours."""

    def __init__(self, keys_of: Callable[[T], bytes], items: Iterable[T] = ()) -> None:
        self._keys_of = keys_of
        self._items = sorted(items, key=keys_of)

    def copy(self) -> "PrefixIndex[T]":
        twin = PrefixIndex(self._keys_of)
        twin._items = self._items[:]
        return twin

    def add(self, item: T) -> None:
        insort(self._items, item, key=self._keys_of)

    def remove(self, item: T) -> None:
        first = bisect_left(self._items, self._keys_of(item), key=self._keys_of)
        del self._items[self._items.index(item, first)]

    def near(self, keys: bytes, each_side: int = 1) -> list[T]:
        """List the items that share the most with `keys`."""
        at = bisect_left(self._items, keys, key=self._keys_of)
        return self._items[max(at - each_side, 0) : at + each_side]

    def extending(self, keys: bytes) -> Iterator[T]:
        """Yield the items that start with `keys`."""
        at = bisect_left(self._items, keys, key=self._keys_of)
        return takewhile(lambda item: self._keys_of(item).startswith(keys), self._items[at:])

    def along(self, keys: bytes) -> Iterator[T]:
        """Yield the items that `keys` starts with, the longest first."""
        at = bisect_right(self._items, keys, key=self._keys_of)
        while at:
            item = self._items[at - 1]
            if keys.startswith(self._keys_of(item)):
                yield item
                at -= 1
            else:
                shared = keys[: common_blocks(keys, self._keys_of(item)) * KEY_BYTES]
                at = bisect_right(self._items, shared, hi=at - 1, key=self._keys_of)
