"""The one forwarding path: choose, prepare, relay and learn, until a backend has served the request."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from aiohttp import web

from milepost.config import Settings
from milepost.dialects.editing import add_fields
from milepost.dialects.fields import engine_fields
from milepost.engines.backend import Backend
from milepost.engines.engine import Hinting
from milepost.engines.evidence import interpret
from milepost.gateway.access import salt_for
from milepost.gateway.exchange import Attempt, Exchange
from milepost.gateway.fleet import Fleet
from milepost.gateway.guard import survive
from milepost.gateway.headers import upstream_headers
from milepost.gateway.learning import note_finding, report
from milepost.gateway.monitor import Monitor
from milepost.gateway.preparing import Preparer
from milepost.gateway.refusal import Refusal, unavailable
from milepost.gateway.relay import NotServed, Relay
from milepost.gateway.routes import Route
from milepost.gateway.waiting import Eligible, WaitingRoom
from milepost.metrics import Metrics
from milepost.routing.choice import Demand
from milepost.state.claims import Claim, Report
from milepost.state.interface import State
from milepost.store.plan import Progress

BUSY = (429, 503)
NOT_STORED_HERE = (400, 404)
READ_BACK_WAIT = 0.05  # seconds
MOST_LOST = 2  # backends that one request may be sent to and vanish on: it may be what kills them


@dataclass(frozen=True, slots=True)
class Forwarder:
    settings: Settings
    fleet: Fleet
    state: State
    room: WaitingRoom
    monitor: Monitor
    preparer: Preparer
    relay: Relay
    metrics: Metrics
    clock: Callable[[], float]
    _reading_back: set[asyncio.Task[None]] = field(default_factory=set)

    async def forward(self, exchange: Exchange) -> web.StreamResponse:
        home = await self._home(exchange)
        # A response id that Milepost has not seen, as after its own restart, is offered to each backend in turn.
        pass_over = (*BUSY, *NOT_STORED_HERE) if exchange.response_id and not home else BUSY
        failure, lost = None, 0

        def eligible() -> list[Backend]:
            return self.fleet.serving(exchange.pool, home, exchange.tried)

        def stable() -> list[Backend]:
            return eligible()[:1] if exchange.tried else self.fleet.stable(eligible())

        while lost < MOST_LOST:
            claim = await self._choose(exchange, stable if exchange.route is Route.STABLE else eligible)
            if claim is None:
                break
            if (backend := self.fleet.backends.get(claim.bid.backend)) is None:  # removed while Redis answered
                self.state.release(claim, Report())
                continue
            attempt = exchange.attempt = Attempt(claim)
            progress = Progress()
            try:
                if await self._prepare(exchange, attempt, backend, progress):
                    passed = pass_over if len(eligible()) > 1 else ()
                    return await self._send(exchange, attempt, backend, passed)
            except NotServed as error:
                failure, lost = error, lost + error.lost
                exchange.tried.append(backend.name)
                self.metrics.retries.labels(backend.name).inc()
                if error.unreachable:
                    self.monitor.unreachable(backend, error.unreachable)
            finally:
                self._learn(exchange, attempt, backend, progress)
        raise _unserved(exchange, home, failure)

    async def _home(self, exchange: Exchange) -> Backend | None:
        if not exchange.response_id:
            return None
        if exchange.response_id not in self.state.ledger.responses:
            await self.state.sync()
        return self.fleet.backends.get(self.state.ledger.responses.get(exchange.response_id, ""))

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
        if exchange.tenant and exchange.dialect and exchange.fields and backend.salts:
            body = add_fields(body, {"cache_salt": salt_for(exchange.tenant, exchange.fields)})
        headers = upstream_headers(
            exchange.request.headers,
            exchange.id,
            backend.link.credentials,
            own_key=self.settings.guarded,
            watched=exchange.dialect is not None,
        )
        return await self.relay.run(exchange, attempt, backend.link, headers, body, pass_over)

    def _learn(self, exchange: Exchange, attempt: Attempt, backend: Backend, progress: Progress) -> None:
        """The one exit. It never waits, so a cancellation cannot cut it short."""
        learnt, claim = Report(), attempt.claim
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


def _unserved(exchange: Exchange, home: Backend | None, failure: NotServed | None) -> Refusal:
    if failure and failure.lost:
        return Refusal(502, "backend_failed", f"Backend {exchange.tried[-1]} gave no answer ({failure}).")
    if home:
        message = f"That response is stored on backend {home.name}, which is down. Send the whole conversation again."
        return unavailable("response_backend_down", message)
    model = f" for the model {exchange.pool.model}" if exchange.pool and exchange.pool.model else ""
    return unavailable("no_backend", f"No backend is available{model}.")
