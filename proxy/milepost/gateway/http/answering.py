"""What Milepost itself says to a client: heartbeats, and errors at any stage of an answer."""

import json
from contextlib import suppress

from aiohttp import web

from milepost.core.errors import ProxyError
from milepost.dialects import dialect_for
from milepost.gateway.exchange import Exchange


async def beat(exchange: Exchange, now: float, silence: float) -> None:
    """Send a heartbeat if a stream has been quiet for `silence` seconds.

    It is written only to an empty buffer, so it cannot interleave with the relay.
    """
    answer = exchange.answer
    attempt = exchange.attempts.latest
    if answer.events is None or not _is_writable(exchange.http):
        return
    if attempt and attempt.received.reply.finished:
        return
    heartbeat = answer.events.beat(now, silence)
    if heartbeat is None:
        return
    with suppress(ConnectionError):
        if answer.response is None:
            answer.response = _early_response(exchange)
            answer.early = True
            await answer.response.prepare(exchange.http)
        await answer.response.write(heartbeat)


def error_response(error: ProxyError, path: str) -> web.Response:
    """Return the response for an error, worded in the dialect of the request's path."""
    response = web.Response(
        status=error.status,
        body=_error_body(error, path),
        content_type="application/json",
        headers=error.headers,
    )
    if error.close:
        response.force_close()
    return response


async def refuse(exchange: Exchange, error: ProxyError) -> web.StreamResponse:
    """End a request with an error: as its answer, as an event in its stream, or by cutting that."""
    http = exchange.http
    answer = exchange.answer
    answer.error = error.code
    response = answer.response
    if response is None:
        answer.status = error.status
        return error_response(error, http.path)

    if answer.early and answer.is_untouched:  # the client has had nothing but heartbeats
        answer.status = error.status
    events = answer.events
    if events and events.between_events and _is_writable(http):
        with suppress(ConnectionError):
            own_error = json.loads(_error_body(error, http.path))["error"]
            await response.write(events.failure(error.backend_error or own_error))
            if events.untouched:
                return response
    if http.transport:
        http.transport.close()  # without the final chunk, which every client sees as an error
    return response


def _error_body(error: ProxyError, path: str) -> bytes:
    return dialect_for(path.rstrip("/")).error(error.status, str(error), error.code)


def _is_writable(http: web.BaseRequest) -> bool:
    """Tell whether the client's connection is open, with nothing left to send."""
    transport = http.transport
    if transport is None or transport.is_closing():
        return False
    return not transport.get_write_buffer_size()


def _early_response(exchange: Exchange) -> web.StreamResponse:
    """Begin a stream without routing headers, since the backend may be unchosen, or may change."""
    headers = {
        "Content-Type": "text/event-stream",
        "Cache-Control": "no-cache",
        "X-Accel-Buffering": "no",
        "x-request-id": exchange.id,
    }
    # Milepost has admitted this page. A browser sends JSON across origins only after a preflight,
    # so a backend has too.
    origin = exchange.http.headers.get("Origin")
    if origin and exchange.http.content_type == "application/json":
        headers["Access-Control-Allow-Origin"] = origin
        headers["Access-Control-Allow-Credentials"] = "true"
        headers["Access-Control-Expose-Headers"] = "x-request-id"
    return web.StreamResponse(headers=headers)
