"""Build every part once, wire them together and serve."""

import asyncio
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import structlog

from milepost.config import Settings
from milepost.engines.backend import Backend
from milepost.engines.link import Link, open_sessions
from milepost.gateway.fleet import Fleet
from milepost.gateway.forwarding import Forwarder
from milepost.gateway.listening import listening
from milepost.gateway.monitor import Monitor
from milepost.gateway.preparing import Preparer
from milepost.gateway.relay import Relay
from milepost.gateway.steward import Steward
from milepost.gateway.suggesting import suggest_store
from milepost.gateway.waiting import WaitingRoom
from milepost.identify import Identifier
from milepost.metrics import Metrics
from milepost.state.interface import State
from milepost.state.keeping import kept
from milepost.state.ledger import Ledger
from milepost.state.local import LocalState
from milepost.steering.rules import Rules
from milepost.steering.store import Store

log = structlog.get_logger()

WORKERS = 4


@dataclass(frozen=True, slots=True)
class Proxy:
    url: str
    fleet: Fleet
    state: State
    monitor: Monitor
    steward: Steward | None  # with --steer store

    async def ready(self) -> None:
        """Wait until every backend has been probed once."""
        await self.monitor.probed.wait()


@asynccontextmanager
async def serving(settings: Settings) -> AsyncIterator[Proxy]:
    """Raises OSError if the port cannot be bound."""
    clock = time.time
    async with AsyncExitStack() as stack:
        executor = ThreadPoolExecutor(WORKERS, thread_name_prefix="milepost")
        stack.callback(executor.shutdown, wait=False, cancel_futures=True)
        sessions = await stack.enter_async_context(open_sessions(settings.connect_timeout, settings.idle_timeout))
        backends = [Backend(each, Link(each, sessions)) for each in settings.backends]
        fleet = Fleet(backends, lambda model, routes: Identifier(settings.tokenizer, model, routes, executor))
        stack.callback(fleet.close)

        metrics = Metrics()
        store = Store(_rules(settings)) if settings.steer == "store" else None
        if store and settings.state_dir:
            await stack.enter_async_context(kept(store, settings.state_dir, fleet.backends))
        state = LocalState(Ledger(settings.max_chains * len(backends), store), clock)
        room = WaitingRoom(settings, state, clock)
        state.watch(room.stir)
        preparer = Preparer(settings.checkpoint_dir, executor, metrics)
        steward = Steward(fleet, state, store, preparer, clock) if store else None

        def health_changed() -> None:
            room.stir(everyone=True)
            if steward:
                steward.stir()

        monitor = Monitor(settings, fleet, state, changed=health_changed)
        relay = Relay(clock, state.note_response)
        forwarder = Forwarder(settings, fleet, state, room, monitor, preparer, relay, metrics, clock)
        tasks = await stack.enter_async_context(_background())
        if steward:
            state.watch(steward.stir)
            stack.push_async_callback(steward.retire)

        # Last in, so that everything else keeps running while it drains.
        door = listening(settings, fleet, state, room, monitor.probed, forwarder, metrics, executor, clock)
        url = await stack.enter_async_context(door)
        _announce(url, settings)
        work = [monitor.watch(backend) for backend in backends]
        work += [steward.try_backends(), steward.keep_house()] if steward else []
        work += [suggest_store(fleet, monitor.probed)] if settings.steer == "hints" else []
        tasks += map(asyncio.create_task, work)
        yield Proxy(url, fleet, state, monitor, steward)


def _rules(settings: Settings) -> Rules:
    return Rules(
        settings.prompt_cache_policy,
        settings.prompt_cache,
        settings.prompt_cache_every,
        settings.prompt_cache_tail,
        settings.prompt_cache_entries,
        settings.prompt_cache_budget,
        settings.prompt_cache_writes,
        mounted=settings.checkpoint_dir is not None,
    )


def _announce(url: str, settings: Settings) -> None:
    shown = ["strategy", "steer", "tokenizer"]
    if settings.steer == "store":
        shown += ["prompt_cache_policy", "prompt_cache", "prompt_cache_entries", "prompt_cache_budget"]
    names = [backend.name for backend in settings.backends]
    log.info("serving", url=url, backends=names, **{name: getattr(settings, name) for name in shown})


@asynccontextmanager
async def _background() -> AsyncIterator[list[asyncio.Task[None]]]:
    tasks: list[asyncio.Task[None]] = []
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
