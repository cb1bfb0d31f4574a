"""Give the store those files of its own that its catalogue has lost track of, for it to count and delete."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING

from milepost.cli.slot_claims import SlotClaim, group_of

if TYPE_CHECKING:
    from milepost.gateway.context import Context


async def record_claim(claim: SlotClaim | None, context: "Context") -> dict[str, int]:
    """Bring a claim up to date with the catalogue, and return the sizes of the files that it covers."""
    if claim:
        with suppress(OSError):  # the store reports a folder that cannot be written
            return await asyncio.to_thread(claim.extend, _listed(context))
    return {}


async def drop_orphans(claim: SlotClaim | None, context: "Context") -> None:
    """Have the claimed files deleted that the catalogue does not list. Only the store knows which it is writing."""
    from milepost.core.slot_files import Tombstone  # the engine's start should not wait for the store to load
    from milepost.store.changes import CatalogueContents
    from milepost.store.jobs import Job

    listed_before = _listed(context)
    claimed = await record_claim(claim, context)
    orphans = sorted(claimed.keys() - listed_before - _listed(context))
    if orphans and context.maintenance:
        dropped = tuple(Tombstone(name, group_of(name), claimed[name]) for name in orphans)
        context.state.record(CatalogueContents((), (), dropped))
        for backend in context.fleet.serving(None):
            context.maintenance.soon(backend, Job.PURGE)


def _listed(context: "Context") -> set[str]:
    if (store := context.state.ledger.store) is None:
        return set()
    return store.catalogue.names | {group.marker for group in store.catalogue.groups.values()}
