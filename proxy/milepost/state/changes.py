"""Every change to the ledger, as a plain value that replicas can share."""

from milepost.cache.contents import Contents
from milepost.cache.entries import Pressure
from milepost.core.compat import Capabilities, CompatGroup
from milepost.core.value import value
from milepost.insight.causes import Served
from milepost.insight.tally import Record, Tally
from milepost.rate import Rate
from milepost.routing.threads import Thread
from milepost.state.claims import Claim, Report
from milepost.state.orders import Order
from milepost.store.backend import StoreBackend
from milepost.store.files import SlotFile, Tombstone
from milepost.store.plan import Plan, Progress
from milepost.store.store import Lease
from milepost.store.writes import Spent


@value()
class Begun:
    claim: Claim


@value()
class Prepared:
    """A claim's plan has ended."""

    backend: str
    ticket: int
    progress: Progress


@value()
class Ended:
    ticket: int
    report: Report


@value()
class Noted:
    """A backend has given a tenant an id that later requests can name: a stored response's, or a completion's."""

    response_id: str
    backend: str
    tenant: str | None = None  # version 1 does not say


@value()
class Sighted:
    """A backend that is not the one last sighted has lost its cache. So many replicas may report one restart."""

    backend: str
    identity: str  # its engine, model and process; empty while nothing listens
    slotted: bool = False


@value()
class Cleared:
    """A backend has lost its cache."""

    backend: str


@value()
class Probed:
    """A backend's slot files have been tested."""

    backend: str
    capabilities: Capabilities
    group: CompatGroup | None = None


@value()
class Relieved:
    """Memory pressure: on what one backend can restore, or on every saved file."""

    pressure: Pressure
    backend: str | None = None


@value()
class Forgotten:
    chain: int


@value()
class Gone:
    """A replica's lease has run out, and its claims with it."""

    replica: int


@value()
class Doubted:
    """Replicas have been out of touch, so some may be running plans that the others have not heard of."""

    quiet_until: float = 0.0  # no file is touched before this


@value()
class Salvaged:
    """Files that a replica knows of from before Redis lost its state. Those whose names are free are taken in."""

    groups: tuple[CompatGroup, ...]
    files: tuple[SlotFile, ...]
    tombstones: tuple[Tombstone, ...]


# The rest make up a snapshot, with `Sighted`, `Noted` and `Order`.


@value()
class Adopted:
    backend: str
    contents: Contents
    prefill: Rate
    replies: Rate


@value()
class Remembered:
    threads: tuple[tuple[int, Thread], ...]
    labels: tuple[tuple[int, int], ...] = ()


@value()
class Catalogued:
    holdings: Salvaged
    plans: dict[int, Plan]
    backends: dict[str, StoreBackend]
    leases: dict[int, Lease]
    quiet_until: float
    spent: dict[str, Spent]


@value()
class Recalled:
    """Part of the history."""

    turns: tuple[Served, ...] = ()
    records: tuple[Record, ...] = ()
    tally: Tally | None = None
    cleared: tuple[tuple[str, float], ...] = ()


@value()
class Resumed:
    """A claim that is already under way. Its plan is not begun again."""

    claim: Claim


Change = (
    Begun
    | Prepared
    | Ended
    | Noted
    | Sighted
    | Cleared
    | Probed
    | Relieved
    | Forgotten
    | Gone
    | Doubted
    | Salvaged
    | Order
    | Adopted
    | Remembered
    | Catalogued
    | Recalled
    | Resumed
)
