"""The requests in progress: their bodies' total size, their stalls, their heartbeats and their end at shutdown.

One sweep serves them all, so that a request costs no timer and no task of its own.
"""

import asyncio
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from traceback import clear_frames
from typing import Any

import structlog

from milepost.config import Settings
from milepost.gateway.answering import beat
from milepost.gateway.exchange import Exchange
from milepost.gateway.guard import survive
from milepost.gateway.refusal import Refusal, unavailable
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
class Passage:
    task: "asyncio.Task[Any]"
    moved: float  # when the client last made progress, or owed none
    progress: tuple[int, int] = (0, 0)  # bytes received and sent
    held: int = 0
    client: Hashable = None  # known once it holds something
    interruption: Refusal | None = None

    def interrupt(self, refusal: Refusal) -> None:
        if self.interruption is None:
            self.interruption = refusal
            self.task.cancel()


class Traffic:
    def __init__(self, settings: Settings, metrics: Metrics, clock: Callable[[], float]) -> None:
        self._settings = settings
        self._metrics = metrics
        self._clock = clock
        self._passages: dict[Exchange, Passage] = {}
        self._drained = asyncio.Event()
        self._held: dict[Hashable, int] = {}  # by client
        self.buffered = 0
        self.draining = False

    @contextmanager
    def carrying(self, exchange: Exchange) -> Iterator[None]:
        """An interruption, in whatever phase, leaves this block as a `Refusal`."""
        if self.draining:
            raise _shutting_down()
        task = asyncio.current_task()
        assert task is not None
        passage = self._passages[exchange] = Passage(task, exchange.arrived)
        try:
            yield
        except Refusal as refusal:
            clear_frames(refusal.__traceback__)  # or they keep its body in memory until the next collection
            raise
        except asyncio.CancelledError:
            if passage.interruption is None or task.uncancel():
                raise
            raise passage.interruption from None
        finally:
            del self._passages[exchange]
            self._set_held(passage, 0)
            if self.draining and not self._passages:
                self._drained.set()

    def hold(self, exchange: Exchange, size: int) -> None:
        """Its body has reached `size` bytes. A body that is alone is bounded only by --max-body."""
        passage = self._passages[exchange]
        if passage.client is None:
            passage.client = exchange.client
        others, own = self.buffered - passage.held, self._held.get(passage.client, 0) - passage.held
        if others and not has_room(size, others=others, own=own, capacity=self._settings.max_buffered):
            raise unavailable("overloaded", "Too many request bodies are in progress. Raise Milepost's --max-buffered.")
        self._set_held(passage, size)

    def _set_held(self, passage: Passage, size: int) -> None:
        growth, passage.held = size - passage.held, size
        self.buffered += growth
        if total := self._held.pop(passage.client, 0) + growth:
            self._held[passage.client] = total

    async def watch(self) -> None:
        silence, patience = self._settings.heartbeat, self._settings.client_timeout
        tick = min(LONGEST_TICK, min(silence or patience, patience) / TICKS_IN_A_LIMIT)
        while True:
            await asyncio.sleep(tick)
            now = self._clock()
            for exchange, passage in list(self._passages.items()):
                with survive("watch", self._metrics):
                    if exchange.ending:
                        passage.interrupt(exchange.ending)
                    self._end_if_stalled(exchange, passage, now)
                    if silence:
                        await beat(exchange, now, silence)

    async def drain(self) -> None:
        """Refuse new requests, let the others finish, and interrupt those that outlast --drain-timeout."""
        self.draining = True
        if not self._passages:
            return
        log.info("draining", requests=len(self._passages), seconds=self._settings.drain_timeout)
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.drain_timeout):
                await self._drained.wait()
        for passage in self._passages.values():
            passage.interrupt(_shutting_down())

    def _end_if_stalled(self, exchange: Exchange, passage: Passage, now: float) -> None:
        request, patience = exchange.request, self._settings.client_timeout
        if (transport := request.transport) is None:
            return
        uploading, unsent = not request.content.is_eof(), transport.get_write_buffer_size()
        progress = (request.content.total_bytes, request.writer.output_size - unsent)
        if uploading:
            earned = (progress[0] - passage.progress[0]) / SLOWEST_UPLOAD
            passage.moved = min(passage.moved + earned, now)
        elif progress != passage.progress or not unsent:
            passage.moved = now
        passage.progress = progress
        if uploading and (now - passage.moved >= patience or now - exchange.arrived >= LONGEST_UPLOAD * patience):
            message = f"The request body came too slowly for Milepost's --client-timeout of {patience:g} s."
            passage.interrupt(Refusal(408, "upload_timeout", message, close=True))
        elif now - passage.moved >= patience:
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


def _shutting_down() -> Refusal:
    return unavailable("shutting_down", "Milepost is shutting down. Send the request again.", close=True)
