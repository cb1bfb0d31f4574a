"""A request's place on a backend, and what came of it."""

from dataclasses import replace

from milepost.cache.mirror import Offer, Outcome
from milepost.core.value import value
from milepost.routing.choice import Bid, Demand
from milepost.routing.cost import is_kin

TICKET_BITS = 32  # the rest of a ticket is its replica's number


@value()
class Claim:
    """Lasts from the decision to the end of the response."""

    ticket: int
    demand: Demand
    bid: Bid
    started: float
    evicts: tuple[int, ...] = ()  # the tips of the conversations that are lost to it
    unseats: tuple[int, ...] = ()  # and of those that only leave their slot

    @classmethod
    def of(cls, ticket: int, demand: Demand, bid: Bid, now: float) -> "Claim":
        offer, slack = bid.offer, demand.ask.tolerance if demand.ask else 0
        # A conversation loses its own last turn to the next, and that is no eviction.
        own = offer.source if demand.ask and is_kin(offer.source, demand.ask.prompt) else None
        evicts = tuple(
            loss.entry.last_message_hash
            for loss in offer.losses
            if loss.entry is not own and loss.tokens > slack and not loss.cached
        )
        return cls(
            ticket,
            demand,
            bid,
            now,
            evicts,
            tuple(held.last_message_hash for _, held in offer.leaving if held is not own),
        )

    @property
    def replica(self) -> int:
        return self.ticket >> TICKET_BITS

    def brief(self) -> "Claim":
        """Without the reasons for the decision, which are most of its bytes and which no other replica needs."""
        bid, offer, demand = self.bid, self.bid.offer, self.demand
        offer = Offer(offer.reuse, hint=offer.hint, slot=offer.slot)
        if demand.ask and demand.ask.sightings:
            own = tuple(seen for seen in demand.ask.sightings if seen.backend == bid.backend)
            demand = replace(demand, ask=replace(demand.ask, sightings=own))
        return replace(self, demand=demand, bid=replace(bid, offer=offer, candidate=None))


@value()
class Report:
    outcome: Outcome = Outcome(reached=0)
    read_tokens: int = 0
    prefill_seconds: float | None = None
    reply_seconds: float | None = None
    own_cached: int | None = None  # the engine's count, even where the mirror is not to learn from it
    finished: bool = False  # the answer was seen to its end, so what the slot holds is known
    first_token: float | None = None  # seconds from the request's arrival; None if no answer began
    inferred: bool = False  # the count of cached tokens comes from timing
