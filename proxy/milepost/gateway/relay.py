"""The relay phase: bytes up, bytes back. Only the usage of a primed request is ever changed."""

from collections.abc import Awaitable
from contextlib import suppress
from http import HTTPStatus

import aiohttp
import msgspec
import structlog
from aiohttp import web
from multidict import CIMultiDict

from milepost.core.errors import ProxyError
from milepost.dialects import ReplyWatcher
from milepost.dialects.errors import error_message, safe_reason
from milepost.engines.client import BUSY, NETWORK_ERRORS, NEVER_CONNECTED, Vanished
from milepost.fleet.pools import Health
from milepost.gateway import counting, prefilling, streams
from milepost.gateway.context import Context
from milepost.gateway.exchange import Attempt, Exchange, NotServed, has_effects
from milepost.gateway.folding import fold_to_try, note_served
from milepost.gateway.headers import STREAM_HEADER, end_to_end, upstream_headers
from milepost.gateway.naming import is_name_refused
from milepost.gateway.pauses import MAX_TURN_BYTES
from milepost.state.changes import ResponseStored

log = structlog.get_logger()

OWN_HEADERS = "x-milepost-backend, x-milepost-prompt-tokens, x-milepost-predicted-reuse, x-request-id"
EVENT_STREAM = "text/event-stream"
STREAM_TYPES = (EVENT_STREAM, "application/x-ndjson")
NOT_STORED_HERE = (400, 404)
LONGEST_ERROR = 64 * 1024
QUOTED_ERROR = 1000
SLOW_ERROR_SECONDS = 5.0
PING = b":"  # llama.cpp's HTTP thread sends this, whether or not its work goes on


class TemplateRefused(NotServed):
    """The chat template refused a system message. The request is to be folded, and may go to the same backend."""


async def relay(context: Context, exchange: Exchange, attempt: Attempt) -> web.StreamResponse:
    """Send the request and pass on its answer. Raises NotServed while another backend could still be asked."""
    try:
        return await _relay(context, exchange, attempt)
    except TemplateRefused:
        if attempt.folded_body is None:
            raise
        attempt.body, attempt.folded_body = attempt.folded_body, None
    attempt.status = attempt.first_byte = None
    return await _relay(context, exchange, attempt)  # its lease was chosen for the folded prompt


async def _relay(context: Context, exchange: Exchange, attempt: Attempt) -> web.StreamResponse:
    upstream = await _send(context, exchange, attempt)
    try:
        attempt.status = upstream.status
        if upstream.status != 200 and _is_for_another(context, exchange, attempt):
            _note_error(attempt)
            raise NotServed(f"status {upstream.status}")
        attempt.streamed = _content_type(upstream) in STREAM_TYPES
        if exchange.dialect and upstream.status == 200 and _plain(upstream):
            attempt.watcher = ReplyWatcher(exchange.dialect, attempt.streamed)
            if prefilling.wants_response(context, exchange, attempt):
                attempt.response = bytearray()
        error = b""
        if upstream.status == 200:
            if exchange.fold:
                note_served(exchange)
        elif exchange.early or (exchange.pool and not attempt.streamed):
            error = await _read_error(context, exchange, attempt, upstream)
        if _note_error(attempt) and _is_worth_moving(exchange, attempt):
            raise NotServed(f"status {upstream.status}", answer=_backend_error(upstream.status, error))
        if exchange.early:
            _require_events(upstream, error)
        return await _copy(context, exchange, attempt, upstream, chunk=error)
    finally:
        # A socket whose response is complete is already back in the pool. Closing any other stops the engine.
        upstream.close()


def _is_for_another(context: Context, exchange: Exchange, attempt: Attempt) -> bool:
    """Tell whether to ask the next backend. A response id that Milepost has not seen is offered to each in turn."""
    backend, status = attempt.backend, attempt.status
    if status == HTTPStatus.SERVICE_UNAVAILABLE and backend.health is Health.LOADING and context.settings.backend_wait:
        return True
    unknown_id = exchange.response_id and not exchange.owner and status in NOT_STORED_HERE
    if status not in BUSY and not unknown_id:
        return False
    return bool(context.fleet.serving(exchange.pool, exchange.owner, [*exchange.tried, backend.name]))


def _is_worth_moving(exchange: Exchange, attempt: Attempt) -> bool:
    """Tell whether a request that got an error should try another backend. Long work is repeated only once."""
    took_long = attempt.backend.client.clock.now - attempt.begun >= SLOW_ERROR_SECONDS
    return attempt.can_move and not (took_long and exchange.failed_on)


def _note_error(attempt: Attempt) -> bool:
    """Note a status that may be the backend's fault, and tell whether it is one."""
    if attempt.status is None or attempt.status < HTTPStatus.INTERNAL_SERVER_ERROR:
        return False
    attempt.failure = f"status {attempt.status}"
    return True


async def _read_error(
    context: Context, exchange: Exchange, attempt: Attempt, upstream: aiohttp.ClientResponse
) -> bytes:
    """Give the start of an error's body, and log its reason. Raises NotServed if the request can be mended."""
    body = b""
    while len(body) < LONGEST_ERROR and (chunk := await _next(context, exchange, attempt, upstream)):
        body += chunk
    message, fold = "", None
    with context.metrics.survive("identify"):
        message = error_message(body) if _plain(upstream) else ""
        fold = fold_to_try(exchange, message)
    if fold:
        exchange.fold = fold
        raise TemplateRefused(f"status {upstream.status}")
    if is_name_refused(exchange.pool, upstream.status, body):
        raise NotServed(f"status {upstream.status}")
    reason = safe_reason(message, exchange.body)
    log.warning("backend error", id=exchange.id, backend=attempt.backend.name, status=upstream.status, reason=reason)
    return body


async def _send(context: Context, exchange: Exchange, attempt: Attempt) -> aiohttp.ClientResponse:
    http, backend, settings = exchange.http, attempt.backend, context.settings
    watched = exchange.dialect is not None
    headers = upstream_headers(
        http.headers, exchange.id, backend.client.credentials, own_key=settings.guarded, watched=watched
    )
    for name, value in backend.engine.part_headers().items():
        headers.setdefault(name, value)
    if stream := headers.popall(STREAM_HEADER, [""])[0]:
        headers[STREAM_HEADER] = streams.prefix_for(exchange.tenant, settings) + stream
        attempt.outlives_client = watched and backend.engine.resumable_streams
    body = attempt.body if attempt.body or http.body_exists else None
    attempt.sent = attempt.sent or context.clock()  # its cuts may have gone before it
    try:
        # A pooled socket may have to be tried twice, and a request with effects must not be.
        return await backend.client.send(
            http.method, http.rel_url.raw_path_qs, headers, body, fresh=has_effects(exchange)
        )
    except NEVER_CONNECTED as error:
        attempt.sent = None
        raise NotServed("no connection", unreachable=error) from error
    except Vanished as error:
        attempt.broken = True
        raise NotServed("no connection", unreachable=error.cause, lost=True) from error
    except NETWORK_ERRORS as error:
        attempt.broken = True
        raise NotServed(type(error).__name__, lost=True) from error


async def _copy(
    context: Context, exchange: Exchange, attempt: Attempt, upstream: aiohttp.ClientResponse, *, chunk: bytes
) -> web.StreamResponse:
    """Pass on an answer, of which `chunk` has been read already."""
    response = exchange.response
    if response is None:
        # A stream's headers go out at once, since its first event may be minutes away. Others wait for the body.
        events, exchange.events = exchange.events, None  # no heartbeat may get in before these headers
        try:
            if (upstream.content.total_bytes or not attempt.streamed) and not (chunk or attempt.broken):
                chunk = await _next(context, exchange, attempt, upstream)
            _require_start(exchange, attempt, chunk)
        except BaseException:
            exchange.events = events
            raise
        if _takes_events(upstream):
            exchange.events = events
        headers = _headers(exchange, attempt, upstream)
        if chunk and not attempt.streamed and upstream.content.at_eof():  # so all of it leaves in one write
            headers.popall("Content-Length", None)
            return web.Response(status=upstream.status, headers=headers, body=chunk)
        response = exchange.response = web.StreamResponse(status=upstream.status, headers=headers)
        await _to_client(attempt, response.prepare(exchange.http))

    exchange.status, events = response.status, exchange.events
    while chunk := chunk or await _next(context, exchange, attempt, upstream):
        if events:
            if events.untouched and attempt.status == 200:
                _require_start(exchange, attempt, chunk)
            events.note(chunk)
        await _to_client(attempt, response.write(chunk))
        chunk = b""
    if attempt.watcher and attempt.streamed and not attempt.reply.finished:
        attempt.broken = True
    if not attempt.broken:
        return response
    if exchange.is_untouched:
        raise NotServed("no body", lost=True)
    raise ProxyError(502, "backend_died", f"Backend {attempt.backend.name} stopped before the answer's end.")


def _require_start(exchange: Exchange, attempt: Attempt, chunk: bytes) -> None:
    """Raise NotServed if an answer has broken off, or opens with an error that another backend may not give."""
    if attempt.broken:
        raise NotServed("no body", lost=True)
    if attempt.reply.failed and _is_worth_moving(exchange, attempt):
        raise NotServed("an error in the answer", answer=_backend_error(502, chunk))


async def _to_client(attempt: Attempt, writing: Awaitable[object]) -> None:
    try:
        await writing
    except ConnectionError:
        if not attempt.outlives_client:
            raise


async def _next(context: Context, exchange: Exchange, attempt: Attempt, upstream: aiohttp.ClientResponse) -> bytes:
    """Give the next bytes, or none at the end. They are noted before the client can act on them."""
    try:
        chunk = await upstream.content.readany()
    except NETWORK_ERRORS:
        attempt.broken = True
        return b""
    if chunk.strip() != PING:
        attempt.heard = attempt.backend.client.clock.now
    now = context.clock()
    if attempt.unprime:
        chunk = attempt.unprime(chunk)
    if chunk and attempt.first_byte is None:
        attempt.first_byte = now
        counting.answer_began(context, exchange, attempt)
    if attempt.response is not None:
        attempt.response += chunk
        if len(attempt.response) > MAX_TURN_BYTES:
            attempt.response = None
    if watcher := attempt.watcher:
        watcher.feed(chunk, now)
        if attempt.streamed and (lease := context.state.ledger.leases.get(attempt.lease.ticket)):
            lease.streamed_events += chunk.count(b"data: ")  # its output takes up room in a shared KV pool
        reply = attempt.reply = watcher.close() if upstream.content.at_eof() else watcher.reply
        name = reply.response_id or (reply.completion_id if exchange.fields.get("reasoning_control") else None)
        if name and not attempt.response_stored:
            attempt.response_stored = True
            context.state.record(ResponseStored(name, attempt.backend.name, exchange.tenant_name))
    return chunk


def _content_type(upstream: aiohttp.ClientResponse) -> str:
    return upstream.headers.get("Content-Type", "").partition(";")[0].strip().lower()


def _plain(upstream: aiohttp.ClientResponse) -> bool:
    return upstream.headers.get("Content-Encoding", "identity").lower() == "identity"


def _takes_events(upstream: aiohttp.ClientResponse) -> bool:
    return _content_type(upstream) == EVENT_STREAM and upstream.content_length is None and _plain(upstream)


def _require_events(upstream: aiohttp.ClientResponse, body: bytes) -> None:
    """Turn any other answer into an error, since the client has been promised a stream of events."""
    if upstream.status == 200:
        if _content_type(upstream) in ("application/json", "application/x-ndjson") or not _plain(upstream):
            raise ProxyError(502, "backend_did_not_stream", "The backend did not answer with a stream of events.")
        return
    raise _backend_error(upstream.status, body)


def _backend_error(status: int, body: bytes) -> ProxyError:
    """Return a backend's error as one of Milepost's own, for where it cannot be relayed as it came."""
    error = None
    with suppress(ValueError, RecursionError):
        error = msgspec.json.decode(body, type=dict).get("error")
    message = f"The backend answered {status}: {body[:QUOTED_ERROR].decode(errors='replace')}"
    return ProxyError(status, "backend_error", message, backend_error=error if isinstance(error, dict) else None)


def _headers(exchange: Exchange, attempt: Attempt, upstream: aiohttp.ClientResponse) -> CIMultiDict[str]:
    headers = end_to_end(upstream.headers)
    headers["x-request-id"] = exchange.id
    headers["x-milepost-backend"] = attempt.backend.name
    if exchange.identity:
        headers["x-milepost-prompt-tokens"] = str(exchange.identity.prompt.tokens)
        headers["x-milepost-predicted-reuse"] = str(attempt.lease.candidate.reuse)
    if attempt.unprime:
        headers.popall("Content-Length", None)
    if attempt.streamed:
        headers["X-Accel-Buffering"] = "no"
    if headers.get("Access-Control-Allow-Origin"):
        headers.add("Access-Control-Expose-Headers", OWN_HEADERS)
    return headers
