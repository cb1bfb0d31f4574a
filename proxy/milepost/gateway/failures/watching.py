"""Tell a backend's health what each attempt on it has shown."""

import asyncio
from http import HTTPStatus

from xxhash import xxh3_64_intdigest

from milepost.core.request import Lease
from milepost.fleet import stalls
from milepost.fleet.failures import Failure
from milepost.fleet.pools import Backend
from milepost.gateway.context import Context
from milepost.gateway.exchange import Attempt, Exchange, Received
from milepost.gateway.failures import suspects


def start_watching(context: Context, exchange: Exchange, lease: Lease, backend: Backend) -> Attempt:
    """Begin an attempt on the backend of a lease."""
    process = backend.process
    now = backend.client.clock.now
    process.started += 1
    no_limit = asyncio.timeout(None)
    attempt = Attempt(lease, backend, exchange, context.fleet, process, no_limit, begun=now)
    runs_alone = len(context.state.ledger.backends[backend.name].running) == 1
    if runs_alone:
        attempt.place = process.started
    if exchange.pool:  # other routes say nothing of the engine's progress
        if backend.is_due_for_trial:
            backend.standing.begin_trial(now)
        backend.evidence.requests.add(attempt)
    return attempt


def stop_watching(context: Context, exchange: Exchange, attempt: Attempt) -> None:
    """Note how an attempt has ended. A client that leaves says nothing about its backend."""
    evidence = attempt.backend.evidence
    if attempt not in evidence.requests:
        return
    evidence.requests.remove(attempt)
    if attempt.heard is not None:
        evidence.note_progress(attempt.heard)
    if attempt.sent is None:
        return

    received = attempt.received
    if received.broken:
        suspects.note_loss(context, exchange, attempt)
    if reason := _failure_reason(received):
        _note_failure(context, exchange, attempt, reason)
    elif received.status == HTTPStatus.OK and attempt.heard is not None:
        _note_served(context, exchange, attempt)
    elif received.status is None and _has_hung(attempt):
        _avoid(context, exchange, attempt.backend)


def avoided_backends(context: Context, exchange: Exchange) -> tuple[str, ...]:
    """Name the backends on which a request has lately failed or hung, if it is a client's retry."""
    avoided = context.carryover.avoided
    if not avoided:
        return ()
    return avoided.get(_retry_key(exchange), ())


def _failure_reason(received: Received) -> str | None:
    """Return how a backend has failed a request, in words, or None if it has not."""
    if received.broken:
        return "no whole answer"
    if received.reply.failed:
        return "an error in the answer"
    return received.failure


def _has_hung(attempt: Attempt) -> bool:
    """Tell whether a request got nothing for far too long, from an engine that showed no work."""
    is_overdue = attempt.elapsed >= stalls.STALL_SECONDS + attempt.max_prefill_seconds
    return is_overdue and not attempt.backend.evidence.activity.working


def _note_failure(context: Context, exchange: Exchange, attempt: Attempt, reason: str) -> None:
    """Remember a failure until it is known whether another backend serves the request."""
    backend = attempt.backend
    status = attempt.received.status
    was_only_busy = status == HTTPStatus.SERVICE_UNAVAILABLE  # and still has the conversation
    if not was_only_busy:
        _avoid(context, exchange, backend)
    # A sound backend may have been started without a route, or without a projector.
    request = exchange.request
    has_media = request is not None and request.media
    if status == HTTPStatus.NOT_IMPLEMENTED or has_media:
        return

    failure = Failure(backend.client.clock.now, reason, exchange.path)
    backend.standing.failed_at = failure.when
    earlier = context.fleet.failures.get(exchange.digest, {})
    context.fleet.failures[exchange.digest] = earlier | {backend.name: failure}
    if not exchange.answer.is_untouched:
        # The request cannot move, so the other backends are judged by their own recent requests.
        backend.standing.broke_at = failure.when
        others = context.fleet.serving(exchange.pool, tried=[backend.name])
        if any(other.standing.does_better_than(backend.standing) for other in others):
            _strike(context, exchange, backend, failure)


def _note_served(context: Context, exchange: Exchange, attempt: Attempt) -> None:
    """Clear a backend and a request, and hold the request's earlier failures against the others."""
    fleet = context.fleet
    backend = attempt.backend
    now = backend.client.clock.now
    if attempt.received.reply.finished or not attempt.received.streamed:
        fleet.crashes.note_served(exchange.digest)
    if avoided := context.carryover.avoided:
        avoided.pop(_retry_key(exchange), None)

    was_left_out = backend.standing.reason is not None
    has_generated = exchange.dialect is not None
    backend.standing.note_served(exchange.path, has_generated, now)
    if was_left_out:
        context.monitor.standing_changed(backend)
    for name, failure in fleet.failures.pop(exchange.digest, {}).items():
        other = fleet.backends.get(name)
        if other and other is not backend:
            _strike(context, exchange, other, failure)


def _strike(context: Context, exchange: Exchange, backend: Backend, failure: Failure) -> None:
    """Hold a failure against a backend, which may have it left out."""
    backend.standing.note_strike(exchange.digest, failure, backend.client.clock.now)
    if backend.standing.reason:
        context.monitor.standing_changed(backend)


def _avoid(context: Context, exchange: Exchange, backend: Backend) -> None:
    """Have the client's own retry go elsewhere. This bears on that request alone."""
    avoided = context.carryover.avoided
    key = _retry_key(exchange)
    earlier = [name for name in avoided.get(key, ()) if name != backend.name]
    avoided[key] = (*earlier, backend.name)


def _retry_key(exchange: Exchange) -> int:
    """Return a hash of a request's prompt if that is known, since a retry may have a new seed."""
    identity = exchange.identity
    if identity is None:
        return exchange.digest
    prompt_hash = xxh3_64_intdigest(identity.prompt.keys)
    return hash((exchange.caller.tenant_name, exchange.path, prompt_hash))
