"""Recent long bodies, so that a conversation's next turn is parsed only from where its bytes differ."""

import re
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from milepost.prompts.common import common_length
from milepost.prompts.scanning import HISTORY_FIELDS, Scan, scan
from milepost_tokenizers.steps import sliced

CAPACITY_BYTES = 64 << 20
SHORTEST_BYTES = 16 << 10  # a shorter body is parsed sooner than it could be looked up
_HISTORY_NAME = re.compile(f'"(?:{"|".join(HISTORY_FIELDS)})"'.encode())
_REWRITTEN_ITEMS = 3  # clients move `cache_control` along, which changes the last few messages of the turn before


class Body(dict[str, Any]):
    """A parsed body, with what was worked out for the most similar one before it.

    Its values are shared with other requests, and must not be changed.
    """

    __slots__ = ("_recharge", "earlier", "notes", "scan", "weight")

    def __init__(self, found: Scan, earlier: object, recharge: "Callable[[Body, int], None]") -> None:
        super().__init__({name: span.value for name, span in found.spans.items()})
        self.scan, self.weight = found, found.weight
        self.earlier = earlier  # the other body's notes
        self.notes: object = None
        self._recharge = recharge

    def shared(self, field: str) -> int:
        """How many of this list's first items the other body had too."""
        return self.scan.spans[field].shared

    def keep(self, notes: object, weight: int) -> None:
        """Leave notes for the next turn."""
        self.notes, self.earlier = notes, None
        self._recharge(self, self.scan.weight + weight)


class Bodies:
    """Bounded in bytes, notes included. For use on the event loop only."""

    def __init__(self, capacity: int = CAPACITY_BYTES, shortest: int = SHORTEST_BYTES) -> None:
        self._capacity, self._shortest = capacity, shortest
        self._sorted: list[Body] = []  # by their bytes, so a body's neighbours share the most with it
        self._by_age: OrderedDict[int, Body] = OrderedDict()
        self.weight = 0

    async def parse(self, data: bytes) -> Body | None:
        """None for a body that is short, has no history or is faulty: that one is for a plain parser to judge."""
        if len(data) < self._shortest or not _HISTORY_NAME.search(data):
            return None
        earlier = self._nearest(data)
        notes = earlier.notes if earlier else None
        try:
            found = await sliced(scan(data, earlier.scan if earlier else Scan()))
        except (ValueError, RecursionError):
            return None
        body = Body(found, notes, self._recharge)
        if earlier and _supersedes(found, earlier.scan):
            self._forget(earlier)
        if any(span.ends for span in found.spans.values()):
            self._remember(body)
        return body

    def _place(self, data: bytes) -> int:
        return bisect_left(self._sorted, data, key=lambda body: body.scan.data)

    def _nearest(self, data: bytes) -> Body | None:
        place = self._place(data)
        neighbours = self._sorted[max(place - 1, 0) : place + 1]
        return max(neighbours, key=lambda body: common_length(body.scan.data, data), default=None)

    def _remember(self, body: Body) -> None:
        place = self._place(body.scan.data)
        if place < len(self._sorted) and self._sorted[place].scan.data == body.scan.data:
            self._forget(self._sorted[place])
        self._sorted.insert(place, body)
        self._by_age[id(body)] = body
        self.weight += body.weight
        self._recharge(body, body.weight)

    def _recharge(self, body: Body, weight: int) -> None:
        if id(body) not in self._by_age:
            return
        self.weight += weight - body.weight
        body.weight = weight
        if weight > self._capacity // 2:  # one giant must not flush everyone else
            self._forget(body)
        while self.weight > self._capacity:
            self._forget(next(iter(self._by_age.values())))

    def _forget(self, body: Body) -> None:
        if self._by_age.pop(id(body), None) is not None:
            del self._sorted[self._place(body.scan.data)]
            self.weight -= body.weight


def _supersedes(new: Scan, old: Scan) -> bool:
    """The next turn of one conversation, and not another with the same opening."""
    for name in HISTORY_FIELDS:
        if name in new.spans and name in old.spans and (items := len(old.spans[name].ends)):
            return items - new.spans[name].shared <= min(_REWRITTEN_ITEMS, items // 4)
    return False
