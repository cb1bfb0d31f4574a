"""A least-recently-used store, bounded in bytes."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

_Value = TypeVar("_Value")

_ENTRY_BYTES = 400  # the table's own cost for an entry, and the headers of the objects in it


class Memory(Generic[_Value]):
    def __init__(self, capacity: int) -> None:
        self._free = self._capacity = capacity
        self._entries: OrderedDict[Hashable, tuple[_Value, int]] = OrderedDict()

    def get(self, key: Hashable) -> _Value | None:
        entry = self._entries.get(key)
        if entry is None:
            return None
        self._entries.move_to_end(key)
        return entry[0]

    def first(self, keys: Iterable[Hashable]) -> _Value | None:
        return next((value for value in map(self.get, keys) if value is not None), None)

    def put(self, key: Hashable, value: _Value, size: int = 0) -> None:
        size += _ENTRY_BYTES
        if size > self._capacity // 2:  # one giant must not flush everyone else
            return
        if replaced := self._entries.pop(key, None):
            self._free += replaced[1]
        self._entries[key] = (value, size)
        self._free -= size
        while self._free < 0:
            self._free += self._entries.popitem(last=False)[1][1]
