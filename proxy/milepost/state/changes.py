"""Every change to the ledger, as a plain value that replicas can share."""

from milepost.core.backend_state import Rate
from milepost.core.plan import Progress
from milepost.core.protocols import MirrorSnapshot
from milepost.core.request import Lease, Usage
from milepost.core.value import value
from milepost.insight.causes import Served
from milepost.insight.history import Record, Tally
from milepost.scheduler.sessions import Session
from milepost.state.overrides import Override
from milepost.store.changes import StoreChange


@value()
class LeaseBegun:
    lease: Lease


@value()
class PlanEnded:
    """A lease's plan has ended."""

    ticket: int
    progress: Progress


@value()
class LeaseEnded:
    ticket: int
    usage: Usage


@value()
class SessionHeld:
    """A session waits for admission, and so gives up its room to the others."""

    key: int


@value()
class ResponseStored:
    """A backend has given a tenant an id that later requests can name: a stored response's, or a completion's."""

    response_id: str
    backend: str
    tenant: str | None = None  # version 1 does not say


@value()
class BackendSeen:
    """A replica has probed a backend. If its identity is new, its cache is gone; so many may report one restart."""

    backend: str
    identity: str  # its engine, model and process; empty while nothing listens
    slotted: bool = False


@value()
class CacheLost:
    """A backend has lost its cache."""

    backend: str


@value()
class ChainForgotten:
    chain: int


@value()
class ReplicaLost:
    """A replica has not been heard in time, so its leases end."""

    replica: int


# The rest make up a snapshot, with `BackendSeen`, `ResponseStored`, `Override` and `StoreState`.


@value()
class MirrorState:
    backend: str
    snapshot: MirrorSnapshot
    prefill: Rate
    outputs: Rate


@value()
class SessionsState:
    sessions: tuple[tuple[int, Session], ...]
    labels: tuple[tuple[int, int], ...] = ()


@value()
class HistoryState:
    """Part of the history."""

    turns: tuple[Served, ...] = ()
    records: tuple[Record, ...] = ()
    tally: Tally | None = None
    cleared: tuple[tuple[str, float], ...] = ()


@value()
class LeaseResumed:
    """A lease that is already under way. Its plan is not begun again."""

    lease: Lease


Change = (
    LeaseBegun
    | PlanEnded
    | LeaseEnded
    | SessionHeld
    | ResponseStored
    | BackendSeen
    | CacheLost
    | ChainForgotten
    | ReplicaLost
    | Override
    | MirrorState
    | SessionsState
    | HistoryState
    | LeaseResumed
    | StoreChange
)
