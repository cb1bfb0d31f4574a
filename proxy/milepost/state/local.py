"""The one way to change the ledger. `SharedState` extends it to share changes among replicas."""

from collections.abc import Callable
from itertools import count

from milepost.core.backend_state import BackendState
from milepost.core.request import Candidate, Lease, RoutingRequest, Usage
from milepost.private_files import Flush
from milepost.state.changes import Change, LeaseBegun, LeaseEnded
from milepost.state.ledger import Ledger


class State:
    """The state of a Milepost that has no replicas.

    Here and in `SharedState`, a method that is not `async` takes effect in `ledger` at once.
    """

    def __init__(self, ledger: Ledger, clock: Callable[[], float]) -> None:
        self.ledger = ledger  # for others to read, never to change
        self.override_files: list[Flush] = []  # each brings one in the state folder up to date
        self._clock = clock
        self._tickets = count(1)
        self._watchers: list[Callable[[], None]] = []

    @property
    def status(self) -> str:
        """Return how the state is kept: `local`, or with Redis `shared` or `offline`."""
        return "local"

    @property
    def replicas(self) -> int:
        """Return how many replicas share the state, with this one."""
        return 1

    def watch(self, changed: Callable[[], None]) -> None:
        """Have `changed` called after each change that is recorded, or heard from a replica."""
        self._watchers.append(changed)

    def add_backend(self, backend: BackendState) -> None:
        """Add a backend to the ledger, or replace its state."""
        self.ledger.add_backend(backend)

    async def acquire(self, request: RoutingRequest | None, candidate: Candidate) -> Lease | None:
        """Lease the place that a candidate stands for.

        Return None if another replica took it first. The caller must then decide again.
        """
        lease = Lease.of(next(self._tickets), request, candidate, self._clock())
        self.ledger.apply(LeaseBegun(lease), lease.started)
        return lease

    def holds(self, lease: Lease) -> bool:
        """Tell whether every replica still honours a lease. If not, its plan must stop."""
        return lease.ticket in self.ledger.leases

    def release(self, lease: Lease, usage: Usage) -> None:
        """End a lease, with what the engine did for it."""
        self.record(LeaseEnded(lease.ticket, usage))

    def record(self, change: Change) -> int:
        """Apply a change, and return how many saved sessions it dropped."""
        try:
            return self.ledger.apply(change, self._clock())
        finally:
            self._changed()

    async def sync(self) -> None:
        """Share what has been recorded and hear what others have, if that can be done promptly."""

    def _changed(self) -> None:
        for changed in self._watchers:
            changed()
