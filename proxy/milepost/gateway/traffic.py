"""The requests in progress: their bodies' total size, their stalls, their heartbeats and their end at shutdown.

One sweep serves them all, so that a request costs no timer and no task of its own.
"""

import asyncio
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from traceback import clear_frames
from typing import Any

import structlog

from milepost.clock import SteadyClock
from milepost.config import Settings
from milepost.core.errors import ProxyError, unavailable
from milepost.gateway.answering import beat
from milepost.gateway.exchange import Exchange
from milepost.metrics import Metrics

log = structlog.get_logger()

LONGEST_TICK = 1.0
TICKS_IN_A_LIMIT = 4
SLOWEST_UPLOAD = 8192  # bytes a second; an upload may fall behind this by --client-timeout
LONGEST_UPLOAD = 10  # times --client-timeout

# Shares of --max-buffered.
SMALL_BODY = 1 / 1024
LARGE_BODIES = 7 / 8
CLIENTS_LARGE_BODIES = 1 / 2
CLIENTS_BODIES = 3 / 4


@dataclass(slots=True)
class InFlight:
    task: "asyncio.Task[Any]"
    moved: float  # when the client last made progress, or owed none
    progress: tuple[int, int] = (0, 0)  # bytes received and sent
    held: int = 0
    client: Hashable = None  # known once it holds something
    interruption: ProxyError | None = None

    def interrupt(self, error: ProxyError) -> None:
        if self.interruption is None:
            self.interruption = error
            self.task.cancel()


class Traffic:
    def __init__(self, settings: Settings, metrics: Metrics, clock: SteadyClock) -> None:
        self._settings = settings
        self._metrics = metrics
        self._clock = clock
        self._requests: dict[Exchange, InFlight] = {}
        self._drained = asyncio.Event()
        self._held: dict[Hashable, int] = {}  # by client
        self.buffered = 0
        self.draining = False

    @contextmanager
    def carrying(self, exchange: Exchange) -> Iterator[None]:
        """Watch a request. An interruption, in whatever phase, leaves this block as a `ProxyError`."""
        if self.draining:
            raise _shutting_down()
        task = asyncio.current_task()
        assert task is not None
        state = self._requests[exchange] = InFlight(task, exchange.arrived)
        try:
            yield
        except ProxyError as error:
            clear_frames(error.__traceback__)  # or they keep its body in memory until the next collection
            raise
        except asyncio.CancelledError:
            if state.interruption is None or task.uncancel():
                raise
            raise state.interruption from None
        finally:
            del self._requests[exchange]
            self._set_held(state, 0)
            if self.draining and not self._requests:
                self._drained.set()

    def hold(self, exchange: Exchange, size: int) -> None:
        """Note that its body has reached `size` bytes. One that is alone is bounded only by --max-body."""
        state = self._requests[exchange]
        state.client = exchange.client
        others, own = self.buffered - state.held, self._held.get(state.client, 0) - state.held
        if others and not has_room(size, others=others, own=own, capacity=self._settings.max_buffered):
            raise unavailable("overloaded", "Too many request bodies are in progress. Raise Milepost's --max-buffered.")
        self._set_held(state, size)

    def _set_held(self, state: InFlight, size: int) -> None:
        growth, state.held = size - state.held, size
        self.buffered += growth
        if total := self._held.pop(state.client, 0) + growth:
            self._held[state.client] = total

    async def watch(self) -> None:
        while True:
            silence, patience = self._settings.heartbeat, self._settings.client_timeout
            tick = min(LONGEST_TICK, min(silence or patience, patience) / TICKS_IN_A_LIMIT)
            await asyncio.sleep(tick)
            if not self._requests:
                self._clock.catch_up()
            now = self._clock()
            for exchange, state in list(self._requests.items()):
                with self._metrics.survive("watch"):
                    self._end_if_stalled(exchange, state, now)
                    if silence:
                        await beat(exchange, now, silence)

    async def drain(self) -> None:
        """Refuse new requests, let the others finish, and interrupt those that outlast --drain-timeout."""
        self.draining = True
        if not self._requests:
            return
        log.info("draining", requests=len(self._requests), seconds=self._settings.drain_timeout)
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.drain_timeout):
                await self._drained.wait()
        for state in self._requests.values():
            state.interrupt(_shutting_down())

    def _end_if_stalled(self, exchange: Exchange, state: InFlight, now: float) -> None:
        request, patience = exchange.http, self._settings.client_timeout
        if (transport := request.transport) is None:
            return
        uploading, unsent = not request.content.is_eof(), transport.get_write_buffer_size()
        progress = (request.content.total_bytes, request.writer.output_size - unsent)
        if uploading:
            earned = (progress[0] - state.progress[0]) / SLOWEST_UPLOAD
            state.moved = min(state.moved + earned, now)
        elif progress != state.progress or not unsent:
            state.moved = now
        state.progress = progress
        if uploading and (now - state.moved >= patience or now - exchange.arrived >= LONGEST_UPLOAD * patience):
            message = f"The request body came too slowly for Milepost's --client-timeout of {patience:g} s."
            state.interrupt(ProxyError(408, "upload_timeout", message, close=True))
        elif now - state.moved >= patience:
            exchange.error = "client_stalled"
            transport.abort()  # which cancels the handler, and so frees the slot


def has_room(size: int, *, others: int, own: int, capacity: int) -> bool:
    """Tell whether a body fits beside the `others`, of which `own` bytes are its own client's.

    No client may fill the buffer. Nor may large bodies, since clients behind one balancer cannot be told apart.
    """
    if size <= capacity * SMALL_BODY:
        share_of_all, share_of_client = 1.0, CLIENTS_BODIES
    else:
        share_of_all, share_of_client = LARGE_BODIES, CLIENTS_LARGE_BODIES
    return others + size <= capacity * share_of_all and (not own or own + size <= capacity * share_of_client)


def _shutting_down() -> ProxyError:
    return unavailable("shutting_down", "Milepost is shutting down. Send the request again.", close=True)
