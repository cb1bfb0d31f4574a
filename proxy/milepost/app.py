"""Build every part once, wire them together and serve."""

import asyncio
import time
from collections.abc import AsyncIterator, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

import structlog

from milepost.admin.metrics import Metrics
from milepost.config import Settings
from milepost.engines.backend import Backend
from milepost.engines.link import Link, open_sessions
from milepost.gateway.fleet import Fleet
from milepost.gateway.forwarding import Forwarder
from milepost.gateway.listening import listening
from milepost.gateway.monitor import Monitor
from milepost.gateway.relay import Relay
from milepost.gateway.waiting import WaitingRoom
from milepost.identify import Identifier
from milepost.state.interface import State
from milepost.state.ledger import Ledger
from milepost.state.local import LocalState

log = structlog.get_logger()

WORKERS = 4


@dataclass(frozen=True, slots=True)
class Proxy:
    url: str
    fleet: Fleet
    state: State
    monitor: Monitor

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
        state = LocalState(Ledger(settings.max_chains * len(backends)), clock)
        room = WaitingRoom(settings, state, clock)
        state.watch(room.stir)
        monitor = Monitor(settings, fleet, state, changed=lambda: room.stir(everyone=True))
        forwarder = Forwarder(settings, fleet, state, room, monitor, Relay(clock, state.note_response), metrics, clock)

        door = listening(settings, fleet, state, room, monitor.probed, forwarder, metrics, executor, clock)
        url = await stack.enter_async_context(door)
        log.info(
            "serving",
            url=url,
            backends=list(fleet.backends),
            strategy=settings.strategy,
            steer=settings.steer,
            tokenizer=settings.tokenizer,
        )
        for backend in backends:
            await stack.enter_async_context(_background(monitor.watch(backend)))
        yield Proxy(url, fleet, state, monitor)


@asynccontextmanager
async def _background(work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])
