"""Tell a backend's health what each attempt on it has shown."""

import asyncio
from http import HTTPStatus

from xxhash import xxh3_64_intdigest

from milepost.core.request import Lease
from milepost.fleet import stalls
from milepost.fleet.failures import Failure
from milepost.fleet.pools import Backend
from milepost.gateway import suspects
from milepost.gateway.context import Context
from milepost.gateway.exchange import Attempt, Exchange


def start_watching(context: Context, exchange: Exchange, lease: Lease, backend: Backend) -> Attempt:
    """Begin an attempt on the backend of a lease."""
    process, now = backend.process, backend.client.clock.now
    process.started += 1
    attempt = Attempt(lease, backend, exchange, context.fleet, process, asyncio.timeout(None), begun=now)
    if len(context.state.ledger.backends[backend.name].running) == 1:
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
    if attempt.broken:
        suspects.note_loss(context, exchange, attempt)
    if reason := _failure_of(attempt):
        _note_failure(context, exchange, attempt, reason)
    elif attempt.status == HTTPStatus.OK and attempt.heard is not None:
        _note_served(context, exchange, attempt)
    elif attempt.status is None and _has_hung(attempt):
        _avoid(context, exchange, attempt.backend)


def avoided_backends(context: Context, exchange: Exchange) -> tuple[str, ...]:
    """Name the backends on which this request has lately failed or hung, if it is a client's retry."""
    if not context.hung:
        return ()
    return context.hung.get(_retry_key(exchange), ())


def _failure_of(attempt: Attempt) -> str | None:
    if attempt.broken:
        return "no whole answer"
    if attempt.reply.failed:
        return "an error in the answer"
    return attempt.failure


def _has_hung(attempt: Attempt) -> bool:
    """Tell whether a request got nothing for far longer than it should need, from an engine that showed no work."""
    backend = attempt.backend
    silence = backend.client.clock.now - attempt.begun
    expected = stalls.SLOWDOWN * attempt.lease.candidate.cost.prefill
    return silence >= stalls.STALL_SECONDS + expected and not backend.evidence.activity.working


def _note_failure(context: Context, exchange: Exchange, attempt: Attempt, reason: str) -> None:
    """Remember a failure until it is known whether another backend serves the request."""
    backend, failures = attempt.backend, context.fleet.failures
    if attempt.status != HTTPStatus.SERVICE_UNAVAILABLE:  # it was only busy, and still has the conversation
        _avoid(context, exchange, backend)
    # A sound backend may have been started without a route, or without a projector.
    lacks_ability = attempt.status == HTTPStatus.NOT_IMPLEMENTED or bool(exchange.request and exchange.request.media)
    if lacks_ability:
        return
    failure = Failure(backend.client.clock.now, reason, exchange.path)
    backend.standing.failed_at = failure.when
    failures[exchange.digest] = failures.get(exchange.digest, {}) | {backend.name: failure}
    if not exchange.is_untouched:
        backend.standing.broke_at = failure.when
        others = context.fleet.serving(exchange.pool, tried=[backend.name])
        if any(other.standing.does_better_than(backend.standing) for other in others):
            _strike(context, exchange, backend, failure)


def _strike(context: Context, exchange: Exchange, backend: Backend, failure: Failure) -> None:
    backend.standing.note_strike(exchange.digest, failure, backend.client.clock.now)
    if backend.standing.reason:
        context.monitor.standing_changed(backend)


def _note_served(context: Context, exchange: Exchange, attempt: Attempt) -> None:
    """Clear the backend and the request, and hold the request's earlier failures against the other backends."""
    fleet, backend, now = context.fleet, attempt.backend, attempt.backend.client.clock.now
    if attempt.reply.finished or not attempt.streamed:
        fleet.crashes.note_served(exchange.digest)
    if context.hung:
        context.hung.pop(_retry_key(exchange), None)
    was_left_out = backend.standing.reason is not None
    backend.standing.note_served(exchange.path, exchange.dialect is not None, now)
    if was_left_out:
        context.monitor.standing_changed(backend)
    for name, failure in fleet.failures.pop(exchange.digest, {}).items():
        other = fleet.backends.get(name)
        if other and other is not backend:
            _strike(context, exchange, other, failure)


def _avoid(context: Context, exchange: Exchange, backend: Backend) -> None:
    """Have the client's own retry go elsewhere. This bears on that request alone."""
    key = _retry_key(exchange)
    earlier = [name for name in context.hung.get(key, ()) if name != backend.name]
    context.hung[key] = (*earlier, backend.name)


def _retry_key(exchange: Exchange) -> int:
    """Name a request by its prompt where that is known, since a retry may carry a new id or seed."""
    if exchange.identity is None:
        return exchange.digest
    return hash((exchange.tenant_name, exchange.path, xxh3_64_intdigest(exchange.identity.prompt.keys)))
