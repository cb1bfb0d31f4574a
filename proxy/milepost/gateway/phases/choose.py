"""The choose phase: decide which backends a request may go to, and wait for a place on one."""

import asyncio
import math
from collections.abc import Sequence
from functools import partial

from milepost.core.errors import ProxyError
from milepost.core.request import Usage
from milepost.fleet.pools import Backend
from milepost.gateway.context import Context
from milepost.gateway.exchange import Attempt, Exchange
from milepost.gateway.failures import suspects
from milepost.gateway.failures.watching import avoided_backends, start_watching
from milepost.gateway.http.headers import STREAM_HEADER
from milepost.gateway.routes.classify import Route

MAX_READ_BACK_WAIT = 0.05  # seconds


async def choose(context: Context, exchange: Exchange) -> Attempt | None:
    """Wait for a lease, and begin an attempt with it.

    Return None once no backend is left, or if the fleet has changed so that the request's pool
    must be found again.
    """
    is_retry = exchange.attempts.latest is not None
    if not is_retry:
        exchange.attempts.avoided = avoided_backends(context, exchange)
    await suspects.wait_for_turn(context, exchange)
    request = exchange.request
    if request:
        await context.pauses.give_way(request)
    if reading_back := context.carryover.reading_back:
        # An agent's next request can be quicker than a read-back, and would be placed on a guess.
        await asyncio.wait(reading_back, timeout=MAX_READ_BACK_WAIT)

    eligible = partial(_eligible, context, exchange)
    client = exchange.caller.client
    while True:
        try:
            lease = await context.queue.admit(request, eligible, client, is_retry)
        except ProxyError:
            raise
        except Exception:
            # Count and log Milepost's own fault, and then choose by load alone.
            with context.metrics.survive("choose"):
                raise
            lease = await context.queue.admit(None, eligible, client, is_retry)
        if lease is None:
            return None
        backend = context.fleet.backends.get(lease.candidate.backend)
        if backend and exchange.target.revision == context.fleet.revision:
            attempt = start_watching(context, exchange, lease, backend)
            exchange.attempts.latest = attempt
            return attempt
        context.state.release(lease, Usage())  # the fleet changed while Redis answered


def _eligible(context: Context, exchange: Exchange) -> list[str]:
    """Name the backends that a request may go to now. The queue asks again while it waits."""
    fleet = context.fleet
    attempts = exchange.attempts
    if exchange.target.revision != fleet.revision:
        return []
    backends = fleet.candidates(exchange.pool, exchange.target.owner, attempts.tried)
    staying = [
        backend for backend in backends if backend.usable and not context.swaps.is_leaving(backend)
    ]
    if staying:
        backends = staying
    if len(backends) > 1 and _has_little_to_lose(exchange):
        backends = _without_doubted(backends)

    if on_trial := _due_for_trial(exchange):
        if _has_little_to_lose(exchange):
            backends = on_trial
        else:
            backends = list(dict.fromkeys(backends + on_trial))
    if attempts.avoided and backends:
        backends = _without_avoided(backends, attempts.avoided)

    if exchange.route is Route.STABLE:
        if attempts.tried:
            backends = backends[:1]
        else:
            backends = fleet.stable(backends)
    return [backend.name for backend in backends]


def _without_doubted(backends: list[Backend]) -> list[Backend]:
    """Leave out a backend that has just broken off an answer, until another has ended one since.

    Failing keeps a backend idle, so it would otherwise draw every request.
    """
    now = backends[0].client.clock.now
    doubted = [backend for backend in backends if backend.standing.has_just_broken(now)]
    if not doubted:
        return backends
    others = [backend for backend in backends if backend not in doubted]
    last_end = max((backend.standing.ended_at for backend in others), default=math.inf)
    return [
        backend for backend in backends if backend in others or backend.standing.broke_at < last_end
    ]


def _without_avoided(backends: list[Backend], avoided: Sequence[str]) -> list[Backend]:
    """Leave out the backends that a request avoids, or keep the one that failed it longest ago."""
    last_failure = {name: place for place, name in enumerate(avoided)}
    others = [backend for backend in backends if backend.name not in last_failure]
    if others:
        return others
    return [min(backends, key=lambda backend: last_failure[backend.name])]


def _due_for_trial(exchange: Exchange) -> list[Backend]:
    """List the backends that were left out for failing, and that this request may try again.

    Only a request that can still move, if the trial fails, may try one.
    """
    if exchange.pool is None or exchange.attempts.avoided or exchange.target.owner:
        return []
    due = [backend for backend in exchange.pool.backends if backend.is_due_for_trial]
    if not due or exchange.has_effects:
        return []
    if STREAM_HEADER in exchange.http.headers or exchange.route is Route.SOCKET:
        return []
    return due


def _has_little_to_lose(exchange: Exchange) -> bool:
    """Tell whether a request starts a conversation, so that only its system prompt is cached."""
    request = exchange.request
    if request is None:
        return True
    return request.prompt.is_first_turn
