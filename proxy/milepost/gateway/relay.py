"""The relay phase: bytes up, bytes back. Only the usage of a primed request is ever changed."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress

import aiohttp
import orjson
from aiohttp import web
from multidict import CIMultiDict

from milepost.dialects import ReplyWatcher
from milepost.dialects.priming import as_unprimed
from milepost.engines.clock import LoopClock
from milepost.engines.link import NETWORK_ERRORS, NEVER_CONNECTED, ClosedAtOnce, Link, Vanished
from milepost.gateway.exchange import Attempt, Exchange
from milepost.gateway.headers import end_to_end
from milepost.gateway.refusal import Refusal
from milepost.gateway.retrying import has_effects
from milepost.state.changes import Noted

OWN_HEADERS = "x-milepost-backend, x-milepost-prompt-tokens, x-milepost-predicted-reuse, x-request-id"
EVENT_STREAM = "text/event-stream"
STREAM_TYPES = (EVENT_STREAM, "application/x-ndjson")
LONGEST_ERROR = 64 * 1024
QUOTED_ERROR = 1000


class NotServed(Exception):
    """Nothing of this backend's has reached the client."""

    def __init__(
        self, reason: str, *, unreachable: BaseException | None = None, lost: bool = False, untouched: bool = False
    ) -> None:
        super().__init__(reason)
        self.unreachable = unreachable
        self.lost = lost  # it was sent, and may be what broke the backend
        self.untouched = untouched  # it was lost before the backend could have worked on it


class Relay:
    def __init__(self, clock: Callable[[], float], note_response: Callable[[Noted], object]) -> None:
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
            if exchange.early:
                await _require_events(upstream)
            return await self._copy(exchange, attempt, upstream, link.clock)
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
            # A pooled socket may have to be tried twice, and a request with effects must not be.
            return await link.send(request.method, path, headers, payload, fresh=has_effects(exchange))
        except NEVER_CONNECTED as error:
            attempt.sent = None
            raise NotServed("no connection", unreachable=error) from error
        except Vanished as error:
            attempt.broken = True
            raise NotServed("no connection", unreachable=error.cause, lost=True, untouched=True) from error
        except NETWORK_ERRORS as error:
            attempt.broken = True
            raise NotServed(type(error).__name__, lost=True, untouched=isinstance(error, ClosedAtOnce)) from error

    async def _copy(
        self, exchange: Exchange, attempt: Attempt, upstream: aiohttp.ClientResponse, clock: LoopClock
    ) -> web.StreamResponse:
        response = exchange.response
        if response is None:
            response = await self._begin(exchange, attempt, upstream, clock)
        exchange.status, events = response.status, exchange.events
        while chunk := await self._next(exchange, attempt, upstream, clock):
            if events:
                events.note(chunk)
            with _client_may_leave(attempt):
                await response.write(chunk)
        if attempt.watcher and attempt.streamed and not attempt.reply.finished:
            attempt.broken = True
        if not attempt.broken:
            return response
        if exchange.early and events and events.untouched:
            raise NotServed("no body", lost=True)
        raise Refusal(502, "backend_died", f"Backend {attempt.claim.bid.backend} stopped before the answer's end.")

    async def _begin(
        self, exchange: Exchange, attempt: Attempt, upstream: aiohttp.ClientResponse, clock: LoopClock
    ) -> web.StreamResponse:
        # A stream's headers go out at once, since its first event may be minutes away. Others wait for the body.
        events, exchange.events = exchange.events, None  # no heartbeat may get in before these headers
        chunk = b"" if attempt.streamed else await self._next(exchange, attempt, upstream, clock)
        if attempt.broken or _takes_events(upstream):
            exchange.events = events
        if attempt.broken:
            raise NotServed("no body", lost=True)
        headers = _headers(exchange, attempt, upstream)
        response = exchange.response = web.StreamResponse(status=upstream.status, headers=headers)
        with _client_may_leave(attempt):
            await response.prepare(exchange.request)
            if chunk:
                await response.write(chunk)
        return response

    async def _next(
        self, exchange: Exchange, attempt: Attempt, upstream: aiohttp.ClientResponse, clock: LoopClock
    ) -> bytes:
        """The next bytes, noted before the client can act on them; empty at the end."""
        try:
            chunk = await upstream.content.readany()
        except NETWORK_ERRORS:
            attempt.broken = True
            return b""
        attempt.heard = clock.now
        if attempt.unprimed is not None:
            chunk = as_unprimed(chunk, attempt.unprimed)
        if chunk and attempt.first_byte is None:
            attempt.first_byte = self._clock()
        if watcher := attempt.watcher:
            watcher.feed(chunk, self._clock())
            attempt.reply = watcher.close() if upstream.content.at_eof() else watcher.reply
            controlled = attempt.reply.completion_id if exchange.fields.get("reasoning_control") else None
            if (name := attempt.reply.response_id or controlled) and not attempt.noted:
                attempt.noted = True
                self._note_response(Noted(name, attempt.claim.bid.backend, exchange.tenant_name))
        return chunk


def _client_may_leave(attempt: Attempt) -> AbstractContextManager[None]:
    return suppress(ConnectionError) if attempt.outlives_client else nullcontext()


def _plain(upstream: aiohttp.ClientResponse) -> bool:
    return upstream.headers.get("Content-Encoding", "identity").lower() == "identity"


def _takes_events(upstream: aiohttp.ClientResponse) -> bool:
    return upstream.content_type == EVENT_STREAM and upstream.content_length is None and _plain(upstream)


async def _require_events(upstream: aiohttp.ClientResponse) -> None:
    """The client has been promised a stream of events, so any other answer becomes an error in it."""
    if upstream.status == 200:
        if upstream.content_type in ("application/json", "application/x-ndjson") or not _plain(upstream):
            raise Refusal(502, "backend_did_not_stream", "The backend did not answer with a stream of events.")
        return
    body = b""
    with suppress(*NETWORK_ERRORS):
        while len(body) < LONGEST_ERROR and (chunk := await upstream.content.readany()):
            body += chunk
    error = None
    with suppress(orjson.JSONDecodeError):
        error = document.get("error") if isinstance(document := orjson.loads(body), dict) else None
    message = f"The backend answered {upstream.status}: {body[:QUOTED_ERROR].decode(errors='replace')}"
    raise Refusal(upstream.status, "backend_error", message, error=error if isinstance(error, dict) else None)


def _headers(exchange: Exchange, attempt: Attempt, upstream: aiohttp.ClientResponse) -> CIMultiDict[str]:
    headers = end_to_end(upstream.headers)
    headers["x-request-id"] = exchange.id
    headers["x-milepost-backend"] = attempt.claim.bid.backend
    if exchange.identity:
        headers["x-milepost-prompt-tokens"] = str(exchange.identity.prompt.tokens)
        headers["x-milepost-predicted-reuse"] = str(attempt.claim.bid.offer.reuse)
    if attempt.unprimed is not None:
        headers.popall("Content-Length", None)
    if attempt.streamed:
        headers["X-Accel-Buffering"] = "no"
    if headers.get("Access-Control-Allow-Origin"):
        headers.add("Access-Control-Expose-Headers", OWN_HEADERS)
    return headers
