"""Watch the requests in progress: their bodies' total size, stalls, heartbeats and shutdown.

One sweep serves them all, so that a request costs no timer and no task of its own.
"""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from traceback import clear_frames
from typing import Any

import structlog

from milepost.clock import SteadyClock
from milepost.config import Settings
from milepost.core.errors import ProxyError, unavailable
from milepost.gateway.exchange import Exchange
from milepost.gateway.http.answering import beat
from milepost.gateway.http.draining import drain_times
from milepost.metrics import Metrics

log = structlog.get_logger()

MAX_TICK = 1.0  # seconds between sweeps
TICKS_PER_TIMEOUT = 4
MIN_UPLOAD_RATE = 8192  # bytes a second; an upload may fall behind this by --client-timeout
MAX_UPLOAD_TIMEOUTS = 10  # a whole upload may take this many times --client-timeout
# A client whose answer began before SIGTERM has not been told to close its connection, and an
# agent sends its next request at once.
LAST_CALL_SECONDS = 1.0

# Shares of --max-buffered.
SMALL_BODY = 1 / 1024  # the most that a body has, and still counts as small
LARGE_BODIES = 7 / 8  # the most that all bodies may have, for a large one to be taken
CLIENTS_LARGE_BODIES = 1 / 2  # the most that one client's may have, for a large one to be taken
CLIENTS_BODIES = 3 / 4  # the same, for a small one


@dataclass(slots=True)
class InFlight:
    """What the sweep knows of one request."""

    task: "asyncio.Task[Any]"
    moved: float  # when the client last made progress, or owed none
    bytes_received: int = 0  # this and the next are as of the last sweep
    bytes_sent: int = 0
    held: int = 0  # bytes of the buffer
    client: Hashable = None  # known once it holds something
    interruption: ProxyError | None = None

    def interrupt(self, error: ProxyError) -> None:
        """End the request with an error, unless it has been interrupted already."""
        if self.interruption is None:
            self.interruption = error
            self.task.cancel()


class Traffic:
    """The requests in progress, and the buffer that their bodies share."""

    def __init__(self, settings: Settings, metrics: Metrics, clock: SteadyClock) -> None:
        self._settings = settings
        self._metrics = metrics
        self._clock = clock
        self._requests: dict[Exchange, InFlight] = {}
        self._drained = asyncio.Event()
        self._held: dict[Hashable, int] = {}  # bytes, by client
        self.buffered = 0  # bytes, of all clients
        self.terminated = False  # SIGTERM is what stops Milepost
        self.draining = False  # Milepost is stopping, and so unready
        self._refusing = False

    @property
    def exchanges(self) -> list[Exchange]:
        """List the requests in progress, in the order of their arrival."""
        return list(self._requests)

    @contextmanager
    def carrying(self, exchange: Exchange) -> Iterator[None]:
        """Watch a request. An interruption, in any phase, leaves this block as a `ProxyError`."""
        if self._refusing:
            raise _shutting_down()
        task = asyncio.current_task()
        assert task is not None
        state = InFlight(task, exchange.arrived)
        self._requests[exchange] = state
        try:
            yield
        except ProxyError as error:
            # The frames would keep the request's body in memory until the next collection.
            clear_frames(error.__traceback__)
            raise
        except asyncio.CancelledError:
            if state.interruption is None:
                raise
            other_cancellations = task.uncancel()
            if other_cancellations:
                raise
            raise state.interruption from None
        finally:
            del self._requests[exchange]
            self._set_held(state, 0)
            if self.draining and not self._requests:
                self._drained.set()

    def hold(self, exchange: Exchange, size: int) -> None:
        """Note that a request's body has reached `size` bytes, or refuse it for want of room.

        A body that is alone in the buffer is bounded only by --max-body.
        """
        state = self._requests[exchange]
        state.client = exchange.caller.client
        others = self.buffered - state.held
        own = self._held.get(state.client, 0) - state.held
        capacity = self._settings.max_buffered
        if others and not has_room(size, others=others, own=own, capacity=capacity):
            message = "Too many request bodies are in progress. Raise Milepost's --max-buffered."
            raise unavailable("overloaded", message)
        self._set_held(state, size)

    def _set_held(self, state: InFlight, size: int) -> None:
        """Set the bytes that a request holds, and update its client's total and the buffer's."""
        growth = size - state.held
        state.held = size
        self.buffered += growth
        clients_total = self._held.pop(state.client, 0) + growth
        if clients_total:
            self._held[state.client] = clients_total

    async def watch(self) -> None:
        """End the requests whose clients have stalled, and send heartbeats, until cancelled."""
        while True:
            heartbeat = self._settings.heartbeat
            shortest_limit = self._settings.client_timeout
            if heartbeat:
                shortest_limit = min(heartbeat, shortest_limit)
            await asyncio.sleep(min(MAX_TICK, shortest_limit / TICKS_PER_TIMEOUT))
            if not self._requests:
                self._clock.catch_up()
            now = self._clock()
            for exchange, state in list(self._requests.items()):
                with self._metrics.survive("watch"):
                    self._end_if_stalled(exchange, state, now)
                    if heartbeat:
                        await beat(exchange, now, heartbeat)

    async def drain(self, close_port: Callable[[], Awaitable[None]]) -> None:
        """Turn unready, let the requests end, and interrupt those that outlast --drain-timeout.

        With a --drain-delay no request is refused. The port closes after it, since any balancer
        can send a refused connection elsewhere, and few can do so with a 503.
        """
        delay, timeout = drain_times(self._settings, terminated=self.terminated)
        self.draining = True
        last_call = 0.0
        if delay:
            log.info("unready, and serving while balancers notice", seconds=delay)
            await asyncio.sleep(delay)
            await close_port()
            last_call = LAST_CALL_SECONDS
        else:
            self._refusing = True

        if self._requests:
            log.info("draining", requests=len(self._requests), seconds=timeout)
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._until_idle(last_call)
        self._refusing = True
        for state in self._requests.values():
            state.interrupt(_shutting_down())

    async def _until_idle(self, last_call: float) -> None:
        """Wait until no request is in progress, `last_call` seconds after the last one ended."""
        await asyncio.sleep(last_call)
        while self._requests:
            self._drained.clear()
            await self._drained.wait()
            await asyncio.sleep(last_call)

    def _end_if_stalled(self, exchange: Exchange, state: InFlight, now: float) -> None:
        """End a request whose client uploads too slowly, or has stopped reading its answer."""
        http = exchange.http
        transport = http.transport
        if transport is None:
            return
        is_uploading = not http.content.is_eof()
        unsent = transport.get_write_buffer_size()
        received = http.content.total_bytes
        sent = http.writer.output_size - unsent
        has_progressed = received != state.bytes_received or sent != state.bytes_sent
        if is_uploading:
            earned_seconds = (received - state.bytes_received) / MIN_UPLOAD_RATE
            state.moved = min(state.moved + earned_seconds, now)
        elif has_progressed or not unsent:
            state.moved = now
        state.bytes_received = received
        state.bytes_sent = sent

        timeout = self._settings.client_timeout
        has_stalled = now - state.moved >= timeout
        is_overlong = now - exchange.arrived >= MAX_UPLOAD_TIMEOUTS * timeout
        if is_uploading and (has_stalled or is_overlong):
            message = (
                "The request body came too slowly "
                f"for Milepost's --client-timeout of {timeout:g} s."
            )
            state.interrupt(ProxyError(408, "upload_timeout", message, close=True))
        elif has_stalled:
            exchange.answer.error = "client_stalled"
            transport.abort()  # which cancels the handler, and so frees the slot


def has_room(size: int, *, others: int, own: int, capacity: int) -> bool:
    """Tell whether a body fits beside the `others`, of which `own` bytes are its own client's.

    No client may fill the buffer. Nor may large bodies, since clients behind one balancer cannot be
    told apart.
    """
    if size <= capacity * SMALL_BODY:
        share_of_all = 1.0
        share_of_client = CLIENTS_BODIES
    else:
        share_of_all = LARGE_BODIES
        share_of_client = CLIENTS_LARGE_BODIES
    fits_buffer = others + size <= capacity * share_of_all
    fits_clients_share = not own or own + size <= capacity * share_of_client
    return fits_buffer and fits_clients_share


def _shutting_down() -> ProxyError:
    message = "Milepost is shutting down. Send the request again."
    return unavailable("shutting_down", message, close=True)
