"""Keep the catalogue's file in step with the store."""

import asyncio
from collections.abc import AsyncIterator, Callable, Container
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path

from milepost.state.catalogue_file import CatalogueFile
from milepost.steering.format import settled_copy
from milepost.steering.stance import Stance
from milepost.steering.store import Store

INTERVAL = 0.25  # seconds of saves that a crash can lose


@asynccontextmanager
async def kept(store: Store, folder: Path, in_use: Callable[[], Container[str]]) -> AsyncIterator[None]:
    """Fills an empty store from the folder, and writes it back as it changes and at the end."""
    file, loop = CatalogueFile(folder), asyncio.get_running_loop()
    thread = ThreadPoolExecutor(1, thread_name_prefix="catalogue")  # one, so that writes keep their order
    store.catalogue, findings = await loop.run_in_executor(thread, file.open)
    store.stances |= {name: Stance(finding) for name, finding in findings.items()}
    written = store.catalogue.revision

    async def write() -> None:
        nonlocal written
        if store.catalogue.revision != written:
            written = store.catalogue.revision
            found = {name: stance.finding for name, stance in store.stances.items() if name in in_use()}
            await loop.run_in_executor(thread, file.write, settled_copy(store.catalogue), found)

    async def follow() -> None:
        while True:
            await asyncio.sleep(INTERVAL)
            await asyncio.shield(write())

    following = asyncio.create_task(follow())
    try:
        yield
    finally:
        following.cancel()
        await write()
        await loop.run_in_executor(thread, file.close)
        thread.shutdown(wait=False)
