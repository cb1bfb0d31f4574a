"""The one way that the gateway changes shared state."""

from collections.abc import Callable
from typing import Protocol

from milepost.routing.choice import Bid, Demand
from milepost.routing.standing import Standing
from milepost.state.changes import Change
from milepost.state.claims import Claim, Report
from milepost.state.ledger import Ledger


class State(Protocol):
    """What does not wait takes effect in `ledger` at once, and is shared later."""

    @property
    def ledger(self) -> Ledger:
        """To read, never to change."""

    @property
    def status(self) -> str:
        """local, shared or offline."""

    @property
    def replicas(self) -> int: ...

    def watch(self, changed: Callable[[], None]) -> None:
        """Call back after every change, this replica's or another's."""

    def enrol(self, standing: Standing) -> None: ...

    def dismiss(self, backend: str) -> None: ...

    async def claim(self, demand: Demand, bid: Bid) -> Claim | None:
        """None if someone else took the place first; decide again."""

    def holds(self, claim: Claim) -> bool:
        """False once others may believe that the claim has ended. Its plan must then stop."""

    def release(self, claim: Claim, report: Report) -> None: ...

    def record(self, change: Change) -> int:
        """Returns how many conversations it dropped."""

    async def sync(self) -> None:
        """Share what has been recorded and hear what others have, if that can be done promptly."""
