"""State that replicas share through Redis.

Each replica decides from its own ledger, which follows one log of changes. Most changes take
effect here at once, and are sent in the background. Only a lease that two replicas could both
want waits for Redis to grant it.

After any error the replica joins again: it refills its ledger from Redis, and adds what Redis has
not heard. Until then it routes from what it knows, and leaves the store's files alone.
"""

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
from milepost.state.redis.log import Receipt, RedisLog, Unjoined
from milepost.state.redis.outbox import Grant, Outbox, Post
from milepost.state.redis.own_leases import OwnLeases
from milepost.state.redis.reader import Reader
from milepost.state.snapshot import as_changes, for_sharing, resumed, usage_changes
from milepost.state.wire import Snapshot
from milepost.store.changes import FilesFrozen

log = structlog.get_logger()

RENEWALS_PER_PERIOD = 4  # so that one late exchange does not end a --claim-period
LINGER_SECONDS = 0.01  # for which changes that nobody waits on gather into one exchange
RETRY_SECONDS = 0.5
MAX_SEEDINGS = 2  # in a row, before Redis counts as unusable
MIN_LOG_BYTES = 1024**2  # before the log is folded into a snapshot
MAX_REPLICA_NUMBER = 2**30
CALL_ERRORS = (Unjoined, NewerFormat, *REDIS_ERRORS)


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
        state = SharedState(ledger, redis, timeout, clock)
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
    """A `State` that shares each change with the other replicas.

    One task, `follow`, does all the writing and all the reading, so the log keeps its order.
    """

    def __init__(
        self,
        ledger: Ledger,
        redis: RedisLog,
        timeout: float,
        clock: Callable[[], float],
    ) -> None:
        super().__init__(ledger, clock)
        self._redis = redis
        self._timeout = timeout
        self._outbox = Outbox(redis.replica)
        self._reader = Reader(ledger, clock)
        self._leases = OwnLeases()
        self._tickets = count((redis.replica << TICKET_BITS) + 1)

        self._joined = asyncio.Event()
        self._epoch = ""  # of the log that the ledger last followed
        self._position = 0  # up to which the ledger has followed it
        self._needs_refill = False  # a backend's mirror is new, and must be filled from the log
        self._outage: str | None = None  # why Redis cannot be used

        self._wake = asyncio.Event()  # set to have `follow` make an exchange now
        self._linger_timer: asyncio.TimerHandle | None = None
        self._sync_waiters: list[asyncio.Future[None]] = []
        self._compaction: asyncio.Task[None] | None = None
        self._tell_store(disconnected=True)

    @property
    def status(self) -> str:
        """Return `shared`, or `offline` before the first join and during an outage."""
        if self._outage or not self._epoch:
            return "offline"
        return "shared"

    def add_backend(self, backend: BackendState) -> None:
        """Add a backend, and have its mirror filled with what the other replicas know."""
        super().add_backend(backend)
        self._needs_refill = True
        self._wake.set()

    async def acquire(self, request: RoutingRequest | None, candidate: Candidate) -> Lease | None:
        """Lease a candidate's place. Return None if the choice is outdated; then decide again."""
        lease = Lease.of(next(self._tickets), request, candidate, self._clock())
        begun = LeaseBegun(for_sharing(lease))
        is_joining = not self._joined.is_set() and not self._outage
        if is_joining:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._joined.wait(), self._timeout)
                return None  # the ledger has been refilled since the choice

        if not self._needs_grant(request, candidate):
            return self._take_unasked(lease, begun)
        if not self._joined.is_set():
            if candidate.plan and candidate.plan.touches_files:
                return None  # another replica may be using them
            return self._take_unasked(lease, begun)
        if rival := self._outbox.rival(begun):
            await asyncio.shield(rival)
            return None
        return await self._ask_for_grant(lease, begun)

    def holds(self, lease: Lease) -> bool:
        """Tell whether everyone still believes in a lease. If not, its plan must stop."""
        return self._leases.holds(lease)

    def release(self, lease: Lease, usage: Usage) -> None:
        """End a lease. If it was granted, others may be waiting for its place, and hear at once."""
        was_granted = self._leases.remove(lease)
        self._record(LeaseEnded(lease.ticket, usage), urgent=was_granted)

    def record(self, change: Change) -> int:
        """Apply a change and share it. Return how many sessions it dropped."""
        can_linger = isinstance(change, ResponseStored) and not any(change.owner)
        return self._record(change, urgent=not can_linger)

    async def sync(self) -> None:
        """Wait for one whole exchange with Redis, unless there is an outage."""
        if self._outage:
            return
        done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._sync_waiters.append(done)
        self._wake.set()
        await asyncio.shield(done)

    async def follow(self) -> None:
        """Make an exchange whenever one is due, and join again after errors, until cancelled."""
        while True:
            self._wake.clear()
            # Only those who asked before this exchange began are served by it.
            served = self._take_sync_waiters()
            try:
                await self._step()
            except Unjoined:
                self._lose_grants()
                self._wake.set()
                self._sync_waiters += served
                continue
            except Exception as error:
                self._go_offline(error)
                served += self._take_sync_waiters()  # nobody waits out an outage
            for done in served:
                done.set_result(None)

            if self._outage:
                await asyncio.sleep(RETRY_SECONDS)
            elif not self._outbox.awaits_grant:
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._redis.period / RENEWALS_PER_PERIOD):
                        await self._wake.wait()

    async def listen(self) -> None:
        """Wake `follow` whenever another replica has written, until cancelled."""
        head = 0
        epoch = self._epoch
        while True:
            await self._joined.wait()
            if epoch != self._epoch:  # a new log counts its positions from 0
                epoch = self._epoch
                head = 0
            try:
                growth = await self._redis.wait_for_append(max(head, self._position), RETRY_SECONDS)
            except (*REDIS_ERRORS, ValueError):
                self._wake.set()
                await asyncio.sleep(RETRY_SECONDS)
                continue
            head = growth.head
            if growth.by_other_replica and head > self._position:
                self._wake.set()

    async def leave(self) -> None:
        """Send the last changes, and tell the others that this replica's leases have ended."""
        if self._compaction:
            self._compaction.cancel()
        if self._joined.is_set():
            with suppress(*CALL_ERRORS):
                pending_entries = self._outbox.batch().pending_entries
                await self._redis.exchange(self._position, pending_entries, leaving=True)

    # Leases and other changes

    def _needs_grant(self, request: RoutingRequest | None, candidate: Candidate) -> bool:
        """Tell whether a lease could collide with another replica's: it has a slot or a plan."""
        if request is not None and self.ledger.backends[candidate.backend].n_slots is not None:
            return True
        return candidate.plan is not None

    def _take_unasked(self, lease: Lease, begun: LeaseBegun) -> Lease:
        """Begin a lease at once, and tell the other replicas later."""
        self.ledger.apply(begun, lease.started)
        self._leases.add(lease, granted=False)
        self._post(begun, lease.started, urgent=False)
        return lease

    async def _ask_for_grant(self, lease: Lease, begun: LeaseBegun) -> Lease | None:
        """Return a lease once Redis has granted it, or None if Redis refuses."""

        def release_if_granted(grant: Grant) -> None:
            if grant.result():
                self.release(lease, Usage())

        grant = self._outbox.ask(begun, decided_at=self._position)
        self._wake.set()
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
        self._outbox.post(change, now)
        if urgent:
            self._wake.set()
        elif self._linger_timer is None:
            loop = asyncio.get_running_loop()
            self._linger_timer = loop.call_later(LINGER_SECONDS, self._stop_lingering)

    def _stop_lingering(self) -> None:
        self._linger_timer = None
        if self._outbox:
            self._wake.set()

    # Exchanges

    def _take_sync_waiters(self) -> list[asyncio.Future[None]]:
        waiters = self._sync_waiters
        self._sync_waiters = []
        return waiters

    async def _step(self) -> None:
        """Join if that is needed, and make one exchange."""
        seedings = 0
        while self._needs_refill or not self._joined.is_set():
            await self._join_or_seed()
            if not self._joined.is_set():
                seedings += 1
            if seedings > MAX_SEEDINGS:
                raise Corrupt("what is written there cannot be read back")
        await self._exchange()
        if self._outage:
            log.info("Redis is back; state is shared again")
            self._outage = None

    async def _exchange(self) -> None:
        """Send a batch from the outbox, and apply what the other replicas have written."""
        posts, pending_entries = self._outbox.batch()
        sent_at = time.monotonic()
        receipt = await self._redis.exchange(self._position, pending_entries)
        # Redis starts the period later than this, so it never ends there first.
        self._leases.period_ends = sent_at + self._redis.period
        self._position = receipt.head
        self.replicas = receipt.replicas

        self._reader.hear(receipt.entries)
        for index, post in enumerate(posts):
            self._answer_grant(post, granted=index not in receipt.refused)
        if posts:
            self._outbox.confirm(posts[-1].entry.number)
            if self._outbox and len(posts) > 1:
                self._wake.set()
        if receipt.entries:
            self._changed()
        if posts and self._should_compact(receipt):
            self._compaction = asyncio.create_task(self._compact(self._position, self._snapshot()))

    def _answer_grant(self, post: Post, *, granted: bool) -> None:
        """If a post is a lease that waits for its grant, begin it or refuse it."""
        if post.grant is None or post.grant.done():
            return
        begun = post.entry.change
        assert isinstance(begun, LeaseBegun)
        if granted:
            self._leases.add(begun.lease, granted=True)
            self._reader.apply(begun, post.entry.at)
        self._outbox.answer(post, granted)

    def _should_compact(self, receipt: Receipt) -> bool:
        """Tell whether the log has outgrown its snapshot, and this ledger can make a full one."""
        if receipt.log_bytes <= max(MIN_LOG_BYTES, receipt.snapshot_bytes):
            return False
        if self._compaction and not self._compaction.done():
            return False
        lacks_entries = self._needs_refill or self._reader.saw_newer
        return not lacks_entries and not self._outbox.awaits_grant

    async def _compact(self, position: int, snapshot: Snapshot) -> None:
        """Store a snapshot, unless the log has been replaced while it was being encoded."""
        epoch = self._redis.epoch
        data = await asyncio.to_thread(encode, snapshot)
        if epoch == self._redis.epoch:
            with suppress(*CALL_ERRORS):  # the next exchange meets the same error
                await self._redis.compact(position, data)

    def _snapshot(self) -> Snapshot:
        """Return the ledger as a snapshot. It includes the changes that are still in the outbox."""
        heard = self._reader.heard | {self._redis.replica: self._outbox.last_number}
        return Snapshot(heard, self._clock(), tuple(as_changes(self.ledger)))

    # Joining, and losing Redis

    async def _join_or_seed(self) -> None:
        """Refill the ledger from Redis and be joined, or seed Redis if it holds nothing of use."""
        self._joined.clear()
        self._outbox.refuse_all()
        self._tell_store(disconnected=True)
        head = await self._redis.join()
        is_new_epoch = self._redis.epoch != self._epoch
        own_catalogue = None
        try:
            # A failover can lose the last writes.
            has_lost_writes = head is not None and not is_new_epoch and head < self._position
            if head is None or has_lost_writes:
                await self._seed()
                return
            if self.ledger.store and is_new_epoch:
                own_catalogue = self.ledger.store.catalogue.contents()
            contents = await self._redis.load()
            self._needs_refill = False
            await self._reader.refill(contents.snapshot, contents.entries)
        except Corrupt as error:
            self._reader.warn_of_skipping("damaged values", str(error))
            await self._seed()
            return

        self._position = contents.head
        self._reconcile()
        if own_catalogue and (own_catalogue.files or own_catalogue.tombstones):
            self.record(own_catalogue)
        self._freeze_files_for_absent_replicas(is_new_epoch)
        self._epoch = self._redis.epoch
        self._tell_store(disconnected=False)
        self._joined.set()
        self._changed()

    async def _seed(self) -> None:
        """Start a new log from this replica's ledger. The replica then joins it like any other."""
        if self._epoch:
            log.warning("Redis has lost its state; filling it again")
            self._lose_grants()
        data = await asyncio.to_thread(encode, self._snapshot())
        await self._redis.seed(data)

    def _reconcile(self) -> None:
        """Add what Redis has not heard to the refilled ledger, and correct our leases in it."""
        self._outbox.confirm(self._reader.heard.get(self._redis.replica, 0))
        for entry in self._outbox.entries():
            self._reader.apply(entry.change, entry.at)

        running = self._leases.running
        for lease in list(self.ledger.leases.values()):
            if lease.replica == self._redis.replica and lease.ticket not in running:
                self.record(LeaseEnded(lease.ticket, Usage()))
        for lease in running.values():
            if lease.ticket not in self.ledger.leases:
                self.record(resumed(self.ledger, lease))

        for override in self._reader.unshared_overrides():
            self.record(override)
        for counted in usage_changes(self.ledger.usage.take_unheard()):
            self.record(counted)
        if self.ledger.store:
            self.ledger.store.notices.clear()

    def _freeze_files_for_absent_replicas(self, is_new_epoch: bool) -> None:
        """After a lost log or an outage, freeze the files until the others can have joined too."""
        log_was_replaced = is_new_epoch and bool(self._epoch)
        if log_was_replaced:
            self.record(FilesFrozen(self._clock() + self._redis.period))
        elif self._outage:  # the others return one by one, each at its next try
            self.record(FilesFrozen(self._clock() + 2 * (RETRY_SECONDS + self._timeout)))

    def _go_offline(self, error: Exception) -> None:
        """Begin or continue an outage, in which this replica routes from what it knows."""
        cause = repr(type(error))  # the text of an unexpected error could quote anything
        if isinstance(error, (*REDIS_ERRORS, NewerFormat)):
            cause = f"{type(error).__name__}: {error}"
        if self._outage is None:
            warning = "Redis cannot be used; routing from local knowledge"
            log.warning(warning, cause=cause.rstrip(": "))
        self._outage = cause
        self._lose_grants()
        # The ends of the others' leases would go unheard, and their slots would look busy for ever.
        lease_holders = {lease.replica for lease in self.ledger.leases.values()}
        for replica in lease_holders - {self._redis.replica}:
            self._reader.apply(ReplicaLost(replica), self._clock())
        self._changed()

    def _lose_grants(self) -> None:
        """Give up this replica's session, and with it every grant that it has or has asked for."""
        self._joined.clear()
        self._outbox.refuse_all()
        self._leases.lose_grants()
        self._tell_store(disconnected=True)

    def _tell_store(self, *, disconnected: bool) -> None:
        """Tell the store whether other replicas may be using its files without its knowledge."""
        if self.ledger.store:
            self.ledger.store.disconnected = disconnected
