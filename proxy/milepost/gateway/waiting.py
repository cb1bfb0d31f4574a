"""The choose phase. Requests wait here, so that the choice is made late and a cancelled one is never sent."""

import asyncio
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

from milepost.config import Settings
from milepost.gateway.line import FIRST_ROUND, Line, Place
from milepost.gateway.refusal import RETRY_AFTER, Refusal, unavailable
from milepost.routing.choice import NO_QUEUE, STRATEGIES, Bid, Decision, Demand
from milepost.routing.cost import has_seat
from milepost.routing.standing import Queue
from milepost.state.claims import Claim
from milepost.state.interface import State

FRONT = 8  # of those that wait for one backend, how many think again when something changes
SAMPLE = 64  # of those ahead for one backend, how many are priced; the rest are taken to be like them
RETHINK = 0.5  # seconds; a wait that drags on makes other backends look better


class Named(Protocol):
    @property
    def name(self) -> str: ...


Eligible = Callable[[], Sequence[Named]]


@dataclass(slots=True, eq=False)
class Waiter(Place):
    bid: Bid | None = None  # the best so far
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    ousted: bool = False


class WaitingRoom:
    """A request sees as taken the seats that those ahead of it in the line wait for."""

    def __init__(self, settings: Settings, state: State, clock: Callable[[], float]) -> None:
        self._state = state
        self._strategy = STRATEGIES[settings.strategy]
        self._patience = settings.queue_timeout
        self._clock = clock
        self._line: Line[Waiter] = Line(settings.max_queue)

    def __len__(self) -> int:
        return len(self._line)

    async def admit(
        self, demand: Demand, eligible: Eligible, client: Hashable = None, again: bool = False
    ) -> Claim | None:
        """None once no backend is eligible. A request that comes `again` has had its wait, and goes first."""
        waiter = Waiter(client)
        deadline, rethink = self._clock() + self._patience, 0.0
        try:
            while names := [backend.name for backend in eligible()]:
                if not waiter.queued:
                    waiter.round = FIRST_ROUND if again else self._line.round_for(client, names)
                queues = self._ahead_of(waiter)
                bid = waiter.bid
                if bid is None or bid.ready or self._clock() >= rethink or self._has_news(bid, names, queues):
                    bid = self._state.ledger.decide(demand, names, queues, self._strategy, self._clock()).bid
                    rethink = self._clock() + RETHINK
                waiter.bid = bid
                self._line.move(waiter, bid.backend)
                waiter.wake.clear()
                if bid.ready:
                    if claim := await self._state.claim(demand, bid):
                        return claim
                    if self._clock() < deadline:
                        continue
                self._keep_place(waiter)
                await self._pause(waiter, deadline, front=queues.get(bid.backend, NO_QUEUE).count < FRONT)
            return None
        finally:
            if waiter.queued:
                self._line.leave(waiter)
                self.stir()

    def weigh(self, demand: Demand, backends: Sequence[Named]) -> Decision:
        """What `admit` would decide now. Changes nothing."""
        names, waiter = [backend.name for backend in backends], Waiter(None)
        waiter.round = self._line.round_for(None, names)
        return self._state.ledger.decide(demand, names, self._ahead_of(waiter), self._strategy, self._clock())

    def stir(self, everyone: bool = False) -> None:
        for waiters in self._line.by_backend.values():
            for waiter in waiters if everyone else waiters[:FRONT]:
                waiter.wake.set()

    def _has_news(self, bid: Bid, names: Sequence[str], queues: Mapping[str, Queue]) -> bool:
        """A freed seat wakes many, and deciding is dear. Those who cannot have it keep their bids."""
        standings = self._state.ledger.standings
        return bid.backend not in names or any(has_seat(standings[name], queues.get(name, NO_QUEUE)) for name in names)

    def _keep_place(self, waiter: Waiter) -> None:
        if not (waiter.queued or waiter.ousted) and (ousted := self._line.join(waiter)):
            ousted.ousted = True
            ousted.wake.set()
        if waiter.ousted:
            message = "Too many requests are waiting for a slot. Add a backend, or raise Milepost's --max-queue."
            raise Refusal(429, "queue_full", message, RETRY_AFTER)

    async def _pause(self, waiter: Waiter, deadline: float, front: bool) -> None:
        left = deadline - self._clock()
        if left <= 0:
            message = f"No slot came free in {self._patience:g} s. Add a backend, or raise Milepost's --queue-timeout."
            raise unavailable("queue_timeout", message)
        with suppress(TimeoutError):
            async with asyncio.timeout(min(left, RETHINK) if front else left):
                await waiter.wake.wait()

    def _ahead_of(self, newcomer: Waiter) -> dict[str, Queue]:
        queues = {}
        for backend, waiters in self._line.by_backend.items():
            ahead = self._line.count_ahead(newcomer, backend)
            if not ahead or (standing := self._state.ledger.standings.get(backend)) is None:
                continue
            seats, sample = standing.seats or 1, waiters[: min(ahead, SAMPLE)]
            bids = [waiter.bid for waiter in sample if waiter.bid]
            if len(standing.running) < seats:  # some pass over the free seats for one busy slot
                bids = [bid for bid in bids if bid.offer.after not in standing.running]
            if bids:
                scale = ahead / len(sample)
                seconds = sum(bid.cost.read for bid in bids) + len(bids) * standing.speed.reply_seconds / seats
                queues[backend] = Queue(round(len(bids) * scale), seconds * scale)
        return queues
