"""The relay phase: bytes up, bytes back, unchanged."""

from collections.abc import Callable, Collection, Mapping

import aiohttp
from aiohttp import web

from milepost.dialects import ReplyWatcher
from milepost.engines.link import NETWORK_ERRORS, NEVER_CONNECTED, Link
from milepost.gateway.exchange import Attempt, Exchange
from milepost.gateway.headers import end_to_end

OWN_HEADERS = "x-milepost-backend, x-milepost-prompt-tokens, x-milepost-predicted-reuse, x-request-id"
STREAM_TYPES = ("text/event-stream", "application/x-ndjson")
STALE_SOCKET = (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, aiohttp.ClientConnectionResetError)


class NotServed(Exception):
    """Nothing has reached the client, so another backend may still take the request."""

    def __init__(self, reason: str, *, unreachable: BaseException | None = None, lost: bool = False) -> None:
        super().__init__(reason)
        self.unreachable = unreachable
        self.lost = lost  # it was sent, and may be what broke the backend


class Relay:
    def __init__(self, clock: Callable[[], float], note_response: Callable[[str, str], None]) -> None:
        self._clock = clock
        self._note_response = note_response

    async def run(
        self,
        exchange: Exchange,
        attempt: Attempt,
        link: Link,
        headers: Mapping[str, str],
        body: bytes,
        pass_over: Collection[int],
    ) -> web.StreamResponse:
        """`pass_over` lists the statuses that another backend should be asked about."""
        upstream = await self._open(exchange, attempt, link, headers, body)
        try:
            attempt.status = upstream.status
            if upstream.status in pass_over:
                raise NotServed(f"status {upstream.status}")
            attempt.streamed = upstream.content_type in STREAM_TYPES
            if exchange.dialect and upstream.status == 200 and _plain(upstream):
                attempt.watcher = ReplyWatcher(exchange.dialect, attempt.streamed)
            return await self._copy(exchange, attempt, upstream)
        finally:
            # A socket whose response is complete is already back in the pool. Closing any other stops the engine.
            upstream.close()

    async def _open(
        self, exchange: Exchange, attempt: Attempt, link: Link, headers: Mapping[str, str], body: bytes
    ) -> aiohttp.ClientResponse:
        request = exchange.request
        payload = body if body or request.body_exists else None
        path = request.rel_url.raw_path_qs
        attempt.sent = self._clock()
        try:
            try:
                return await link.send(request.method, path, headers, payload)
            except STALE_SOCKET as error:
                if isinstance(error, NEVER_CONNECTED):
                    raise
                # The backend may have closed a pooled socket just as it was reused. Its cache is still the best.
                return await link.send(request.method, path, headers, payload, fresh=True)
        except NEVER_CONNECTED as error:
            attempt.sent = None
            raise NotServed("no connection", unreachable=error) from error
        except NETWORK_ERRORS as error:
            attempt.broken = True
            raise NotServed(type(error).__name__, lost=True) from error

    async def _copy(self, exchange: Exchange, attempt: Attempt, upstream: aiohttp.ClientResponse) -> web.StreamResponse:
        # A stream's headers go out at once, since its first event may be minutes away. Others wait for the body.
        chunk = b"" if attempt.streamed else await self._next(attempt, upstream)
        if attempt.broken:
            raise NotServed("no body", lost=True)
        response = _response(exchange, attempt, upstream)
        exchange.response, exchange.status = response, upstream.status
        await response.prepare(exchange.request)
        if chunk:
            await response.write(chunk)
        while chunk := await self._next(attempt, upstream):
            await response.write(chunk)
        if attempt.watcher and attempt.streamed and not attempt.reply.finished:
            attempt.broken = True
        if attempt.broken:
            exchange.error = "backend_died"
            _abort(exchange.request)
        return response

    async def _next(self, attempt: Attempt, upstream: aiohttp.ClientResponse) -> bytes:
        """The next bytes, noted before the client can act on them; empty at the end."""
        try:
            chunk = await upstream.content.readany()
        except NETWORK_ERRORS:
            attempt.broken = True
            return b""
        if chunk and attempt.first_byte is None:
            attempt.first_byte = self._clock()
        if watcher := attempt.watcher:
            watcher.feed(chunk)
            attempt.reply = watcher.close() if upstream.content.at_eof() else watcher.reply
            if attempt.reply.response_id:
                self._note_response(attempt.reply.response_id, attempt.claim.bid.backend)
        return chunk


def _plain(upstream: aiohttp.ClientResponse) -> bool:
    return upstream.headers.get("Content-Encoding", "identity").lower() == "identity"


def _response(exchange: Exchange, attempt: Attempt, upstream: aiohttp.ClientResponse) -> web.StreamResponse:
    headers = end_to_end(upstream.headers)
    headers["x-request-id"] = exchange.id
    headers["x-milepost-backend"] = attempt.claim.bid.backend
    if exchange.identity:
        headers["x-milepost-prompt-tokens"] = str(exchange.identity.prompt.tokens)
        headers["x-milepost-predicted-reuse"] = str(attempt.claim.bid.offer.reuse)
    if attempt.streamed:
        headers["X-Accel-Buffering"] = "no"
    if headers.get("Access-Control-Allow-Origin"):
        headers.add("Access-Control-Expose-Headers", OWN_HEADERS)
    return web.StreamResponse(status=upstream.status, headers=headers)


def _abort(request: web.BaseRequest) -> None:
    """Close without the final chunk: every client sees that as an error, whatever its dialect."""
    if request.transport:
        request.transport.close()
