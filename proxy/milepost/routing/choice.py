"""Price every offer of every eligible backend, and pick one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from milepost.cache.mirror import Ask, Offer
from milepost.core.value import value
from milepost.dialects.traits import Traits
from milepost.routing.cost import (
    SCRUB_TOKENS,
    SEATED_HASTE,
    Cost,
    crowd,
    crowding_tokens,
    displaced_tokens,
    has_seat,
    is_kin,
    wait_seconds,
    with_own_slot,
)
from milepost.routing.speed import DEFAULT_PREFILL_RATE
from milepost.routing.standing import Queue, Standing
from milepost.routing.threads import Threads, Turn
from milepost.routing.views import view_of
from milepost.store.plan import Plan, Scrub
from milepost.store.planner import plan_request
from milepost.store.pricing import Candidate, candidates
from milepost.store.store import Store
from milepost.store.view import View

NO_QUEUE = Queue()


@value()
class Demand:
    ask: Ask | None = None  # None for work that takes no slot and leaves nothing cached
    turn: Turn = Turn()
    # No decision reads the rest. They explain it afterwards.
    request: str = ""
    tenant: str = ""
    traits: Traits | None = None


@value()
class Bid:
    backend: str
    offer: Offer
    cost: Cost
    load: int
    ready: bool  # it can be sent now
    residents: int = 0
    away: bool = False  # the conversation's last turn went elsewhere
    candidate: Candidate | None = None
    plan: Plan | None = None  # worked out for the winner alone; None if there is nothing to do first


@value()
class Decision:
    bid: Bid
    bids: Sequence[Bid]  # the reasons: all that were weighed


Strategy = Callable[[Bid], tuple[float, ...]]


def soonest(bid: Bid) -> tuple[float, ...]:
    return bid.cost.total, not bid.ready, bid.load, bid.away, bid.residents


def longest_prefix(bid: Bid) -> tuple[float, ...]:
    return -bid.offer.reuse, not bid.ready, bid.load, bid.cost.displaced, bid.away, bid.residents


STRATEGIES: Mapping[str, Strategy] = {"soonest": soonest, "longest-prefix": longest_prefix}


def choose(
    demand: Demand,
    standings: Sequence[Standing],
    queues: Mapping[str, Queue],
    threads: Threads,
    strategy: Strategy,
    now: float,
    store: Store | None = None,
) -> Decision:
    """Changes nothing. Of equal bids the first wins."""
    ask = demand.ask
    if ask is None:
        bids = [Bid(each.name, Offer(), Cost(), len(each.running), ready=True) for each in standings]
        return Decision(min(bids, key=strategy), bids)
    known = [rate for each in standings if (rate := each.speed.prefill_rate)]
    usual_rate = sum(known) / len(known) if known else DEFAULT_PREFILL_RATE
    rates = {each.name: each.speed.prefill_rate or usual_rate for each in standings}
    parent = threads.parent(demand.turn)
    views = {each.name: view_of(store, each, threads, now, rates[each.name], parent) for each in standings if store}
    pending = {each.name for each in standings if store and store.is_pending(each.name)}
    bids = _bids(ask, demand.turn, standings, queues, threads, rates, views, now)
    bids = [replace(bid, ready=False) if bid.backend in pending else bid for bid in bids] if pending else bids
    bid = min(bids, key=strategy)
    if bid.ready and (plan := _plan(bid, ask, views.get(bid.backend))):
        bid = replace(bid, plan=plan)
    return Decision(bid, bids)


def _plan(bid: Bid, ask: Ask, view: View | None) -> Plan | None:
    if view and bid.candidate:
        plan = plan_request(view, ask, bid.candidate)
        # The adapters in force can change at any time, so even an empty plan is run to check them.
        return plan if plan.step_names or plan.drops or view.capabilities.adapters else None
    return None if bid.offer.scrub is None else Plan((Scrub(bid.offer.scrub),))


def _candidates(standing: Standing, view: View | None, ask: Ask, parent: int | None) -> list[Candidate]:
    found = candidates(view, ask) if view else [*map(Candidate, standing.mirror.offers(ask))]
    if parent is None and ask.prompt.first_turn_end < ask.prompt.last_message_end:
        # It has had turns that Milepost did not see, as before a restart, and only the engine knows where they are.
        return [each for each in found if each.offer.unknown_slots] or found
    return found


def _bids(
    ask: Ask,
    turn: Turn,
    standings: Sequence[Standing],
    queues: Mapping[str, Queue],
    threads: Threads,
    rates: Mapping[str, float],
    views: Mapping[str, View | None],
    now: float,
) -> list[Bid]:
    prompt, parent = ask.prompt, threads.parent(turn)
    home = threads.home(parent)
    ways = {each.name: _candidates(each, views.get(each.name), ask, parent) for each in standings}
    least_unread = {name: prompt.tokens - max(way.offer.reuse for way in found) for name, found in ways.items()}
    crowds = {each.name: crowd(each, threads) for each in standings}
    quietest = min(crowds, key=crowds.__getitem__)
    bids = []
    for standing in standings:
        name = standing.name
        rate, seen, queue = rates[name], ask.sighting(name), queues.get(name, NO_QUEUE)
        free = has_seat(standing, queue) and standing.preparing is None
        load = len(standing.running) + queue.count + seen.others
        haste = 1.0 if standing.seats is None or name != home else SEATED_HASTE
        offers = [way.offer for way in ways[name]]
        losses = [displaced_tokens(offer, prompt, parent, threads, now) for offer in offers]
        for way, displaced in zip(ways[name], with_own_slot(offers, losses, parent is not None), strict=True):
            offer, crowding = way.offer, 0.0
            if name != home and not turn.side and not is_kin(offer.source, prompt) and not way.restore:
                unread, batches = (least_unread[name], least_unread[quietest]), standing.seats is None
                crowding = crowding_tokens(*unread, crowds[name], crowds[quietest], batches)
            wait = wait_seconds(standing, offer, queue, now)
            wait += seen.wait(standing.speed.reply_seconds, offer.source is not None)
            read = (prompt.tokens - offer.reuse) / rate
            steps = way.seconds + (offer.scrub is not None) * SCRUB_TOKENS / rate
            cost = Cost(wait, read, displaced / rate, crowding / rate, steps, haste)
            ready = free and offer.after is None and not way.waits
            bids.append(Bid(name, offer, cost, load, ready, threads.residents(name), name != home, way))
    return bids
