"""Price every offer of every eligible backend, and pick one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from milepost.cache.mirror import Ask, Offer
from milepost.routing.cost import Cost, crowd, crowding_tokens, displaced_tokens, has_seat, is_kin, wait_seconds
from milepost.routing.speed import DEFAULT_PREFILL_RATE
from milepost.routing.standing import Queue, Standing
from milepost.routing.threads import Threads, Turn

NO_QUEUE = Queue()


@dataclass(frozen=True, slots=True)
class Demand:
    ask: Ask | None = None  # None for work that takes no slot and leaves nothing cached
    turn: Turn = Turn()  # noqa: RUF009 - frozen


@dataclass(frozen=True, slots=True)
class Bid:
    backend: str
    offer: Offer
    cost: Cost
    load: int
    ready: bool  # it can be sent now
    residents: int = 0
    away: bool = False  # the conversation's last turn went elsewhere


@dataclass(frozen=True, slots=True)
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
) -> Decision:
    """Changes nothing. Of equal bids the first wins."""
    if demand.ask is None:
        bids = [Bid(each.name, Offer(), Cost(), len(each.running), ready=True) for each in standings]
    else:
        bids = _bids(demand.ask, demand.turn, standings, queues, threads, now)
    return Decision(min(bids, key=strategy), bids)


def _bids(
    ask: Ask, turn: Turn, standings: Sequence[Standing], queues: Mapping[str, Queue], threads: Threads, now: float
) -> list[Bid]:
    prompt, parent = ask.prompt, threads.parent(turn)
    home = threads.home(parent)
    usual_rate = fmean([rate for each in standings if (rate := each.speed.prefill_rate)] or [DEFAULT_PREFILL_RATE])
    offers = {each.name: each.mirror.offers(ask) for each in standings}
    crowds = {each.name: crowd(each, threads) for each in standings}
    quietest = min(crowds, key=crowds.__getitem__)
    unread_at_quietest = prompt.tokens - max(offer.reuse for offer in offers[quietest])
    bids = []
    for standing in standings:
        name, rate = standing.name, standing.speed.prefill_rate or usual_rate
        queue = queues.get(name, NO_QUEUE)
        for offer in offers[name]:
            unread = prompt.tokens - offer.reuse
            crowding = 0.0
            if name != home and not turn.side and not is_kin(offer.source, prompt):
                least_unread = prompt.tokens - max(each.reuse for each in offers[name])
                crowding = crowding_tokens(least_unread, unread_at_quietest, crowds[name], crowds[quietest])
            displaced = displaced_tokens(offer, prompt, parent, threads, now)
            cost = Cost(wait_seconds(standing, offer, queue, now), unread / rate, displaced / rate, crowding / rate)
            ready = offer.after is None and has_seat(standing, queue)
            load = len(standing.running) + queue.count
            bids.append(Bid(name, offer, cost, load, ready, threads.residents(name), name != home))
    return bids
