"""See that the files of a deleted conversation really go.

A purge is a plan, and a plan needs a backend that is up. But a conversation that its owner has
deleted must leave the disk while a model is loading too, or while a router has none loaded.
"""

import asyncio
from collections.abc import Container
from concurrent.futures import Executor
from contextlib import suppress

from milepost.config import Settings
from milepost.core.protocols import StepFailed
from milepost.core.slot_files import Capabilities
from milepost.store.io.folder import MountedFolder
from milepost.store.io.keepers import Keeper, WholeFiles
from milepost.store.io.manifests import is_marker
from milepost.store.store import CheckpointStore
from milepost.store.upkeep.steering import Steering
from milepost.store.upkeep.turns import GATE_POLL


async def wait_for_saves(store: CheckpointStore | None, chains: Container[int]) -> None:
    """Wait while any of these chains is being saved, since its file would outlive a deletion."""
    while store is not None:
        drafts = store.catalogue.being_written
        if not any(draft.entry.prompt.chain in chains for draft in drafts):
            return
        await asyncio.sleep(GATE_POLL)


async def unlink_dropped(steering: Steering, settings: Settings, executor: Executor) -> None:
    """Delete the dropped files in the mounted folder. Their tombstones go with the next plan."""
    store = steering.state.ledger.store
    if store is None or settings.checkpoint_dir is None:
        return
    if settings.redis:  # another replica may be about to save under one of the names
        return
    keeper = _keeper(steering, MountedFolder(settings.checkpoint_dir, executor, lambda *_: None))
    for name in list(store.catalogue.tombstones):
        is_in_use = name not in store.catalogue.tombstones or name in store.catalogue.being_restored
        if not is_in_use and not is_marker(name):
            with suppress(StepFailed):  # that plan tries again, and reports it
                await keeper.unlink(name)


def _keeper(steering: Steering, folder: MountedFolder) -> Keeper:
    whole = WholeFiles(Capabilities(), folder)
    if steering.folder_tiers:
        return steering.folder_tiers.keeper(whole)
    return steering.tiered or whole
