"""The order in which waiting requests are served, and who gives way when the queue is full.

The queue moves in rounds, and a client has one request in each. So a client that sends hundreds at
once delays another by a round, not by hundreds. With one client it is first come, first served.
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

FIRST_ROUND = -1  # before any that `round_for` returns


@dataclass(slots=True, eq=False)
class Place:
    """One request's place in the queue."""

    client: Hashable
    round: int = 0  # in which it is served
    backend: str = ""  # the one that it waits for at present
    queued: bool = False  # it has joined the queue, and not left
    arrival: int = maxsize  # its number among all that have joined; it is last until it joins


_Place = TypeVar("_Place", bound=Place)
_Key = TypeVar("_Key")
_order = attrgetter("round", "arrival")


class FairQueue(Generic[_Place]):
    """The places of all waiting requests.

    They are kept in sorted *lines*, one for each backend and one for each client of each backend,
    so that no step walks a queue of thousands. No line is empty.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._length = 0
        self._arrivals = count()
        self._by_backend: dict[str, list[_Place]] = {}
        self._by_client_and_backend: dict[tuple[Hashable, str], list[_Place]] = {}
        self._counts: Counter[Hashable] = Counter()  # of each client's places

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[_Place]:
        return iter(merge(*self._by_backend.values(), key=_order))

    @property
    def by_backend(self) -> Mapping[str, Sequence[_Place]]:
        """Return a live view of each backend's line."""
        return self._by_backend

    def round_for(self, client: Hashable, backends: Collection[str]) -> int:
        """Return the round for a client's new request, which any of `backends` could serve.

        It comes after the client's other requests there. It is never the round being served, or
        newcomers could starve the later rounds.
        """
        wanted = [backend for backend in self._by_backend if backend in backends]
        if not wanted:
            return 0
        serving = min(self._by_backend[backend][0].round for backend in wanted)
        last_closed = serving
        for backend in wanted:
            if own_line := self._by_client_and_backend.get((client, backend)):
                last_closed = max(last_closed, own_line[-1].round)
        return last_closed + 1

    def count_ahead(self, place: _Place, backend: str) -> int:
        """Count those in a backend's line that come before a place, which need not have joined."""
        return bisect_left(self._by_backend[backend], _order(place), key=_order)

    def join(self, newcomer: _Place) -> _Place | None:
        """Add a place, and return the one that a full queue rejects, which may be the newcomer."""
        rejected = None
        if self._length >= self.capacity:
            rejected = self._place_to_reject(newcomer)
            if rejected is newcomer:
                return newcomer
            self.leave(rejected)
        newcomer.arrival = next(self._arrivals)
        self._enter(newcomer)
        return rejected

    def move(self, place: _Place, backend: str) -> None:
        """Have a place wait for another backend. It keeps its round and its order of arrival."""
        changes_line = place.queued and place.backend != backend
        if changes_line:
            self.leave(place)
            place.backend = backend
            self._enter(place)
        else:
            place.backend = backend

    def leave(self, place: _Place) -> None:
        """Remove a place that has joined."""
        _remove(self._by_backend, place.backend, place)
        _remove(self._by_client_and_backend, (place.client, place.backend), place)
        self._counts[place.client] -= 1
        if not self._counts[place.client]:
            del self._counts[place.client]
        self._length -= 1
        place.queued = False

    def _enter(self, place: _Place) -> None:
        line = self._by_backend.setdefault(place.backend, [])
        own_line = self._by_client_and_backend.setdefault((place.client, place.backend), [])
        insort(line, place, key=_order)
        insort(own_line, place, key=_order)
        self._counts[place.client] += 1
        self._length += 1
        place.queued = True

    def _place_to_reject(self, newcomer: _Place) -> _Place:
        """Return the last place of the client that has the most, counting the newcomer."""
        most = max(self._counts.values(), default=0)
        if self._counts[newcomer.client] + 1 >= most:
            return newcomer
        last_places = (
            line[-1]
            for (client, _), line in self._by_client_and_backend.items()
            if self._counts[client] == most
        )
        return max(last_places, key=_order)


def _remove(lines: dict[_Key, list[_Place]], key: _Key, place: _Place) -> None:
    """Remove a place from one of `lines`, and that line too if it is left empty."""
    line = lines[key]
    del line[bisect_left(line, _order(place), key=_order)]
    if not line:
        del lines[key]
