"""Make the exchanges with Redis: decide when one is due, and apply what it returns."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from milepost.state.changes import LeaseBegun
from milepost.state.codec import NewerFormat, encode
from milepost.state.redis.connection import REDIS_ERRORS
from milepost.state.redis.log import Receipt, Unjoined
from milepost.state.redis.outbox import Post
from milepost.state.redis.replica import RETRY_SECONDS, Replica
from milepost.state.wire import Snapshot

RENEWALS_PER_PERIOD = 4  # so that one late exchange does not end a --claim-period
LINGER_SECONDS = 0.01  # for which changes that nobody waits on gather into one exchange
MIN_LOG_BYTES = 1024**2  # before the log is folded into a snapshot
CALL_ERRORS = (Unjoined, NewerFormat, *REDIS_ERRORS)


class Follower:
    """Keeps a replica in step with the log. `changed` is called when others' changes are heard.

    One task, `follow`, does all the writing and all the reading, so the log keeps its order.
    """

    def __init__(self, replica: Replica, changed: Callable[[], None]) -> None:
        self._replica = replica
        self._redis = replica.redis
        self._outbox = replica.outbox
        self._changed = changed
        self.replicas = 1  # that the last exchange counted, with this one

        self._wake = asyncio.Event()  # set to have `follow` make an exchange now
        self._linger_timer: asyncio.TimerHandle | None = None
        self._sync_waiters: list[asyncio.Future[None]] = []
        self._compaction: asyncio.Task[None] | None = None

    def exchange_now(self) -> None:
        """Have an exchange made as soon as the one in progress, if any, has ended."""
        self._wake.set()

    def exchange_soon(self) -> None:
        """Have the outbox sent in a moment, with whatever else is posted by then."""
        if self._linger_timer is None:
            loop = asyncio.get_running_loop()
            self._linger_timer = loop.call_later(LINGER_SECONDS, self._stop_lingering)

    async def sync(self) -> None:
        """Wait until the outbox is sent and the others are heard, unless there is an outage."""
        if self._replica.outage:
            return
        done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._sync_waiters.append(done)
        self._wake.set()
        await asyncio.shield(done)

    async def follow(self) -> None:
        """Make an exchange whenever one is due, and join again after errors, until cancelled."""
        while True:
            self._wake.clear()
            # Only those who asked before this step began are served by it.
            served = self._take_sync_waiters()
            try:
                await self._step()
            except Unjoined:
                self._replica.lose_grants()
                self._wake.set()
                self._sync_waiters += served
                continue
            except Exception as error:
                self._replica.go_offline(error)
                served += self._take_sync_waiters()  # nobody waits out an outage
            for done in served:
                done.set_result(None)

            if self._replica.outage:
                await asyncio.sleep(RETRY_SECONDS)
            elif not self._outbox.awaits_grant:
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._redis.period / RENEWALS_PER_PERIOD):
                        await self._wake.wait()

    async def listen(self) -> None:
        """Wake `follow` whenever another replica has written, until cancelled."""
        head = 0
        epoch = self._replica.epoch
        while True:
            await self._replica.joined.wait()
            if epoch != self._replica.epoch:  # a new log counts its positions from 0
                epoch = self._replica.epoch
                head = 0
            known = max(head, self._replica.position)
            try:
                growth = await self._redis.wait_for_append(known, RETRY_SECONDS)
            except (*REDIS_ERRORS, ValueError):
                self._wake.set()
                await asyncio.sleep(RETRY_SECONDS)
                continue
            head = growth.head
            if growth.by_other_replica and head > self._replica.position:
                self._wake.set()

    async def leave(self) -> None:
        """Send the last changes, and tell the others that this replica's leases have ended."""
        if self._compaction:
            self._compaction.cancel()
        if self._replica.joined.is_set():
            with suppress(*CALL_ERRORS):
                pending_entries = self._outbox.batch().pending_entries
                await self._redis.exchange(self._replica.position, pending_entries, leaving=True)

    def _stop_lingering(self) -> None:
        self._linger_timer = None
        if self._outbox:
            self._wake.set()

    def _take_sync_waiters(self) -> list[asyncio.Future[None]]:
        waiters = self._sync_waiters
        self._sync_waiters = []
        return waiters

    async def _step(self) -> None:
        """Join if that is needed, and make as many exchanges as the outbox takes, or else one.

        Whatever is posted meanwhile asks for a step of its own.
        """
        await self._replica.join_if_needed()
        last_due = self._outbox.last_number
        await self._exchange()
        while self._outbox.has_unconfirmed(up_to=last_due):
            await self._exchange()
        self._replica.note_success()

    async def _exchange(self) -> None:
        """Send a batch from the outbox, and apply what the other replicas have written."""
        posts, pending_entries = self._outbox.batch()
        sent_at = time.monotonic()
        receipt = await self._redis.exchange(self._replica.position, pending_entries)
        # Redis starts the period later than this, so it never ends there first.
        self._replica.leases.period_ends = sent_at + self._redis.period
        self._replica.position = receipt.head
        self.replicas = receipt.replicas

        self._replica.reader.hear(receipt.entries)
        for index, post in enumerate(posts):
            self._answer_grant(post, granted=index not in receipt.refused)
        if posts:
            self._outbox.confirm(posts[-1].entry.number)
        if receipt.entries:
            self._changed()
        if posts and self._should_compact(receipt):
            compacting = self._compact(receipt.head, self._replica.snapshot())
            self._compaction = asyncio.create_task(compacting)

    def _answer_grant(self, post: Post, *, granted: bool) -> None:
        """If a post is a lease that waits for its grant, begin it or refuse it."""
        if post.grant is None or post.grant.done():
            return
        begun = post.entry.change
        assert isinstance(begun, LeaseBegun)
        if granted:
            self._replica.leases.add(begun.lease, granted=True)
            self._replica.reader.apply(begun, post.entry.at)
        self._outbox.answer(post, granted)

    def _should_compact(self, receipt: Receipt) -> bool:
        """Tell whether the log has outgrown its snapshot, and this ledger can make a full one."""
        if receipt.log_bytes <= max(MIN_LOG_BYTES, receipt.snapshot_bytes):
            return False
        if self._compaction and not self._compaction.done():
            return False
        lacks_entries = self._replica.needs_refill or self._replica.reader.saw_newer
        return not lacks_entries and not self._outbox.awaits_grant

    async def _compact(self, position: int, snapshot: Snapshot) -> None:
        """Store a snapshot, unless the log has been replaced while it was being encoded."""
        epoch = self._redis.epoch
        data = await asyncio.to_thread(encode, snapshot)
        if epoch == self._redis.epoch:
            with suppress(*CALL_ERRORS):  # the next exchange meets the same error
                await self._redis.compact(position, data)
