"""The one way that the gateway changes shared state."""

from collections.abc import Callable
from typing import Protocol

from milepost.routing.choice import Bid, Demand
from milepost.routing.standing import Standing
from milepost.state.changes import Change
from milepost.state.ledger import Claim, Ledger, Report


class State(Protocol):
    """Only `claim` and `response_home` may wait. The rest take effect in `ledger` at once and are shared later."""

    @property
    def ledger(self) -> Ledger:
        """To read, never to change."""

    def watch(self, changed: Callable[[], None]) -> None:
        """Call back whenever a place may have come free."""

    def enrol(self, standing: Standing) -> None: ...

    def clear(self, backend: str) -> None:
        """The backend has lost its cache."""

    async def claim(self, demand: Demand, bid: Bid) -> Claim | None:
        """None if someone else took the place first; decide again."""

    def release(self, claim: Claim, report: Report) -> None: ...

    def record(self, change: Change) -> int:
        """Returns how many conversations it dropped."""

    def note_response(self, response_id: str, backend: str) -> None: ...

    async def response_home(self, response_id: str) -> str | None: ...
