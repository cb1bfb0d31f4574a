"""Forward a web UI's files, the reads that an engine lists, and preflights.

They run no model, so they take no lease. They carry no body, and only the part of the query that
the engine's list allows, since a query can make an engine load a model.
"""

import asyncio
from collections.abc import Mapping

import aiohttp
import msgspec
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from milepost.core.errors import ProxyError, unavailable
from milepost.engines.client import BUSY, NETWORK_ERRORS
from milepost.engines.routes import ENDLESS, Read
from milepost.fleet.pools import Backend, Fleet
from milepost.gateway.context import Context
from milepost.gateway.exchange import Exchange
from milepost.gateway.http.access import is_allowed_origin
from milepost.gateway.http.headers import end_to_end, upstream_headers
from milepost.gateway.routes.classify import not_allowed

MAX_DOCUMENT_BYTES = 4 * 1024**2
DRAIN_POLL_SECONDS = 0.25
# These ask for less than a whole document, which could then not be filtered.
PARTIAL_HEADERS = ("Range", "If-Range", "If-None-Match", "If-Modified-Since")


async def serve(context: Context, exchange: Exchange) -> web.StreamResponse:
    """Forward a read to one server that has it, and to the next if that one is busy or down."""
    fleet = context.fleet
    tried = exchange.attempts.tried
    able = _servers_for(fleet, exchange.http)
    while True:
        untried = [backend for backend in fleet.candidates(None, None, tried) if backend in able]
        if not untried:
            raise unavailable("no_backend", "No backend is available.")
        (backend,) = fleet.stable(untried)
        read = _read_for(backend, exchange.http) or Read()
        is_last = len(untried) == 1
        try:
            async with await _send(context, exchange, backend, read) as upstream:
                if upstream.status not in BUSY or is_last:
                    return await _answer(context, exchange, upstream, read, backend)
        except NETWORK_ERRORS:
            if exchange.answer.response is not None:
                raise
        tried.append(backend.name)


def _servers_for(fleet: Fleet, http: web.BaseRequest) -> list[Backend]:
    """List the servers that have a read, and its model if it names one. Raises a 403 for none."""
    servers = [backend for backend in fleet.backends.values() if not backend.server]
    able = [server for server in servers if _read_for(server, http)]
    if not able and any(backend.answered for backend in fleet.backends.values()):
        raise not_allowed(http.method, http.path_qs)
    return fleet.with_model(http.query.get("model"), able)


def _read_for(backend: Backend, http: web.BaseRequest) -> Read | None:
    """Return how a backend takes a request, or None if its engine does not list it."""
    routes = backend.engine.routes
    path = http.path.rstrip("/") or "/"
    if http.method == "OPTIONS" or routes.is_page(path):
        return Read()
    read = routes.reads.get(path)
    if read and read.model_query is None and http.query.get("model"):
        return None
    return read


async def _send(
    context: Context, exchange: Exchange, backend: Backend, read: Read
) -> aiohttp.ClientResponse:
    """Send a read. A preflight, or a foreign page that showed no key, is not lent the backend's."""
    http = exchange.http
    settings = context.settings
    is_filtered = read.public_part is not None
    is_foreign = exchange.caller.keyless and not is_allowed_origin(http.headers, settings)
    credentials: Mapping[str, str] = backend.client.credentials
    if is_foreign or http.method == "OPTIONS":
        credentials = {}
    headers = upstream_headers(
        http.headers, exchange.id, credentials, own_key=settings.guarded, watched=is_filtered
    )
    method = http.method
    if is_filtered:  # a document is filtered only as a whole
        method = "GET"
        for name in PARTIAL_HEADERS:
            headers.popall(name, None)
    target = URL.build(path=http.path, query=_allowed_query(http.query, read)).raw_path_qs
    return await backend.client.send(method, target, headers, None)


def _allowed_query(given: Mapping[str, str], read: Read) -> dict[str, str]:
    """Return the query for the backend: at most the model, and what keeps that from loading."""
    if read.model_query is None or not given.get("model"):
        return {}
    return {"model": given["model"], **read.model_query}


async def _answer(
    context: Context,
    exchange: Exchange,
    upstream: aiohttp.ClientResponse,
    read: Read,
    backend: Backend,
) -> web.StreamResponse:
    """Pass on the answer to a read, less its private part.

    A caller that showed no key, where one is needed, is told no backend's name.
    """
    headers = end_to_end(upstream.headers)
    headers["x-request-id"] = exchange.id
    if not exchange.caller.keyless:
        headers["x-milepost-backend"] = backend.name
    if read.public_part is None or upstream.status >= 400:
        return await relay_read(context, exchange, upstream, headers)
    public = read.public_part(await _read_document(upstream))
    for name in ("Content-Length", "ETag"):
        headers.popall(name, None)
    return web.Response(body=msgspec.json.encode(public), headers=headers)


async def relay_read(
    context: Context,
    exchange: Exchange,
    upstream: aiohttp.ClientResponse,
    headers: CIMultiDict[str],
) -> web.StreamResponse:
    """Pass on a backend's answer as it comes, under these headers."""
    if upstream.content_type == "text/event-stream":
        headers["X-Accel-Buffering"] = "no"
    response = web.StreamResponse(status=upstream.status, headers=headers)
    exchange.answer.response = response
    exchange.answer.status = response.status
    await response.prepare(exchange.http)
    while True:
        try:
            if exchange.path in ENDLESS:
                chunk = await _next_event(context, upstream)
            else:
                chunk = await upstream.content.readany()
        except NETWORK_ERRORS:
            message = "The backend stopped before the answer's end."
            raise ProxyError(502, "backend_died", message) from None
        if not chunk:
            return response
        await response.write(chunk)


async def _next_event(context: Context, upstream: aiohttp.ClientResponse) -> bytes:
    """Return the next chunk of an endless stream, or nothing once Milepost is stopping.

    An open tab of the web UI would otherwise hold up Ctrl-C for the whole of --drain-timeout.
    """
    while not context.traffic.draining:
        try:
            async with asyncio.timeout(DRAIN_POLL_SECONDS) as limit:
                return await upstream.content.readany()
        except TimeoutError:
            if not limit.expired():
                raise
    return b""


async def _read_document(upstream: aiohttp.ClientResponse) -> Mapping[str, object]:
    """Read a JSON object. Anything else is withheld, since its private part cannot be taken out."""
    content = bytearray()
    while len(content) <= MAX_DOCUMENT_BYTES:
        chunk = await upstream.content.readany()
        if not chunk:
            break
        content += chunk
    try:
        document = msgspec.json.decode(content)
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise ProxyError(502, "backend_failed", "The backend did not answer with a JSON object.")
    return document
