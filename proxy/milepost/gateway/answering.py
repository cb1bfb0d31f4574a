"""What Milepost says to a client in its own voice: heartbeats, and errors at any stage of an answer."""

import json
from contextlib import suppress

from aiohttp import web

from milepost.core.errors import ProxyError
from milepost.dialects import dialect_for
from milepost.gateway.exchange import Exchange


async def beat(exchange: Exchange, now: float, silence: float) -> None:
    """Send a heartbeat if one is due. It writes only to an empty buffer, so it cannot interleave with the relay."""
    request, attempt = exchange.http, exchange.attempt
    if exchange.events is None or not _writable(request) or (attempt and attempt.reply.finished):
        return
    if (event := exchange.events.beat(now, silence)) is None:
        return
    with suppress(ConnectionError):
        if exchange.response is None:
            exchange.response, exchange.early = _early_response(exchange), True
            await exchange.response.prepare(request)
        await exchange.response.write(event)


def error_response(error: ProxyError, path: str) -> web.Response:
    body = _error_body(error, path)
    response = web.Response(status=error.status, body=body, content_type="application/json", headers=error.headers)
    if error.close:
        response.force_close()
    return response


async def refuse(exchange: Exchange, error: ProxyError) -> web.StreamResponse:
    """End a request with an error: as its answer, as an event in its stream, or by cutting that short."""
    request, response, events = exchange.http, exchange.response, exchange.events
    exchange.error = error.code
    if response is None or (exchange.early and events and events.untouched):
        exchange.status = error.status
    if response is None:
        return error_response(error, request.path)
    if events and events.between_events and _writable(request):
        with suppress(ConnectionError):
            own = json.loads(_error_body(error, request.path))["error"]
            await response.write(events.failure(error.backend_error or own))
            if events.untouched:
                return response
    if request.transport:
        request.transport.close()  # without the final chunk, which every client sees as an error
    return response


def _error_body(error: ProxyError, path: str) -> bytes:
    return dialect_for(path.rstrip("/")).error(error.status, str(error), error.code)


def _writable(request: web.BaseRequest) -> bool:
    transport = request.transport
    return transport is not None and not transport.is_closing() and not transport.get_write_buffer_size()


def _early_response(exchange: Exchange) -> web.StreamResponse:
    """Begin a stream without routing headers, since the backend may be unchosen, or may yet change."""
    request = exchange.http
    headers = {
        "Content-Type": "text/event-stream",
        "Cache-Control": "no-cache",
        "X-Accel-Buffering": "no",
        "x-request-id": exchange.id,
    }
    # Milepost has admitted this page. A browser sends JSON across origins only after a preflight, so a backend has too.
    if (origin := request.headers.get("Origin")) and request.content_type == "application/json":
        headers["Access-Control-Allow-Origin"] = origin
        headers["Access-Control-Allow-Credentials"] = "true"
        headers["Access-Control-Expose-Headers"] = "x-request-id"
    return web.StreamResponse(headers=headers)
