"""The one way to change the ledger. `SharedState` extends it to share each change with other replicas."""

from collections.abc import Callable
from itertools import count

from milepost.core.backend_state import BackendState
from milepost.core.request import Candidate, Lease, RoutingRequest, Usage
from milepost.state.changes import Change, LeaseBegun, LeaseEnded
from milepost.state.ledger import Ledger


class State:
    """State that lives in this process alone. Whatever does not wait takes effect in `ledger` at once."""

    replicas = 1

    def __init__(self, ledger: Ledger, clock: Callable[[], float]) -> None:
        self.ledger = ledger  # to read, never to change
        self._clock = clock
        self._tickets = count(1)
        self._watchers: list[Callable[[], None]] = []

    @property
    def status(self) -> str:
        """Give `local`, `shared` or `offline`."""
        return "local"

    def watch(self, changed: Callable[[], None]) -> None:
        """Call back after every change, this replica's or another's."""
        self._watchers.append(changed)

    def add_backend(self, backend: BackendState) -> None:
        self.ledger.add_backend(backend)

    async def acquire(self, request: RoutingRequest | None, candidate: Candidate) -> Lease | None:
        """Take the place that a candidate stands for. None if someone else took it first; then decide again."""
        lease = Lease.of(next(self._tickets), request, candidate, self._clock())
        self.ledger.apply(LeaseBegun(lease), lease.started)
        return lease

    def holds(self, lease: Lease) -> bool:
        """Tell whether everyone still believes in a lease. If not, its plan must stop."""
        return lease.ticket in self.ledger.leases

    def release(self, lease: Lease, usage: Usage) -> None:
        self.record(LeaseEnded(lease.ticket, usage))

    def record(self, change: Change) -> int:
        """Apply a change, and return how many sessions it dropped."""
        try:
            return self.ledger.apply(change, self._clock())
        finally:
            self._changed()

    async def sync(self) -> None:
        """Share what has been recorded and hear what others have, if that can be done promptly."""

    def _changed(self) -> None:
        for changed in self._watchers:
            changed()
