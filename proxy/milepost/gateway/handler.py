"""The front door: Milepost's own routes, then read and identify, then the forwarding path."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from aiohttp import web

from milepost.config import Settings
from milepost.dialects import ROUTED, Dialect, Uninterpretable, expected_stream
from milepost.dialects.repairs import repaired
from milepost.gateway import headers
from milepost.gateway.access import authorise, has_any_key
from milepost.gateway.answering import refuse
from milepost.gateway.demands import identify, opaque_demand
from milepost.gateway.exchange import CLIENT_LEFT, Exchange
from milepost.gateway.fleet import Fleet, Pool, taking
from milepost.gateway.forwarding import Forwarder
from milepost.gateway.guard import log_fault, survive
from milepost.gateway.learning import record
from milepost.gateway.origins import check_site, cors_headers
from milepost.gateway.own_routes import OwnRoutes
from milepost.gateway.reading import form_model, parse_json, read_body
from milepost.gateway.reads import Reader
from milepost.gateway.recording import Recorder
from milepost.gateway.refusal import Refusal
from milepost.gateway.routes import CONTROL, READS, STORED_RESPONSE, Route, classify, is_page, is_passed, not_allowed
from milepost.gateway.streams import HEADER as STREAM_HEADER
from milepost.gateway.streams import Streams
from milepost.gateway.traffic import Traffic
from milepost.metrics import Metrics
from milepost.prompts.bodies import Bodies

BY_ID = (Route.STREAM, Route.RESPONSE)


@dataclass(frozen=True, slots=True)
class Gateway:
    settings: Settings
    fleet: Fleet
    warm: asyncio.Event
    own: OwnRoutes
    traffic: Traffic
    forwarder: Forwarder
    reader: Reader
    streams: Streams
    metrics: Metrics
    executor: Executor
    clock: Callable[[], float]
    recorder: Recorder | None = None
    bodies: Bodies = field(default_factory=Bodies)  # recent long bodies, of which the next turns are extensions

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if (own := self.own.answer(request)) is not None:
            return own
        exchange = Exchange(request, headers.request_id(request.headers), self.clock())
        if STREAM_HEADER not in request.headers:
            return await self._handle(exchange)
        # llama.cpp goes on with such a request when its client leaves, so its slot must stay claimed until it ends.
        task = asyncio.create_task(self._handle(exchange))
        try:
            return await asyncio.shield(task)
        finally:
            if not (exchange.attempt and exchange.attempt.outlives_client):
                task.cancel()

    async def _handle(self, exchange: Exchange) -> web.StreamResponse:
        request = exchange.request
        try:
            with self.traffic.carrying(exchange):
                response = await self._serve(exchange)
        except ConnectionError:
            return web.Response(status=CLIENT_LEFT) if exchange.response is None else exchange.response
        except Exception as error:
            refusal = error if isinstance(error, Refusal) else _fault(error)
            exchange.error = refusal.code
            if exchange.response is None or (exchange.early and exchange.events and exchange.events.untouched):
                exchange.status = refusal.status
            response = await refuse(exchange, refusal)
            if not response.prepared:  # without these, a page would see a network error and not the cause
                response.headers.update(cors_headers(request.headers, self.settings))
        else:
            exchange.status = response.status
        finally:
            with survive("record", self.metrics):
                record(exchange, self.metrics, self.clock())
                if self.recorder:
                    self.recorder.note(exchange, self.clock())
        if not response.prepared:
            response.headers["x-request-id"] = exchange.id
        return response

    async def _serve(self, exchange: Exchange) -> web.StreamResponse:
        request = exchange.request
        keyless = await self._admit(exchange)
        exchange.route = classify(request.method, request.rel_url.raw_path, self.settings.passes)
        if exchange.route is Route.READ and not keyless and is_passed(request.path, self.settings.passes):
            exchange.route = Route.STABLE
        await self._read(exchange)
        await self.warm.wait()
        if exchange.route is Route.MODELS:
            response = self.own.models(request.path)
            response.headers.update(cors_headers(request.headers, self.settings))
            return response
        if exchange.route is Route.READ:
            return await self.reader.serve(exchange, keyless=keyless)
        if exchange.route is Route.STREAM:
            return await self.streams.serve(exchange)
        self._address(exchange)
        await self.forwarder.tenancy.check_owner(exchange)
        if exchange.pool:
            exchange.pool = await self.forwarder.tenancy.pool_for(exchange.tenant, exchange.pool)
        if exchange.dialect and exchange.pool:
            await self._identify(exchange, exchange.dialect, exchange.pool)
        return await self.forwarder.forward(exchange)

    async def _admit(self, exchange: Exchange) -> bool:
        """Refuse a caller that may not use Milepost. Return True if it is let in without the key that clients need.

        A browser sends no key with a preflight, or for a page and its assets. A web UI asks for one once it runs.
        """
        request, settings = exchange.request, self.settings
        path = request.path.rstrip("/") or "/"
        page = request.method in READS and is_page(path)
        if not settings.guarded:
            check_site(request.headers, settings, page=page)
            return False
        if request.method == "OPTIONS":
            return True
        if page and not has_any_key(request.headers, settings):
            await self.warm.wait()
            if self.reader.has_page(path):
                return True
        exchange.tenant = authorise(request.headers, settings)
        return False

    async def _read(self, exchange: Exchange) -> None:
        request = exchange.request
        hold = partial(self.traffic.hold, exchange)
        exchange.body = await read_body(request, self.settings.max_body, self.executor, hold)
        if self.settings.repairs and exchange.route is Route.ROUTED:
            with survive("repair", self.metrics):
                exchange.body = repaired(exchange.body, self.settings.repairs)
        if exchange.route is Route.INFERENCE and request.content_type == "multipart/form-data":
            exchange.fields = {"model": form_model(exchange.body)}
        elif exchange.route in (Route.ROUTED, Route.INFERENCE) or (exchange.body and exchange.route in BY_ID):
            parsed = await self._parse_known(exchange) or parse_json(exchange.body)
            exchange.fields = parsed if isinstance(parsed, dict) else {}
        if exchange.route is Route.ROUTED and (dialect := ROUTED.get(request.path.rstrip("/"))):
            sdk = headers.is_official_sdk(request.headers)
            exchange.events = expected_stream(dialect, exchange.fields, sdk, self.clock())

    async def _parse_known(self, exchange: Exchange) -> object:
        if exchange.route is Route.ROUTED:
            with survive("identify", self.metrics):
                return await self.bodies.parse(exchange.body)
        return None

    def _address(self, exchange: Exchange) -> None:
        """Which backends may serve it."""
        path = exchange.request.path.rstrip("/")
        if exchange.route is Route.RESPONSE and (stored := STORED_RESPONSE.fullmatch(path)):
            exchange.response_id = stored["id"]
        elif exchange.route is Route.RESPONSE and path == CONTROL:
            if not (name := exchange.fields.get("id")) or not isinstance(name, str):
                raise Refusal(400, "missing_id", "Name the completion in the field `id`.")
            exchange.response_id = name
        elif exchange.route in (Route.ROUTED, Route.INFERENCE):
            pool = self.fleet.pool(exchange.fields.get("model"), path)
            exchange.pool = pool if is_passed(path, self.settings.passes) else taking(pool, path)
            if exchange.pool is None:
                raise not_allowed("POST", path)
            exchange.dialect = ROUTED.get(path)
            if "responses" in path and isinstance(previous := exchange.fields.get("previous_response_id"), str):
                exchange.response_id = previous

    async def _identify(self, exchange: Exchange, dialect: Dialect, pool: Pool) -> None:
        if not exchange.response_id:  # or most of the prompt is on the backend
            with survive("identify", self.metrics), suppress(Uninterpretable):
                fields, sent = exchange.fields, exchange.request.headers
                tenant, isolated = exchange.tenant, self.forwarder.tenancy.is_shared(*pool.backends)
                found = await identify(pool, dialect, fields, sent, tenant, self.settings, exchange.id, isolated)
                exchange.identity, exchange.demand = found
        if exchange.identity is None:
            exchange.demand = opaque_demand(exchange.body)


def _fault(error: Exception) -> Refusal:
    log_fault("request", error)
    return Refusal(500, "internal_error", "Milepost failed on this request. Its log says where.")
