"""State that lives in this process alone."""

from collections.abc import Callable
from itertools import count

from milepost.routing.choice import Bid, Demand
from milepost.routing.standing import Standing
from milepost.state.changes import Change
from milepost.state.ledger import Claim, Ledger, Report


class LocalState:
    def __init__(self, ledger: Ledger, clock: Callable[[], float]) -> None:
        self.ledger = ledger
        self._clock = clock
        self._tickets = count(1)
        self._watchers: list[Callable[[], None]] = []

    def watch(self, changed: Callable[[], None]) -> None:
        self._watchers.append(changed)

    def enrol(self, standing: Standing) -> None:
        self.ledger.enrol(standing)
        self._changed()

    def clear(self, backend: str) -> None:
        self.ledger.clear(backend)
        self._changed()

    async def claim(self, demand: Demand, bid: Bid) -> Claim | None:
        claim = Claim(next(self._tickets), demand, bid, self._clock())
        self.ledger.begin(claim)
        return claim

    def release(self, claim: Claim, report: Report) -> None:
        try:
            self.ledger.finish(claim, report, self._clock())
        finally:
            self._changed()

    def record(self, change: Change) -> int:
        try:
            return self.ledger.apply(change, self._clock())
        finally:
            self._changed()

    def note_response(self, response_id: str, backend: str) -> None:
        self.ledger.note_response(response_id, backend)

    async def response_home(self, response_id: str) -> str | None:
        return self.ledger.responses.get(response_id)

    def _changed(self) -> None:
        for changed in self._watchers:
            changed()
