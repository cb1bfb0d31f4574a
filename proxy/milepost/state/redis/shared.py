"""State that replicas share through Redis.

Each replica decides from its own ledger, which follows one log of changes. Most changes take
effect here at once, and are sent in the background. Only a lease that two replicas could both
want waits for Redis to grant it.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from itertools import count

from milepost.config import Settings
from milepost.config.redis_url import RedisAddress
from milepost.core.backend_state import BackendState
from milepost.core.request import TICKET_BITS, Candidate, Lease, RoutingRequest, Usage
from milepost.state.changes import Change, LeaseBegun, LeaseEnded, ResponseStored
from milepost.state.ledger import Ledger
from milepost.state.local import State
from milepost.state.redis.connection import connected
from milepost.state.redis.follower import Follower
from milepost.state.redis.log import RedisLog
from milepost.state.redis.outbox import Grant
from milepost.state.redis.replica import Replica
from milepost.state.snapshot import for_sharing

MAX_REPLICA_NUMBER = 2**30


@asynccontextmanager
async def shared(
    address: RedisAddress,
    settings: Settings,
    ledger: Ledger,
    clock: Callable[[], float],
) -> AsyncIterator["SharedState"]:
    """Yield a shared state. This does not wait for Redis, and never fails for want of it."""
    timeout = settings.redis_timeout
    async with connected(address, timeout) as client:
        replica = 1 + secrets.randbelow(MAX_REPLICA_NUMBER)
        redis = RedisLog(client, settings.redis_prefix, replica, timeout, settings.claim_period)
        state = SharedState(ledger, redis, clock)
        follower = state.follower
        tasks = [asyncio.create_task(follower.follow()), asyncio.create_task(follower.listen())]
        try:
            yield state
        finally:
            await state.sync()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await follower.leave()


class SharedState(State):
    """A `State` that shares each change with the other replicas."""

    def __init__(self, ledger: Ledger, redis: RedisLog, clock: Callable[[], float]) -> None:
        super().__init__(ledger, clock)
        self._tickets = count((redis.replica << TICKET_BITS) + 1)
        self._replica = Replica(ledger, redis, clock, record=self.record, changed=self._changed)
        self.follower = Follower(self._replica, self._changed)

    @property
    def status(self) -> str:
        """Return `shared`, or `offline` before the first join and during an outage."""
        if self._replica.outage or not self._replica.epoch:
            return "offline"
        return "shared"

    @property
    def replicas(self) -> int:
        """Return how many replicas Redis last counted, with this one."""
        return self.follower.replicas

    def add_backend(self, backend: BackendState) -> None:
        """Add a backend, and have its mirror filled with what the other replicas know."""
        super().add_backend(backend)
        self._replica.needs_refill = True
        self.follower.exchange_now()

    async def acquire(self, request: RoutingRequest | None, candidate: Candidate) -> Lease | None:
        """Lease a candidate's place. Return None if the choice is outdated; then decide again."""
        lease = Lease.of(next(self._tickets), request, candidate, self._clock())
        begun = LeaseBegun(for_sharing(lease))
        is_joining = not self._replica.joined.is_set() and not self._replica.outage
        if is_joining:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._replica.joined.wait(), self._replica.redis.timeout)
                return None  # the ledger has been refilled since the choice

        if not self._needs_grant(request, candidate):
            return self._take_unasked(lease, begun)
        if not self._replica.joined.is_set():
            if candidate.plan and candidate.plan.touches_files:
                return None  # another replica may be using them
            return self._take_unasked(lease, begun)
        if rival := self._replica.outbox.rival(begun):
            await asyncio.shield(rival)
            return None
        return await self._ask_for_grant(lease, begun)

    def holds(self, lease: Lease) -> bool:
        """Tell whether everyone still believes in a lease. If not, its plan must stop."""
        return self._replica.leases.holds(lease)

    def release(self, lease: Lease, usage: Usage) -> None:
        """End a lease. If it was granted, others may be waiting for its place, and hear at once."""
        was_granted = self._replica.leases.remove(lease)
        self._record(LeaseEnded(lease.ticket, usage), urgent=was_granted)

    def record(self, change: Change) -> int:
        """Apply a change and share it. Return how many sessions it dropped."""
        can_linger = isinstance(change, ResponseStored) and not any(change.owner)
        return self._record(change, urgent=not can_linger)

    async def sync(self) -> None:
        """Share what has been recorded and hear what others have, unless there is an outage."""
        await self.follower.sync()

    def _needs_grant(self, request: RoutingRequest | None, candidate: Candidate) -> bool:
        """Tell whether a lease could collide with another replica's: it has a slot or a plan."""
        if request is not None and self.ledger.backends[candidate.backend].n_slots is not None:
            return True
        return candidate.plan is not None

    def _take_unasked(self, lease: Lease, begun: LeaseBegun) -> Lease:
        """Begin a lease at once, and tell the other replicas later."""
        self.ledger.apply(begun, lease.started)
        self._replica.leases.add(lease, granted=False)
        self._post(begun, lease.started, urgent=False)
        return lease

    async def _ask_for_grant(self, lease: Lease, begun: LeaseBegun) -> Lease | None:
        """Return a lease once Redis has granted it, or None if Redis refuses."""

        def release_if_granted(grant: Grant) -> None:
            if grant.result():
                self.release(lease, Usage())

        grant = self._replica.outbox.ask(begun, decided_at=self._replica.position)
        self.follower.exchange_now()
        try:
            granted = await asyncio.shield(grant)
        except asyncio.CancelledError:
            grant.add_done_callback(release_if_granted)
            raise
        if not granted:
            return None
        return lease

    def _record(self, change: Change, urgent: bool) -> int:
        now = self._clock()
        self._post(change, now, urgent)
        try:
            return self.ledger.apply(change, now)
        finally:
            self._changed()

    def _post(self, change: Change, now: float, urgent: bool) -> None:
        """Put a change in the outbox, to be sent now if `urgent`, or else with the next few."""
        self._replica.outbox.post(change, now)
        if urgent:
            self.follower.exchange_now()
        else:
            self.follower.exchange_soon()
