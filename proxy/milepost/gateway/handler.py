"""Serve one request: read, identify, choose, prepare, relay, learn."""

import asyncio
from collections.abc import Awaitable, Callable

from aiohttp import web
from xxhash import xxh3_64_intdigest

from milepost.core.errors import ProxyError
from milepost.fleet.pools import Health
from milepost.gateway import own_routes, reads, streams, suspects
from milepost.gateway.access import cors_headers
from milepost.gateway.answering import refuse
from milepost.gateway.choosing import choose, may_retry, unserved
from milepost.gateway.context import Context
from milepost.gateway.exchange import CLIENT_LEFT, Attempt, Exchange, NotServed
from milepost.gateway.headers import STREAM_HEADER, request_id
from milepost.gateway.identifying import address
from milepost.gateway.learning import learn, record
from milepost.gateway.naming import ModelPending
from milepost.gateway.preparing import prepare
from milepost.gateway.reading import read
from milepost.gateway.relay import TemplateRefused, relay
from milepost.gateway.routes import READS, Route
from milepost.gateway.sockets import relay_socket
from milepost.gateway.waiting import is_changing, wait_to_retry
from milepost.metrics import log_fault

MOST_LOADS = 3  # of a request's model, which something else may keep unloading
WITHOUT_A_MODEL = {Route.MODELS: own_routes.models, Route.READ: reads.serve, Route.STREAM: streams.serve}


async def serve(context: Context, exchange: Exchange) -> web.StreamResponse:
    """Take a request through the phases. This is the one forwarding path, and goes round until it has been served."""
    route = await read(context, exchange)
    if route in WITHOUT_A_MODEL:
        return await WITHOUT_A_MODEL[route](context, exchange)
    exchange.digest = hash((exchange.tenant_name, exchange.path, xxh3_64_intdigest(exchange.body)))
    try:
        while True:
            attempt = await _next_attempt(context, exchange)
            try:
                if (response := await _try_backend(context, exchange, attempt)) is not None:
                    return response
                continue
            except NotServed as failure:
                exchange.failure = failure
                exchange.early = exchange.response is not None
            finally:
                learn(context, exchange, attempt)
            if isinstance(exchange.failure, TemplateRefused):
                continue
            if not await may_retry(context, exchange, attempt, exchange.failure):
                raise unserved(context, exchange)
    finally:
        suspects.leave_line(context, exchange)


async def _try_backend(context: Context, exchange: Exchange, attempt: Attempt) -> web.StreamResponse | None:
    """Prepare and relay, until the backend stalls. Return None if the choice must be made again."""
    if exchange.route is Route.SOCKET:
        return await relay_socket(context, exchange, attempt)
    try:
        async with attempt.limit:
            if not await prepare(context, exchange, attempt):
                return None
            return await relay(context, exchange, attempt)
    except TimeoutError:
        if attempt.stall is None:
            raise
    attempt.broken = True
    message = f"Backend {attempt.backend.name} is stuck: {attempt.stall.reason}. Send the request again."
    error = ProxyError(504, "backend_stalled", message)
    if exchange.is_untouched:
        raise NotServed("stalled", lost=True, answer=error)
    raise error


async def _next_attempt(context: Context, exchange: Exchange) -> Attempt:
    """Return the next attempt. With no backend left, wait for one and start afresh, since its model may differ."""
    while True:
        suspects.refuse_culprit(context, exchange)
        exchange.revision = context.fleet.revision
        try:
            if attempt := await _identify_and_choose(context, exchange):
                return attempt
        except ModelPending as pending:
            if context.fleet.is_drained(None):
                raise unserved(context, exchange) from None
            if not await wait_to_retry(context, exchange, pending.backends):
                raise
            continue
        if exchange.revision == context.fleet.revision:
            members = context.fleet.members(exchange.pool, exchange.owner, ())
            if context.fleet.is_drained(exchange.pool) and not is_changing(context.fleet):
                raise unserved(context, exchange)
            if not await wait_to_retry(context, exchange, members):
                raise unserved(context, exchange)


async def _identify_and_choose(context: Context, exchange: Exchange) -> Attempt | None:
    """Give a request its next attempt. On a router, its model is loaded first, since both phases need that."""
    await address(context, exchange)
    if exchange.pool is None or not any(each.swappable for each in exchange.pool.backends):
        await suspects.identify_safely(context, exchange)
        return await choose(context, exchange)
    backends = context.fleet.members(exchange.pool, exchange.owner, exchange.tried)
    with context.swaps.wanting(backends):
        for _ in range(MOST_LOADS):
            await context.swaps.load(backends, exchange.http.query.get("autoload"))
            exchange.revision = context.fleet.revision
            await address(context, exchange)  # a model's pool is made anew once its template is known
            await suspects.identify_safely(context, exchange)
            attempt = await choose(context, exchange)
            if attempt or not any(each.health is Health.UNLOADED for each in backends):
                return attempt
    return None


class Handler:
    """The front door. `admin` takes the requests under /admin."""

    def __init__(self, context: Context, admin: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]) -> None:
        self._context = context
        self._admin = admin

    def __call__(self, http: web.BaseRequest) -> Awaitable[web.StreamResponse]:
        path = http.path
        if path == "/admin" or path.startswith("/admin/"):
            return self._admin(http)
        if path in own_routes.UNLOGGED and http.method in READS:
            return own_routes.UNLOGGED[path](self._context, http)
        exchange = Exchange(http, request_id(http.headers), self._context.clock())
        return self._resumable(exchange) if STREAM_HEADER in http.headers else self._handle(exchange)

    async def _resumable(self, exchange: Exchange) -> web.StreamResponse:
        """Go on when the client leaves, if the engine does. The slot must stay leased until the request ends."""
        task = asyncio.create_task(self._handle(exchange))
        try:
            return await asyncio.shield(task)
        finally:
            if not (exchange.attempt and exchange.attempt.outlives_client):
                task.cancel()

    async def _handle(self, exchange: Exchange) -> web.StreamResponse:
        """Serve a request within the limits on traffic, turn whatever goes wrong into an answer, and log it."""
        context = self._context
        try:
            with context.traffic.carrying(exchange):
                response = await serve(context, exchange)
            exchange.status = response.status
        except ConnectionError:
            return web.Response(status=CLIENT_LEFT) if exchange.response is None else exchange.response
        except Exception as error:
            response = await refuse(exchange, error if isinstance(error, ProxyError) else log_fault("request", error))
            if not response.prepared:  # without these, a page would see a network error and not the cause
                response.headers.update(cors_headers(exchange.http.headers, context.settings))
        finally:
            with context.metrics.survive("record"):
                record(context, exchange)
        if not response.prepared:
            response.headers["x-request-id"] = exchange.id
        return response
