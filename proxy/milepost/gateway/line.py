"""The order in which waiting requests are served, and who gives way when the line is full.

The line moves in rounds, and a client has one request in each. So a client that sends hundreds at once
delays another by a round, not by hundreds. With one client it is first come, first served.
"""

from bisect import insort
from collections import Counter
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

FIRST_ROUND = -1  # before any that `round_for` gives


@dataclass(slots=True, eq=False)
class Place:
    client: Hashable
    round: int = 0
    backend: str = ""  # the one that it waits for at present
    queued: bool = False


_Place = TypeVar("_Place", bound=Place)


class Line(Generic[_Place]):
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._places: list[_Place] = []

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[_Place]:
        return iter(self._places)

    def round_for(self, client: Hashable, backends: Collection[str]) -> int:
        """Never the round being served, or a stream of newcomers could keep the later rounds waiting for ever."""
        rivals = [place for place in self._places if place.backend in backends]
        if not rivals:
            return 0
        return 1 + max([rivals[0].round, *(place.round for place in rivals if place.client == client)])

    def ahead_of(self, newcomer: _Place) -> Iterator[_Place]:
        for place in self._places:
            if place is newcomer or place.round > newcomer.round:
                return
            yield place

    def join(self, newcomer: _Place) -> _Place | None:
        """Gives whoever must leave a full line: the last request of the client with the most, or the newcomer."""
        ousted = None
        if len(self._places) >= self._capacity:
            counts = Counter(place.client for place in self._places)
            ousted = max(reversed(self._places), key=lambda place: counts[place.client], default=None)
            if ousted is None or counts[ousted.client] <= counts[newcomer.client] + 1:
                return newcomer
            self.leave(ousted)
        insort(self._places, newcomer, key=lambda place: place.round)
        newcomer.queued = True
        return ousted

    def leave(self, place: _Place) -> None:
        self._places.remove(place)
        place.queued = False
