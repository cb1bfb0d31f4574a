"""The requests in progress: their bodies' total size, their stalls, their heartbeats and their end at shutdown.

One sweep serves them all, so that a request costs no timer and no task of its own.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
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


@dataclass(slots=True)
class Passage:
    task: "asyncio.Task[Any]"
    moved: float  # when the client last made progress, or owed none
    progress: tuple[int, int] = (0, 0)  # bytes received and sent
    held: int = 0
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
        except asyncio.CancelledError:
            if passage.interruption is None or task.uncancel():
                raise
            raise passage.interruption from None
        finally:
            del self._passages[exchange]
            self.buffered -= passage.held
            if self.draining and not self._passages:
                self._drained.set()

    def hold(self, exchange: Exchange, size: int) -> None:
        """Its body has reached `size` bytes. A body that is alone is bounded only by --max-body."""
        passage = self._passages[exchange]
        others = self.buffered - passage.held
        if others and others + size > self._settings.max_buffered:
            raise unavailable("overloaded", "Too many request bodies are in progress. Raise Milepost's --max-buffered.")
        self.buffered, passage.held = others + size, size

    async def watch(self) -> None:
        silence, patience = self._settings.heartbeat, self._settings.client_timeout
        tick = min(LONGEST_TICK, min(silence or patience, patience) / TICKS_IN_A_LIMIT)
        while True:
            await asyncio.sleep(tick)
            now = self._clock()
            for exchange, passage in list(self._passages.items()):
                with survive("watch", self._metrics):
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
        if progress != passage.progress or not (uploading or unsent):
            passage.progress, passage.moved = progress, now
        elif now - passage.moved < patience:
            return
        elif unsent:
            exchange.error = "client_stalled"
            transport.abort()  # which cancels the handler, and so frees the slot
        else:
            message = f"The request body stalled for {patience:g} s, which is Milepost's --client-timeout."
            passage.interrupt(Refusal(408, "upload_timeout", message, close=True))


def _shutting_down() -> Refusal:
    return unavailable("shutting_down", "Milepost is shutting down. Send the request again.", close=True)
