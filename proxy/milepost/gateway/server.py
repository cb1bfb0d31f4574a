"""Listen for clients, and watch their connections between requests: the deadline on headers, and file descriptors."""

import asyncio
import resource
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from socket import socket
from ssl import SSLContext
from time import monotonic
from typing import Any

from aiohttp import web
from yarl import URL

from milepost.config import Settings
from milepost.engines.client import LONGEST_HEADER
from milepost.gateway.traffic import Traffic

BACKLOG = 16384  # the kernel may allow fewer
KEEPALIVE = 3630.0  # above the idle time of any balancer in front
SHUTDOWN_GRACE = 1.0  # for last writes, after the drain; aiohttp may wait this long twice
LONGEST_TICK = 0.5
TICKS_IN_A_LIMIT = 4
WANTED_FILES = (1 << 20, 1 << 16, 10_240)  # macOS reports no hard limit, yet refuses the larger ones
SPARE_FILES = 64  # for probes, logs, Redis and the store
SHORTEST_WAIT = 5.0  # seconds that a connection is given for its request, however short of descriptors Milepost is


def raise_file_limit() -> int:
    """Raise the soft limit on open files towards the hard one, and return it. Each request takes two."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return WANTED_FILES[0]
    for wanted in WANTED_FILES:
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        if allowed > soft:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
                return allowed
    return soft


class Connection(web.RequestHandler):
    """Notes when a request's headers became due, for which aiohttp has no limit but that on idle connections."""

    __slots__ = ("due_since", "last_request")

    def __init__(self, manager: web.Server, **options: Any) -> None:
        super().__init__(manager, **options)
        self.last_request = monotonic()
        self.due_since: float | None = self.last_request

    @property
    def waiting(self) -> bool:
        """It has no request in progress, and no answer left to send."""
        if self._waiter is None or self._messages or self.transport is None:
            return False
        return not self.transport.get_write_buffer_size()

    def data_received(self, data: bytes) -> None:
        between_requests = self._waiter is not None
        super().data_received(data)
        if self._messages:
            self.due_since, self.last_request = None, monotonic()
        elif data and between_requests and self.due_since is None:
            self.due_since = monotonic()


class Server(web.Server):
    """Closes connections whose headers are late, and those without a request when descriptors run short."""

    def __init__(
        self,
        handle: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]],
        *,
        settings: Settings,
        file_limit: int,
        **options: Any,
    ) -> None:
        super().__init__(handle, handler_cancellation=True)  # a client that leaves takes its upstream request with it
        self._options = options
        self._settings = settings
        self._most_files = file_limit - SPARE_FILES

    def __call__(self) -> Connection:
        return Connection(self, loop=asyncio.get_running_loop(), **self._options)

    async def watch(self) -> None:
        now = monotonic()
        while True:
            await asyncio.sleep(min(LONGEST_TICK, self._settings.client_timeout / TICKS_IN_A_LIMIT))
            # Judged as of the sweep before, so that what arrived while the loop was behind has been read since.
            self._sweep(now)
            now = monotonic()

    def _sweep(self, now: float) -> None:
        connections = self.connections
        waiting = [each for each in connections if isinstance(each, Connection) and each.waiting]
        excess = 2 * len(connections) - len(waiting) - self._most_files  # a request has a backend's socket too
        if excess > 0:
            waiting.sort(key=lambda each: (each.due_since is None, each.last_request))
        for each in waiting:
            late = each.due_since is not None and now - each.due_since >= self._settings.client_timeout
            if late or (excess > 0 and now - (each.due_since or each.last_request) >= SHORTEST_WAIT):
                each.force_close()
                excess -= 1


@asynccontextmanager
async def listening(
    settings: Settings,
    handle: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]],
    traffic: Traffic,
    *,
    tls: SSLContext | None = None,
    bound: socket | None = None,
) -> AsyncIterator[str]:
    """Open the port and give its URL, or raise OSError. Leaving drains the requests in progress."""
    server = Server(
        handle,
        settings=settings,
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
        if bound:
            await web.SockSite(runner, bound, backlog=BACKLOG, ssl_context=tls).start()
        else:
            await web.TCPSite(runner, settings.host, settings.port, backlog=BACKLOG, ssl_context=tls).start()
        yield str(URL.build(scheme="https" if tls else "http", host=settings.host, port=runner.addresses[0][1]))
        await traffic.drain()  # the port stays open meanwhile, so that a balancer can see why
    finally:
        for sweep in sweeps:
            sweep.cancel()
        await runner.cleanup()
