"""Keep the catalogue's file in step with the store."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Container
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace

from milepost.state.catalogue_file import CatalogueFile
from milepost.state.snapshot import holdings
from milepost.state.wire import StateFolder
from milepost.store.backend import StoreBackend
from milepost.store.catalogue import Catalogue
from milepost.store.plan import Progress
from milepost.store.store import Store

INTERVAL = 0.25  # seconds of saves that a crash can lose
BOOT_SLACK = 10.0  # seconds


@asynccontextmanager
async def kept(store: Store, file: CatalogueFile, in_use: Callable[[], Container[str]]) -> AsyncIterator[None]:
    """Fills an empty store from the file, and writes it back as it changes and at the end."""
    loop = asyncio.get_running_loop()
    thread = ThreadPoolExecutor(1, thread_name_prefix="catalogue")  # one, so that writes keep their order
    if found := await loop.run_in_executor(thread, file.open):
        store.catalogue.take_in(found.holdings.groups, found.holdings.files, found.holdings.tombstones)
        if found.booted is not None and abs(found.booted - _booted()) > BOOT_SLACK:
            # The machine went down under Milepost, so a file may not have reached the disk. Only a hash would show it.
            store.catalogue.drop(file.name for file in found.holdings.files if not file.hash)
        store.catalogue.spent |= found.spent
        store.backends |= {name: StoreBackend(capabilities) for name, capabilities in found.backends.items()}
    written = store.catalogue.revision

    async def write(last: bool = False) -> None:
        nonlocal written
        if store.catalogue.revision != written or (last and store.catalogue.files):
            written = store.catalogue.revision
            contents = replace(_after_a_crash(store, in_use()), booted=None if last else _booted())
            await loop.run_in_executor(thread, file.write, contents)

    async def follow() -> None:
        while True:
            await asyncio.sleep(INTERVAL)
            await asyncio.shield(write())

    following = asyncio.create_task(follow())
    try:
        yield
    finally:
        following.cancel()
        await write(last=True)
        await loop.run_in_executor(thread, file.close)
        thread.shutdown(wait=False)


def _booted() -> float:
    return time.time() - time.monotonic()


def _after_a_crash(store: Store, in_use: Container[str]) -> StateFolder:
    """Copy the catalogue as a crash would leave it, with whatever is being written spoilt. Safe to hand to a thread."""
    live = store.catalogue
    copy = Catalogue(dict(live.groups), dict(live.files), dict(live.tombstones), dict(live.plans))
    for ticket, plan in live.plans.items():
        copy.settle(ticket, Progress.unknown(plan))
    backends = {name: backend.capabilities for name, backend in store.backends.items() if name in in_use}
    return StateFolder(holdings(copy), backends, dict(live.spent))
