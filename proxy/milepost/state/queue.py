"""The choose phase. Requests wait here, so that the choice is made late and a cancelled one is never sent."""

import asyncio
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import TTLCache
from xxhash import xxh3_64_intdigest

from milepost.config import Settings
from milepost.core.backend_state import BackendState
from milepost.core.errors import RETRY_AFTER, ProxyError, unavailable
from milepost.core.request import Candidate, Lease, RoutingRequest, WaitReason
from milepost.metrics import Metrics
from milepost.scheduler.admission import IDLE_SECONDS
from milepost.scheduler.choice import NO_QUEUE, STRATEGIES, Queue, Strategy, has_free_slot, soonest, soonest_ready
from milepost.scheduler.fair_queue import FIRST_ROUND, FairQueue, Place
from milepost.scheduler.patience import admission_limit, slot_limit
from milepost.state.changes import SessionHeld
from milepost.state.local import State

FRONT = 8  # of those that wait for one backend, how many decide again when something changes
SAMPLE = 64  # of those ahead for one backend, how many are priced; the rest are taken to be like them
RETHINK = 0.5  # seconds, or a quarter of the wait so far; a wait that drags on makes other backends look better
EMPTY_POLL = 0.02  # seconds between looks at a backend that has no request, and is about to count as idle
MAX_STEP = 2.0  # seconds; the first in a line looks more often, so a longer gap means that the process stood still
RETRY_SECONDS = 120.0  # for which the same prompt counts as a retry of one that was held
MAX_RETRIES = 16_384  # prompts that are remembered for that

Eligible = Callable[[], Sequence[str]]  # names the backends that may take a request now


@dataclass(slots=True, eq=False)
class Waiter(Place):
    request: RoutingRequest | None = None
    since: float = 0.0
    best: Candidate | None = None  # so far
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    reason: WaitReason = "slot"  # the latest
    rejected: bool = False  # by a full queue
    passing_since: float | None = None  # since when it has passed over a free place for a better one
    hold_ends: float = math.inf  # when it stops waiting by choice, and takes what there is


class Waiting(NamedTuple):
    """A request in the queue, as operators see it."""

    request: RoutingRequest | None
    backend: str
    reason: WaitReason
    seconds: float


class AwakeClock:
    """Counts the seconds in which the process ran, provided that it is read every `MAX_STEP`."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._last = clock()
        self._seconds = 0.0

    def __call__(self) -> float:
        now = self._clock()
        self._seconds += min(now - self._last, MAX_STEP)
        self._last = now
        return self._seconds


class AdmissionQueue:
    """Gives each request a lease. It sees as taken the slots that those ahead of it wait for."""

    def __init__(self, settings: Settings, state: State, clock: Callable[[], float], metrics: Metrics) -> None:
        self._state = state
        self._metrics = metrics
        self._clock = clock
        self._awake = AwakeClock(clock)
        self._queue = FairQueue[Waiter](settings.max_queue)
        self._by_backend = self._queue.by_backend
        self._for_models: dict[Waiter, None] = {}  # in their order
        self._first_held = TTLCache[int, float](MAX_RETRIES, RETRY_SECONDS, clock)  # arrivals, by the prompt's hash
        self.configure(settings)
        state.watch(self.notify)

    def configure(self, settings: Settings) -> None:
        self._timeout = settings.queue_timeout or math.inf
        self._admission_wait = min(settings.admission_wait, self._timeout / 2)  # so that it fails no request
        self._strategy = STRATEGIES[settings.strategy]
        self._queue.capacity = settings.max_queue

    def __len__(self) -> int:
        return len(self._queue) + len(self._for_models)

    async def admit(
        self, request: RoutingRequest | None, eligible: Eligible, client: Hashable = None, again: bool = False
    ) -> Lease | None:
        """Wait for a lease, or return None once no backend is eligible. A request that comes `again` goes first."""
        if not self._by_backend and (names := eligible()):
            best = self._rank(request, names, {}, self._strategy)[0]
            if best.ready and (lease := await self._state.acquire(request, best)):
                return lease
        waiter = Waiter(client, request=request, since=self._clock())
        try:
            return await self._wait(waiter, eligible, again)
        finally:
            if waiter.queued:
                self._queue.leave(waiter)
                self._observe(waiter)
                self.notify()

    @contextmanager
    def waiting_for_model(self, backend: str) -> Iterator[None]:
        """Show a request as waiting for its model's turn. Its prompt is unknown until the model can tokenise it."""
        waiter = Waiter(None, backend=backend, since=self._clock(), reason="model")
        self._for_models[waiter] = None
        try:
            yield
        finally:
            del self._for_models[waiter]
            self._observe(waiter)

    def rank(self, request: RoutingRequest, names: Sequence[str]) -> list[Candidate]:
        """Return what `admit` would decide now. Changes nothing."""
        queues = self._ahead_of(Waiter(None, self._queue.round_for(None, names)))
        return self._rank(request, names, queues, self._strategy)

    def waiting(self) -> list[Waiting]:
        """List the requests that wait, in their order."""
        now, waiters = self._clock(), [*self._queue, *self._for_models]
        return [Waiting(waiter.request, waiter.backend, waiter.reason, now - waiter.since) for waiter in waiters]

    def notify(self, everyone: bool = False) -> None:
        for waiters in self._by_backend.values():
            for waiter in waiters if everyone else waiters[:FRONT]:
                waiter.wake.set()

    async def _wait(self, waiter: Waiter, eligible: Eligible, again: bool) -> Lease | None:
        deadline, rethink = self._awake() + self._timeout, 0.0
        while names := eligible():
            if not waiter.queued:
                waiter.round = FIRST_ROUND if again else self._queue.round_for(waiter.client, names)
            queues, best, now = self._ahead_of(waiter), waiter.best, self._clock()
            if best is None or now >= min(rethink, waiter.hold_ends) or self._has_news(best, names, queues):
                best = waiter.best = self._decide(waiter, names, queues)
                rethink = now + max(RETHINK, (now - waiter.since) / 4)
            self._queue.move(waiter, best.backend)
            waiter.wake.clear()
            if best.ready:
                if lease := await self._state.acquire(waiter.request, best):
                    return lease
                if self._awake() < deadline:
                    continue
            self._note_reason(waiter, best.waits_for or waiter.reason)
            if not self._keep_place(waiter):
                continue
            seconds_left = deadline - self._awake()
            if seconds_left <= 0:
                message = (
                    f"No slot came free in {self._timeout:g} s. Add a backend, or raise Milepost's --queue-timeout."
                )
                raise unavailable("queue_timeout", message)
            self._pass_on(waiter, names, queues)
            with suppress(TimeoutError):
                async with asyncio.timeout(max(min(self._sleep_seconds(waiter, rethink), seconds_left), 0.001)):
                    await waiter.wake.wait()
        return None

    def _decide(self, waiter: Waiter, names: Sequence[str], queues: Mapping[str, Queue]) -> Candidate:
        """Return a waiter's best candidate. Once it has waited by choice for long enough, that is one that is free."""
        request, now = waiter.request, self._clock()
        ranked = self._rank(request, names, queues, self._strategy, may_hold=not waiter.rejected)
        if request and ranked[0].waits_for == "admission":
            waiter.hold_ends = self._admission_ends(request, ranked[0], queues)
            if now < waiter.hold_ends:
                return ranked[0]
            ranked = self._rank(request, names, queues, self._strategy, may_hold=False)

        best, free = ranked[0], next((candidate for candidate in ranked if candidate.ready), None)
        if free is None or free is best or self._strategy is not soonest:
            waiter.passing_since, waiter.hold_ends = None, math.inf
            return best
        if waiter.passing_since is None:
            waiter.passing_since = now
        waiter.hold_ends = waiter.passing_since + slot_limit(best, free, self._state.ledger.backends[free.backend])
        if now < waiter.hold_ends and not waiter.rejected:
            return best
        return self._rank(request, [free.backend], queues, soonest_ready, may_hold=False)[0]

    def _rank(
        self,
        request: RoutingRequest | None,
        names: Sequence[str],
        queues: Mapping[str, Queue],
        strategy: Strategy,
        *,
        may_hold: bool = True,
    ) -> list[Candidate]:
        wait = self._admission_wait if may_hold else 0.0
        return self._state.ledger.decide(
            request, names, queues=queues, strategy=strategy, now=self._clock(), admission_wait=wait
        )

    def _admission_ends(self, request: RoutingRequest, held: Candidate, queues: Mapping[str, Queue]) -> float:
        """Return when a held request goes ahead. A client's retry is as old as its first try."""
        key = xxh3_64_intdigest(request.prompt.keys)
        arrived = self._first_held[key] = self._first_held.get(key, request.arrived)
        tokens = request.prompt.tokens - held.reuse + queues.get(held.backend, NO_QUEUE).held_tokens
        return arrived + admission_limit(self._admission_wait, tokens, self._state.ledger.backends[held.backend])

    def _pass_on(self, waiter: Waiter, names: Sequence[str], queues: Mapping[str, Queue]) -> None:
        """Wake the next in line for a free slot that this waiter cannot use, since `notify` wakes only the front."""
        if waiter.reason == "admission" or not self._sees_free_slot(names, queues):
            return
        line, behind = self._by_backend[waiter.backend], self._queue.count_ahead(waiter, waiter.backend) + 1
        if FRONT <= behind < min(len(line), SAMPLE):
            line[behind].wake.set()

    def _sleep_seconds(self, waiter: Waiter, rethink: float) -> float:
        """Return how long a waiter sleeps unless it is woken. Far back in the line, it looks when its wait doubles."""
        now, ahead = self._clock(), self._queue.count_ahead(waiter, waiter.backend)
        seconds = rethink - now
        if ahead >= FRONT:
            seconds = max(now - waiter.since, FRONT * RETHINK)
        elif not ahead:  # room can come with time alone, and nothing announces that
            seconds = min(seconds, self._poll_seconds(waiter))
        return min(seconds, waiter.hold_ends - now)

    def _poll_seconds(self, first: Waiter) -> float:
        if first.reason != "admission":
            return min(RETHINK, MAX_STEP / 2)
        backend = self._state.ledger.backends.get(first.backend)
        return IDLE_SECONDS / 2 if backend and backend.busy_slots else EMPTY_POLL

    def _note_reason(self, waiter: Waiter, reason: WaitReason) -> None:
        if reason == "admission" != waiter.reason and waiter.request:
            parent = self._state.ledger.sessions.parent(waiter.request)
            if parent is not None:
                self._state.record(SessionHeld(parent))
        waiter.reason = reason

    def _observe(self, waiter: Waiter) -> None:
        self._metrics.wait_seconds.labels(waiter.reason).observe(self._clock() - waiter.since)

    def _has_news(self, best: Candidate, names: Sequence[str], queues: Mapping[str, Queue]) -> bool:
        """Tell whether to decide again. A freed slot wakes many, and those who cannot have it keep their choice."""
        if best.waits_for in (None, "admission") or best.backend not in names:
            return True
        return self._sees_free_slot(names, queues)

    def _sees_free_slot(self, names: Sequence[str], queues: Mapping[str, Queue]) -> bool:
        backends = self._state.ledger.backends
        return any(has_free_slot(backends[name], queues.get(name, NO_QUEUE)) for name in names if name in backends)

    def _keep_place(self, waiter: Waiter) -> bool:
        """Join the queue, or stay in it. One that is turned away while it waits only by choice goes ahead."""
        if not (waiter.queued or waiter.rejected) and (rejected := self._queue.join(waiter)):
            rejected.rejected = True
            rejected.wake.set()
        if waiter.rejected and waiter.hold_ends == math.inf:
            message = "Too many requests are waiting for a slot. Add a backend, or raise Milepost's --max-queue."
            raise ProxyError(429, "queue_full", message, RETRY_AFTER)
        if waiter.rejected:
            waiter.hold_ends = -math.inf  # so that it decides again
        return not waiter.rejected

    def _ahead_of(self, newcomer: Waiter) -> dict[str, Queue]:
        queues = {}
        for name, waiters in self._by_backend.items():
            if backend := self._state.ledger.backends.get(name):
                queues[name] = _summed_up(waiters, self._queue.count_ahead(newcomer, name), backend)
        return queues


def _summed_up(line: Sequence[Waiter], ahead: int, backend: BackendState) -> Queue:
    """Sum up the first `ahead` in a backend's line. Only those that could use a free slot are counted for one."""
    n_slots = backend.n_slots or 1
    count, seconds, held_tokens, first_for_pool = 0, 0.0, 0, None
    for waiter in line[: min(ahead, SAMPLE)]:
        request, best = waiter.request, waiter.best
        if request is None or best is None:
            continue
        if waiter.reason == "admission":
            held_tokens += request.prompt.tokens - best.reuse
        elif waiter.reason == "kv_pool":
            first_for_pool = first_for_pool or request
        elif not _passes_free_slot(request, best, backend):
            count += 1
            seconds += best.cost.prefill + backend.output_seconds / n_slots
    scale, overloaded = max(ahead / SAMPLE, 1.0), line[0].reason == "admission"
    return Queue(round(count * scale), seconds * scale, first_for_pool, round(held_tokens * scale), overloaded)


def _passes_free_slot(request: RoutingRequest, best: Candidate, backend: BackendState) -> bool:
    """Tell whether a slot is free and a waiter leaves it, since it wants a busy one or needs several."""
    if not has_free_slot(backend, NO_QUEUE):
        return False
    return best.after in backend.running or not has_free_slot(backend, NO_QUEUE, request.slots_on(backend.n_slots))
