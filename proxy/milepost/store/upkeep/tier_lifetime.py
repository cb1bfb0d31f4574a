"""Open and close the store's tiers with the proxy, and keep them within their budgets."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

import psutil
import structlog

from milepost.core.protocols import StepFailed
from milepost.state.local import State
from milepost.store.file_format import FileFormat
from milepost.store.io import ram_dir
from milepost.store.io.folder_tiers import FolderTiers
from milepost.store.io.keepers import TieredFiles
from milepost.store.io.pressure import spare_memory
from milepost.store.io.shared_folder import FOLDER, SharedFolder
from milepost.store.io.tiers import TieredFolder
from milepost.store.limits import MAX_RAM_BYTES
from milepost.store.store import CheckpointStore

log = structlog.get_logger()

BUDGET_INTERVAL = 1.0  # seconds
SWEEP_INTERVALS = 60  # between looks at a folder whose catalogue does not change
FLUSH_TIMEOUT = 20.0


@asynccontextmanager
async def open_tiers(
    store: CheckpointStore,
    ram: Path,
    disk: Path,
    file_format: FileFormat,
    whole_folder: Path | None = None,
) -> AsyncIterator[TieredFiles]:
    """Open the tiers of a store whose catalogue has been read. Leaving writes them to disk."""
    tiers = TieredFolder(ram, disk, file_format, MAX_RAM_BYTES, whole_folder=whole_folder)
    tiers.spare_recorded(lambda name: name in store.catalogue.recorded)
    with suppress(StepFailed):  # saves then fail, and the store says so
        await tiers.open()
        await _drop_unlisted(tiers, store)
    await _apply_budgets(tiers, store)
    _prefetch_latest(tiers, store)
    keeping = asyncio.create_task(_keep_to_budgets(tiers, store))
    try:
        yield TieredFiles(tiers)
    finally:
        keeping.cancel()
        await _close(tiers)


@asynccontextmanager
async def open_given_tiers(
    store: CheckpointStore, ram: Path, folder: Path, file_format: FileFormat
) -> AsyncIterator[TieredFiles]:
    """Open the tiers in the folders of `--ram-dir` and `--checkpoint-dir`. Raises ConfigError.

    The disk has the same layout as without `--ram-dir`, so conversations carry over both ways.
    """
    with await asyncio.to_thread(ram_dir.take_over, ram, folder / FOLDER):
        store.limits = replace(store.limits, owns_memory=True)
        async with open_tiers(store, ram, folder / FOLDER, file_format, folder) as tiered:
            yield tiered


@asynccontextmanager
async def open_folder_tiers(
    state: State,
    shared: SharedFolder,
    file_format: FileFormat,
    *,
    has_replicas: bool,
    is_own_engine: bool,
) -> AsyncIterator[FolderTiers]:
    """Open the disk tier in the engines' own folder. Leaving splits the temporary files."""
    store = state.ledger.store
    assert store is not None
    folder = FolderTiers(store, shared, file_format, has_replicas=has_replicas)
    await folder.tiers.open()
    store.has_tiers = True

    async def keep_folder() -> None:
        followed = None
        for interval in count():
            store.replicas = max(state.replicas, 1)
            await folder.apply_budgets()
            is_sweep = interval % SWEEP_INTERVALS == 0
            if followed != store.catalogue.revision or folder.unlisted or is_sweep:
                followed = store.catalogue.revision
                with suppress(StepFailed):  # saves then fail too, and the store says so
                    await folder.follow_catalogue()
            if is_own_engine and interval == 0:
                _prefetch_latest(folder.tiers, store)
            await asyncio.sleep(BUDGET_INTERVAL)

    keeping = asyncio.create_task(keep_folder())
    try:
        yield folder
    finally:
        keeping.cancel()
        await _close(folder.tiers)


def _prefetch_latest(tiers: TieredFolder, store: CheckpointStore) -> None:
    """Build the latest conversation's file while the model loads."""
    files = store.catalogue.files.values()
    if latest := max(files, key=lambda file: file.entry.used, default=None):
        tiers.prefetch(latest.name)


async def _close(tiers: TieredFolder) -> None:
    try:
        await asyncio.wait_for(tiers.flush(), FLUSH_TIMEOUT)
    except (StepFailed, TimeoutError) as error:
        log.warning("the latest turns did not reach the disk", cause=str(error) or "it is too slow")
    with suppress(StepFailed):
        await tiers.close()


async def _drop_unlisted(tiers: TieredFolder, store: CheckpointStore) -> None:
    """Delete the files that the catalogue does not list.

    A catalogue without groups deletes nothing: it may be another release's, and unread.
    """
    if store.catalogue.groups:
        for name in tiers.names - store.catalogue.names:
            await tiers.unlink(name)


async def _keep_to_budgets(tiers: TieredFolder, store: CheckpointStore) -> None:
    while True:
        await asyncio.sleep(BUDGET_INTERVAL)
        await _apply_budgets(tiers, store)


async def _apply_budgets(tiers: TieredFolder, store: CheckpointStore) -> None:
    """Follow the disk's budget, and give back the memory that the machine is short of."""
    tiers.limit_disk(store.limits.budget)
    memory = await asyncio.to_thread(psutil.virtual_memory)
    allowed = tiers.ram_bytes + spare_memory(memory.available, memory.total)
    tiers.ram_budget = max(min(allowed, MAX_RAM_BYTES), 0)
    if tiers.ram_bytes > tiers.ram_budget:
        with suppress(StepFailed):
            await tiers.shrink(tiers.ram_bytes - tiers.ram_budget)
