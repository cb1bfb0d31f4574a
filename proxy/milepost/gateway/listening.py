"""Open the port, and close it again."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from aiohttp import web
from yarl import URL

from milepost.config import Settings
from milepost.engines.link import LONGEST_HEADER
from milepost.gateway.connections import Server, raise_file_limit
from milepost.gateway.traffic import Traffic

BACKLOG = 16384  # the kernel may allow fewer
KEEPALIVE = 3630.0  # above the idle time of any balancer in front
SHUTDOWN_GRACE = 1.0  # for last writes, after the drain; aiohttp may wait this long twice

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


@asynccontextmanager
async def listening(settings: Settings, handle: Handler, traffic: Traffic) -> AsyncIterator[str]:
    """Gives the URL. Raises OSError if the port cannot be bound. Leaving drains the requests in progress."""
    server = Server(
        handle,
        header_timeout=settings.client_timeout,
        file_limit=raise_file_limit(),
        access_log=None,
        auto_decompress=False,
        keepalive_timeout=KEEPALIVE,
        max_line_size=LONGEST_HEADER,
        max_field_size=LONGEST_HEADER,
    )
    runner = web.ServerRunner(server, shutdown_timeout=SHUTDOWN_GRACE)
    await runner.setup()
    sweeps = [asyncio.create_task(traffic.watch()), asyncio.create_task(server.watch())]
    try:
        await web.TCPSite(runner, settings.host, settings.port, backlog=BACKLOG).start()
        yield str(URL.build(scheme="http", host=settings.host, port=runner.addresses[0][1]))
        await traffic.drain()  # the port stays open meanwhile, so that a balancer can see why
    finally:
        for sweep in sweeps:
            sweep.cancel()
        await runner.cleanup()
