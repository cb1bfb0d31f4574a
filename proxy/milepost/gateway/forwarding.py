"""The one forwarding path: choose, prepare, relay and learn, until a backend has served the request."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from aiohttp import web

from milepost.admin.metrics import Metrics
from milepost.config import Settings
from milepost.dialects.editing import add_fields
from milepost.engines.backend import Backend
from milepost.engines.engine import Hinting
from milepost.gateway.exchange import Attempt, Exchange
from milepost.gateway.fleet import Fleet
from milepost.gateway.guard import survive
from milepost.gateway.headers import upstream_headers
from milepost.gateway.learning import report
from milepost.gateway.monitor import Monitor
from milepost.gateway.refusal import Refusal, unavailable
from milepost.gateway.relay import NotServed, Relay
from milepost.gateway.routes import Route
from milepost.gateway.waiting import Eligible, WaitingRoom
from milepost.routing.choice import Demand
from milepost.state.interface import State
from milepost.state.ledger import Claim, Report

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
    relay: Relay
    metrics: Metrics
    clock: Callable[[], float]

    async def forward(self, exchange: Exchange) -> web.StreamResponse:
        home = await self._home(exchange)
        # A response id that Milepost has not seen, as after its own restart, is offered to each backend in turn.
        pass_over = (*BUSY, *NOT_STORED_HERE) if exchange.response_id and not home else BUSY
        failure, lost = None, 0

        def eligible() -> list[Backend]:
            members = exchange.pool.backends if exchange.pool else self.fleet.backends.values()
            return [each for each in ([home] if home else members) if each.usable and each.name not in exchange.tried]

        def stable() -> list[Backend]:
            return eligible()[:1] if exchange.tried else self.fleet.stable(eligible())

        while lost < MOST_LOST:
            claim = await self._choose(exchange, stable if exchange.route is Route.STABLE else eligible)
            if claim is None:
                break
            backend = self.fleet.backends[claim.bid.backend]
            attempt = exchange.attempt = Attempt(claim)
            try:
                return await self._attempt(exchange, attempt, backend, pass_over if len(eligible()) > 1 else ())
            except NotServed as error:
                failure, lost = error, lost + error.lost
                exchange.tried.append(backend.name)
                self.metrics.retries.labels(backend.name).inc()
                if error.unreachable:
                    self.monitor.unreachable(backend, error.unreachable)
            finally:
                self._learn(exchange, attempt)
        raise _unserved(exchange, home, failure)

    async def _home(self, exchange: Exchange) -> Backend | None:
        name = await self.state.response_home(exchange.response_id) if exchange.response_id else None
        return self.fleet.backends.get(name) if name else None

    async def _choose(self, exchange: Exchange, eligible: Eligible) -> Claim | None:
        with survive("choose", self.metrics):
            return await self.room.admit(exchange.demand, eligible)
        return await self.room.admit(Demand(), eligible)

    async def _attempt(
        self, exchange: Exchange, attempt: Attempt, backend: Backend, pass_over: Collection[int]
    ) -> web.StreamResponse:
        body, claim = exchange.body, attempt.claim
        if exchange.identity and backend.engine and backend.description and self.settings.steer != "off":
            with survive("prepare", self.metrics):
                hinting = Hinting(backend.settings, backend.description, exchange.fields, claim.demand, claim.bid.offer)
                body = add_fields(body, backend.engine.hint_fields(hinting))
        headers = upstream_headers(
            exchange.request.headers,
            exchange.id,
            backend.link.credentials,
            own_key=self.settings.api_key is not None,
            watched=exchange.dialect is not None,
        )
        return await self.relay.run(exchange, attempt, backend.link, headers, body, pass_over)

    def _learn(self, exchange: Exchange, attempt: Attempt) -> None:
        """The one exit. It never waits, so a cancellation cannot cut it short."""
        learnt = Report()
        with survive("learn", self.metrics):
            learnt = report(attempt, self.clock())
            if exchange.pool and exchange.identity and attempt.reply.prompt_tokens:
                exchange.pool.identifier.observe(exchange.identity, attempt.reply.prompt_tokens)
        with survive("learn", self.metrics):
            self.state.release(attempt.claim, learnt)


def _unserved(exchange: Exchange, home: Backend | None, failure: NotServed | None) -> Refusal:
    if failure and failure.lost:
        return Refusal(502, "backend_failed", f"Backend {exchange.tried[-1]} gave no answer ({failure}).")
    if home:
        message = f"That response is stored on backend {home.name}, which is down. Send the whole conversation again."
        return unavailable("response_backend_down", message)
    model = f" for the model {exchange.pool.model}" if exchange.pool and exchange.pool.model else ""
    return unavailable("no_backend", f"No backend is available{model}.")
