"""The relay phase: send a request's bytes to its backend, and the answer's bytes to its client.

Only usage is ever changed: that of a primed request, and that which only Milepost has asked for.
"""

from collections.abc import Awaitable
from contextlib import suppress
from http import HTTPStatus

import aiohttp
import msgspec
import structlog
from aiohttp import web
from multidict import CIMultiDict

from milepost.core.errors import ProxyError
from milepost.dialects.errors import error_message, safe_reason
from milepost.engines.client import BUSY, NETWORK_ERRORS, NEVER_CONNECTED, Vanished
from milepost.fleet.pools import Health
from milepost.gateway.context import Context
from milepost.gateway.exchange import Attempt, Exchange, NotServed, Outgoing, Received
from milepost.gateway.folding import fold_to_try, remember_fold
from milepost.gateway.http.headers import STREAM_HEADER, end_to_end, upstream_headers
from milepost.gateway.http.receiving import (
    EVENT_STREAM,
    content_type,
    is_uncompressed,
    next_chunk,
    start_receiving,
)
from milepost.gateway.naming import is_name_refused
from milepost.gateway.routes import streams

log = structlog.get_logger()

OWN_HEADERS = (
    "x-milepost-backend, x-milepost-prompt-tokens, x-milepost-predicted-reuse, x-request-id"
)
NOT_STORED_HERE = (400, 404)  # what engines answer to a response id that they do not have
MAX_ERROR_BYTES = 64 * 1024  # that are read of a backend's error
MAX_QUOTED_BYTES = 1000  # of those, in Milepost's own error
SLOW_ERROR_SECONDS = 5.0  # an error that took this long has cost real work


class TemplateRefused(NotServed):
    """The chat template refused a system message.

    The request is to be folded, and may go to the same backend.
    """


async def relay(
    context: Context, exchange: Exchange, attempt: Attempt, outgoing: Outgoing
) -> web.StreamResponse:
    """Send a request and pass on its answer.

    Raises NotServed while another backend could still be asked.
    """
    attempt.outgoing = outgoing
    try:
        return await _relay_once(context, exchange, attempt)
    except TemplateRefused:
        if outgoing.folded_body is None:
            raise
        # The lease was chosen for the folded prompt, so that is sent under the same one.
        attempt.outgoing = outgoing._replace(body=outgoing.folded_body, folded_body=None)
    attempt.received.status = None
    attempt.received.first_byte = None
    return await _relay_once(context, exchange, attempt)


async def _relay_once(context: Context, exchange: Exchange, attempt: Attempt) -> web.StreamResponse:
    """Send the attempt's body, and pass on the answer unless the request should be sent again."""
    received = attempt.received
    upstream = await _send(context, exchange, attempt)
    try:
        status = upstream.status
        received.status = status
        if status != 200 and _is_for_another(context, exchange, attempt):
            _note_server_error(received)
            raise NotServed(f"status {status}")
        start_receiving(context, exchange, attempt, upstream)

        error_body = b""
        if status == 200:
            if exchange.folding.trial:
                remember_fold(exchange)
        elif _must_read_error(exchange, received):
            error_body = await _read_error(context, exchange, attempt, upstream)
        if _note_server_error(received) and _is_worth_moving(exchange, attempt):
            raise NotServed(f"status {status}", answer=_backend_error(status, error_body))
        if exchange.answer.early:
            _require_events(upstream, error_body)
        return await _pass_on(context, exchange, attempt, upstream, chunk=error_body)
    finally:
        # A socket whose response is complete is already back in the pool. Closing any other stops
        # the engine.
        upstream.close()


async def _send(context: Context, exchange: Exchange, attempt: Attempt) -> aiohttp.ClientResponse:
    """Send a request, and return the answer once its headers have come. Raises NotServed."""
    http = exchange.http
    backend = attempt.backend
    settings = context.settings
    watched = exchange.dialect is not None
    credentials = backend.client.credentials
    headers = upstream_headers(
        http.headers, exchange.id, credentials, own_key=settings.guarded, watched=watched
    )
    for name, value in backend.engine.part_headers().items():
        headers.setdefault(name, value)
    if stream_id := headers.popall(STREAM_HEADER, [""])[0]:
        headers[STREAM_HEADER] = streams.prefix_for(context, exchange.caller) + stream_id
        attempt.outlives_client = watched and backend.engine.resumable_streams

    body: bytes | None = None
    if attempt.outgoing.body or http.body_exists:
        body = attempt.outgoing.body
    if not attempt.sent:  # its cuts may have gone before it
        attempt.sent = context.clock()
    try:
        # A pooled socket may have to be tried twice, and a request with effects must not be.
        return await backend.client.send(
            http.method, http.rel_url.raw_path_qs, headers, body, fresh=exchange.has_effects
        )
    except NEVER_CONNECTED as error:
        attempt.sent = None
        raise NotServed("no connection", unreachable=error) from error
    except Vanished as error:
        attempt.received.broken = True
        raise NotServed("no connection", unreachable=error.cause, lost=True) from error
    except NETWORK_ERRORS as error:
        attempt.received.broken = True
        raise NotServed(type(error).__name__, lost=True) from error


# A backend's errors


def _is_for_another(context: Context, exchange: Exchange, attempt: Attempt) -> bool:
    """Tell whether a status means that the next backend should be asked, or this one later.

    A response id that Milepost has not seen is offered to each backend in turn.
    """
    backend = attempt.backend
    status = attempt.received.status
    target = exchange.target
    is_loading = status == HTTPStatus.SERVICE_UNAVAILABLE and backend.health is Health.LOADING
    if is_loading and context.settings.backend_wait:
        return True
    owner_is_unknown = bool(target.response_id) and target.owner is None
    may_be_stored_elsewhere = owner_is_unknown and status in NOT_STORED_HERE
    if status not in BUSY and not may_be_stored_elsewhere:
        return False
    tried = [*exchange.attempts.tried, backend.name]
    return bool(context.fleet.serving(exchange.pool, target.owner, tried))


def _is_worth_moving(exchange: Exchange, attempt: Attempt) -> bool:
    """Tell whether a request that got an error should try another backend.

    Long work is repeated only once.
    """
    if attempt.elapsed >= SLOW_ERROR_SECONDS and exchange.attempts.failed_on:
        return False
    return attempt.can_move


def _note_server_error(received: Received) -> bool:
    """Note a status that may be the backend's fault, and tell whether it is one."""
    if received.status is None or received.status < HTTPStatus.INTERNAL_SERVER_ERROR:
        return False
    received.failure = f"status {received.status}"
    return True


def _must_read_error(exchange: Exchange, received: Received) -> bool:
    """Tell whether an error is read before it is passed on, to become an event or to be mended."""
    if exchange.answer.early:
        return True
    return exchange.pool is not None and not received.streamed


async def _read_error(
    context: Context, exchange: Exchange, attempt: Attempt, upstream: aiohttp.ClientResponse
) -> bytes:
    """Return the start of an error's body, and log its reason.

    Raises NotServed if a fold, or another backend, may cure the error.
    """
    status = upstream.status
    body = b""
    while len(body) < MAX_ERROR_BYTES:
        chunk = await next_chunk(context, exchange, attempt, upstream)
        if not chunk:
            break
        body += chunk

    message = ""
    fold = None
    with context.metrics.survive("identify"):
        if is_uncompressed(upstream):
            message = error_message(body)
        fold = fold_to_try(exchange, attempt.outgoing, message)
    if fold:
        exchange.folding.trial = fold
        raise TemplateRefused(f"status {status}")
    if is_name_refused(exchange.pool, status, body):
        raise NotServed(f"status {status}")
    reason = safe_reason(message, exchange.body)
    backend = attempt.backend.name
    log.warning("backend error", id=exchange.id, backend=backend, status=status, reason=reason)
    return body


def _require_events(upstream: aiohttp.ClientResponse, error_body: bytes) -> None:
    """Raise ProxyError unless an answer is a stream of events, as the client has been promised."""
    if upstream.status != 200:
        raise _backend_error(upstream.status, error_body)
    is_json = content_type(upstream) in ("application/json", "application/x-ndjson")
    if is_json or not is_uncompressed(upstream):
        message = "The backend did not answer with a stream of events."
        raise ProxyError(502, "backend_did_not_stream", message)


def _require_good_start(exchange: Exchange, attempt: Attempt, chunk: bytes) -> None:
    """Raise NotServed if an answer has broken off, or opens with an error worth moving for."""
    if attempt.received.broken:
        raise NotServed("no body", lost=True)
    if attempt.received.reply.failed and _is_worth_moving(exchange, attempt):
        raise NotServed("an error in the answer", answer=_backend_error(502, chunk))


def _backend_error(status: int, body: bytes) -> ProxyError:
    """Return a backend's error as one of Milepost's own, for where it cannot go as it came."""
    quote = body[:MAX_QUOTED_BYTES].decode(errors="replace")
    message = f"The backend answered {status}: {quote}"
    with suppress(ValueError, RecursionError):
        error = msgspec.json.decode(body, type=dict).get("error")
        if isinstance(error, dict):
            return ProxyError(status, "backend_error", message, backend_error=error)
    return ProxyError(status, "backend_error", message)


# The answer to the client


async def _pass_on(
    context: Context,
    exchange: Exchange,
    attempt: Attempt,
    upstream: aiohttp.ClientResponse,
    *,
    chunk: bytes,
) -> web.StreamResponse:
    """Pass on an answer's headers and body. `chunk` is the part that has been read already."""
    answer = exchange.answer
    received = attempt.received
    response = answer.response
    if response is None:
        chunk = await _read_opening(context, exchange, attempt, upstream, chunk)
        headers = _client_headers(exchange, attempt, upstream)
        is_whole = not received.streamed and upstream.content.at_eof()
        if chunk and is_whole:  # all of it can leave in one write
            headers.popall("Content-Length", None)
            return web.Response(status=upstream.status, headers=headers, body=chunk)
        response = web.StreamResponse(status=upstream.status, headers=headers)
        answer.response = response
        await _to_client(attempt, response.prepare(exchange.http))

    answer.status = response.status
    events = answer.events
    if not chunk:
        chunk = await next_chunk(context, exchange, attempt, upstream)
    while chunk:
        if events:
            if events.untouched and received.status == 200:
                _require_good_start(exchange, attempt, chunk)
            events.note(chunk)
        await _to_client(attempt, response.write(chunk))
        chunk = await next_chunk(context, exchange, attempt, upstream)
    _require_good_end(exchange, attempt)
    return response


async def _read_opening(
    context: Context,
    exchange: Exchange,
    attempt: Attempt,
    upstream: aiohttp.ClientResponse,
    chunk: bytes,
) -> bytes:
    """Return the chunk that goes out with an answer's headers, having checked that it is sound.

    A stream's headers go out at once, since its first event may be minutes away. Those of any
    other answer wait for its body.
    """
    answer = exchange.answer
    received = attempt.received
    events = answer.events
    answer.events = None  # no heartbeat may get in before these headers
    try:
        is_worth_reading = not received.streamed or upstream.content.total_bytes > 0
        if is_worth_reading and not chunk and not received.broken:
            chunk = await next_chunk(context, exchange, attempt, upstream)
        _require_good_start(exchange, attempt, chunk)
    except BaseException:
        answer.events = events
        raise
    if _takes_events(upstream):
        answer.events = events
    return chunk


def _require_good_end(exchange: Exchange, attempt: Attempt) -> None:
    """Raise an error if an answer has stopped before its end."""
    received = attempt.received
    if received.watcher and received.streamed and not received.reply.finished:
        received.broken = True
    if not received.broken:
        return
    if exchange.answer.is_untouched:
        raise NotServed("no body", lost=True)
    message = f"Backend {attempt.backend.name} stopped before the answer's end."
    raise ProxyError(502, "backend_died", message)


async def _to_client(attempt: Attempt, writing: Awaitable[object]) -> None:
    """Finish a write to the client. A resumable stream goes on although its client has left."""
    try:
        await writing
    except ConnectionError:
        if not attempt.outlives_client:
            raise


def _takes_events(upstream: aiohttp.ClientResponse) -> bool:
    """Tell whether Milepost can add events of its own to an answer."""
    if content_type(upstream) != EVENT_STREAM:
        return False
    return upstream.content_length is None and is_uncompressed(upstream)


def _client_headers(
    exchange: Exchange, attempt: Attempt, upstream: aiohttp.ClientResponse
) -> CIMultiDict[str]:
    """Return the backend's headers, with Milepost's own added."""
    headers = end_to_end(upstream.headers)
    headers["x-request-id"] = exchange.id
    headers["x-milepost-backend"] = attempt.backend.name
    if identity := exchange.identity:
        headers["x-milepost-prompt-tokens"] = str(identity.prompt.tokens)
        headers["x-milepost-predicted-reuse"] = str(attempt.lease.candidate.reuse)
    if attempt.outgoing.unprime or attempt.received.usage_filter:  # the body's length may change
        headers.popall("Content-Length", None)
    if attempt.received.streamed:
        headers["X-Accel-Buffering"] = "no"
    if headers.get("Access-Control-Allow-Origin"):
        headers.add("Access-Control-Expose-Headers", OWN_HEADERS)
    return headers
