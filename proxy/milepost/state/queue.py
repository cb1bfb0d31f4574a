"""The choose phase. Requests wait here, so that the choice is made late and a cancelled one is never sent."""

import asyncio
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from milepost.config import Settings
from milepost.core.errors import RETRY_AFTER, ProxyError, unavailable
from milepost.core.request import Candidate, Lease, RoutingRequest, WaitReason
from milepost.metrics import Metrics
from milepost.scheduler.admission import IDLE_SECONDS
from milepost.scheduler.choice import NO_QUEUE, STRATEGIES, Queue, has_free_slot
from milepost.scheduler.fair_queue import FIRST_ROUND, FairQueue, Place
from milepost.state.changes import SessionHeld
from milepost.state.local import State

FRONT = 8  # of those that wait for one backend, how many decide again when something changes
SAMPLE = 64  # of those ahead for one backend, how many are priced; the rest are taken to be like them
RETHINK = 0.5  # seconds, or a quarter of the wait so far; a wait that drags on makes other backends look better
EMPTY_POLL = 0.02  # seconds between looks at a backend that has no request, and is about to count as idle

Eligible = Callable[[], Sequence[str]]  # names the backends that may take a request now


@dataclass(slots=True, eq=False)
class Waiter(Place):
    request: RoutingRequest | None = None
    since: float = 0.0
    best: Candidate | None = None  # so far
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    reason: WaitReason = "slot"  # the latest
    ousted: bool = False


class Waiting(NamedTuple):
    """A request in the queue, as operators see it."""

    request: RoutingRequest | None
    backend: str
    reason: WaitReason
    seconds: float


class AdmissionQueue:
    """Gives each request a lease. It sees as taken the slots that those ahead of it wait for."""

    def __init__(self, settings: Settings, state: State, clock: Callable[[], float], metrics: Metrics) -> None:
        self._state = state
        self._metrics = metrics
        self._clock = clock
        self._queue = FairQueue[Waiter](settings.max_queue)
        self._by_backend = self._queue.by_backend
        self.configure(settings)
        state.watch(self.notify)

    def configure(self, settings: Settings) -> None:
        self._admission_wait = min(settings.admission_wait, settings.queue_timeout / 2)  # so that it fails no request
        self._strategy = STRATEGIES[settings.strategy]
        self._patience = settings.queue_timeout
        self._queue.capacity = settings.max_queue

    def __len__(self) -> int:
        return len(self._queue)

    async def admit(
        self, request: RoutingRequest | None, eligible: Eligible, client: Hashable = None, again: bool = False
    ) -> Lease | None:
        """Wait for a lease, or give None once no backend is eligible. A request that comes `again` goes first."""
        best = None
        if not self._by_backend and (names := eligible()):
            best = self._decide(request, names, {})[0]
            if best.ready and (lease := await self._state.acquire(request, best)):
                return lease
        waiter = Waiter(client, request=request, since=self._clock(), best=best)
        try:
            return await self._wait(waiter, eligible, again)
        finally:
            if waiter.queued:
                self._queue.leave(waiter)
                self._metrics.wait_seconds.labels(waiter.reason).observe(self._clock() - waiter.since)
                self.notify()

    def rank(self, request: RoutingRequest, names: Sequence[str]) -> list[Candidate]:
        """Give what `admit` would decide now. Changes nothing."""
        return self._decide(request, names, self._ahead_of(Waiter(None, self._queue.round_for(None, names))))

    def waiting(self) -> list[Waiting]:
        """List the requests that wait, in their order."""
        now = self._clock()
        return [Waiting(each.request, each.backend, each.reason, now - each.since) for each in self._queue]

    def notify(self, everyone: bool = False) -> None:
        for waiters in self._by_backend.values():
            for waiter in waiters if everyone else waiters[:FRONT]:
                waiter.wake.set()

    def _decide(
        self, request: RoutingRequest | None, names: Sequence[str], queues: dict[str, Queue], may_hold: bool = True
    ) -> list[Candidate]:
        return self._state.ledger.decide(
            request,
            names,
            queues=queues,
            strategy=self._strategy,
            now=self._clock(),
            admission_wait=self._admission_wait * may_hold,
        )

    async def _wait(self, waiter: Waiter, eligible: Eligible, again: bool) -> Lease | None:
        deadline, rethink = waiter.since + self._patience, waiter.since + RETHINK
        while names := eligible():
            if not waiter.queued:
                waiter.round = FIRST_ROUND if again else self._queue.round_for(waiter.client, names)
            queues, best, now = self._ahead_of(waiter), waiter.best, self._clock()
            if best is None or now >= rethink or self._has_news(best, names, queues):
                best = waiter.best = self._decide(waiter.request, names, queues, may_hold=not waiter.ousted)[0]
                rethink = now + max(RETHINK, (now - waiter.since) / 4)
            self._queue.move(waiter, best.backend)
            waiter.wake.clear()
            if best.ready:
                if lease := await self._state.acquire(waiter.request, best):
                    return lease
                if self._clock() < deadline:
                    continue
            self._note_reason(waiter, best.waits_for or waiter.reason)
            if not self._keep_place(waiter):
                continue
            if self._clock() >= deadline:
                message = (
                    f"No slot came free in {self._patience:g} s. Add a backend, or raise Milepost's --queue-timeout."
                )
                raise unavailable("queue_timeout", message)
            ahead = self._queue.count_ahead(waiter, best.backend)
            until = rethink if ahead < FRONT else deadline
            if not ahead:  # room can come with time alone, and nothing announces that
                until = min(until, self._clock() + self._poll_seconds(waiter))
            if waiter.request and waiter.reason == "admission":
                until = min(until, waiter.request.arrived + self._admission_wait)
            with suppress(TimeoutError):
                async with asyncio.timeout(max(min(until, deadline) - self._clock(), 0.001)):
                    await waiter.wake.wait()
        return None

    def _poll_seconds(self, first: Waiter) -> float:
        if first.reason != "admission":
            return RETHINK
        backend = self._state.ledger.backends.get(first.backend)
        return IDLE_SECONDS / 2 if backend and backend.busy_slots else EMPTY_POLL

    def _note_reason(self, waiter: Waiter, reason: WaitReason) -> None:
        if reason == "admission" != waiter.reason and waiter.request:
            parent = self._state.ledger.sessions.parent(waiter.request)
            if parent is not None:
                self._state.record(SessionHeld(parent))
        waiter.reason = reason

    def _has_news(self, best: Candidate, names: Sequence[str], queues: Mapping[str, Queue]) -> bool:
        """Tell whether to decide again. A freed slot wakes many, and those who cannot have it keep their choice."""
        backends = self._state.ledger.backends
        if best.waits_for in (None, "admission") or best.backend not in names:
            return True
        return any(has_free_slot(backends[n], queues.get(n, NO_QUEUE)) for n in names)

    def _keep_place(self, waiter: Waiter) -> bool:
        """Join the queue, or stay in it. One that is turned away while it waits only for admission goes ahead."""
        if not (waiter.queued or waiter.ousted) and (ousted := self._queue.join(waiter)):
            ousted.ousted = True
            ousted.wake.set()
        if waiter.ousted and waiter.reason != "admission":
            message = "Too many requests are waiting for a slot. Add a backend, or raise Milepost's --max-queue."
            raise ProxyError(429, "queue_full", message, RETRY_AFTER)
        return not waiter.ousted

    def _ahead_of(self, newcomer: Waiter) -> dict[str, Queue]:
        queues = {}
        for name, waiters in self._by_backend.items():
            ahead = self._queue.count_ahead(newcomer, name)
            if not ahead or (backend := self._state.ledger.backends.get(name)) is None:
                continue
            n_slots, sample = backend.n_slots or 1, waiters[: min(ahead, SAMPLE)]
            sample = [waiter for waiter in sample if waiter.reason != "admission"]  # cached turns go past those
            chosen = [waiter.best for waiter in sample if waiter.best]
            if len(backend.running) < n_slots:  # some pass over the free slots for one that is busy
                chosen = [each for each in chosen if each.after not in backend.running]
            if chosen:
                scale = max(ahead / SAMPLE, 1.0)
                seconds = sum(each.cost.prefill for each in chosen) + len(chosen) * backend.output_seconds / n_slots
                tokens = sum(waiter.request.prompt.tokens for waiter in sample if waiter.request)
                queues[name] = Queue(round(len(chosen) * scale), seconds * scale, tokens)
        return queues
