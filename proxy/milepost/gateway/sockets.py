"""Relay a WebSocket, such as /v1/realtime's, message by message. It holds its lease for as long as it is open."""

import asyncio
from contextlib import suppress

import aiohttp
from aiohttp import WSCloseCode, WSMsgType, web

from milepost.core.errors import ProxyError
from milepost.engines.client import NETWORK_ERRORS
from milepost.gateway.context import Context
from milepost.gateway.exchange import Attempt, Exchange, NotServed
from milepost.gateway.headers import upstream_headers

KEY_PROTOCOL = "openai-insecure-api-key."  # how a browser, which can set no header, sends a key
UNSENDABLE_CODES = (None, 0, 1005, WSCloseCode.ABNORMAL_CLOSURE)

Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


async def relay_socket(context: Context, exchange: Exchange, attempt: Attempt) -> web.StreamResponse:
    attempt.backend.evidence.requests.discard(attempt)  # its silence is the client's choice, and no stall
    if not web.WebSocketResponse().can_prepare(exchange.http).ok:
        raise ProxyError(400, "invalid_handshake", "This route takes only a WebSocket.")
    async with await _connect(context, exchange, attempt) as upstream:
        protocols = [upstream.protocol] if upstream.protocol else []
        client = web.WebSocketResponse(protocols=protocols, max_msg_size=context.settings.max_body, compress=False)
        client.headers.update({"x-request-id": exchange.id, "x-milepost-backend": attempt.backend.name})
        exchange.response, exchange.status = client, client.status
        await client.prepare(exchange.http)
        async with asyncio.TaskGroup() as directions:
            directions.create_task(_copy(client, upstream))
            directions.create_task(_copy(upstream, client))
    return client


async def _connect(context: Context, exchange: Exchange, attempt: Attempt) -> aiohttp.ClientWebSocketResponse:
    http, backend, settings = exchange.http, attempt.backend, context.settings
    credentials = backend.client.credentials
    headers = upstream_headers(http.headers, exchange.id, credentials, own_key=settings.guarded, watched=False)
    protocols = [each.strip() for value in headers.getall("Sec-WebSocket-Protocol", []) for each in value.split(",")]
    if settings.guarded or credentials:
        protocols = [each for each in protocols if not each.startswith(KEY_PROTOCOL)]
    for name in [name for name in headers if name.lower().startswith("sec-websocket-")]:
        headers.popall(name, None)
    target = http.rel_url.update_query(model=exchange.alias_of) if exchange.alias_of else http.rel_url
    try:
        return await backend.client.open_socket(target.raw_path_qs, headers, protocols, largest=settings.max_body)
    except aiohttp.WSServerHandshakeError as error:
        status = error.status if error.status >= 400 else 502
        raise ProxyError(status, "backend_error", f"The backend answered the WebSocket with {error.status}.") from None
    except NETWORK_ERRORS as error:
        unreachable = error if isinstance(error, aiohttp.ClientConnectorError) else None
        raise NotServed(type(error).__name__, unreachable=unreachable) from error


async def _copy(source: Socket, sink: Socket) -> None:
    """Pass on messages until either side closes, and then close the other with the same code."""
    with suppress(*NETWORK_ERRORS):
        while (message := await source.receive()).type in (WSMsgType.TEXT, WSMsgType.BINARY):
            await (sink.send_str if message.type is WSMsgType.TEXT else sink.send_bytes)(message.data)
        code = source.close_code
        await sink.close(code=WSCloseCode.GOING_AWAY if code is None or code in UNSENDABLE_CODES else code)
