"""Price every offer of every eligible backend, and pick one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from milepost.cache.mirror import Ask, Offer
from milepost.dialects.traits import Traits
from milepost.routing.cost import (
    SEATED_HASTE,
    Cost,
    crowd,
    crowding_tokens,
    displaced_tokens,
    has_seat,
    is_kin,
    wait_seconds,
)
from milepost.routing.scenes import outlook_for, scene_for
from milepost.routing.speed import DEFAULT_PREFILL_RATE
from milepost.routing.standing import Queue, Standing
from milepost.routing.threads import Threads, Turn
from milepost.steering.planning import plan_request
from milepost.steering.pricing import Sketch, sketches, stall_seconds
from milepost.steering.scene import Scene
from milepost.steering.steps import Plan
from milepost.steering.store import Store
from milepost.value import value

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
    sketch: Sketch | None = None  # on a backend that the store steers
    plan: Plan | None = None  # worked out for the winner alone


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
    scenes: dict[str, Scene] = {}
    if store is not None:
        outlook = outlook_for(store, threads, demand.turn, now)
        scenes = {each.name: s for each in standings if (s := scene_for(store, each, outlook, rates[each.name]))}
    bids = _bids(ask, demand.turn, standings, queues, threads, rates, scenes, now)
    bid = min(bids, key=strategy)
    if bid.sketch and bid.ready:
        bid = replace(bid, plan=plan_request(scenes[bid.backend], ask, bid.sketch))
    return Decision(bid, bids)


def _bids(
    ask: Ask,
    turn: Turn,
    standings: Sequence[Standing],
    queues: Mapping[str, Queue],
    threads: Threads,
    rates: Mapping[str, float],
    scenes: Mapping[str, Scene],
    now: float,
) -> list[Bid]:
    prompt, parent = ask.prompt, threads.parent(turn)
    home = threads.home(parent)
    ways = {
        each.name: sketches(scenes[each.name], ask) if each.name in scenes else [*map(Sketch, each.mirror.offers(ask))]
        for each in standings
    }
    least_unread = {name: prompt.tokens - max(way.offer.reuse for way in found) for name, found in ways.items()}
    crowds = {each.name: crowd(each, threads) for each in standings}
    quietest = min(crowds, key=crowds.__getitem__)
    bids = []
    for standing in standings:
        name = standing.name
        rate, scene, seen, queue = rates[name], scenes.get(name), ask.sighting(name), queues.get(name, NO_QUEUE)
        free = has_seat(standing, queue) and not (scene and scene.stance.blocked)
        load = len(standing.running) + queue.count + seen.others
        haste = 1.0 if standing.seats is None or name != home else max(SEATED_HASTE, scene.mobility if scene else 0.0)
        # One price for all of a backend's slots, or waiting for a busy one would beat taking a free one.
        stall = stall_seconds(scene, ask, ways[name]) if scene else 0.0
        for way in ways[name]:
            offer, crowding = way.offer, 0.0
            if name != home and not turn.side and not is_kin(offer.source, prompt) and not way.restore:
                unread, batches = (least_unread[name], least_unread[quietest]), standing.seats is None
                crowding = crowding_tokens(*unread, crowds[name], crowds[quietest], batches)
            wait = wait_seconds(standing, offer, queue, now)
            wait += seen.wait(standing.speed.reply_seconds, offer.source is not None)
            displaced = displaced_tokens(offer, prompt, parent, threads, now)
            read = (prompt.tokens - offer.reuse) / rate
            cost = Cost(wait, read, displaced / rate, crowding / rate + stall, way.seconds, haste)
            ready = free and offer.after is None
            sketch = way if scene else None
            bids.append(Bid(name, offer, cost, load, ready, threads.residents(name), name != home, sketch))
    return bids
