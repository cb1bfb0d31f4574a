"""Find the cached prompts that share the most with a new one, without looking at the rest."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile
from typing import Generic, TypeVar

from milepost.core.prompt import KEY_BYTES, common_blocks

T = TypeVar("T")


class PrefixIndex(Generic[T]):
    """A list of items sorted by their prompts' keys, so that those that share most are neighbours.

    `keys_of` returns an item's `Prompt.keys`, which must not change while it is in the index.
    """

    def __init__(self, keys_of: Callable[[T], bytes], items: Iterable[T] = ()) -> None:
        self._keys_of = keys_of
        self._items = sorted(items, key=keys_of)

    def copy(self) -> "PrefixIndex[T]":
        """Return an index of the same items that can be changed apart from this one."""
        twin = PrefixIndex(self._keys_of)
        twin._items = self._items[:]
        return twin

    def add(self, item: T) -> None:
        """Add an item, after any that have the same keys."""
        insort(self._items, item, key=self._keys_of)

    def remove(self, item: T) -> None:
        """Remove an item, or raise ValueError if it is not in the index."""
        first_with_keys = bisect_left(self._items, self._keys_of(item), key=self._keys_of)
        del self._items[self._items.index(item, first_with_keys)]

    def near(self, keys: bytes, each_side: int = 1) -> list[T]:
        """List the items on each side of where `keys` would sort. One of them shares the most."""
        place = bisect_left(self._items, keys, key=self._keys_of)
        return self._items[max(place - each_side, 0) : place + each_side]

    def around(self, keys: bytes, is_close: Callable[[T], bool]) -> list[T]:
        """List the items outwards from where `keys` would sort, for as long as they are close."""
        place = bisect_left(self._items, keys, key=self._keys_of)
        before = takewhile(is_close, reversed(self._items[:place]))
        after = takewhile(is_close, self._items[place:])
        return [*before, *after]

    def extending(self, keys: bytes) -> Iterator[T]:
        """Yield the items that start with `keys`."""
        first = bisect_left(self._items, keys, key=self._keys_of)
        return takewhile(lambda item: self._keys_of(item).startswith(keys), self._items[first:])

    def along(self, keys: bytes) -> Iterator[T]:
        """Yield the items that `keys` starts with, the longest first."""
        end = bisect_right(self._items, keys, key=self._keys_of)  # every prefix sorts before this
        while end:
            item = self._items[end - 1]
            item_keys = self._keys_of(item)
            if keys.startswith(item_keys):
                yield item
                end -= 1
            else:
                # The item branches off. Any prefix that is left ends before the branch, so skip
                # the rest of the branch at once.
                shared = keys[: common_blocks(keys, item_keys) * KEY_BYTES]
                end = bisect_right(self._items, shared, hi=end - 1, key=self._keys_of)
