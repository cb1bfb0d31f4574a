"""This replica's place in the shared log: how it joins, and what it gives up when Redis is lost.

After any error the replica joins again: it refills its ledger from Redis, and adds what Redis has
not heard. Until then it routes from what it knows, and leaves the store's files alone.
"""

import asyncio
from collections.abc import Callable

import structlog

from milepost.core.request import Usage
from milepost.state.changes import Change, LeaseEnded, ReplicaLost
from milepost.state.codec import Corrupt, NewerFormat, encode
from milepost.state.ledger import Ledger
from milepost.state.redis.connection import REDIS_ERRORS
from milepost.state.redis.log import RedisLog
from milepost.state.redis.outbox import Outbox
from milepost.state.redis.own_leases import OwnLeases
from milepost.state.redis.reader import Reader
from milepost.state.snapshot import as_changes, resumed, usage_changes
from milepost.state.wire import Snapshot
from milepost.store.changes import FilesFrozen

log = structlog.get_logger()

RETRY_SECONDS = 0.5  # between tries in an outage
MAX_SEEDINGS = 2  # in a row, before Redis counts as unusable


class Replica:
    """What this replica has read, has yet to send and holds, and whether it is joined.

    `record` applies a change and shares it. `changed` is called when the ledger has changed in
    another way.
    """

    def __init__(
        self,
        ledger: Ledger,
        redis: RedisLog,
        clock: Callable[[], float],
        *,
        record: Callable[[Change], object],
        changed: Callable[[], None],
    ) -> None:
        self.ledger = ledger
        self.redis = redis
        self._clock = clock
        self._record = record
        self._changed = changed
        self.outbox = Outbox(redis.replica)
        self.reader = Reader(ledger, clock)
        self.leases = OwnLeases()

        self.joined = asyncio.Event()
        self.epoch = ""  # of the log that the ledger last followed
        self.position = 0  # up to which the ledger has followed it
        self.needs_refill = False  # a backend's mirror is new, and must be filled from the log
        self.outage: str | None = None  # why Redis cannot be used
        self._tell_store(disconnected=True)

    async def join_if_needed(self) -> None:
        """Return once the replica is joined, and its ledger lacks nothing of the log's snapshot."""
        seedings = 0
        while self.needs_refill or not self.joined.is_set():
            await self._join_or_seed()
            if not self.joined.is_set():
                seedings += 1
            if seedings > MAX_SEEDINGS:
                raise Corrupt("what is written there cannot be read back")

    def note_success(self) -> None:
        """End an outage, if there is one, since an exchange has worked."""
        if self.outage:
            log.info("Redis is back; state is shared again")
            self.outage = None

    def go_offline(self, error: Exception) -> None:
        """Begin or continue an outage, in which this replica routes from what it knows."""
        cause = repr(type(error))  # the text of an unexpected error could quote anything
        if isinstance(error, (*REDIS_ERRORS, NewerFormat)):
            cause = f"{type(error).__name__}: {error}"
        if self.outage is None:
            warning = "Redis cannot be used; routing from local knowledge"
            log.warning(warning, cause=cause.rstrip(": "))
        self.outage = cause
        self.lose_grants()
        # The ends of the others' leases would go unheard, and their slots would look busy for ever.
        lease_holders = {lease.replica for lease in self.ledger.leases.values()}
        for replica in lease_holders - {self.redis.replica}:
            self.reader.apply(ReplicaLost(replica), self._clock())
        self._changed()

    def lose_grants(self) -> None:
        """Give up this replica's session, and with it every grant that it has or has asked for."""
        self.joined.clear()
        self.outbox.refuse_all()
        self.leases.lose_grants()
        self._tell_store(disconnected=True)

    def snapshot(self) -> Snapshot:
        """Return the ledger as a snapshot. It includes the changes that are still in the outbox."""
        heard = self.reader.heard | {self.redis.replica: self.outbox.last_number}
        return Snapshot(heard, self._clock(), tuple(as_changes(self.ledger)))

    async def _join_or_seed(self) -> None:
        """Refill the ledger from Redis and be joined, or seed Redis if it holds nothing of use."""
        self.joined.clear()
        self.outbox.refuse_all()
        self._tell_store(disconnected=True)
        head = await self.redis.join()
        is_new_epoch = self.redis.epoch != self.epoch
        own_catalogue = None
        try:
            # A failover can lose the last writes.
            has_lost_writes = head is not None and not is_new_epoch and head < self.position
            if head is None or has_lost_writes:
                await self._seed()
                return
            if self.ledger.store and is_new_epoch:
                own_catalogue = self.ledger.store.catalogue.contents()
            contents = await self.redis.load()
            self.needs_refill = False
            await self.reader.refill(contents.snapshot, contents.entries)
        except Corrupt as error:
            self.reader.warn_of_skipping("damaged values", str(error))
            await self._seed()
            return

        self.position = contents.head
        self._reconcile()
        if own_catalogue and (own_catalogue.files or own_catalogue.tombstones):
            self._record(own_catalogue)
        self._freeze_files_for_absent_replicas(is_new_epoch)
        self.epoch = self.redis.epoch
        self._tell_store(disconnected=False)
        self.joined.set()
        self._changed()

    async def _seed(self) -> None:
        """Start a new log from this replica's ledger. The replica then joins it like any other."""
        if self.epoch:
            log.warning("Redis has lost its state; filling it again")
            self.lose_grants()
        data = await asyncio.to_thread(encode, self.snapshot())
        await self.redis.seed(data)

    def _reconcile(self) -> None:
        """Add what Redis has not heard to the refilled ledger, and correct our leases in it."""
        self.outbox.confirm(self.reader.heard.get(self.redis.replica, 0))
        for entry in self.outbox.entries():
            self.reader.apply(entry.change, entry.at)

        running = self.leases.running
        for lease in list(self.ledger.leases.values()):
            if lease.replica == self.redis.replica and lease.ticket not in running:
                self._record(LeaseEnded(lease.ticket, Usage()))
        for lease in running.values():
            if lease.ticket not in self.ledger.leases:
                self._record(resumed(self.ledger, lease))

        for override in self.reader.unshared_overrides():
            self._record(override)
        for counted in usage_changes(self.ledger.usage.take_unheard()):
            self._record(counted)
        if self.ledger.store:
            self.ledger.store.notices.clear()

    def _freeze_files_for_absent_replicas(self, is_new_epoch: bool) -> None:
        """After a lost log or an outage, freeze the files until the others can have joined too."""
        log_was_replaced = is_new_epoch and bool(self.epoch)
        if log_was_replaced:
            self._record(FilesFrozen(self._clock() + self.redis.period))
        elif self.outage:  # the others return one by one, each at its next try
            self._record(FilesFrozen(self._clock() + 2 * (RETRY_SECONDS + self.redis.timeout)))

    def _tell_store(self, *, disconnected: bool) -> None:
        """Tell the store whether other replicas may be using its files without its knowledge."""
        if self.ledger.store:
            self.ledger.store.disconnected = disconnected
