"""The order in which waiting requests are served, and who gives way when the queue is full.

The queue moves in rounds, and a client has one request in each. So a client that sends hundreds at once
delays another by a round, not by hundreds. With one client it is first come, first served.
"""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from heapq import merge
from itertools import count
from operator import attrgetter
from sys import maxsize
from typing import Generic, TypeVar

FIRST_ROUND = -1  # before any that `round_for` gives


@dataclass(slots=True, eq=False)
class Place:
    """One request's place in the queue."""

    client: Hashable
    round: int = 0
    backend: str = ""  # the one that it waits for at present
    queued: bool = False
    arrival: int = maxsize  # its number among all that have joined


_Place = TypeVar("_Place", bound=Place)
_Key = TypeVar("_Key")
_order = attrgetter("round", "arrival")


class FairQueue(Generic[_Place]):
    """Keeps the places in order for each backend and each client, so that no step walks a queue of thousands."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._length = 0
        self._arrivals = count()
        self._by_backend: dict[str, list[_Place]] = {}
        self._by_client: dict[tuple[Hashable, str], list[_Place]] = {}  # and by backend
        self._counts: Counter[Hashable] = Counter()

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[_Place]:
        return iter(merge(*self._by_backend.values(), key=_order))

    @property
    def by_backend(self) -> Mapping[str, Sequence[_Place]]:
        return self._by_backend

    def round_for(self, client: Hashable, backends: Collection[str]) -> int:
        """Give a newcomer's round. It is never the one being served, or newcomers could starve the later rounds."""
        wanted = [backend for backend in self._by_backend if backend in backends]
        if not wanted:
            return 0
        serving = min(self._by_backend[backend][0].round for backend in wanted)
        own = (places[-1].round for backend in wanted if (places := self._by_client.get((client, backend))))
        return 1 + max([serving, *own])

    def count_ahead(self, place: _Place, backend: str) -> int:
        """Count those that wait for that backend and come before this place, which need not have joined."""
        return bisect_left(self._by_backend[backend], _order(place), key=_order)

    def join(self, newcomer: _Place) -> _Place | None:
        """Add a place, and give whoever must leave a full queue: the last request of the client with the most."""
        ousted = None
        if self._length >= self.capacity:
            most = max(self._counts.values(), default=0)
            if most <= self._counts[newcomer.client] + 1:
                return newcomer
            lasts = (places[-1] for (client, _), places in self._by_client.items() if self._counts[client] == most)
            ousted = max(lasts, key=_order)
            self.leave(ousted)
        newcomer.arrival = next(self._arrivals)
        self._enter(newcomer)
        return ousted

    def move(self, place: _Place, backend: str) -> None:
        """Have it wait for that backend, with the same turn."""
        moves = place.queued and place.backend != backend
        if moves:
            self.leave(place)
        place.backend = backend
        if moves:
            self._enter(place)

    def leave(self, place: _Place) -> None:
        _remove(self._by_backend, place.backend, place)
        _remove(self._by_client, (place.client, place.backend), place)
        self._counts[place.client] -= 1
        if not self._counts[place.client]:
            del self._counts[place.client]
        self._length -= 1
        place.queued = False

    def _enter(self, place: _Place) -> None:
        insort(self._by_backend.setdefault(place.backend, []), place, key=_order)
        insort(self._by_client.setdefault((place.client, place.backend), []), place, key=_order)
        self._counts[place.client] += 1
        self._length += 1
        place.queued = True


def _remove(lists: dict[_Key, list[_Place]], key: _Key, place: _Place) -> None:
    places = lists[key]
    del places[bisect_left(places, _order(place), key=_order)]
    if not places:
        del lists[key]
