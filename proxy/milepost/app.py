"""Build every part once, wire them together and serve."""

import asyncio
import time
from collections.abc import AsyncIterator, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

import structlog
from aiohttp import web
from yarl import URL

from milepost.admin.metrics import Metrics
from milepost.config import Settings
from milepost.engines.backend import Backend
from milepost.engines.link import LONGEST_HEADER, Link, open_sessions
from milepost.gateway.fleet import Fleet
from milepost.gateway.forwarding import Forwarder
from milepost.gateway.handler import Gateway
from milepost.gateway.monitor import Monitor
from milepost.gateway.own_routes import OwnRoutes
from milepost.gateway.relay import Relay
from milepost.gateway.waiting import WaitingRoom
from milepost.identify import Identifier
from milepost.routing.choice import STRATEGIES
from milepost.state.interface import State
from milepost.state.ledger import Ledger
from milepost.state.local import LocalState

log = structlog.get_logger()

WORKERS = 4
BACKLOG = 2048
KEEPALIVE = 3630.0  # above the idle time of any balancer in front
SHUTDOWN_GRACE = 5.0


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
        room = WaitingRoom(state, STRATEGIES[settings.strategy], settings.queue_timeout, clock)
        state.watch(room.stir)
        monitor = Monitor(settings, fleet, state, changed=lambda: room.stir(everyone=True))
        forwarder = Forwarder(settings, fleet, state, room, monitor, Relay(clock, state.note_response), metrics, clock)
        own = OwnRoutes(fleet, state, room, metrics)
        gateway = Gateway(settings, fleet, monitor.probed, own, forwarder, metrics, executor, clock)

        url = await stack.enter_async_context(_listening(gateway, settings))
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
async def _listening(gateway: Gateway, settings: Settings) -> AsyncIterator[str]:
    server = web.Server(
        gateway.handle,
        handler_cancellation=True,  # a client that leaves takes its upstream request with it
        access_log=None,
        auto_decompress=False,
        keepalive_timeout=KEEPALIVE,
        max_line_size=LONGEST_HEADER,
        max_field_size=LONGEST_HEADER,
    )
    runner = web.ServerRunner(server, shutdown_timeout=SHUTDOWN_GRACE)
    await runner.setup()
    try:
        await web.TCPSite(runner, settings.host, settings.port, backlog=BACKLOG).start()
        yield str(URL.build(scheme="http", host=settings.host, port=runner.addresses[0][1]))
    finally:
        await runner.cleanup()


@asynccontextmanager
async def _background(work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])
