"""State that lives in this process alone."""

from collections.abc import Callable
from itertools import count

from milepost.routing.choice import Bid, Demand
from milepost.routing.standing import Standing
from milepost.state.changes import Begun, Change, Ended
from milepost.state.claims import Claim, Report
from milepost.state.ledger import Ledger


class LocalState:
    status = "local"
    replicas = 1

    def __init__(self, ledger: Ledger, clock: Callable[[], float]) -> None:
        self.ledger = ledger
        self._clock = clock
        self._tickets = count(1)
        self._watchers: list[Callable[[], None]] = []

    def watch(self, changed: Callable[[], None]) -> None:
        self._watchers.append(changed)

    def enrol(self, standing: Standing) -> None:
        self.ledger.enrol(standing)

    def dismiss(self, backend: str) -> None:
        self.ledger.dismiss(backend)

    async def claim(self, demand: Demand, bid: Bid) -> Claim | None:
        claim = Claim.of(next(self._tickets), demand, bid, self._clock())
        self.ledger.apply(Begun(claim), claim.started)
        return claim

    def holds(self, claim: Claim) -> bool:
        return claim.ticket in self.ledger.claims

    def release(self, claim: Claim, report: Report) -> None:
        self.record(Ended(claim.ticket, report))

    def record(self, change: Change) -> int:
        try:
            return self.ledger.apply(change, self._clock())
        finally:
            for changed in self._watchers:
                changed()

    async def sync(self) -> None:
        """There is nobody to hear from."""
