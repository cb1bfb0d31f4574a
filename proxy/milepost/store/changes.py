"""The changes to the ledger that concern only the store. See `milepost.state.changes`."""

from milepost.core.plan import Plan
from milepost.core.retention import Pressure
from milepost.core.slot_files import Capabilities, CompatGroup, SlotFile, Tombstone
from milepost.core.value import value
from milepost.store.backend import StoreBackend
from milepost.store.limits import Spent


@value()
class FilesProbed:
    """A backend's slot files have been tested."""

    backend: str
    capabilities: Capabilities
    group: CompatGroup | None = None
    # Another group that has proved to be the same, and whose files and engines `group` takes.
    absorbs: str | None = None


@value()
class FilesJudged:
    """Of the files without a hash, some must have reached their disk, and some may never."""

    synced: tuple[str, ...] = ()
    lost: tuple[str, ...] = ()


@value()
class PressureReported:
    """Memory or disk is short: for what one backend can restore, or for every saved file."""

    pressure: Pressure
    backend: str | None = None


@value()
class FilesFrozen:
    """Replicas have been out of touch, so some may run plans that the others have not heard of."""

    quiet_until: float = 0.0  # no file is touched before this


@value()
class CatalogueContents:
    """Files that a replica knows of, as from before Redis lost its state.

    Those whose names are free are taken in.
    """

    groups: tuple[CompatGroup, ...]
    files: tuple[SlotFile, ...]
    tombstones: tuple[Tombstone, ...]


@value()
class StoreState:
    """The store's part of a snapshot."""

    contents: CatalogueContents
    plans: dict[int, Plan]
    backends: dict[str, StoreBackend]
    quiet_until: float
    spent: dict[str, Spent]


StoreChange = (
    FilesProbed | FilesJudged | PressureReported | FilesFrozen | CatalogueContents | StoreState
)
