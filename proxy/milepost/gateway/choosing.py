"""The choose phase: decide where a request may go, at first and after each failure, and wait for a place there."""

import asyncio
import math
import random
from functools import partial

import aiohttp

from milepost.core.errors import ProxyError, unavailable
from milepost.core.request import Usage
from milepost.engines.client import is_own_shortage
from milepost.fleet.pools import Backend
from milepost.gateway import suspects
from milepost.gateway.context import Context
from milepost.gateway.exchange import MAX_FAILED_BACKENDS, Attempt, Exchange, NotServed, has_effects
from milepost.gateway.headers import STREAM_HEADER
from milepost.gateway.routes import Route
from milepost.gateway.watching import avoided_backends, start_watching

READ_BACK_WAIT = 0.05  # seconds
MAX_KILLED = 2  # engines that may end under one request, for no known cause: it may be what kills them
MOST_CONNECT_TIMEOUTS = 3  # for one request on one backend, whose queue of new connections a burst can overflow
SHORTAGE_PAUSE = 0.5  # seconds, on average, between tries while Milepost has no file descriptor to spare
SHORTAGE_SECONDS = 30.0


async def choose(context: Context, exchange: Exchange) -> Attempt | None:
    """Wait for a lease. None once no backend is left, or the fleet has changed so that the pool must be found again."""
    again, names = exchange.attempt is not None, partial(_eligible, context, exchange)
    if not again:
        exchange.avoided = avoided_backends(context, exchange)
    await suspects.wait_for_turn(context, exchange)
    if exchange.request:
        await context.pauses.give_way(exchange.request)
    if context.reading_back:  # an agent's next request can be quicker, and would be placed on a guess
        await asyncio.wait(context.reading_back, timeout=READ_BACK_WAIT)
    while True:
        try:
            lease = await context.queue.admit(exchange.request, names, exchange.client, again)
        except ProxyError:
            raise
        except Exception:
            with context.metrics.survive("choose"):
                raise
            lease = await context.queue.admit(None, names, exchange.client, again)  # by load alone
        if lease is None:
            return None
        backend = context.fleet.backends.get(lease.candidate.backend)
        if backend and exchange.revision == context.fleet.revision:
            exchange.attempt = start_watching(context, exchange, lease, backend)
            return exchange.attempt
        context.state.release(lease, Usage())  # the fleet changed while Redis answered


async def may_retry(context: Context, exchange: Exchange, attempt: Attempt, failure: NotServed) -> bool:
    """Note a failed attempt, and tell whether the request may be sent again.

    It may unless it has effects, or looks like the cause. It goes back to a backend that took it only after a restart.
    """
    backend = attempt.backend
    if failure.unreachable and is_own_shortage(failure.unreachable):
        await _wait_out_shortage(exchange, context.clock())
        return True
    exchange.avoided += (backend.name,)
    slow = isinstance(failure.unreachable, aiohttp.ConnectionTimeoutError) and backend.usable and not failure.lost
    if not slow or exchange.avoided.count(backend.name) >= MOST_CONNECT_TIMEOUTS:
        exchange.tried.append(backend.name)
    if failure.unreachable:
        context.monitor.unreachable(backend, failure.unreachable)
    if failure.lost or failure.answer:
        exchange.failed_on += (backend.name,)
    if failure.lost and not await _may_repeat(context, exchange, attempt):
        return False
    context.metrics.retries.labels(backend.name).inc()
    return True


async def _may_repeat(context: Context, exchange: Exchange, attempt: Attempt) -> bool:
    """Tell whether a request that was sent and got no answer may be sent again."""
    backend, process = attempt.backend, attempt.process
    if has_effects(exchange) and attempt.sent is not None:
        return False
    if process.ended_at is None and attempt.stall is None:
        await context.monitor.check_death(backend, process)
    is_frozen = attempt.stall is not None and attempt.stall.frozen
    if process.ended_at is not None or is_frozen:
        exchange.outlived += (process,)
        unexplained = {ended for ended in exchange.outlived if ended.status is None}  # `suspects` judges the others
        return len(unexplained) < MAX_KILLED
    has_another = bool(context.fleet.serving(exchange.pool, exchange.owner, exchange.tried))
    return has_another and len(set(exchange.failed_on)) < MAX_FAILED_BACKENDS


def unserved(context: Context, exchange: Exchange) -> ProxyError:
    """Return the error for a request that no backend is left to take."""
    failure = exchange.failure
    if failure and failure.answer:
        return failure.answer
    if exchange.tried and failure and failure.lost:
        return ProxyError(502, "backend_failed", f"Backend {exchange.tried[-1]} gave no answer ({failure}).")
    if owner := exchange.owner:
        message = f"That response is stored on backend {owner.name}, which is down. Send the whole conversation again."
        return unavailable("response_backend_down", message)
    model = f" for the model {exchange.pool.model}" if exchange.pool and exchange.pool.model else ""
    if context.fleet.is_drained(exchange.pool):
        message = f"Every backend{model} is drained. Resume one on the dashboard, or through the admin API."
        return unavailable("backends_drained", message)
    return unavailable("no_backend", f"No backend is available{model}.")


def _eligible(context: Context, exchange: Exchange) -> list[str]:
    fleet = context.fleet
    if exchange.revision != fleet.revision:
        return []
    backends = fleet.candidates(exchange.pool, exchange.owner, exchange.tried)
    if staying := [backend for backend in backends if backend.usable and not context.swaps.is_leaving(backend)]:
        backends = staying
    if len(backends) > 1 and _has_little_to_lose(exchange):
        backends = _without_doubted(backends)
    if due := _due_for_trial(context, exchange):
        backends = due if _has_little_to_lose(exchange) else [*dict.fromkeys(backends + due)]
    if exchange.avoided and backends:
        latest = {name: place for place, name in enumerate(exchange.avoided)}
        others = [backend for backend in backends if backend.name not in latest]
        backends = others or [min(backends, key=lambda backend: latest[backend.name])]
    if exchange.route is Route.STABLE:
        backends = backends[:1] if exchange.tried else fleet.stable(backends)
    return [backend.name for backend in backends]


def _without_doubted(backends: list[Backend]) -> list[Backend]:
    """Pass over a backend that has just broken off an answer. Failing keeps it idle, so it would draw every request."""
    now = backends[0].client.clock.now
    doubted = [backend for backend in backends if backend.standing.has_just_broken(now)]
    if not doubted:
        return backends
    others = [backend for backend in backends if backend not in doubted]
    compared_at = max((backend.standing.ended_at for backend in others), default=math.inf)
    return [backend for backend in backends if backend in others or backend.standing.broke_at < compared_at]


def _due_for_trial(context: Context, exchange: Exchange) -> list[Backend]:
    """List the backends that were left out, and that this request may try since it can still move if that fails."""
    if exchange.pool is None or exchange.avoided or exchange.owner:
        return []
    due = [backend for backend in exchange.pool.backends if backend.is_due_for_trial]
    if not due or has_effects(exchange) or STREAM_HEADER in exchange.http.headers or exchange.route is Route.SOCKET:
        return []
    return due


def _has_little_to_lose(exchange: Exchange) -> bool:
    """Tell whether a request starts a conversation, so that no backend has more than its system prompt."""
    request = exchange.request
    if request is None:
        return True
    return request.prompt.first_turn_end >= request.prompt.last_message_end


async def _wait_out_shortage(exchange: Exchange, now: float) -> None:
    """Pause until other requests may have given back a file descriptor. Giving up frees this one's own."""
    exchange.short_since = exchange.short_since or now
    if now - exchange.short_since >= SHORTAGE_SECONDS:
        message = "Milepost has no file descriptor or port left for this request. Raise its limit on open files."
        raise unavailable("overloaded", message, close=True)
    await asyncio.sleep(random.uniform(0, 2 * SHORTAGE_PAUSE))
