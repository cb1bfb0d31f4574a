"""The changes that concern the checkpoint store alone."""

from collections.abc import Callable
from copy import deepcopy

from milepost.core.slot_mirror import SlotMirror
from milepost.state.changes import Catalogued, Change, Doubted, Probed, Relieved, Salvaged
from milepost.store.store import Store


def apply_to_store(store: Store, change: Change, mirror_of: Callable[[str], SlotMirror], now: float) -> int:
    """Returns how many conversations it dropped."""
    match change:
        case Probed(name, capabilities, group):
            store.probed(name, capabilities, group, mirror_of(name))
        case Relieved(pressure, None):
            return store.catalogue.relieve(pressure, now)
        case Relieved(pressure, str(name)) if (backend := store.backends.get(name)) and backend.capabilities.group:
            return store.catalogue.relieve(pressure, now, backend.capabilities.group)
        case Doubted(quiet_until):
            store.quiet_until = max(store.quiet_until, quiet_until)
        case Salvaged(groups, files, tombstones):
            store.catalogue.take_in(groups, files, tombstones)
        case Catalogued(holdings=holdings):
            store.catalogue.take_in(holdings.groups, holdings.files, holdings.tombstones)
            store.catalogue.plans |= change.plans
            store.catalogue.spent |= change.spent
            store.backends |= deepcopy(change.backends)
            store.leases |= change.leases
            store.quiet_until = change.quiet_until
    return 0
