"""The one forwarding path: choose, prepare, relay and learn, until a backend has served the request."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial

from aiohttp import web

from milepost.config import Settings
from milepost.dialects.editing import add_fields
from milepost.engines.backend import Backend
from milepost.engines.engine import Hinting
from milepost.engines.evidence import interpret
from milepost.gateway.access import salt_for
from milepost.gateway.exchange import Attempt, Exchange
from milepost.gateway.fleet import Fleet
from milepost.gateway.guard import survive
from milepost.gateway.headers import upstream_headers
from milepost.gateway.learning import note_finding, report, without_priming
from milepost.gateway.monitor import Monitor
from milepost.gateway.preparing import Preparer
from milepost.gateway.refusal import Refusal, unavailable
from milepost.gateway.relay import NotServed, Relay
from milepost.gateway.routes import Route
from milepost.gateway.waiting import Eligible, WaitingRoom
from milepost.metrics import Metrics
from milepost.routing.choice import Demand
from milepost.state.changes import Cleared, Prepared, Started
from milepost.state.claims import Claim, Report
from milepost.state.interface import State
from milepost.steering.guard import stray_seconds
from milepost.steering.steps import Fork, Prime, Progress

BUSY = (429, 503)
NOT_STORED_HERE = (400, 404)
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
            progress, linger = Progress(), 0.0
            try:
                if await self._prepare(exchange, claim, backend, progress):
                    passed = pass_over if len(eligible()) > 1 else ()
                    return await self._send(exchange, attempt, backend, progress, passed)
            except NotServed as error:
                failure, lost = error, lost + error.lost
                exchange.tried.append(backend.name)
                self.metrics.retries.labels(backend.name).inc()
                if error.unreachable:
                    self.monitor.unreachable(backend, error.unreachable)
            except asyncio.CancelledError:
                linger = self._linger(attempt, backend)
                raise
            finally:
                self._learn(exchange, attempt, backend, progress, linger)
        raise _unserved(exchange, home, failure)

    async def _home(self, exchange: Exchange) -> Backend | None:
        if not exchange.response_id:
            return None
        if exchange.response_id not in self.state.ledger.responses:
            await self.state.sync()
        return self.fleet.backends.get(self.state.ledger.responses.get(exchange.response_id, ""))

    async def _choose(self, exchange: Exchange, eligible: Eligible) -> Claim | None:
        again = exchange.attempt is not None
        with survive("choose", self.metrics):
            return await self.room.admit(self._demand(exchange), eligible, exchange.client, again)
        return await self.room.admit(Demand(), eligible, exchange.client, again)

    def _demand(self, exchange: Exchange) -> Demand:
        ask, store = exchange.demand.ask, self.state.ledger.store
        if ask and store and "cache_prompt" not in exchange.fields and store.reads_cold(ask, self.clock()):
            return replace(exchange.demand, ask=replace(ask, use_cache=False))
        return exchange.demand

    async def _prepare(self, exchange: Exchange, claim: Claim, backend: Backend, progress: Progress) -> bool:
        """False if the choice must be made again, because the engine has restarted or a file has failed."""
        plan, store = claim.bid.plan, self.state.ledger.store
        if plan is None or store is None:
            if hold := self.state.ledger.hold(claim):
                await asyncio.sleep(hold)
            return True
        reads = exchange.identity is not None and any(isinstance(step, Prime | Fork) for step in plan.steps)
        same_engine = True
        try:
            with survive("prepare", self.metrics):
                ids = exchange.identity.token_ids() if exchange.identity and reads else ()
                holds = partial(self.state.holds, claim)
                same_engine = await self.preparer.run(backend, store.instance(backend.name), plan, ids, progress, holds)
        finally:
            self.state.record(Prepared(backend.name, claim.ticket, progress))
        if not same_engine:
            self.state.record(Cleared(backend.name))
        elif plan.restore and progress.restored is False and plan.restore.file.name not in exchange.spoilt:
            # It has left the catalogue, so the next plan starts from an earlier file, and saves this one anew.
            exchange.spoilt += (plan.restore.file.name,)
            return False
        return same_engine

    async def _send(
        self, exchange: Exchange, attempt: Attempt, backend: Backend, progress: Progress, pass_over: Collection[int]
    ) -> web.StreamResponse:
        body, claim = exchange.body, attempt.claim
        offer = claim.bid.offer if progress.slot is None else replace(claim.bid.offer, hint=progress.slot)
        if exchange.identity and backend.engine and backend.description and self.settings.steer != "off":
            with survive("prepare", self.metrics):
                settings, description, fields = backend.settings, backend.description, exchange.fields
                hinting = Hinting(settings, description, fields, claim.demand, offer, backend.sessions)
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
        usher = asyncio.create_task(self._usher(attempt, backend, progress)) if claim.bid.plan is not None else None
        try:
            return await self.relay.run(exchange, attempt, backend.link, headers, body, pass_over)
        finally:
            if usher:
                usher.cancel()

    async def _usher(self, attempt: Attempt, backend: Backend, progress: Progress) -> None:
        """Let the next request start once the engine has taken up this one."""
        claim, standing = attempt.claim, self.state.ledger.standings[backend.name]
        if claim.bid.plan and (standing.seats or 1) > 1:
            slot = claim.bid.plan.slot if progress.slot is None else progress.slot
            with survive("prepare", self.metrics):
                await self.preparer.until_taken(backend, slot, standing.seated - 1, lambda: attempt.first_byte)
        self.state.record(Started(claim.ticket))

    def _linger(self, attempt: Attempt, backend: Backend) -> float:
        """How long the slot stays claimed after its client has left."""
        store, ask = self.state.ledger.store, attempt.claim.demand.ask
        stance = store.stances.get(backend.name) if store else None
        if not (ask and stance and (stance.finding.aborts or stance.pending)) or attempt.first_byte is not None:
            return 0.0
        return stray_seconds(ask, 0.0 if attempt.sent is None else self.clock() - attempt.sent)

    def _learn(self, exchange: Exchange, attempt: Attempt, backend: Backend, progress: Progress, linger: float) -> None:
        """The one exit. It never waits, so a cancellation cannot cut it short."""
        learnt, claim = Report(), attempt.claim
        with survive("learn", self.metrics):
            if claim.demand.ask and attempt.sent is not None:
                rate = self.state.ledger.standings[backend.name].speed.prefill_rate
                ask, bid = claim.demand.ask, claim.bid
                attempt.reply = interpret(attempt.reply, backend.description, ask, bid, rate, attempt.sent)
            learnt = report(attempt, progress, exchange.arrived, self.clock())
            attempt.reply = without_priming(attempt.reply, progress)
            if exchange.pool and exchange.identity and attempt.reply.prompt_tokens:
                exchange.pool.identifier.observe(exchange.identity, attempt.reply.prompt_tokens)
        if linger:
            asyncio.get_running_loop().call_later(linger, self._release, exchange, attempt, learnt)
        else:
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
