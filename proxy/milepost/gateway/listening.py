"""Open the port, and close it again."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor
from contextlib import asynccontextmanager

from aiohttp import web
from yarl import URL

from milepost.config import Settings
from milepost.engines.link import LONGEST_HEADER
from milepost.gateway.fleet import Fleet
from milepost.gateway.forwarding import Forwarder
from milepost.gateway.handler import Gateway
from milepost.gateway.own_routes import OwnRoutes
from milepost.gateway.traffic import Traffic
from milepost.gateway.waiting import WaitingRoom
from milepost.metrics import Metrics
from milepost.state.interface import State

BACKLOG = 2048
KEEPALIVE = 3630.0  # above the idle time of any balancer in front
SHUTDOWN_GRACE = 1.0  # for last writes, after the drain; aiohttp may wait this long twice


@asynccontextmanager
async def listening(
    settings: Settings,
    fleet: Fleet,
    state: State,
    room: WaitingRoom,
    probed: asyncio.Event,
    forwarder: Forwarder,
    metrics: Metrics,
    executor: Executor,
    clock: Callable[[], float],
) -> AsyncIterator[str]:
    """Gives the URL. Raises OSError if the port cannot be bound. Leaving drains the requests in progress."""
    traffic = Traffic(settings, metrics, clock)
    own = OwnRoutes(fleet, state, room, traffic, metrics)
    gateway = Gateway(settings, fleet, probed, own, traffic, forwarder, metrics, executor, clock)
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
    watching = asyncio.create_task(traffic.watch())
    try:
        await web.TCPSite(runner, settings.host, settings.port, backlog=BACKLOG).start()
        yield str(URL.build(scheme="http", host=settings.host, port=runner.addresses[0][1]))
        await traffic.drain()  # the port stays open meanwhile, so that a balancer can see why
    finally:
        watching.cancel()
        await runner.cleanup()
