"""Open what outlasts a request: the ledger with its files or Redis, and the store's tiers."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from milepost.clock import now as clock
from milepost.config import Settings
from milepost.engines import ENGINES
from milepost.fleet.pools import Fleet
from milepost.metrics import Metrics
from milepost.state.history_files import history_kept
from milepost.state.ledger import Ledger
from milepost.state.local import State
from milepost.state.overrides_file import overrides_kept
from milepost.state.responses_file import responses_kept
from milepost.state.usage_file import usage_kept
from milepost.state.user_keys import refuse_to_open
from milepost.store.io.places import note_places
from milepost.store.io.shared_folder import SharedFolder
from milepost.store.limits import StoreLimits
from milepost.store.store import CheckpointStore
from milepost.store.upkeep.catalogue_file import CatalogueFile, catalogue_kept
from milepost.store.upkeep.steering import Steering

if TYPE_CHECKING:
    from milepost.store.file_format import FileFormat


@asynccontextmanager
async def open_state(
    settings: Settings, fleet: Fleet, *, own_folder: Path | None
) -> AsyncIterator[State]:
    """Open the ledger, with what was kept of it on disk and what Redis shares."""
    folder = settings.state_dir
    port = settings.port
    if own_folder:
        folder = own_folder
        port = 0  # its files are found again under any port
    async with AsyncExitStack() as stack:
        store = None
        if settings.steer == "store":
            store = CheckpointStore(store_limits(settings))
        if store and folder:
            file = CatalogueFile(folder, port, [backend.name for backend in settings.backends])
            await stack.enter_async_context(catalogue_kept(store, file, lambda: fleet.backends))
        ledger = Ledger(settings.max_chains * len(settings.backends), store)
        state = State(ledger, clock)
        # Keys and usage are the port's, whichever model is served on it.
        if settings.state_dir:
            usage = usage_kept(ledger.usage, settings.state_dir, settings.port, clock)
            await stack.enter_async_context(usage)
        if settings.redis:
            # Redis's client loads OpenTelemetry's SDK wherever that is installed.
            from milepost.state.redis.shared import shared

            state = await stack.enter_async_context(shared(settings.redis, settings, ledger, clock))
        elif folder:
            await stack.enter_async_context(history_kept(ledger, folder, port, settings, clock))
        if folder:
            await stack.enter_async_context(overrides_kept(state, folder, port, settings))
            await stack.enter_async_context(responses_kept(ledger, folder, port))
        if settings.state_dir:
            keys = overrides_kept(state, settings.state_dir, settings.port, settings, "keys")
            refuse_to_open(settings, await stack.enter_async_context(keys))
        yield state


@asynccontextmanager
async def open_steering(
    settings: Settings,
    state: State,
    metrics: Metrics,
    own_folder: Path | None,
    ram_folder: Path | None,
) -> AsyncIterator[Steering]:
    """Open the tiers that the store can have: RAM and disk, the disk alone, or none."""
    store = state.ledger.store
    folder = settings.checkpoint_dir
    if store is None or folder is None:
        yield Steering(state, metrics)
        return
    # This loads NumPy, so it is imported only where it is used.
    from milepost.store.upkeep.tier_lifetime import open_folder_tiers, open_given_tiers, open_tiers

    file_format = _file_format()
    if ram_folder:
        store.limits = replace(store.limits, owns_memory=True)
        async with open_tiers(store, ram_folder, folder, file_format) as tiered:
            yield Steering(state, metrics, tiered)
        return
    if settings.ram_dir:
        async with open_given_tiers(store, settings.ram_dir, folder, file_format) as tiered:
            yield Steering(state, metrics, tiered)
        return
    shared_folder = SharedFolder(folder)
    if folder == own_folder:  # the pieces lie where a run with a folder in RAM has them
        shared_folder = SharedFolder(folder, folder)
    async with open_folder_tiers(
        state,
        shared_folder,
        file_format,
        has_replicas=bool(settings.redis),
        is_own_engine=bool(own_folder),
    ) as folder_tiers:
        yield Steering(state, metrics, folder_tiers=folder_tiers)


def _file_format() -> "FileFormat":
    """Return the layout that the tiers can split. A backend's marker shows whether it has that."""
    for engine in ENGINES:
        with suppress(NotImplementedError):
            return engine.file_format()
    raise AssertionError("no engine has a file format")


def store_limits(settings: Settings) -> StoreLimits:
    """Return the limits that the settings put on the store."""
    return StoreLimits(
        policy=settings.prompt_cache_policy,
        capacity=settings.prompt_cache,
        every=settings.prompt_cache_every,
        tail=settings.prompt_cache_tail,
        entries=settings.prompt_cache_entries,
        budget=settings.prompt_cache_budget,
        writes=settings.prompt_cache_writes,
        mounted=settings.checkpoint_dir is not None,
    )


async def publish_places(settings: Settings, own_folder: Path | None, url: str) -> None:
    """Record beside the catalogue where `milepost cache` finds this Milepost and its files."""
    home = own_folder or settings.state_dir
    if home is None or settings.steer != "store":
        return
    port = settings.port
    if own_folder:
        port = 0
    folder = settings.checkpoint_dir
    await asyncio.to_thread(note_places, home, port, url, settings.tls_cert, folder)
