"""Open and close the store's RAM and disk tiers with the proxy, and keep them within their budgets."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import psutil
import structlog

from milepost.core.protocols import StepFailed
from milepost.store.file_format import FileFormat
from milepost.store.io.idle import remove_tiers
from milepost.store.io.keepers import CHECKED_BY_PIECES, TieredFiles
from milepost.store.io.pressure import spare_memory
from milepost.store.io.tiers import TieredFolder
from milepost.store.limits import MAX_RAM_BYTES
from milepost.store.store import CheckpointStore

log = structlog.get_logger()

BUDGET_INTERVAL = 1.0  # seconds
FLUSH_TIMEOUT = 20.0


@asynccontextmanager
async def open_tiers(
    store: CheckpointStore, ram: Path, disk: Path, file_format: FileFormat
) -> AsyncIterator[TieredFiles]:
    """Open the tiers of a store whose catalogue has been read. Leaving writes to disk whatever is only in RAM."""
    tiers = TieredFolder(ram, disk, file_format, MAX_RAM_BYTES)
    with suppress(StepFailed):  # saves then fail, and the store says so
        await tiers.open()
        await _drop_unlisted(tiers, store)
    await _apply_budgets(tiers, store)
    if latest := max(store.catalogue.files.values(), key=lambda file: file.entry.used, default=None):
        tiers.prefetch(latest.name)  # while the model loads
    keeping = asyncio.create_task(_keep_to_budgets(tiers, store))
    try:
        yield TieredFiles(tiers)
    finally:
        keeping.cancel()
        try:
            await asyncio.wait_for(tiers.flush(), FLUSH_TIMEOUT)
        except (StepFailed, TimeoutError) as error:
            log.warning("the latest turns did not reach the disk", cause=str(error) or "it is too slow")
        with suppress(StepFailed):
            await tiers.close()


async def give_up_tiers(store: CheckpointStore, disk: Path) -> None:
    """Drop what an earlier run kept in the tiers. Left on disk, it would be outside the budget, and never forgotten."""
    if in_pieces := [name for name, file in store.catalogue.files.items() if file.hash == CHECKED_BY_PIECES]:
        log.warning(
            "the engine keeps its own prompt cache now, so what was saved in tiers is dropped", n=len(in_pieces)
        )
        store.catalogue.drop(in_pieces)
    await asyncio.to_thread(remove_tiers, disk)


async def _drop_unlisted(tiers: TieredFolder, store: CheckpointStore) -> None:
    """Delete what no catalogue entry leads to. Without groups the catalogue may be another release's, and unread."""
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
