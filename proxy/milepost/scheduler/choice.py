"""Price every way to serve a request, and pick one.

Each backend offers *candidates*, such as one for each of its slots. `choose` gives each a `Cost` in
seconds, notes what it would have to wait for, and ranks them all by a *strategy*.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from milepost.core import tuning
from milepost.core.backend_state import BackendState
from milepost.core.plan import Plan, Scrub
from milepost.core.prefill_speed import PrefillSpeed, usual_speed
from milepost.core.protocols import Capacity, PricingContext, Store
from milepost.core.request import Candidate, Cost, Lease, Ranking, RoutingRequest, WaitReason
from milepost.core.value import value
from milepost.scheduler.admission import Standing, must_wait, turn_seconds
from milepost.scheduler.displacement import (
    beyond_own_room,
    beyond_turnover,
    displaced_seconds,
    joining_tokens,
    moving_seconds,
    uncached_tokens,
)
from milepost.scheduler.fit import has_room_in_pool
from milepost.scheduler.sessions import Sessions

USUAL_OUTPUT_SECONDS = 1.0  # for an answer, until one has been timed


@value()
class Queue:
    """A summary of the requests that wait in Milepost for one backend, ahead of this request."""

    count: int = 0  # of those that will take the next free slots
    seconds: float = 0.0  # for which those are expected to delay this request
    first_for_pool: RoutingRequest | None = None  # the earliest that waits for room in a KV pool
    held_tokens: int = 0  # what those that wait for admission will prefill
    overloaded: bool = False  # the first in line, which may be this request, waits for admission


NO_QUEUE = Queue()

# A strategy returns a candidate's sort key. The least key wins, and of equal ones the first.
Strategy = Callable[[Candidate], tuple[float, ...]]


def soonest(candidate: Candidate) -> tuple[float, ...]:
    """Rank by price. A tie goes to the candidate that is ready, and then to the quieter backend."""
    return (
        candidate.cost.total,
        not candidate.ready,
        candidate.ranking.load,
        candidate.ranking.moves,
        candidate.ranking.sessions,
    )


def soonest_ready(candidate: Candidate) -> tuple[float, ...]:
    """Rank ready candidates first, for a request that has waited long enough for a better one."""
    return not candidate.ready, *soonest(candidate)


def longest_prefix(candidate: Candidate) -> tuple[float, ...]:
    """Rank by the tokens reused, however long the request has to wait for them."""
    return (
        -candidate.reuse,
        not candidate.ready,
        candidate.ranking.load,
        candidate.cost.displaced,
        candidate.ranking.moves,
        candidate.ranking.sessions,
    )


STRATEGIES: Mapping[str, Strategy] = {"soonest": soonest, "longest-prefix": longest_prefix}


class NullStore:
    """The `Store` that stands in without `--steer store`. It has no files."""

    def candidates(
        self, backend: BackendState, request: RoutingRequest, pricing: PricingContext
    ) -> list[Candidate]:
        """Return the mirror's candidates as they are."""
        return backend.mirror.match(request)

    def plan(
        self,
        backend: BackendState,
        request: RoutingRequest,
        winner: Candidate,
        pricing: PricingContext,
    ) -> Plan | None:
        """Return a plan for the winner's scrub, if any. That is the one step without files."""
        if winner.clearing.scrub is None:
            return None
        return Plan((Scrub(winner.clearing.scrub),))

    def apply(self, change: object, backends: Mapping[str, BackendState], now: float) -> int:
        """Ignore a change to the files, and return that it dropped no session."""
        return 0


def choose(
    request: RoutingRequest | None,
    backends: Sequence[BackendState],
    *,
    queues: Mapping[str, Queue],
    sessions: Sessions,
    store: Store,
    strategy: Strategy,
    now: float,
    may_hold: bool = False,
) -> list[Candidate]:
    """Rank the ways to serve a request, the winner first. A winner that is ready has its plan.

    `request` is None where there is no prompt to route by, and then load alone decides.
    `may_hold` allows candidates to wait for admission.
    """
    if request is None:
        by_load = [
            Candidate(backend=backend.name, ranking=Ranking(load=len(backend.running)))
            for backend in backends
        ]
        return sorted(by_load, key=strategy)

    p_return = partial(sessions.p_return, now=now)
    speeds = [speed for backend in backends if (speed := backend.prefill_speed)]
    parent = sessions.parent(request)
    pricing = PricingContext(now, p_return, parent, usual_speed(speeds), sessions.p_evicted)
    offers = {backend.name: _candidates(backend, request, store, pricing) for backend in backends}
    joining = joining_tokens(request, backends, offers, sessions)

    pricer = _Pricer(request, sessions, pricing, may_hold)
    ranked: list[Candidate] = []
    for backend in backends:
        name = backend.name
        pricer.price(backend, offers[name], queues.get(name, NO_QUEUE), joining.get(name, 0.0))
        ranked += offers[name]
    ranked.sort(key=strategy)

    # No request is held for admission while another backend would take it. The exception is a hold
    # on an empty backend, which is too short to be worth a move.
    if ranked[0].waits_for == "admission" and _backend_of(ranked[0], backends).busy_slots:
        ranked.sort(key=lambda candidate: candidate.waits_for == "admission")

    winner = ranked[0]
    if winner.waits_for is None:
        winner.plan = store.plan(_backend_of(winner, backends), request, winner, pricing)
    return ranked


def has_free_slot(backend: BackendState, queue: Queue, slots: int = 1) -> bool:
    """Tell whether a backend has `slots` free slots left once those in `queue` have had theirs."""
    if backend.n_slots is None:  # it batches whatever arrives
        return True
    return backend.busy_slots + queue.count + slots <= backend.n_slots


def _backend_of(candidate: Candidate, backends: Sequence[BackendState]) -> BackendState:
    return next(backend for backend in backends if backend.name == candidate.backend)


def _candidates(
    backend: BackendState, request: RoutingRequest, store: Store, pricing: PricingContext
) -> list[Candidate]:
    """List the ways in which one backend could serve a request, as yet without their prices."""
    candidates = store.candidates(backend, request, pricing)
    if not request.prompt.is_first_turn and pricing.parent is None:
        # Milepost did not see the earlier turns, as after its restart. Only the engine knows which
        # slot has them, so it is left to pick.
        engines_picks = [candidate for candidate in candidates if candidate.doubt.unknown_slots]
        if engines_picks:
            return engines_picks
    return candidates


@value()
class _Pricer:
    """Prices one request's candidates, a backend at a time."""

    request: RoutingRequest
    sessions: Sessions
    pricing: PricingContext
    may_hold: bool  # a candidate may wait for admission

    def price(
        self, backend: BackendState, candidates: list[Candidate], queue: Queue, joining: float
    ) -> None:
        """Fill in the cost of one backend's candidates, and what each of them must wait for.

        `joining` is the tokens that a session pays for being new here; see `joining_tokens`.
        """
        request = self.request
        now = self.pricing.now
        capacity = backend.mirror.capacity
        speed = self.pricing.prefill_speed(backend)
        moves = backend.name != self.sessions.backend_of(self.pricing.parent)
        queue_weight = _queue_weight(backend, moves)
        blocked = _blocked_by(backend, capacity, request, queue, now)
        displaced = self._displaced(candidates, speed, moves)

        load = len(backend.running) + queue.count + backend.others
        ranking = Ranking(load, moves, self.sessions.count(backend.name))

        live_share = self._live_share(backend, capacity)
        standing = None
        if self.may_hold and (live_share > 1 or queue.overloaded):
            standing = self._standing(backend, capacity, queue)

        # The fuller the cache, the more of a prefill is another session's loss, whichever slot it
        # runs in. But a session that stays in a cache of whole entries only replaces its own.
        pushed_out = 0.0
        if live_share and (moves or capacity.shares_prefixes):
            pushed_out = live_share * uncached_tokens(request, candidates)
        # The sessions that lose those tokens are taken to be about as long as this one.
        crowding_rate = speed.rate_at(request.prompt.tokens / 2)
        leaves_copy = moves and self.pricing.parent is not None and backend.n_slots is not None

        for candidate, seconds_displaced in zip(candidates, displaced, strict=True):
            crowding_tokens = 0.0
            if (joining or pushed_out) and not request.continues(candidate.source):
                crowding_tokens = pushed_out
                if moves and not candidate.files.restore:
                    crowding_tokens += joining
            crowding_seconds = crowding_tokens / crowding_rate
            if leaves_copy and ranking.sessions:  # a backend with no sessions is worth the move
                crowding_seconds += moving_seconds(candidate, request.prompt, speed)

            step_seconds = candidate.files.seconds
            if candidate.clearing.scrub is not None:
                step_seconds += speed.seconds(0, tuning.SCRUB_TOKENS)

            candidate.cost = Cost(
                wait=_wait_seconds(backend, candidate, request, blocked, now) + queue.seconds,
                prefill=speed.seconds(candidate.reuse, request.prompt.tokens),
                displaced=seconds_displaced,
                crowding=crowding_seconds,
                files=step_seconds,
                queue_weight=queue_weight,
            )
            candidate.backend = backend.name
            candidate.ranking = ranking

            if standing and must_wait(candidate, request, backend, standing, now):
                candidate.waits_for = "admission"
            elif candidate.waits_for is None:  # otherwise the store's reason stands
                candidate.waits_for = blocked
                if candidate.after is not None:
                    candidate.waits_for = "slot"

    def _displaced(
        self, candidates: list[Candidate], speed: PrefillSpeed, moves: bool
    ) -> list[float]:
        """Return the seconds of other sessions' prefills that each candidate is charged for."""
        displaced = displaced_seconds(candidates, self.pricing, speed)
        if not moves:
            return beyond_own_room(self.request, candidates, displaced)
        if self.pricing.parent is None:
            return beyond_turnover(candidates, displaced, self.pricing)
        return displaced

    def _live_share(self, backend: BackendState, capacity: Capacity) -> float:
        """Return the share of a backend's cache that the request and the live sessions fill."""
        live = self.sessions.live.get(backend.name)
        if not live:
            return 0.0
        live.expire(self.pricing.now)
        return live.share_of(capacity, self.request.prompt, self.pricing.parent)

    def _standing(self, backend: BackendState, capacity: Capacity, queue: Queue) -> Standing | None:
        """Return what admission goes by, or None if a backend has no paged cache to protect."""
        live = self.sessions.live.get(backend.name)
        if not live or not capacity.shares_prefixes:
            return None
        has_turn = self.sessions.has_turn(
            self.pricing.parent, self.request.arrived, self.pricing.now, turn_seconds(backend)
        )
        return Standing(live, has_turn, queue.overloaded)


def _queue_weight(backend: BackendState, moves: bool) -> float:
    """Return what a second of waiting counts for. It counts for less on a session's own backend."""
    if moves:
        return 1.0
    if backend.n_slots:
        return tuning.SLOT_AFFINITY_WEIGHT
    return tuning.BATCH_AFFINITY_WEIGHT


def _blocked_by(
    backend: BackendState, capacity: Capacity, request: RoutingRequest, queue: Queue, now: float
) -> WaitReason | None:
    """Return what keeps a request from starting on a backend now, whichever slot it would take."""
    if not has_free_slot(backend, queue, request.slots_on(backend.n_slots)):
        return "slot"
    if backend.preparing is not None:  # no request may start beside another's plan
        return "slot"
    if capacity.pooled and not has_room_in_pool(request, backend, queue.first_for_pool, now):
        return "kv_pool"
    return None


def _wait_seconds(
    backend: BackendState,
    candidate: Candidate,
    request: RoutingRequest,
    blocked: WaitReason | None,
    now: float,
) -> float:
    """Estimate how long a candidate waits before its prefill starts, not counting our own queue."""
    output_seconds = backend.output_seconds

    # It waits for the earlier prefills, and meanwhile for a running request to make room.
    wait = max(backend.prefill_until - now, 0.0)
    lacks_slots = not has_free_slot(backend, NO_QUEUE, request.slots_on(backend.n_slots))
    lacks_room = lacks_slots or blocked == "kv_pool"
    if candidate.after is not None and candidate.after in backend.running:
        wait = max(wait, _seconds_left(backend.running[candidate.after], output_seconds, now))
    elif lacks_room and backend.busy_slots:
        first_end = min(
            _seconds_left(lease, output_seconds, now)
            for lease in backend.running.values()
            if lease.request
        )
        wait = max(wait, first_end)

    # Then it waits in the engine's own queue.
    answer_seconds = output_seconds or USUAL_OUTPUT_SECONDS
    wait += backend.load.waiting * answer_seconds / max(backend.load.running, 1)

    # Its model may have to be loaded, unless a cached entry shows that it has been since the probe.
    if candidate.source is None:
        wait += backend.load_seconds.get(request.model, 0.0)
    return wait


def _seconds_left(lease: Lease, output_seconds: float, now: float) -> float:
    """Estimate the time until a request ends. An overdue one needs as long again as it is late."""
    return abs(lease.prefill_end + output_seconds - now)
