"""Every change to the ledger, as a plain value that replicas can share."""

from milepost.cache.contents import Contents
from milepost.cache.entries import Pressure
from milepost.insight.causes import Served
from milepost.insight.tally import Record, Tally
from milepost.rate import Rate
from milepost.routing.threads import Thread
from milepost.state.claims import Claim, Report
from milepost.state.orders import Order
from milepost.steering.saved import Junk, Saved
from milepost.steering.stance import Finding, Stance
from milepost.steering.steps import Plan, Progress
from milepost.steering.store import Visit
from milepost.steering.vault import Vault
from milepost.value import value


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
class Started:
    """The engine has taken up a claim's request, so the next may start."""

    ticket: int


@value()
class Ended:
    ticket: int
    report: Report


@value()
class Noted:
    """A backend has stored a response."""

    response_id: str
    backend: str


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
class Tried:
    backend: str
    finding: Finding
    vault: Vault | None = None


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
    """Requests were sent while replicas could not hear each other, so slots may hold more than the mirrors say."""

    quiet_until: float = 0.0  # no file is touched before this, when plans that nobody recorded may be running


@value()
class Salvaged:
    """Files that a replica knows of from before Redis lost its state. Those whose names are free are taken in."""

    vaults: tuple[Vault, ...]
    files: tuple[Saved, ...]
    junk: tuple[Junk, ...]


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
    stances: dict[str, Stance]
    visits: dict[int, Visit]
    need: float
    quiet_until: float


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
    | Started
    | Ended
    | Noted
    | Sighted
    | Cleared
    | Tried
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
