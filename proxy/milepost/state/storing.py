"""The changes that concern the checkpoint store alone."""

from collections.abc import Callable
from copy import deepcopy

from milepost.state.changes import Catalogued, Change, Doubted, Prepared, Relieved, Salvaged, Started, Tried
from milepost.steering.slotted import Slotted
from milepost.steering.store import Store


def apply_to_store(store: Store, change: Change, mirror_of: Callable[[str], Slotted], now: float) -> int:
    """Returns how many conversations it dropped."""
    match change:
        case Started(ticket):
            store.started(ticket, mirror_of)
        case Prepared(backend, ticket, progress):
            store.prepared(ticket, progress, mirror_of(backend), now)
        case Tried(backend, finding, vault):
            store.found(backend, finding, vault, mirror_of(backend))
        case Relieved(pressure, None):
            return store.catalogue.relieve(pressure, now)
        case Relieved(pressure, str(backend)) if (stance := store.stances.get(backend)) and stance.finding.vault:
            return store.catalogue.relieve(pressure, now, stance.finding.vault)
        case Doubted(quiet_until):
            store.doubt(mirror_of, quiet_until)
        case Salvaged(vaults, files, junk):
            store.catalogue.take_in(vaults, files, junk)
        case Catalogued(holdings=holdings):
            store.catalogue.take_in(holdings.vaults, holdings.files, holdings.junk)
            store.catalogue.plans |= change.plans
            store.stances |= deepcopy(change.stances)
            store.visits |= change.visits
            store.need, store.quiet_until = change.need, change.quiet_until
    return 0
