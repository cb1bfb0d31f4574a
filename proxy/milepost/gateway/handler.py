"""Serve one request: read, identify, choose, prepare, relay, learn."""

import asyncio
from collections.abc import Awaitable, Callable

from aiohttp import web
from xxhash import xxh3_64_intdigest

from milepost.core.errors import ProxyError
from milepost.fleet.pools import Health
from milepost.gateway.context import Context
from milepost.gateway.exchange import CLIENT_LEFT, Attempt, Exchange, NotServed
from milepost.gateway.failures import suspects
from milepost.gateway.failures.retrying import may_retry, unserved
from milepost.gateway.failures.waiting import is_changing, wait_to_retry
from milepost.gateway.http.access import cors_headers
from milepost.gateway.http.answering import refuse
from milepost.gateway.http.headers import STREAM_HEADER, request_id
from milepost.gateway.model_use import load_for
from milepost.gateway.naming import ModelPending
from milepost.gateway.phases.choose import choose
from milepost.gateway.phases.identify import find_target
from milepost.gateway.phases.learn import learn
from milepost.gateway.phases.prepare import prepare
from milepost.gateway.phases.read import read
from milepost.gateway.phases.relay import TemplateRefused, relay
from milepost.gateway.request_log import log_request
from milepost.gateway.routes import direct, own_routes, owner, reads, streams
from milepost.gateway.routes.classify import Route
from milepost.gateway.routes.sockets import relay_socket
from milepost.metrics import log_fault

MAX_LOADS = 3  # of a request's model, which something else may keep unloading
WITHOUT_A_MODEL = {
    Route.MODELS: own_routes.models,
    Route.READ: reads.serve,
    Route.STREAM: streams.serve,
    Route.DIRECT: direct.serve,
}


async def serve(context: Context, exchange: Exchange) -> web.StreamResponse:
    """Take a request through the phases, on one backend after another until it has been served.

    This is the one forwarding path.
    """
    route = await read(context, exchange)
    if route in WITHOUT_A_MODEL:
        return await WITHOUT_A_MODEL[route](context, exchange)
    body_hash = xxh3_64_intdigest(exchange.body)
    exchange.digest = hash((exchange.caller.tenant_name, exchange.path, body_hash))
    attempts = exchange.attempts
    try:
        while True:
            attempt = await _next_attempt(context, exchange)
            try:
                response = await _try_backend(context, exchange, attempt)
                if response is not None:
                    return response
                continue
            except NotServed as failure:
                attempts.failure = failure
                exchange.answer.early = exchange.answer.response is not None
            finally:
                learn(context, exchange, attempt)
            if isinstance(attempts.failure, TemplateRefused):
                continue
            if not await may_retry(context, exchange, attempt, attempts.failure):
                raise unserved(context, exchange)
    finally:
        suspects.leave_line(context, exchange)


async def _try_backend(
    context: Context, exchange: Exchange, attempt: Attempt
) -> web.StreamResponse | None:
    """Prepare and relay, until the backend stalls. Return None if the choice must be made again."""
    if exchange.route is Route.SOCKET:
        return await relay_socket(context, exchange, attempt)
    try:
        async with attempt.limit:
            outgoing = await prepare(context, exchange, attempt)
            if outgoing is None:
                return None
            return await relay(context, exchange, attempt, outgoing)
    except TimeoutError:
        if attempt.stall is None:
            raise

    # The backend has stalled, and `Attempt.escape` has brought the limit forward.
    attempt.received.broken = True
    name = attempt.backend.name
    message = f"Backend {name} is stuck: {attempt.stall.reason}. Send the request again."
    error = ProxyError(504, "backend_stalled", message)
    if exchange.answer.is_untouched:
        raise NotServed("stalled", lost=True, answer=error)
    raise error


async def _next_attempt(context: Context, exchange: Exchange) -> Attempt:
    """Return a request's next attempt.

    With no backend left, wait for one and start afresh, since its model may differ.
    """
    fleet = context.fleet
    while True:
        suspects.refuse_culprit(context, exchange)
        try:
            if attempt := await _identify_and_choose(context, exchange):
                return attempt
        except ModelPending as pending:
            if fleet.is_drained(None):
                raise unserved(context, exchange) from None
            if not await wait_to_retry(context, exchange, pending.backends):
                raise
            continue
        if exchange.target.revision != fleet.revision:
            continue  # the fleet has changed, so the request's pool must be found again
        if fleet.is_drained(exchange.pool) and not is_changing(fleet):
            raise unserved(context, exchange)
        members = fleet.members(exchange.pool, exchange.target.owner, ())
        if not await wait_to_retry(context, exchange, members):
            raise unserved(context, exchange)


async def _identify_and_choose(context: Context, exchange: Exchange) -> Attempt | None:
    """Identify a request and choose its backend, or return None if none can take it now.

    On a router the request's model is loaded first, since both phases need that.
    """
    await find_target(context, exchange)
    pool = exchange.pool
    if pool is None or not any(backend.swappable for backend in pool.backends):
        await suspects.identify_safely(context, exchange)
        return await choose(context, exchange)

    backends = context.fleet.members(pool, exchange.target.owner, exchange.attempts.tried)
    with context.swaps.wanting(backends):
        for _ in range(MAX_LOADS):
            await load_for(context, exchange, backends)
            await find_target(context, exchange)  # a pool is made anew once its template is known
            await suspects.identify_safely(context, exchange)
            if attempt := await choose(context, exchange):
                return attempt
            if not any(backend.health is Health.UNLOADED for backend in backends):
                return None
    return None


class Handler:
    """The handler of every request that reaches the port. `admin` takes those under /admin."""

    def __init__(
        self,
        context: Context,
        admin: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]],
    ) -> None:
        self._context = context
        self._admin = admin
        self._prefix = owner.api_prefix(context.settings)

    def __call__(self, http: web.BaseRequest) -> Awaitable[web.StreamResponse]:
        """Return the work that answers a request."""
        if self._prefix:
            http = owner.without_prefix(http, self._prefix)
        path = http.path
        if path == "/admin" or path.startswith("/admin/"):
            return self._admin(http)
        if own_routes.is_unlogged(self._context, http):
            return own_routes.UNLOGGED[path](self._context, http)
        exchange = Exchange(http, request_id(http.headers), self._context.clock())
        if STREAM_HEADER in http.headers:
            return self._handle_resumable(exchange)
        return self._handle(exchange)

    async def _handle_resumable(self, exchange: Exchange) -> web.StreamResponse:
        """Serve a resumable stream, and go on when its client leaves if the engine does.

        The slot must stay leased until the request ends.
        """
        task = asyncio.create_task(self._handle(exchange))
        try:
            return await asyncio.shield(task)
        finally:
            if not exchange.outlives_client:
                task.cancel()

    async def _handle(self, exchange: Exchange) -> web.StreamResponse:
        """Serve a request within the limits on traffic, answer whatever goes wrong, and log it."""
        context = self._context
        answer = exchange.answer
        try:
            with context.traffic.carrying(exchange):
                response = await serve(context, exchange)
            answer.status = response.status
        except ConnectionError:
            if answer.response is None:
                return web.Response(status=CLIENT_LEFT)
            return answer.response
        except Exception as error:
            response = await refuse(exchange, _for_client(error))
            if not response.prepared:
                # Without these, a page would see a network error and not the cause.
                response.headers.update(cors_headers(exchange.http.headers, context.settings))
        finally:
            with context.metrics.survive("record"):
                log_request(context, exchange)
        if not response.prepared:
            response.headers["x-request-id"] = exchange.id
        return response


def _for_client(error: Exception) -> ProxyError:
    """Return the error that a client is shown. A fault of Milepost's own is logged, and hidden."""
    if isinstance(error, ProxyError):
        return error
    return log_fault("request", error)
