"""The one forwarding path: choose, prepare, relay and learn, until a backend has served the request."""

import asyncio
import random
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from aiohttp import ConnectionTimeoutError, web

from milepost.config import Settings
from milepost.dialects import add_fields
from milepost.engines.backend import Backend
from milepost.engines.engine import Hinting
from milepost.engines.evidence import interpret
from milepost.engines.link import is_own_shortage
from milepost.engines.llama_fields import engine_fields
from milepost.gateway.exchange import Attempt, Exchange
from milepost.gateway.fleet import Fleet
from milepost.gateway.guard import survive
from milepost.gateway.headers import upstream_headers
from milepost.gateway.learning import note_finding, report
from milepost.gateway.monitor import Monitor
from milepost.gateway.preparing import Preparer
from milepost.gateway.refusal import BUSY, Refusal, unavailable
from milepost.gateway.relay import NotServed, Relay
from milepost.gateway.retrying import READS, HungRequests, has_effects, preferring
from milepost.gateway.routes import Route
from milepost.gateway.streams import HEADER as STREAM_HEADER
from milepost.gateway.streams import prefix_for
from milepost.gateway.tenancy import Tenancy
from milepost.gateway.waiting import Eligible, WaitingRoom
from milepost.metrics import Metrics
from milepost.routing.choice import Demand
from milepost.state.claims import Claim, Report
from milepost.state.interface import State
from milepost.store.plan import Progress

NOT_STORED_HERE = (400, 404)
READ_BACK_WAIT = 0.05  # seconds
MOST_LOST = 2  # backends that one request may be sent to and vanish on: it may be what kills them
MOST_CONNECT_TIMEOUTS = 3  # for one request on one backend, whose queue of new connections a burst can overflow
SHORTAGE_PAUSE = 0.5  # seconds, on average, between tries while Milepost has no file descriptor to spare
SHORTAGE_SECONDS = 30.0


@dataclass(frozen=True, slots=True)
class Forwarder:
    settings: Settings
    fleet: Fleet
    state: State
    room: WaitingRoom
    monitor: Monitor
    preparer: Preparer
    tenancy: Tenancy
    relay: Relay
    metrics: Metrics
    clock: Callable[[], float]
    _hung: HungRequests = field(default_factory=HungRequests)
    _reading_back: set[asyncio.Task[None]] = field(default_factory=set)

    async def forward(self, exchange: Exchange) -> web.StreamResponse:
        home = await self._home(exchange)
        # A response id that Milepost has not seen, as after its own restart, is offered to each backend in turn.
        pass_over = (*BUSY, *NOT_STORED_HERE) if exchange.response_id and not home else BUSY
        failure, lost, short_since = None, 0, None
        exchange.avoided = self._hung.backends(exchange, exchange.arrived)

        def eligible() -> list[Backend]:
            backends = self.fleet.serving(exchange.pool, home, exchange.tried) or self._left_out(exchange, home)
            return preferring(backends, exchange.avoided)

        def stable() -> list[Backend]:
            return eligible()[:1] if exchange.tried else self.fleet.stable(eligible())

        while lost < MOST_LOST:
            claim = await self._choose(exchange, stable if exchange.route is Route.STABLE else eligible)
            if claim is None:
                break
            if (backend := self.fleet.backends.get(claim.bid.backend)) is None:  # removed while Redis answered
                self.state.release(claim, Report())
                continue
            attempt = exchange.attempt = Attempt(claim, backend.link.clock.now)
            progress, was_usable = Progress(), backend.usable
            try:
                self.monitor.begin(backend, exchange, attempt)
                prepared = await self._prepare(exchange, attempt, backend, progress)
                if not prepared or (was_usable and not backend.usable):  # it was left out during those steps
                    continue
                others = len(self.fleet.serving(exchange.pool, home, exchange.tried)) > 1
                return await self._send(exchange, attempt, backend, pass_over if others else ())
            except NotServed as error:
                failure, lost = error, lost + error.lost
            finally:
                self._learn(exchange, attempt, backend, progress)
            if failure.unreachable and is_own_shortage(failure.unreachable):
                short_since = short_since or self.clock()
                await _wait_out_shortage(self.clock() - short_since)
            elif not await self._may_go_on(exchange, backend, failure):
                break
        raise _unserved(exchange, home, failure)

    def _left_out(self, exchange: Exchange, home: Backend | None) -> list[Backend]:
        """List the backends to try when no healthy one is left, since their health may be out of date."""
        ledger = self.state.ledger
        return [
            each
            for each in self.fleet.candidates(exchange.pool, home, exchange.tried)
            if not each.usable
            and each.name in ledger.standings
            and not (ledger.store and ledger.store.is_pending(each.name))
        ]

    async def _may_go_on(self, exchange: Exchange, backend: Backend, failure: NotServed) -> bool:
        """Note a failed attempt, and tell whether the request may be sent again.

        It may if the backend has done nothing with it, or has died, which undoes whatever it had computed.
        """
        exchange.avoided += (backend.name,)
        slow = isinstance(failure.unreachable, ConnectionTimeoutError) and backend.usable and not failure.lost
        if not slow or exchange.avoided.count(backend.name) >= MOST_CONNECT_TIMEOUTS:
            exchange.tried.append(backend.name)
        if failure.unreachable:
            self.monitor.unreachable(backend, failure.unreachable)
        if failure.lost and exchange.request.method not in READS:
            harmless = not has_effects(exchange) and (failure.untouched or await self.monitor.has_died(backend))
            if not harmless:
                self._hung.note(exchange, backend.name, self.clock())
                return False
        self.metrics.retries.labels(backend.name).inc()
        return True

    async def _home(self, exchange: Exchange) -> Backend | None:
        if not exchange.response_id:
            return None
        if exchange.response_id not in self.state.ledger.responses:
            await self.state.sync()
        noted = self.state.ledger.responses.get(exchange.response_id)
        return self.fleet.backends.get(noted.backend) if noted else None

    async def _choose(self, exchange: Exchange, eligible: Eligible) -> Claim | None:
        again = exchange.attempt is not None
        if self._reading_back:  # an agent's next request can be quicker, and would be placed on a guess
            await asyncio.wait(self._reading_back, timeout=READ_BACK_WAIT)
        with survive("choose", self.metrics):
            return await self.room.admit(exchange.demand, eligible, exchange.client, again)
        return await self.room.admit(Demand(), eligible, exchange.client, again)

    async def _prepare(self, exchange: Exchange, attempt: Attempt, backend: Backend, progress: Progress) -> bool:
        """False if the choice must be made again, because the engine has lost its slots or a file has failed."""
        claim = attempt.claim
        if hold := self.state.ledger.hold(claim):
            await asyncio.sleep(hold)
        if (plan := claim.bid.plan) is None:
            return True
        adapters = engine_fields(exchange.dialect.name if exchange.dialect else "", exchange.fields).get("lora")
        await self.preparer.run(backend, claim, progress, adapters)
        attempt.restored = progress.restored is True
        if plan.restore and progress.restored is False and plan.restore.file.name not in exchange.spoilt:
            exchange.spoilt += (plan.restore.file.name,)  # it has left the catalogue, and another file may serve
            return False
        if plan.primes and progress.complete:  # outside the plan, so that other requests need not wait for it
            with survive("prepare", self.metrics):
                attempt.unprimed = await self.preparer.prime(backend, exchange.fields, claim.bid.offer.hint)
        return not progress.emptied

    async def _send(
        self, exchange: Exchange, attempt: Attempt, backend: Backend, pass_over: Collection[int]
    ) -> web.StreamResponse:
        body, claim = exchange.body, attempt.claim
        if exchange.identity and backend.engine and backend.description and self.settings.steer != "off":
            with survive("prepare", self.metrics):
                settings, description, fields = backend.settings, backend.description, exchange.fields
                hinting = Hinting(settings, description, fields, claim.demand, claim.bid.offer, backend.sessions)
                body = add_fields(body, backend.engine.hint_fields(hinting))
        if self.settings.tenants:
            body = add_fields(body, await self.tenancy.fields(exchange, attempt, backend))
        headers = upstream_headers(
            exchange.request.headers,
            exchange.id,
            backend.link.credentials,
            own_key=self.settings.guarded,
            watched=exchange.dialect is not None,
        )
        if stream := headers.popall(STREAM_HEADER, [""])[0]:
            headers[STREAM_HEADER] = prefix_for(exchange.tenant, self.settings) + stream
            attempt.outlives_client = exchange.dialect is not None and backend.is_current_llama
        return await self.relay.run(exchange, attempt, backend.link, headers, body, pass_over)

    def _learn(self, exchange: Exchange, attempt: Attempt, backend: Backend, progress: Progress) -> None:
        """The one exit. It never waits, so a cancellation cannot cut it short."""
        learnt, claim = Report(), attempt.claim
        with survive("learn", self.metrics):
            if self.monitor.end(backend, exchange):
                self._hung.note(exchange, backend.name, self.clock())
        with survive("learn", self.metrics):
            if claim.demand.ask and attempt.sent is not None:
                rate = self.state.ledger.standings[backend.name].speed.prefill_rate
                ask, bid = claim.demand.ask, claim.bid
                attempt.reply = interpret(attempt.reply, backend.description, ask, bid, rate, attempt.sent)
            learnt = report(attempt, progress, exchange.arrived, self.clock())
            if exchange.pool and exchange.identity and attempt.reply.prompt_tokens:
                exchange.pool.identifier.observe(exchange.identity, attempt.reply.prompt_tokens)
        if claim.bid.offer.read_back and learnt.finished and self.settings.steer != "off":
            task = asyncio.create_task(self._read_back(exchange, attempt, backend, learnt))
            self._reading_back.add(task)
            task.add_done_callback(self._reading_back.discard)
        else:
            self._release(exchange, attempt, learnt)

    async def _read_back(self, exchange: Exchange, attempt: Attempt, backend: Backend, learnt: Report) -> None:
        """Find out which slot the engine picked. The client has had its answer, and the slot stays claimed."""
        try:
            lengths = await self.preparer.slot_lengths(backend)
            learnt = replace(learnt, outcome=replace(learnt.outcome, slot_lengths=lengths))
        finally:
            self._release(exchange, attempt, learnt)

    def _release(self, exchange: Exchange, attempt: Attempt, learnt: Report) -> None:
        with survive("learn", self.metrics):
            self.state.release(attempt.claim, learnt)
            if learnt.first_token is not None and attempt.claim.demand.ask:
                attempt.diagnosis = note_finding(self.state.ledger.history, exchange.id)


async def _wait_out_shortage(waited: float) -> None:
    """Pause until other requests may have given back a file descriptor. Giving up frees this one's own."""
    if waited >= SHORTAGE_SECONDS:
        message = "Milepost has no file descriptor or port left for this request. Raise its limit on open files."
        raise unavailable("overloaded", message, close=True)
    await asyncio.sleep(random.uniform(0, 2 * SHORTAGE_PAUSE))


def _unserved(exchange: Exchange, home: Backend | None, failure: NotServed | None) -> Refusal:
    if failure and failure.lost:
        return Refusal(502, "backend_failed", f"Backend {exchange.tried[-1]} gave no answer ({failure}).")
    if home:
        message = f"That response is stored on backend {home.name}, which is down. Send the whole conversation again."
        return unavailable("response_backend_down", message)
    model = f" for the model {exchange.pool.model}" if exchange.pool and exchange.pool.model else ""
    return unavailable("no_backend", f"No backend is available{model}.")
