"""Hand the store its *orphans*, for it to count and delete.

Those are files of its own that its catalogue has lost track of. The run's claim still covers them.
"""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING

from milepost.cli.slot_claims import SlotClaim, group_of

if TYPE_CHECKING:
    from milepost.gateway.context import Context


async def record_claim(claim: SlotClaim | None, context: "Context") -> dict[str, int]:
    """Bring a claim up to date with the catalogue. Return the sizes of the files that it covers."""
    if claim:
        with suppress(OSError):  # the store reports a folder that cannot be written
            return await asyncio.to_thread(claim.extend, _listed_names(context))
    return {}


async def drop_orphans(claim: SlotClaim | None, context: "Context") -> None:
    """Have the store delete the claimed files that its catalogue does not list.

    The store must do it, since only it knows which files it is writing.
    """
    # The engine's start should not wait for the store to load.
    from milepost.core.slot_files import Tombstone
    from milepost.store.changes import CatalogueContents
    from milepost.store.jobs import Job

    listed_before = _listed_names(context)
    sizes = await record_claim(claim, context)
    listed_after = _listed_names(context)  # the catalogue may have changed meanwhile
    orphans = sorted(sizes.keys() - listed_before - listed_after)
    if orphans and context.maintenance:
        dropped = tuple(Tombstone(name, group_of(name), sizes[name]) for name in orphans)
        context.state.record(CatalogueContents((), (), dropped))
        for backend in context.fleet.serving(None):
            context.maintenance.soon(backend, Job.PURGE)


def _listed_names(context: "Context") -> set[str]:
    """Return the names of the files that the catalogue knows, with its compat groups' markers."""
    store = context.state.ledger.store
    if store is None:
        return set()
    return store.catalogue.names | {group.marker for group in store.catalogue.groups.values()}
