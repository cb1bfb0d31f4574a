"""State that replicas share through Redis. Each decides from its own ledger, which follows one log of changes."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from itertools import count

import structlog

from milepost.config import Settings
from milepost.config.redis_url import RedisAddress
from milepost.core.backend_state import BackendState
from milepost.core.request import TICKET_BITS, Candidate, Lease, RoutingRequest, Usage
from milepost.state.changes import Change, LeaseBegun, LeaseEnded, ReplicaLost, ResponseStored
from milepost.state.codec import Corrupt, NewerFormat, encode
from milepost.state.ledger import Ledger
from milepost.state.local import State
from milepost.state.redis.connection import REDIS_ERRORS, connected
from milepost.state.redis.log import RedisLog, Unjoined
from milepost.state.redis.outbox import Outbox
from milepost.state.redis.reader import Reader
from milepost.state.snapshot import as_changes, for_sharing, resumed
from milepost.state.wire import Snapshot
from milepost.store.changes import FilesFrozen

log = structlog.get_logger()

RENEWALS = 4  # in each --claim-period
LINGER = 0.01  # seconds for which changes that nobody waits on gather into one call
RETRY_SECONDS = 0.5
MOST_SEEDINGS = 2  # in a row
LEAST_LOG_BYTES = 1024**2  # before the log is folded into a snapshot


@asynccontextmanager
async def shared(
    address: RedisAddress, settings: Settings, ledger: Ledger, clock: Callable[[], float]
) -> AsyncIterator["SharedState"]:
    """Give a shared state. It does not wait for Redis, and never fails for want of it."""
    async with connected(address, settings.redis_timeout) as client:
        replica = 1 + secrets.randbelow(2**30)
        redis = RedisLog(client, settings.redis_prefix, replica, settings.redis_timeout, settings.claim_period)
        state = SharedState(ledger, redis, settings.redis_timeout, clock)
        tasks = [asyncio.create_task(state.follow()), asyncio.create_task(state.listen())]
        try:
            yield state
        finally:
            await state.sync()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await state.leave()


class SharedState(State):
    """A `State` in which one task, `follow`, does all the writing and all the hearing, so the log keeps its order."""

    def __init__(self, ledger: Ledger, redis: RedisLog, patience: float, clock: Callable[[], float]) -> None:
        super().__init__(ledger, clock)
        self._redis = redis
        self._patience = patience
        self._outbox = Outbox(redis.replica)
        self._reader = Reader(ledger, clock)
        self._tickets = count((redis.replica << TICKET_BITS) + 1)
        self._running: dict[int, Lease] = {}
        self._granted: dict[int, bool] = {}  # the leases that Redis granted, and whether they are still held
        self._joined = asyncio.Event()
        self._wake = asyncio.Event()
        self._lingering: asyncio.TimerHandle | None = None
        self._syncing: list[asyncio.Future[None]] = []
        self._compacting: asyncio.Task[None] | None = None
        self._epoch = ""  # of the log that the ledger last followed
        self._position = 0
        self._period_ends = 0.0
        self._stale = False  # a mirror is new, and must be filled
        self._outage: str | None = None
        self._drift(True)

    @property
    def status(self) -> str:
        return "offline" if self._outage or not self._epoch else "shared"

    def add_backend(self, backend: BackendState) -> None:
        super().add_backend(backend)
        self._stale = True
        self._wake.set()

    async def acquire(self, request: RoutingRequest | None, candidate: Candidate) -> Lease | None:
        lease = Lease.of(next(self._tickets), request, candidate, self._clock())
        begun = LeaseBegun(for_sharing(lease))
        if not self._joined.is_set() and not self._outage:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._joined.wait(), self._patience)
                return None
        takes_slot = request is not None and self.ledger.backends[candidate.backend].n_slots is not None
        if not (takes_slot or candidate.plan is not None):
            return self._take(lease, begun)
        if not self._joined.is_set():
            return None if candidate.plan and candidate.plan.touches_files else self._take(lease, begun)
        if rival := self._outbox.rival(begun):
            await asyncio.shield(rival)
            return None
        return await self._ask(lease, begun)

    def holds(self, lease: Lease) -> bool:
        if lease.ticket not in self._granted:
            return lease.ticket in self._running
        return self._granted[lease.ticket] and time.monotonic() < self._period_ends

    def release(self, lease: Lease, usage: Usage) -> None:
        self._running.pop(lease.ticket, None)
        self._record(LeaseEnded(lease.ticket, usage), urgent=self._granted.pop(lease.ticket, None) is not None)

    def record(self, change: Change) -> int:
        return self._record(change, urgent=not isinstance(change, ResponseStored) or bool(change.tenant))

    async def sync(self) -> None:
        if not self._outage:
            self._syncing.append(done := asyncio.get_running_loop().create_future())
            self._wake.set()
            await asyncio.shield(done)

    async def follow(self) -> None:
        while True:
            self._wake.clear()
            syncing, self._syncing = self._syncing, []
            try:
                await self._step()
            except Unjoined:
                self._lose_grants()
                self._wake.set()
                self._syncing += syncing
                continue
            except Exception as error:
                self._go_offline(error)
                syncing, self._syncing = syncing + self._syncing, []
            for done in syncing:
                done.set_result(None)
            if self._outage:
                await asyncio.sleep(RETRY_SECONDS)
            elif not self._outbox.asking:
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._redis.period / RENEWALS):
                        await self._wake.wait()

    async def listen(self) -> None:
        """Wake `follow` when another replica has written."""
        head, epoch = 0, self._epoch
        while True:
            await self._joined.wait()
            after, epoch = max(head if epoch == self._epoch else 0, self._position), self._epoch
            try:
                head, foreign = await self._redis.wait_for_append(after, RETRY_SECONDS)
            except (*REDIS_ERRORS, ValueError):
                self._wake.set()
                await asyncio.sleep(RETRY_SECONDS)
                continue
            if foreign and head > self._position:
                self._wake.set()

    async def leave(self) -> None:
        if self._compacting:
            self._compacting.cancel()
        if self._joined.is_set():
            with suppress(Unjoined, NewerFormat, *REDIS_ERRORS):
                await self._redis.exchange(self._position, self._outbox.batch()[1], leaving=True)

    def _take(self, lease: Lease, begun: LeaseBegun) -> Lease:
        self.ledger.apply(begun, lease.started)
        self._running[lease.ticket] = lease
        self._post(begun, lease.started, urgent=False)
        return lease

    async def _ask(self, lease: Lease, begun: LeaseBegun) -> Lease | None:
        granted = self._outbox.ask(begun, self._position)
        self._wake.set()
        try:
            return lease if await asyncio.shield(granted) else None
        except asyncio.CancelledError:
            granted.add_done_callback(lambda _: self.release(lease, Usage()) if granted.result() else None)
            raise

    def _record(self, change: Change, urgent: bool) -> int:
        now = self._clock()
        self._post(change, now, urgent)
        try:
            return self.ledger.apply(change, now)
        finally:
            self._changed()

    def _post(self, change: Change, now: float, urgent: bool) -> None:
        self._outbox.post(change, now)
        if urgent:
            self._wake.set()
        elif self._lingering is None:
            self._lingering = asyncio.get_running_loop().call_later(LINGER, self._stop_lingering)

    def _stop_lingering(self) -> None:
        self._lingering = None
        if self._outbox:
            self._wake.set()

    async def _step(self) -> None:
        seedings = 0
        while self._stale or not self._joined.is_set():
            await self._join()
            if (seedings := seedings + (not self._joined.is_set())) > MOST_SEEDINGS:
                raise Corrupt("what is written there cannot be read back")
        await self._exchange()
        if self._outage:
            log.info("Redis is back; state is shared again")
            self._outage = None

    async def _exchange(self) -> None:
        posts, pending_entries = self._outbox.batch()
        asked = time.monotonic()
        receipt = await self._redis.exchange(self._position, pending_entries)
        self._period_ends, self._position, self.replicas = asked + self._redis.period, receipt.head, receipt.replicas
        self._reader.hear(receipt.lines)
        for index, post in enumerate(posts):
            if post.granted and not post.granted.done() and isinstance(begun := post.entry.change, LeaseBegun):
                if granted := index not in receipt.refused:
                    self._running[begun.lease.ticket], self._granted[begun.lease.ticket] = begun.lease, True
                    self._reader.apply(begun, post.entry.at)
                self._outbox.answer(post, granted)
        if posts:
            self._outbox.confirm(posts[-1].entry.number)
            if self._outbox and len(posts) > 1:
                self._wake.set()
        if receipt.lines:
            self._changed()
        long = receipt.log_bytes > max(LEAST_LOG_BYTES, receipt.snapshot_bytes)
        busy = self._outbox.asking or self._stale or (self._compacting and not self._compacting.done())
        if long and posts and not busy and not self._reader.saw_newer:
            self._compacting = asyncio.create_task(self._compact(self._position, self._snapshot()))

    async def _compact(self, position: int, snapshot: Snapshot) -> None:
        epoch, data = self._redis.epoch, await asyncio.to_thread(encode, snapshot)
        if epoch == self._redis.epoch:
            with suppress(Unjoined, NewerFormat, *REDIS_ERRORS):  # the next exchange meets the same
                await self._redis.compact(position, data)

    def _snapshot(self) -> Snapshot:
        heard = self._reader.heard | {self._redis.replica: self._outbox.number}
        return Snapshot(heard, self._clock(), tuple(as_changes(self.ledger)))

    async def _join(self) -> None:
        self._joined.clear()
        self._outbox.refuse_all()
        self._drift(True)
        head = await self._redis.join()
        anew = self._redis.epoch != self._epoch
        try:
            if head is None or (not anew and head < self._position):  # as after a failover that lost writes
                return await self._seed()
            known = self.ledger.store.catalogue.contents() if self.ledger.store and anew else None
            position, snapshot, lines = await self._redis.load()
            self._stale = False
            await self._reader.refill(snapshot, lines)
        except Corrupt as error:
            self._reader.skip("damaged values", str(error))
            return await self._seed()
        self._position = position
        self._reconcile()
        if known and (known.files or known.tombstones):
            self.record(known)
        if anew and self._epoch:
            self.record(FilesFrozen(self._clock() + self._redis.period))
        elif self._outage:  # the others return one by one, each at its next try
            self.record(FilesFrozen(self._clock() + 2 * (RETRY_SECONDS + self._patience)))
        self._epoch = self._redis.epoch
        self._drift(False)
        self._joined.set()
        return self._changed()

    async def _seed(self) -> None:
        """Make this replica's knowledge everyone's, since Redis holds nothing of use. It then joins like any other."""
        if self._epoch:
            log.warning("Redis has lost its state; filling it again")
            self._lose_grants()
        await self._redis.seed(await asyncio.to_thread(encode, self._snapshot()))

    def _reconcile(self) -> None:
        """Add to the refilled ledger what Redis has not heard, and make it agree on what this replica runs."""
        self._outbox.confirm(self._reader.heard.get(self._redis.replica, 0))
        for entry in self._outbox.entries():
            self._reader.apply(entry.change, entry.at)
        for lease in list(self.ledger.leases.values()):
            if lease.replica == self._redis.replica and lease.ticket not in self._running:
                self.record(LeaseEnded(lease.ticket, Usage()))
        for lease in self._running.values():
            if lease.ticket not in self.ledger.leases:
                self.record(resumed(self.ledger, lease))
        for override in self._reader.unshared_overrides():
            self.record(override)
        if self.ledger.store:
            self.ledger.store.notices.clear()

    def _go_offline(self, error: Exception) -> None:
        cause = (
            f"{type(error).__name__}: {error}" if isinstance(error, (*REDIS_ERRORS, NewerFormat)) else repr(type(error))
        )
        if self._outage is None:
            log.warning("Redis cannot be used; routing from local knowledge", cause=cause.rstrip(": "))
        self._outage = cause
        self._lose_grants()
        # Their ends would go unheard, and their slots would look busy for ever.
        for replica in {lease.replica for lease in self.ledger.leases.values()} - {self._redis.replica}:
            self._reader.apply(ReplicaLost(replica), self._clock())
        self._changed()

    def _lose_grants(self) -> None:
        self._joined.clear()
        self._outbox.refuse_all()
        self._granted = dict.fromkeys(self._granted, False)
        self._drift(True)

    def _drift(self, adrift: bool) -> None:
        if self.ledger.store:
            self.ledger.store.adrift = adrift
