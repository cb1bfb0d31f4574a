"""Relay the direct requests of an engine's owner, which `owner` has picked out.

They take no lease, and go both ways as they are. Milepost only keeps up with what they do: it saves
the slots that one may unload, and looks at the engine again after one that changes its models.
"""

import asyncio
from contextlib import suppress
from functools import partial

import aiohttp
from aiohttp import web

from milepost.core.errors import ProxyError, unavailable
from milepost.engines.client import NETWORK_ERRORS, NEVER_CONNECTED
from milepost.engines.routes import Routes
from milepost.fleet.pools import Backend
from milepost.fleet.swaps import AUTOLOAD_ALLOWED
from milepost.gateway.context import Context
from milepost.gateway.exchange import Exchange
from milepost.gateway.failures.waiting import wait_for_backend
from milepost.gateway.http.headers import end_to_end, upstream_headers
from milepost.gateway.phases.prepare import save_before_unload
from milepost.gateway.phases.read import parse_json, read_body
from milepost.gateway.routes import owner
from milepost.gateway.routes.classify import READS
from milepost.gateway.routes.reads import relay_read
from milepost.state.changes import CacheLost

Body = bytes | aiohttp.StreamReader | None


async def serve(context: Context, exchange: Exchange) -> web.StreamResponse:
    """Send a request to the engine that `milepost run` has started, and pass on its answer."""
    settings = context.settings
    engine = owner.own_engine(settings)
    assert engine
    assert engine.link
    routes = owner.routes_of(engine)
    body = await _take_body(context, exchange)
    owner.refuse_if_harmful(settings, engine, exchange)

    await context.warm.wait()
    shows_loading = routes.is_page(exchange.path) or exchange.path in routes.while_loading
    if not (shows_loading and engine.link.is_open):
        await wait_for_backend(context, exchange)
    server = context.fleet.backends.get(engine.name)
    if server is None:
        raise unavailable("no_backend", "The engine has been removed.")
    if _may_unload(exchange, routes, server):
        await save_before_unload(context, server)

    async with await _send(context, exchange, server, body) as upstream:
        headers = end_to_end(upstream.headers)
        headers["x-request-id"] = exchange.id
        headers["x-milepost-backend"] = server.name
        # The client must not have the whole answer before Milepost knows what has changed.
        ends_with_its_body = upstream.content_length is not None
        if ends_with_its_body:
            await _catch_up(context, exchange, routes, server)
        response = await relay_read(context, exchange, upstream, headers)
    if not ends_with_its_body:
        await _catch_up(context, exchange, routes, server)
    return response


async def _take_body(context: Context, exchange: Exchange) -> Body:
    """Return a request's body. One that may pass --max-body, such as a model, is left to stream."""
    http = exchange.http
    limit = context.settings.max_body
    if exchange.body:  # it was read to find its model
        return exchange.body
    if not http.body_exists:
        return None
    if http.content_length is None or http.content_length > limit:
        return http.content
    hold = partial(context.traffic.hold, exchange)
    exchange.body = await read_body(http, limit, context.executor, hold)
    if exchange.path.startswith(owner.SLOT_ACTIONS):
        with suppress(ProxyError):  # the engine will say what is wrong
            fields = parse_json(exchange.body)
            if isinstance(fields, dict):
                exchange.fields = fields
    return exchange.body


def _may_unload(exchange: Exchange, routes: Routes, server: Backend) -> bool:
    """Tell whether a request may make the engine let go of a model."""
    query = exchange.http.query
    if exchange.path in routes.unloads or _reloads(exchange, routes):
        return True
    names_unloaded_model = query.get("model") in server.engine.info.unloaded
    return names_unloaded_model and query.get("autoload") in AUTOLOAD_ALLOWED


def _reloads(exchange: Exchange, routes: Routes) -> bool:
    return bool(routes.reload_parameter and exchange.http.query.get(routes.reload_parameter))


async def _send(
    context: Context, exchange: Exchange, server: Backend, body: Body
) -> aiohttp.ClientResponse:
    """Send a request, and once more if it finds that the engine has just ended."""
    http = exchange.http
    client = server.client
    headers = upstream_headers(
        http.headers,
        exchange.id,
        client.credentials,
        own_key=context.settings.guarded,
        watched=False,
    )
    if isinstance(body, aiohttp.StreamReader):
        for name in ("Content-Length", "Content-Encoding"):
            if name in http.headers:
                headers[name] = http.headers[name]
    # A new socket is tried only once, so nothing that has effects is sent twice.
    send = partial(client.send, http.method, http.rel_url.raw_path_qs, headers, body, fresh=True)
    try:
        try:
            return await send()
        except NEVER_CONNECTED as error:
            context.monitor.unreachable(server, error)
        await wait_for_backend(context, exchange)
        return await send()
    except NEVER_CONNECTED:
        raise unavailable("no_backend", "The engine is not running.") from None
    except NETWORK_ERRORS:
        raise ProxyError(502, "backend_died", "The engine stopped before it answered.") from None


async def _catch_up(context: Context, exchange: Exchange, routes: Routes, server: Backend) -> None:
    """Bring what Milepost knows of the engine up to date with a request that it has answered."""
    path = exchange.path
    writes = exchange.http.method not in READS
    if writes and path in routes.resets:
        for backend in _usable_backends(context, server):
            context.state.record(CacheLost(backend.name))
    if (writes and path in routes.manages) or _reloads(exchange, routes):
        await asyncio.gather(*map(context.monitor.check, _usable_backends(context, server)))


def _usable_backends(context: Context, server: Backend) -> list[Backend]:
    """List a server, and those of its models that are loaded."""
    backends = context.fleet.backends.values()
    return [server, *(model for model in backends if model.server is server and model.usable)]
