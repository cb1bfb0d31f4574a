"""Forward a web UI's files, the reads that an engine lists, and preflights.

They run no model, so they claim no slot. They carry no body, and only the part of the query that the engine's list
allows, since a query can make an engine load a model.
"""

from collections.abc import Mapping

import aiohttp
import msgspec
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from milepost.core.errors import ProxyError, unavailable
from milepost.engines.client import BUSY, NETWORK_ERRORS
from milepost.engines.routes import Read
from milepost.fleet.pools import Backend
from milepost.gateway.access import is_allowed_origin
from milepost.gateway.context import Context
from milepost.gateway.exchange import Exchange
from milepost.gateway.headers import end_to_end, upstream_headers
from milepost.gateway.routes import not_allowed

LARGEST_DOCUMENT = 4 * 1024**2
PARTIAL = ("Range", "If-Range", "If-None-Match", "If-Modified-Since")  # a document is filtered only as a whole


async def serve(context: Context, exchange: Exchange) -> web.StreamResponse:
    """Forward a read. A caller that showed no key, where one is needed, is told no backend's name."""
    request = exchange.http
    listing = [each for each in context.fleet.backends.values() if not each.server and _read_for(each, request)]
    if not listing and any(backend.answered for backend in context.fleet.backends.values()):
        raise not_allowed(request.method, request.path_qs)
    listing = context.fleet.with_model(request.query.get("model"), listing)
    while left := [backend for backend in context.fleet.candidates(None, None, exchange.tried) if backend in listing]:
        (backend,) = context.fleet.stable(left)
        read = _read_for(backend, request) or Read()
        try:
            async with await _open(context, exchange, backend, read) as upstream:
                if upstream.status not in BUSY or len(left) == 1:
                    return await _answer(exchange, upstream, read, None if exchange.keyless else backend.name)
        except NETWORK_ERRORS:
            if exchange.response is not None:
                raise
        exchange.tried.append(backend.name)
    raise unavailable("no_backend", "No backend is available.")


async def _open(context: Context, exchange: Exchange, backend: Backend, read: Read) -> aiohttp.ClientResponse:
    request, filtered = exchange.http, read.public_part is not None
    foreign = exchange.keyless and not is_allowed_origin(request.headers, context.settings)
    credentials = {} if foreign or request.method == "OPTIONS" else backend.client.credentials
    headers = upstream_headers(
        request.headers, exchange.id, credentials, own_key=context.settings.guarded, watched=filtered
    )
    if filtered:
        for name in PARTIAL:
            headers.popall(name, None)
    target = URL.build(path=request.path, query=_query(request.query, read)).raw_path_qs
    return await backend.client.send("GET" if filtered else request.method, target, headers, None)


def _read_for(backend: Backend, request: web.BaseRequest) -> Read | None:
    """Return how this backend takes the request, or None if its engine does not list it."""
    routes, path = backend.engine.routes, request.path.rstrip("/") or "/"
    if request.method == "OPTIONS" or routes.is_page(path):
        return Read()
    read = routes.reads.get(path)
    if read and read.model_query is None and request.query.get("model"):
        return None
    return read


def _query(given: Mapping[str, str], read: Read) -> dict[str, str]:
    if read.model_query is None or not given.get("model"):
        return {}
    return {"model": given["model"], **read.model_query}


async def _answer(
    exchange: Exchange, upstream: aiohttp.ClientResponse, read: Read, backend: str | None
) -> web.StreamResponse:
    headers = end_to_end(upstream.headers)
    headers["x-request-id"] = exchange.id
    if backend:
        headers["x-milepost-backend"] = backend
    if read.public_part is None or upstream.status >= 400:
        return await relay_read(exchange, upstream, headers)
    public = read.public_part(await _document(upstream))
    for name in ("Content-Length", "ETag"):
        headers.popall(name, None)
    return web.Response(body=msgspec.json.encode(public), headers=headers)


async def relay_read(
    exchange: Exchange, upstream: aiohttp.ClientResponse, headers: CIMultiDict[str]
) -> web.StreamResponse:
    if upstream.content_type == "text/event-stream":
        headers["X-Accel-Buffering"] = "no"
    response = exchange.response = web.StreamResponse(status=upstream.status, headers=headers)
    exchange.status = response.status
    await response.prepare(exchange.http)
    while True:
        try:
            chunk = await upstream.content.readany()
        except NETWORK_ERRORS:
            raise ProxyError(502, "backend_died", "The backend stopped before the answer's end.") from None
        if not chunk:
            return response
        await response.write(chunk)


async def _document(upstream: aiohttp.ClientResponse) -> Mapping[str, object]:
    """Read a JSON object. Anything else is withheld, since its private part cannot be taken out."""
    content = bytearray()
    while len(content) <= LARGEST_DOCUMENT and (chunk := await upstream.content.readany()):
        content += chunk
    try:
        document = msgspec.json.decode(content)
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise ProxyError(502, "backend_failed", "The backend did not answer with a JSON object.")
    return document
