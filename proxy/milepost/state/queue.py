"""The queue in which requests wait for a lease on a backend.

Requests wait here and not in an engine, so that the choice of backend is made as late as possible
and a cancelled request is never sent.

There is no dispatcher. Each waiting request runs its own loop, `AdmissionQueue._wait`:

1. Choose the best place, counting as taken the slots that those ahead of it wait for.
2. If that place is free, lease it.
3. Otherwise stand in that backend's line, and sleep until something changes.

A change wakes the first of each line. If a slot is still free once those have looked, it wakes the
rest of each line's front. So it costs little, even when thousands wait.
`chooser.py` makes the choice, and `scheduler/fair_queue.py` keeps the order.
"""

import asyncio
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from milepost.config import Settings
from milepost.core.errors import RETRY_AFTER, ProxyError, unavailable
from milepost.core.request import Candidate, Lease, RoutingRequest, WaitReason
from milepost.metrics import Metrics
from milepost.scheduler.admission import IDLE_SECONDS
from milepost.scheduler.choice import NO_QUEUE, STRATEGIES, has_free_slot
from milepost.scheduler.fair_queue import FIRST_ROUND, FairQueue
from milepost.state.changes import SessionHeld
from milepost.state.chooser import Chooser, Queues
from milepost.state.local import State
from milepost.state.waiter import MAX_PRICED, Vacancy, Waiter, summarise_line

FRONT = 8  # the waiters at the front of each line, whom a change may wake
# A wait that drags on makes other backends look better, so a waiter chooses again now and then.
RETHINK = 0.5  # the fewest seconds between two such choices
RETHINK_SHARE = 0.25  # of the wait so far, where that is longer
EMPTY_POLL_SECONDS = 0.02  # between looks at a backend with no request, soon to count as idle
MIN_SLEEP_SECONDS = 0.001
# The first in a line looks more often than this, so a longer gap means the process stood still.
MAX_CLOCK_STEP = 2.0  # seconds

Eligible = Callable[[], Sequence[str]]  # names the backends that may take a request now


class Waiting(NamedTuple):
    """A request in the queue, as operators see it."""

    request: RoutingRequest | None
    backend: str
    reason: WaitReason
    seconds: float


class AwakeClock:
    """Counts the seconds in which the process ran, so that a suspend times no request out.

    It must be read at least every `MAX_CLOCK_STEP` seconds, since it cuts longer gaps to that.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._last_read = clock()
        self._seconds = 0.0

    def __call__(self) -> float:
        """Return the seconds counted so far."""
        now = self._clock()
        self._seconds += min(now - self._last_read, MAX_CLOCK_STEP)
        self._last_read = now
        return self._seconds


class AdmissionQueue:
    """Leases a place on a backend to each request, and has it wait in fair order until then."""

    def __init__(
        self,
        settings: Settings,
        state: State,
        clock: Callable[[], float],
        metrics: Metrics,
    ) -> None:
        self._state = state
        self._metrics = metrics
        self._clock = clock
        self._awake = AwakeClock(clock)
        self._chooser = Chooser(state.ledger, clock)
        self._queue = FairQueue[Waiter](settings.max_queue)
        self._lines = self._queue.by_backend  # a live view, with no empty line
        self._model_waiters: dict[Waiter, None] = {}  # a set that keeps its order
        self._fronts_are_due = False  # a call of `_wake_fronts` is on its way
        self.configure(settings)
        state.watch(self.notify)

    def configure(self, settings: Settings) -> None:
        """Apply the settings, at the start and after each reload."""
        self._timeout = settings.queue_timeout or math.inf
        self._queue.capacity = settings.max_queue
        self._chooser.strategy = STRATEGIES[settings.strategy]
        # A hold ends well before the timeout, so that it fails no request.
        self._chooser.admission_wait = min(settings.admission_wait, self._timeout / 2)
        self._chooser.sends_ahead = self._timeout == math.inf  # an engine's queue has no timeout

    def __len__(self) -> int:
        """Count the requests that wait, for a place or for a model."""
        return len(self._queue) + len(self._model_waiters)

    async def admit(
        self,
        request: RoutingRequest | None,
        eligible: Eligible,
        client: Hashable = None,
        again: bool = False,
    ) -> Lease | None:
        """Wait for a lease, or return None once no backend is eligible.

        The requests of one `client` take turns with those of others. A request that comes
        `again` has had its turn already, and goes first.
        Raises ProxyError if the queue is full or the wait times out.
        """
        nobody_waits = not self._lines
        if nobody_waits:
            names = eligible()
            if names:
                best = self._chooser.rank(request, names, {})[0]
                if best.ready:
                    lease = await self._state.acquire(request, best)
                    if lease:
                        return lease

        waiter = Waiter(client, request=request, since=self._clock())
        try:
            return await self._wait(waiter, eligible, again)
        finally:
            if waiter.queued:
                self._queue.leave(waiter)
                self._observe_wait(waiter)
                self.notify()

    @contextmanager
    def waiting_for_model(self, backend: str) -> Iterator[None]:
        """Show a request as waiting for its model's turn to be loaded.

        It stands in no line, since its prompt is unknown until the model can tokenise it.
        """
        waiter = Waiter(client=None, backend=backend, since=self._clock(), reason="model")
        self._model_waiters[waiter] = None
        try:
            yield
        finally:
            del self._model_waiters[waiter]
            self._observe_wait(waiter)

    def rank(self, request: RoutingRequest, names: Sequence[str]) -> list[Candidate]:
        """Return the places that `admit` would choose from now, the best first. Change nothing."""
        newcomer = Waiter(client=None, round=self._queue.round_for(None, names))
        return self._chooser.rank(request, names, self._queues_ahead_of(newcomer))

    def waiting(self) -> list[Waiting]:
        """List the requests that wait, in their order."""
        now = self._clock()
        return [
            Waiting(waiter.request, waiter.backend, waiter.reason, seconds=now - waiter.since)
            for waiter in (*self._queue, *self._model_waiters)
        ]

    def notify(self, everyone: bool = False) -> None:
        """Wake the front of each line, or `everyone`, to look at what has changed."""
        for line in self._lines.values():
            woken = line
            if not everyone:
                woken = line[:1]
            for waiter in woken:
                waiter.wake.set()
        if self._lines and not self._fronts_are_due:
            self._fronts_are_due = True
            asyncio.get_running_loop().call_soon(self._wake_fronts)  # after those just woken

    def _wake_fronts(self) -> None:
        """Wake those just behind the first of each line, unless they would find no slot free."""
        self._fronts_are_due = False
        backends = self._state.ledger.backends.values()
        any_slot_is_free = any(has_free_slot(backend, NO_QUEUE) for backend in backends)
        for line in self._lines.values():
            for waiter in line[1:FRONT]:
                if any_slot_is_free or waiter.reason != "slot":
                    waiter.wake.set()

    async def _wait(self, waiter: Waiter, eligible: Eligible, again: bool) -> Lease | None:
        """Choose, try to lease and sleep, until there is a lease or no backend is eligible."""
        deadline = self._awake() + self._timeout
        while names := eligible():
            if not waiter.queued:
                waiter.round = self._round_for(waiter, names, again)
            queues = self._queues_ahead_of(waiter)
            best = self._update_choice(waiter, names, queues)
            self._queue.move(waiter, best.backend)
            waiter.wake.clear()

            if best.ready:
                lease = await self._state.acquire(waiter.request, best)
                if lease:
                    return lease
                if self._awake() < deadline:
                    continue  # someone else took the place first

            self._note_reason(waiter, best.waits_for or waiter.reason)
            self._join_line(waiter)
            if waiter.rejected:
                _end_hold_or_refuse(waiter)
                continue

            seconds_left = deadline - self._awake()
            if seconds_left <= 0:
                raise _timed_out(self._timeout)
            self._pass_on_free_slot(waiter, names, queues)
            seconds = min(self._sleep_seconds(waiter), seconds_left)
            with suppress(TimeoutError):
                async with asyncio.timeout(max(seconds, MIN_SLEEP_SECONDS)):
                    await waiter.wake.wait()
        return None

    def _round_for(self, waiter: Waiter, names: Sequence[str], again: bool) -> int:
        """Return the round of the fair queue in which a waiter would be served if it joined now."""
        if again:
            return FIRST_ROUND
        return self._queue.round_for(waiter.client, names)

    def _queues_ahead_of(self, waiter: Waiter) -> Queues:
        """Return, for each backend with a line, the work that would be served before a waiter."""
        queues = {}
        for name, line in self._lines.items():
            if backend := self._state.ledger.backends.get(name):
                ahead = self._queue.count_ahead(waiter, name)
                queues[name] = summarise_line(line, ahead, backend)
        return queues

    def _update_choice(self, waiter: Waiter, names: Sequence[str], queues: Queues) -> Candidate:
        """Return a waiter's best place. Ranking is costly, so keep the last choice if it stands.

        It stands while there is no free slot for the waiter, but those that it has turned down.
        """
        now = self._clock()
        is_recent = now < min(waiter.rethink_at, waiter.hold_ends)
        vacancies = self._vacancies(names, queues)
        has_news = not vacancies <= waiter.passed
        if waiter.best and waiter.passing_since is None:
            has_news |= self._chooser.may_send_ahead(waiter.request, waiter.best, queues)
        if waiter.best and is_recent and not has_news and not _is_void(waiter.best, names):
            return waiter.best
        best = self._chooser.choose(waiter, names, queues)
        waiter.best = best
        waiter.rethink_at = now + max(RETHINK, RETHINK_SHARE * (now - waiter.since))
        waiter.passed = frozenset()
        if waiter.passing_since is not None:
            waiter.passed = frozenset(other for other in vacancies if other.backend != best.backend)
        return best

    def _vacancies(self, names: Sequence[str], queues: Queues) -> set[Vacancy]:
        """Return the named backends that have a free slot which nobody in `queues` will take."""
        backends = self._state.ledger.backends
        return {
            Vacancy(name, backends[name].idle_since)
            for name in names
            if name in backends and has_free_slot(backends[name], queues.get(name, NO_QUEUE))
        }

    def _note_reason(self, waiter: Waiter, reason: WaitReason) -> None:
        """Set what a waiter waits for, and tell the ledger when its session begins to be held."""
        hold_begins = reason == "admission" and waiter.reason != "admission"
        if hold_begins and waiter.request:
            parent = self._state.ledger.sessions.parent(waiter.request)
            if parent is not None:
                self._state.record(SessionHeld(parent))
        waiter.reason = reason

    def _join_line(self, waiter: Waiter) -> None:
        """Put a newcomer in its line. A full queue rejects it, or another waiter in its place."""
        if waiter.queued or waiter.rejected:
            return
        if turned_away := self._queue.join(waiter):
            turned_away.rejected = True
            turned_away.wake.set()

    def _pass_on_free_slot(self, waiter: Waiter, names: Sequence[str], queues: Queues) -> None:
        """Wake the next in line for a free slot that a waiter cannot use.

        `notify` wakes only the front, so the slot would otherwise stay empty.
        """
        if waiter.reason == "admission" or not self._vacancies(names, queues):
            return
        line = self._lines[waiter.backend]
        next_index = self._queue.count_ahead(waiter, waiter.backend) + 1
        if FRONT <= next_index < min(len(line), MAX_PRICED):
            line[next_index].wake.set()

    def _sleep_seconds(self, waiter: Waiter) -> float:
        """Return how long a waiter sleeps unless it is woken."""
        now = self._clock()
        ahead = self._queue.count_ahead(waiter, waiter.backend)
        if ahead >= FRONT:  # far back, it looks each time that its wait has doubled
            seconds = max(now - waiter.since, FRONT * RETHINK)
        elif ahead:
            seconds = waiter.rethink_at - now
        else:
            seconds = min(waiter.rethink_at - now, self._poll_seconds(waiter))
        return min(seconds, waiter.hold_ends - now)

    def _poll_seconds(self, first: Waiter) -> float:
        """Return how often the first in a line looks for room that comes with time alone.

        Nothing announces such room.
        """
        if first.reason != "admission":
            return min(RETHINK, MAX_CLOCK_STEP / 2)
        backend = self._state.ledger.backends.get(first.backend)
        if backend and backend.busy_slots:
            return IDLE_SECONDS / 2
        return EMPTY_POLL_SECONDS

    def _observe_wait(self, waiter: Waiter) -> None:
        """Add a wait that has ended to the metrics."""
        self._metrics.wait_seconds.labels(waiter.reason).observe(self._clock() - waiter.since)


def _is_void(choice: Candidate, names: Sequence[str]) -> bool:
    """Tell whether a choice must be made again, although no slot has come free."""
    return choice.waits_for in (None, "admission") or choice.backend not in names


def _end_hold_or_refuse(waiter: Waiter) -> None:
    """Refuse a waiter that a full queue has rejected, unless it waits only by choice.

    Such a waiter chooses again at once, and goes ahead.
    """
    if not waiter.waits_by_choice:
        problem = "Too many requests are waiting for a slot."
        remedy = "Add a backend, or raise Milepost's --max-queue."
        raise ProxyError(429, "queue_full", f"{problem} {remedy}", RETRY_AFTER)
    waiter.hold_ends = -math.inf


def _timed_out(timeout: float) -> ProxyError:
    """Return the error for a request that has waited for the whole of --queue-timeout."""
    problem = f"No slot came free in {timeout:g} s."
    remedy = "Add a backend, or raise Milepost's --queue-timeout."
    return unavailable("queue_timeout", f"{problem} {remedy}")
