"""Price every candidate of every eligible backend, and pick one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from milepost.core import tuning
from milepost.core.backend_state import BackendState
from milepost.core.plan import Plan, Scrub
from milepost.core.prefill_speed import PrefillSpeed, usual_speed
from milepost.core.protocols import Capacity, Outlook, Store
from milepost.core.request import Candidate, Cost, Lease, Loss, RoutingRequest, WaitReason
from milepost.core.value import value
from milepost.scheduler.admission import Standing, must_wait, turn_seconds
from milepost.scheduler.fit import has_room_in_pool
from milepost.scheduler.sessions import Sessions

BATCH_SLOTS = 4  # sessions that a batching server takes before it counts as crowded
USUAL_OUTPUT_SECONDS = 1.0  # until an answer has been timed


@value()
class Queue:
    """The earlier requests that wait in Milepost for one backend."""

    count: int = 0  # of those that will take the next free slots
    seconds: float = 0.0
    first_for_pool: RoutingRequest | None = None  # the earliest that waits for room in a shared KV pool
    held_tokens: int = 0  # what those that wait for admission will prefill
    overloaded: bool = False  # the first in line waits for admission, which may be this very request


NO_QUEUE = Queue()

Strategy = Callable[[Candidate], tuple[float, ...]]  # the least wins, and of equal ones the first


def soonest(candidate: Candidate) -> tuple[float, ...]:
    return candidate.cost.total, not candidate.ready, candidate.load, candidate.moves, candidate.sessions


def soonest_ready(candidate: Candidate) -> tuple[float, ...]:
    """Rank for a request that has waited long enough for a better place."""
    return not candidate.ready, *soonest(candidate)


def longest_prefix(candidate: Candidate) -> tuple[float, ...]:
    ties = not candidate.ready, candidate.load, candidate.cost.displaced, candidate.moves, candidate.sessions
    return -candidate.reuse, *ties


STRATEGIES: Mapping[str, Strategy] = {"soonest": soonest, "longest-prefix": longest_prefix}


class NullStore:
    """The `Store` without `--steer store`. It adds nothing to a mirror's candidates."""

    def candidates(self, backend: BackendState, request: RoutingRequest, outlook: Outlook) -> list[Candidate]:
        return backend.mirror.match(request)

    def plan(self, backend: BackendState, request: RoutingRequest, winner: Candidate, outlook: Outlook) -> Plan | None:
        return None if winner.scrub is None else Plan((Scrub(winner.scrub),))

    def apply(self, change: object, backends: Mapping[str, BackendState], now: float) -> int:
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
    """Rank the ways to serve a request, the winner first and with its plan. `may_hold` allows a wait for admission."""
    if request is None:
        return sorted((Candidate(backend=each.name, load=len(each.running)) for each in backends), key=strategy)

    speeds = [speed for backend in backends if (speed := backend.prefill_speed)]
    outlook = Outlook(now, partial(sessions.p_return, now=now), sessions.parent(request), usual_speed(speeds))
    found = {each.name: _candidates(each, request, store, outlook) for each in backends}
    crowding = _crowding_tokens(request, backends, found, sessions)
    ranked: list[Candidate] = []
    for backend in backends:
        name = backend.name
        situation = _Situation(backend, queues.get(name, NO_QUEUE), crowding.get(name, 0.0), may_hold)
        _price(found[name], request, situation, sessions, outlook)
        ranked += found[name]
    ranked.sort(key=strategy)
    # Nothing is held while another backend would take it. An empty backend's hold is too short to be worth a move.
    if ranked[0].waits_for == "admission" and any(b.busy_slots for b in backends if b.name == ranked[0].backend):
        ranked.sort(key=lambda candidate: candidate.waits_for == "admission")

    winner = ranked[0]
    if winner.waits_for is None:
        chosen = next(each for each in backends if each.name == winner.backend)
        winner.plan = store.plan(chosen, request, winner, outlook)
    return ranked


class _Situation(NamedTuple):
    backend: BackendState
    queue: Queue
    crowding: float  # tokens
    may_hold: bool


def _price(
    candidates: list[Candidate], request: RoutingRequest, situation: _Situation, sessions: Sessions, outlook: Outlook
) -> None:
    """Fill in the cost of one backend's candidates, and what each must wait for."""
    backend, queue, crowding, may_hold = situation
    name, capacity = backend.name, backend.mirror.capacity
    speed = outlook.prefill_speed(backend)
    crowding_rate = speed.rate_at(request.prompt.tokens / 2)  # the others are taken to be about as long
    moves = name != sessions.backend_of(outlook.parent)
    affinity_weight = tuning.SLOT_AFFINITY_WEIGHT if backend.n_slots else tuning.BATCH_AFFINITY_WEIGHT
    blocked = _blocked_by(backend, capacity, request, queue, outlook.now)
    live, live_share = sessions.live.get(name), 0.0
    if live:
        live.expire(outlook.now)
        live_share = live.share_of(capacity, request.prompt, outlook.parent)
    standing = None
    if may_hold and live and capacity.shares_prefixes and (live_share > 1 or queue.overloaded):
        has_turn = sessions.has_turn(outlook.parent, request.arrived, outlook.now, turn_seconds(backend))
        standing = Standing(live, has_turn, queue.overloaded)
    # The fuller the cache, the more of a prefill is another session's loss, whichever slot it runs in. A session that
    # stays in a cache of whole entries only replaces its own.
    pushed_out = 0.0
    if live_share and (moves or capacity.shares_prefixes):
        pushed_out = live_share * (request.prompt.tokens - max([each.reuse for each in candidates]))

    for candidate, displaced in zip(candidates, _displaced_seconds(candidates, outlook, speed), strict=True):
        crowds = 0.0
        if (crowding or pushed_out) and not request.continues(candidate.source):
            crowds = pushed_out + (crowding if moves and not candidate.restore else 0.0)
        candidate.cost = Cost(
            wait=_wait_seconds(backend, candidate, request, blocked, outlook.now) + queue.seconds,
            prefill=speed.seconds(candidate.reuse, request.prompt.tokens),
            displaced=displaced,
            crowding=crowds / crowding_rate,
            files=candidate.file_seconds + (0.0 if candidate.scrub is None else speed.seconds(0, tuning.SCRUB_TOKENS)),
            queue_weight=1.0 if moves else affinity_weight,
        )
        candidate.backend, candidate.moves, candidate.sessions = name, moves, sessions.count(name)
        candidate.load = len(backend.running) + queue.count + backend.others
        if standing and must_wait(candidate, request, backend, standing, outlook.now):
            candidate.waits_for = "admission"
        elif candidate.waits_for is None:
            candidate.waits_for = blocked if candidate.after is None else "slot"


def has_free_slot(backend: BackendState, queue: Queue, slots: int = 1) -> bool:
    return backend.n_slots is None or backend.busy_slots + queue.count + slots <= backend.n_slots


def _blocked_by(
    backend: BackendState, capacity: Capacity, request: RoutingRequest, queue: Queue, now: float
) -> WaitReason | None:
    if not has_free_slot(backend, queue, request.slots_on(backend.n_slots)) or backend.preparing is not None:
        return "slot"
    if capacity.pooled and not has_room_in_pool(request, backend, queue.first_for_pool, now):
        return "kv_pool"
    return None


def _candidates(backend: BackendState, request: RoutingRequest, store: Store, outlook: Outlook) -> list[Candidate]:
    found = store.candidates(backend, request, outlook)
    if outlook.parent is None and request.prompt.first_turn_end < request.prompt.last_message_end:
        # It has had turns that Milepost did not see, as before a restart, and only the engine knows where they are.
        return [each for each in found if each.unknown_slots] or found
    return found


def _wait_seconds(
    backend: BackendState, candidate: Candidate, request: RoutingRequest, blocked: WaitReason | None, now: float
) -> float:
    """Estimate the wait for earlier prefills, for a slot, for the engine's own queue and for the model to load."""
    output = backend.output_seconds

    def left(lease: Lease) -> float:
        return abs(lease.prefill_end + output - now)  # one that is overdue is expected to need as long again

    lacks_slots = not has_free_slot(backend, NO_QUEUE, request.slots_on(backend.n_slots))
    wait = max(backend.prefill_until - now, 0.0)
    if candidate.after is not None and candidate.after in backend.running:
        wait = max(wait, left(backend.running[candidate.after]))
    elif backend.busy_slots and (blocked == "kv_pool" or lacks_slots):
        wait = max(wait, min(left(lease) for lease in backend.running.values() if lease.request))
    wait += backend.load.waiting * (output or USUAL_OUTPUT_SECONDS) / max(backend.load.running, 1)
    if candidate.source is None:  # or it has served this model since it was probed
        wait += backend.load_seconds.get(request.model, 0.0)
    return wait


def _displaced_seconds(candidates: Sequence[Candidate], outlook: Outlook, speed: PrefillSpeed) -> list[float]:
    """Return, for each of a backend's candidates, how long other sessions are expected to prefill again.

    Two sessions that share a slot for its system prompt overwrite each other on every turn, whereas prefilling that
    prompt a second time is paid once. So a candidate that gives a session a slot of its own is credited with that
    prefill. A new session may never return, so it is credited only for an empty slot.
    """
    displaced = [_expected_loss(each.losses, outlook, speed) if each.losses else 0.0 for each in candidates]
    if len(candidates) == 1:
        return displaced
    pairs = list(zip(candidates, displaced, strict=True))
    sharing = min((seconds for each, seconds in pairs if not each.system_prefill), default=0.0)
    sharing_matters = sharing >= speed.seconds(0, tuning.SCRUB_TOKENS)
    for index, (each, seconds) in enumerate(pairs):
        if sharing_matters and seconds <= sharing * tuning.OWN_SLOT_LOSS:
            credit = speed.seconds(0, each.system_prefill)
            if outlook.parent is not None:
                displaced[index] -= credit
            elif not each.leaving:
                displaced[index] -= credit * tuning.NEW_SESSION_RETURNS
    return displaced


def _expected_loss(losses: Iterable[Loss], outlook: Outlook, speed: PrefillSpeed) -> float:
    priced = [loss for loss in losses if not loss.inevitable and loss.entry.last_message_hash != outlook.parent]
    expected = 0.0
    for loss in priced:
        end = loss.entry.length
        seconds = speed.seconds(max(end - loss.tokens, 0), max(end, loss.tokens))
        expected += seconds * outlook.p_return(loss.entry.last_message_hash)
    return expected


def _crowding_tokens(
    request: RoutingRequest,
    backends: Sequence[BackendState],
    found: Mapping[str, Sequence[Candidate]],
    sessions: Sessions,
) -> dict[str, float]:
    """Give what a new session pays for joining each backend that is full while another is quieter.

    Agents pause between turns, so load is often nil at each decision, and a shared system prompt would draw them all
    to one backend. Prefilling it on a second is paid once; the queues and evictions would go on.
    """
    if request.side or len(backends) == 1:
        return {}
    sessions_per_slot = {
        each.name: (max(sessions.count(each.name), each.busy_slots) + 1) / (each.n_slots or BATCH_SLOTS)
        for each in backends
    }
    uncached = {name: request.prompt.tokens - max([each.reuse for each in found[name]]) for name in found}
    quietest = min(sessions_per_slot, key=sessions_per_slot.__getitem__)
    prices = {}
    for backend in backends:
        here, least = sessions_per_slot[backend.name], sessions_per_slot[quietest]
        if here > max(least, 1.0):
            ratio = min(here / least, tuning.MOST_CROWDING)
            if backend.n_slots is None:  # with room for everyone, only the pull of the shared prompt has to be undone
                pull = min(uncached[quietest] - uncached[backend.name], request.prompt.system_end)
                prices[backend.name] = max(pull * ratio, 0.0)
            else:
                prices[backend.name] = max(uncached[quietest] * ratio - uncached[backend.name], 0.0)
    return prices
