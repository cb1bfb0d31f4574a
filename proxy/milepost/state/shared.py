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
from milepost.routing.choice import Bid, Demand
from milepost.routing.standing import Standing
from milepost.state.changes import Begun, Change, Doubted, Ended, Gone, Noted
from milepost.state.claims import TICKET_BITS, Claim, Report
from milepost.state.codec import Corrupt, NewerFormat, encode
from milepost.state.connection import REDIS_ERRORS, connected
from milepost.state.ledger import Ledger
from milepost.state.outbox import Outbox
from milepost.state.reader import Reader
from milepost.state.redis_log import RedisLog, Unjoined
from milepost.state.snapshot import as_changes, holdings, resumed
from milepost.state.wire import Snapshot

log = structlog.get_logger()

RENEWALS = 4  # in each lease
LINGER = 0.01  # seconds for which changes that nobody waits on gather into one call
RETRY_SECONDS = 0.5
MOST_SEEDINGS = 2  # in a row
LEAST_LOG_BYTES = 1024**2  # before the log is folded into a snapshot


@asynccontextmanager
async def shared(
    address: RedisAddress, settings: Settings, ledger: Ledger, clock: Callable[[], float]
) -> AsyncIterator["SharedState"]:
    """Does not wait for Redis, and never fails for want of it."""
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


class SharedState:
    """One task, `follow`, does all the writing and applies all that is heard, so the log is taken in its order."""

    def __init__(self, ledger: Ledger, redis: RedisLog, patience: float, clock: Callable[[], float]) -> None:
        self.ledger = ledger
        self.replicas = 1
        self._redis = redis
        self._patience = patience
        self._clock = clock
        self._outbox = Outbox(redis.replica)
        self._reader = Reader(ledger, clock)
        self._tickets = count((redis.replica << TICKET_BITS) + 1)
        self._watchers: list[Callable[[], None]] = []
        self._running: dict[int, Claim] = {}
        self._granted: dict[int, bool] = {}  # the claims that Redis granted, and whether they are still held
        self._joined = asyncio.Event()
        self._wake = asyncio.Event()
        self._lingering: asyncio.TimerHandle | None = None
        self._syncing: list[asyncio.Future[None]] = []
        self._compacting: asyncio.Task[None] | None = None
        self._epoch = ""  # of the log that the ledger last followed
        self._position = 0
        self._lease_ends = 0.0
        self._stale = False  # a mirror is new, and must be filled
        self._outage: str | None = None
        self._drift(True)

    @property
    def status(self) -> str:
        return "offline" if self._outage or not self._epoch else "shared"

    def watch(self, changed: Callable[[], None]) -> None:
        self._watchers.append(changed)

    def enrol(self, standing: Standing) -> None:
        self.ledger.enrol(standing)
        self._stale = True
        self._wake.set()

    def dismiss(self, backend: str) -> None:
        self.ledger.dismiss(backend)

    async def claim(self, demand: Demand, bid: Bid) -> Claim | None:
        claim = Claim.of(next(self._tickets), demand, bid, self._clock())
        begun = Begun(claim.brief())
        if not self._joined.is_set() and not self._outage:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._joined.wait(), self._patience)
                return None
        seated = demand.ask is not None and self.ledger.standings[bid.backend].seats is not None
        if not (seated or bid.plan is not None):
            return self._take(claim, begun)
        if not self._joined.is_set():
            return None if bid.plan and bid.plan.touches_files else self._take(claim, begun)
        if rival := self._outbox.rival(begun):
            await asyncio.shield(rival)
            return None
        return await self._ask(claim, begun)

    def holds(self, claim: Claim) -> bool:
        if claim.ticket not in self._granted:
            return claim.ticket in self._running
        return self._granted[claim.ticket] and time.monotonic() < self._lease_ends

    def release(self, claim: Claim, report: Report) -> None:
        self._running.pop(claim.ticket, None)
        self._record(Ended(claim.ticket, report), urgent=self._granted.pop(claim.ticket, None) is not None)

    def record(self, change: Change) -> int:
        return self._record(change, urgent=not isinstance(change, Noted) or bool(change.tenant))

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
                    await asyncio.wait_for(self._wake.wait(), self._redis.lease / RENEWALS)

    async def listen(self) -> None:
        """Wake `follow` when another replica has written."""
        head, epoch = 0, self._epoch
        while True:
            await self._joined.wait()
            after, epoch = max(head if epoch == self._epoch else 0, self._position), self._epoch
            try:
                head, foreign = await self._redis.rung(after, RETRY_SECONDS)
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

    def _take(self, claim: Claim, begun: Begun) -> Claim:
        self.ledger.apply(begun, claim.started)
        self._running[claim.ticket] = claim
        self._post(begun, claim.started, urgent=False)
        return claim

    async def _ask(self, claim: Claim, begun: Begun) -> Claim | None:
        granted = self._outbox.ask(begun, self._position)
        self._wake.set()
        try:
            return claim if await asyncio.shield(granted) else None
        except asyncio.CancelledError:
            granted.add_done_callback(lambda _: self.release(claim, Report()) if granted.result() else None)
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
        posts, parcels = self._outbox.batch()
        asked = time.monotonic()
        receipt = await self._redis.exchange(self._position, parcels)
        self._lease_ends, self._position, self.replicas = asked + self._redis.lease, receipt.head, receipt.replicas
        self._reader.hear(receipt.lines)
        for index, post in enumerate(posts):
            if post.granted and not post.granted.done() and isinstance(begun := post.letter.change, Begun):
                if granted := index not in receipt.refused:
                    self._running[begun.claim.ticket], self._granted[begun.claim.ticket] = begun.claim, True
                    self._reader.apply(begun, post.letter.at)
                self._outbox.answer(post, granted)
        if posts:
            self._outbox.confirm(posts[-1].letter.number)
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
            known = holdings(self.ledger.store.catalogue) if self.ledger.store and anew else None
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
            self.record(Doubted(self._clock() + self._redis.lease))
        elif self._outage:  # the others return one by one, each at its next try
            self.record(Doubted(self._clock() + 2 * (RETRY_SECONDS + self._patience)))
        self._epoch = self._redis.epoch
        self._drift(False)
        self._joined.set()
        return self._changed()

    async def _seed(self) -> None:
        """Redis holds nothing of use, so this replica's knowledge becomes everyone's. It then joins like any other."""
        if self._epoch:
            log.warning("Redis has lost its state; filling it again")
            self._lose_grants()
        await self._redis.seed(await asyncio.to_thread(encode, self._snapshot()))

    def _reconcile(self) -> None:
        """The ledger is now Redis's. Add what Redis has not heard, and make it agree on what this replica runs."""
        self._outbox.confirm(self._reader.heard.get(self._redis.replica, 0))
        for letter in self._outbox.letters():
            self._reader.apply(letter.change, letter.at)
        for claim in list(self.ledger.claims.values()):
            if claim.replica == self._redis.replica and claim.ticket not in self._running:
                self.record(Ended(claim.ticket, Report()))
        for claim in self._running.values():
            if claim.ticket not in self.ledger.claims:
                self.record(resumed(self.ledger, claim))
        for order in self._reader.unshared_orders():
            self.record(order)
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
        for replica in {claim.replica for claim in self.ledger.claims.values()} - {self._redis.replica}:
            self._reader.apply(Gone(replica), self._clock())
        self._changed()

    def _lose_grants(self) -> None:
        self._joined.clear()
        self._outbox.refuse_all()
        self._granted = dict.fromkeys(self._granted, False)
        self._drift(True)

    def _drift(self, adrift: bool) -> None:
        if self.ledger.store:
            self.ledger.store.adrift = adrift

    def _changed(self) -> None:
        for changed in self._watchers:
            changed()
