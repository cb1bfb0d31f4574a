"""Relay a WebSocket, such as that of /v1/realtime, message by message.

It holds its lease for as long as it is open.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import aiohttp
from aiohttp import WSCloseCode, WSMsgType, web

from milepost.core.errors import ProxyError
from milepost.engines.client import NETWORK_ERRORS
from milepost.gateway.callers import is_still_let_in
from milepost.gateway.context import Context
from milepost.gateway.exchange import Attempt, Exchange, NotServed
from milepost.gateway.http.headers import upstream_headers

KEY_PROTOCOL = "openai-insecure-api-key."  # how a browser, which can set no header, sends a key
# These stand for a close that had no code, and may not be sent.
UNSENDABLE_CODES = (0, 1005, WSCloseCode.ABNORMAL_CLOSURE)

Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


async def relay_socket(
    context: Context, exchange: Exchange, attempt: Attempt
) -> web.StreamResponse:
    """Join a client's WebSocket to the backend's, until either closes."""
    # Its silence is the client's choice, and no stall.
    attempt.backend.evidence.requests.discard(attempt)
    if not web.WebSocketResponse().can_prepare(exchange.http).ok:
        raise ProxyError(400, "invalid_handshake", "This route takes only a WebSocket.")
    async with await _connect(context, exchange, attempt) as upstream:
        protocols: list[str] = []
        if upstream.protocol:
            protocols.append(upstream.protocol)
        client = web.WebSocketResponse(
            protocols=protocols, max_msg_size=context.settings.max_body, compress=False
        )
        client.headers["x-request-id"] = exchange.id
        client.headers["x-milepost-backend"] = attempt.backend.name
        exchange.answer.response = client
        exchange.answer.status = client.status
        await client.prepare(exchange.http)
        may_send = partial(is_still_let_in, context, exchange.http.headers)
        async with asyncio.TaskGroup() as directions:
            directions.create_task(_copy(client, upstream, may_send))
            directions.create_task(_copy(upstream, client))
    return client


async def _connect(
    context: Context, exchange: Exchange, attempt: Attempt
) -> aiohttp.ClientWebSocketResponse:
    """Open the backend's WebSocket. Raises NotServed if another backend may be asked."""
    http = exchange.http
    settings = context.settings
    client = attempt.backend.client
    headers = upstream_headers(
        http.headers, exchange.id, client.credentials, own_key=settings.guarded, watched=False
    )
    offered = headers.getall("Sec-WebSocket-Protocol", [])
    protocols = [protocol.strip() for value in offered for protocol in value.split(",")]
    if settings.guarded or client.credentials:  # the client's key is not for the backend
        protocols = [protocol for protocol in protocols if not protocol.startswith(KEY_PROTOCOL)]
    handshake_headers = [name for name in headers if name.lower().startswith("sec-websocket-")]
    for name in handshake_headers:
        headers.popall(name, None)
    url = http.rel_url
    if real_name := exchange.target.alias_of:
        url = url.update_query(model=real_name)

    try:
        return await client.open_socket(
            url.raw_path_qs, headers, protocols, largest=settings.max_body
        )
    except aiohttp.WSServerHandshakeError as error:
        status = error.status
        if status < 400:
            status = 502
        message = f"The backend answered the WebSocket with {error.status}."
        raise ProxyError(status, "backend_error", message) from None
    except NETWORK_ERRORS as error:
        reason = type(error).__name__
        if isinstance(error, aiohttp.ClientConnectorError):
            raise NotServed(reason, unreachable=error) from error
        raise NotServed(reason) from error


async def _copy(
    source: Socket, sink: Socket, may_send: Callable[[], Awaitable[bool]] | None = None
) -> None:
    """Pass on messages until either side closes, and then close the other with the same code.

    `may_send` is asked for each message, since a socket can stay open long after its key is gone.
    """
    with suppress(*NETWORK_ERRORS):
        while True:
            message = await source.receive()
            if may_send and not await may_send():
                await source.close(code=WSCloseCode.POLICY_VIOLATION)
                break
            if message.type is WSMsgType.TEXT:
                await sink.send_str(message.data)
            elif message.type is WSMsgType.BINARY:
                await sink.send_bytes(message.data)
            else:
                break
        code = source.close_code
        if code is None or code in UNSENDABLE_CODES:
            await sink.close(code=WSCloseCode.GOING_AWAY)
        else:
            await sink.close(code=code)
