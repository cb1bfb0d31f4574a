"""What Milepost says to a client in its own voice: heartbeats, and refusals at any stage of an answer."""

import json
from contextlib import suppress

from aiohttp import web

from milepost.gateway.exchange import Exchange
from milepost.gateway.refusal import Refusal


async def beat(exchange: Exchange, now: float, silence: float) -> None:
    """Never waits, so it cannot interleave with the relay: it writes a few bytes, and only to an empty buffer."""
    request, attempt = exchange.request, exchange.attempt
    if exchange.events is None or not _writable(request) or (attempt and attempt.reply.finished):
        return
    if (event := exchange.events.beat(now, silence)) is None:
        return
    with suppress(ConnectionError):
        if exchange.response is None:
            exchange.response, exchange.early = _early_response(exchange), True
            await exchange.response.prepare(request)
        await exchange.response.write(event)


async def refuse(exchange: Exchange, refusal: Refusal) -> web.StreamResponse:
    request, response, events = exchange.request, exchange.response, exchange.events
    if response is None:
        return refusal.response(request)
    if events and events.between_events:
        with suppress(ConnectionError):
            if _writable(request):
                await response.write(events.failure(refusal.error or json.loads(refusal.body(request.path))["error"]))
                if events.untouched:
                    return response
    if request.transport:
        request.transport.close()  # without the final chunk, which every client sees as an error
    return response


def _writable(request: web.BaseRequest) -> bool:
    transport = request.transport
    return transport is not None and not transport.is_closing() and not transport.get_write_buffer_size()


def _early_response(exchange: Exchange) -> web.StreamResponse:
    """Without routing headers, since the backend may be unchosen, or may yet change."""
    request = exchange.request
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
