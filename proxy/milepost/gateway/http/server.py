"""Listen for clients, and watch their connections between requests.

A connection is closed if its request's headers are late, or if it is idle while file descriptors
run short. aiohttp has no public hook for either, so `Connection` reads two private members of its
`RequestHandler`, and pyproject.toml pins aiohttp's minor version.
"""

import asyncio
import resource
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from socket import socket
from ssl import SSLContext
from time import monotonic
from typing import Any

from aiohttp import StreamReader, web
from aiohttp.abc import AbstractStreamWriter
from aiohttp.http import RawRequestMessage
from yarl import URL

from milepost.config import Settings
from milepost.engines.client import MAX_HEADER_BYTES
from milepost.gateway.http.traffic import Traffic

BACKLOG = 16384  # the kernel may allow fewer
KEEPALIVE = 3630.0  # seconds; above the idle time of any balancer in front
SHUTDOWN_GRACE = 1.0  # seconds for last writes, after the drain; aiohttp may wait this long twice
MAX_TICK = 0.5  # seconds between sweeps
TICKS_PER_TIMEOUT = 4
WANTED_FILES = (1 << 20, 1 << 16, 10_240)  # macOS reports no hard limit, yet refuses the larger
SPARE_FILES = 64  # for probes, logs, Redis and the store
MIN_WAIT = 5.0  # seconds that a connection has for its request, however short descriptors are


def raise_file_limit() -> int:
    """Raise the soft limit on open files towards the hard one, and return it.

    Each request takes two files: its client's socket and its backend's.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return WANTED_FILES[0]
    for wanted in WANTED_FILES:
        allowed = wanted
        if hard != resource.RLIM_INFINITY:
            allowed = min(wanted, hard)
        if allowed > soft:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
                return allowed
    return soft


class Connection(web.RequestHandler):
    """A client's connection, which notes since when a request's headers have been due.

    Of aiohttp's private members, `_waiter` is set while the connection waits for a request, and
    `_messages` holds the requests whose headers have been parsed.
    """

    __slots__ = ("due_since", "last_request")

    def __init__(self, manager: web.Server, **options: Any) -> None:
        super().__init__(manager, **options)
        self.last_request = monotonic()
        # Set from the opening, or from a later request's first byte, until its headers end.
        self.due_since: float | None = self.last_request

    @property
    def waiting(self) -> bool:
        """Tell whether the connection has no request in progress, and no answer left to send."""
        if self._waiter is None or self._messages or self.transport is None:
            return False
        return not self.transport.get_write_buffer_size()

    def data_received(self, data: bytes) -> None:
        """Take a client's bytes, and note whether they begin or end a request's headers."""
        between_requests = self._waiter is not None
        super().data_received(data)
        if self._messages:
            self.due_since = None
            self.last_request = monotonic()
        elif data and between_requests and self.due_since is None:
            self.due_since = monotonic()


class Server(web.Server):
    """An HTTP server that closes late connections, and idle ones when descriptors run short."""

    def __init__(
        self,
        handle: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]],
        *,
        settings: Settings,
        traffic: Traffic,
        file_limit: int,
        **options: Any,
    ) -> None:
        # A client that leaves takes its upstream request with it.
        super().__init__(handle, request_factory=self._new_request, handler_cancellation=True)
        self._options = options
        self._settings = settings
        self._traffic = traffic
        self._max_files = file_limit - SPARE_FILES

    def __call__(self) -> Connection:
        """Return the protocol for a new connection."""
        return Connection(self, loop=asyncio.get_running_loop(), **self._options)

    def _new_request(
        self,
        message: RawRequestMessage,
        payload: StreamReader,
        protocol: web.RequestHandler,
        writer: AbstractStreamWriter,
        task: "asyncio.Task[None]",
    ) -> web.BaseRequest:
        """Return a request. While Milepost stops, it is the last of its connection.

        Its answer says so, and the client's next connection goes to another replica.
        """
        if self._traffic.draining:
            message = message._replace(should_close=True)
        return web.BaseRequest(message, payload, protocol, writer, task, self._loop)

    async def watch(self) -> None:
        """Sweep the connections a few times in each --client-timeout, until cancelled."""
        last_sweep = monotonic()
        while True:
            await asyncio.sleep(min(MAX_TICK, self._settings.client_timeout / TICKS_PER_TIMEOUT))
            # They are judged as of the sweep before, so that what arrived while the loop was behind
            # has been read since.
            self._sweep(last_sweep)
            last_sweep = monotonic()

    def _sweep(self, now: float) -> None:
        """Close the connections whose headers are late, and as many waiting ones as must go."""
        connections = self.connections
        waiting = [
            connection
            for connection in connections
            if isinstance(connection, Connection) and connection.waiting
        ]
        open_files = 2 * len(connections) - len(waiting)  # a request has a backend's socket too
        excess = open_files - self._max_files
        if excess > 0:
            waiting.sort(key=_closing_order)
        for connection in waiting:
            due_since = connection.due_since
            waited = now - (due_since or connection.last_request)
            is_late = due_since is not None and waited >= self._settings.client_timeout
            must_make_room = excess > 0 and waited >= MIN_WAIT
            if is_late or must_make_room:
                connection.force_close()
                excess -= 1


def _closing_order(connection: Connection) -> tuple[bool, float]:
    """Return a key that puts connections that owe headers first, and then the longest unused."""
    return connection.due_since is None, connection.last_request


@asynccontextmanager
async def listening(
    settings: Settings,
    handle: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]],
    traffic: Traffic,
    *,
    tls: SSLContext | None = None,
    bound: socket | None = None,
) -> AsyncIterator[str]:
    """Open the port and yield its URL, or raise OSError. Leaving drains the requests under way."""
    server = Server(
        handle,
        settings=settings,
        traffic=traffic,
        file_limit=raise_file_limit(),
        access_log=None,
        auto_decompress=False,
        keepalive_timeout=KEEPALIVE,
        max_line_size=MAX_HEADER_BYTES,
        max_field_size=MAX_HEADER_BYTES,
    )
    runner = web.ServerRunner(server, shutdown_timeout=SHUTDOWN_GRACE)
    await runner.setup()
    sweeps = [asyncio.create_task(traffic.watch()), asyncio.create_task(server.watch())]
    try:
        site: web.BaseSite
        if bound:
            site = web.SockSite(runner, bound, backlog=BACKLOG, ssl_context=tls)
        else:
            site = web.TCPSite(
                runner, settings.host, settings.port, backlog=BACKLOG, ssl_context=tls
            )
        await site.start()
        scheme = "https" if tls else "http"
        port = runner.addresses[0][1]
        yield str(URL.build(scheme=scheme, host=settings.host, port=port))
        await traffic.drain(close_port=site.stop)
    finally:
        for sweep in sweeps:
            sweep.cancel()
        await runner.cleanup()
