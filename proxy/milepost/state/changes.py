"""Every change to the ledger, as a plain value that replicas can share."""

from milepost.core.backend_state import Rate
from milepost.core.plan import Progress
from milepost.core.protocols import MirrorSnapshot
from milepost.core.request import Lease, Usage
from milepost.core.value import value
from milepost.insight.causes import Served
from milepost.insight.conversations import Conversation
from milepost.insight.history import Record, Tally
from milepost.scheduler.sessions import Session
from milepost.state.overrides import Override
from milepost.state.usage import UsageRow
from milepost.store.changes import StoreChange


@value()
class LeaseBegun:
    """A request, or one of the store's jobs, has been given a place on a backend."""

    lease: Lease


@value()
class PlanEnded:
    """A lease's plan has ended, whether or not all its steps worked."""

    ticket: int
    progress: Progress


@value()
class LeaseEnded:
    """A lease has ended, so its place is free."""

    ticket: int
    usage: Usage


@value()
class SessionHeld:
    """A session waits for admission, and so gives up its room to the others."""

    key: int  # the hash of its last message


@value()
class ResponseStored:
    """A backend has given a tenant the id of a response or completion, which requests may name."""

    response_id: str
    backend: str
    tenant: str | None = None  # version 1 of the stored format does not say
    user: str = ""

    @property
    def owner(self) -> tuple[str | None, str]:
        """Return the tenant and the user who alone may name it."""
        return self.tenant, self.user


@value()
class UsageCounted:
    """Some users' totals have grown. A snapshot has all the rows in these."""

    rows: tuple[UsageRow, ...]


@value()
class BackendSeen:
    """A replica has probed a backend.

    Its cache is gone only if its identity is new, so many replicas may report one restart.
    """

    backend: str
    identity: str  # its engine, model and process; empty while nothing listens
    slotted: bool = False  # it has slots that the store could save


@value()
class CacheLost:
    """A backend has lost its cache."""

    backend: str


@value()
class ChainForgotten:
    """An operator has deleted a conversation, with all its branches and files."""

    chain: int


@value()
class ReplicaLost:
    """A replica has not been heard in time, so its leases end."""

    replica: int


# The rest make up a snapshot, with `BackendSeen`, `ResponseStored`, `Override` and `StoreState`.


@value()
class MirrorState:
    """Part of one backend's mirror, with that backend's measured speeds."""

    backend: str
    snapshot: MirrorSnapshot
    prefill: Rate
    outputs: Rate


@value()
class SessionsState:
    """Part of the sessions."""

    sessions: tuple[tuple[int, Session], ...]  # each after its key
    labels: tuple[tuple[int, int], ...] = ()  # each before its session's key


@value()
class HistoryState:
    """Part of the history."""

    turns: tuple[Served, ...] = ()
    records: tuple[Record, ...] = ()
    tally: Tally | None = None
    cleared: tuple[tuple[str, float], ...] = ()  # backends, with when each last lost its cache
    conversations: tuple[Conversation, ...] = ()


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
    | UsageCounted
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
