"""Price every candidate of every eligible backend, and pick one."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from milepost.core import tuning
from milepost.core.backend_state import DEFAULT_PREFILL_RATE, BackendState
from milepost.core.plan import Plan, Scrub
from milepost.core.protocols import Capacity, Outlook, Store
from milepost.core.request import Candidate, Cost, Lease, Loss, RoutingRequest, WaitReason
from milepost.core.value import value
from milepost.scheduler.admission import must_wait
from milepost.scheduler.fit import has_room_in_pool
from milepost.scheduler.sessions import Sessions

BATCH_SLOTS = 4  # sessions that a batching server takes before it counts as crowded
USUAL_OUTPUT_SECONDS = 1.0  # until an answer has been timed


@value()
class Queue:
    """The earlier requests that wait in Milepost for one backend."""

    count: int = 0
    seconds: float = 0.0
    tokens: int = 0  # of their prompts


NO_QUEUE = Queue()

Strategy = Callable[[Candidate], tuple[float, ...]]  # the least wins, and of equal ones the first


def soonest(candidate: Candidate) -> tuple[float, ...]:
    return candidate.cost.total, not candidate.ready, candidate.load, candidate.moves, candidate.sessions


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

    rates = [rate for each in backends if (rate := each.prefill_rate)]
    usual_rate = sum(rates) / len(rates) if rates else DEFAULT_PREFILL_RATE
    outlook = Outlook(now, partial(sessions.p_return, now=now), sessions.parent(request), usual_rate)
    found = {each.name: _candidates(each, request, store, outlook) for each in backends}
    crowding = _crowding_tokens(request, backends, found, sessions)
    affinity_backend = sessions.backend_of(outlook.parent)

    for backend in backends:
        name, queue = backend.name, queues.get(backend.name, NO_QUEUE)
        rate = backend.prefill_rate or usual_rate
        moves = name != affinity_backend
        capacity, live = backend.mirror.capacity, sessions.live.get(name)
        blocked = _blocked_by(backend, capacity, request, queue)
        share = 0.0
        if live:
            live.expire(now)
            share = live.share_of(capacity, request.prompt, outlook.parent)
        queue_weight = 1.0 if moves else tuning.AFFINITY_QUEUE_WEIGHT
        if backend.n_slots is None:
            queue_weight = tuning.BATCH_M if moves else tuning.BATCH_W
        for candidate, displaced in zip(found[name], _displaced_tokens(found[name], outlook), strict=True):
            crowds = name in crowding and moves and not (candidate.restore or request.continues(candidate.source))
            candidate.cost = Cost(
                wait=_wait_seconds(backend, candidate, request, blocked, now) + queue.seconds,
                prefill=(request.prompt.tokens - candidate.reuse) / rate,
                displaced=displaced / rate,
                crowding=crowding[name] / rate if crowds else 0.0,
                files=candidate.file_seconds + (0.0 if candidate.scrub is None else tuning.SCRUB_TOKENS / rate),
                queue_weight=queue_weight,
            )
            candidate.backend, candidate.moves, candidate.sessions = name, moves, sessions.count(name)
            candidate.load = len(backend.running) + queue.count + backend.others
            candidate.waits_for = candidate.waits_for or ("slot" if candidate.after is not None else blocked)
            if may_hold and backend.busy_slots and live and must_wait(candidate, request, live, share):
                candidate.waits_for = "admission"

    ranked = sorted([candidate for candidates in found.values() for candidate in candidates], key=strategy)
    if ranked[0].waits_for == "admission":  # nothing is held while some cache has room
        ranked.sort(key=lambda candidate: candidate.waits_for == "admission")
    winner = ranked[0]
    if winner.ready:
        chosen = next(each for each in backends if each.name == winner.backend)
        winner.plan = store.plan(chosen, request, winner, outlook)
    return ranked


def has_free_slot(backend: BackendState, queue: Queue) -> bool:
    return backend.n_slots is None or backend.busy_slots + queue.count < backend.n_slots


def _blocked_by(backend: BackendState, capacity: Capacity, request: RoutingRequest, queue: Queue) -> WaitReason | None:
    if not has_free_slot(backend, queue) or backend.preparing is not None:
        return "slot"
    if capacity.pooled and backend.context and not has_room_in_pool(request, backend, backend.context, queue.tokens):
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

    wait = max(backend.prefill_until - now, 0.0)
    if candidate.after is not None and candidate.after in backend.running:
        wait = max(wait, left(backend.running[candidate.after]))
    elif backend.busy_slots and (blocked == "kv_pool" or backend.busy_slots >= (backend.n_slots or math.inf)):
        wait = max(wait, min(left(lease) for lease in backend.running.values() if lease.request))
    wait += backend.load.waiting * (output or USUAL_OUTPUT_SECONDS) / max(backend.load.running, 1)
    if candidate.source is None:  # or it has served this model since it was probed
        wait += backend.load_seconds.get(request.model, 0.0)
    return wait


def _displaced_tokens(candidates: Sequence[Candidate], outlook: Outlook) -> list[float]:
    """Give for each of a backend's candidates the tokens that other sessions are expected to prefill again.

    Two sessions that share a slot for its system prompt overwrite each other on every turn, whereas prefilling that
    prompt a second time is paid once. So a candidate that gives a session a slot of its own is credited with that
    prefill. A new session may never return, so it is credited only for an empty slot.
    """
    displaced = [sum([_expected_loss(loss, outlook) for loss in each.losses], 0.0) for each in candidates]
    if len(candidates) == 1:
        return displaced
    pairs = list(zip(candidates, displaced, strict=True))
    sharing = min((tokens for each, tokens in pairs if not each.system_prefill), default=0.0)
    for index, (each, tokens) in enumerate(pairs):
        if sharing >= tuning.SCRUB_TOKENS and tokens <= sharing * tuning.OWN_SLOT_LOSS:
            if outlook.parent is not None:
                displaced[index] -= each.system_prefill
            elif not each.leaving:
                displaced[index] -= each.system_prefill * tuning.NEW_SESSION_RETURNS
    return displaced


def _expected_loss(loss: Loss, outlook: Outlook) -> float:
    session = loss.entry.last_message_hash
    return 0.0 if loss.inevitable or session == outlook.parent else loss.tokens * outlook.p_return(session)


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
                prices[backend.name] = max((uncached[quietest] - uncached[backend.name]) * ratio, 0.0) * tuning.BATCH_C
            else:
                prices[backend.name] = max(uncached[quietest] * ratio - uncached[backend.name], 0.0)
    return prices
