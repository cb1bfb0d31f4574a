"""Decide whether a request that a backend has failed is sent again, and word its error if not."""

import asyncio
import random

import aiohttp

from milepost.core.errors import ProxyError, unavailable
from milepost.engines.client import is_own_shortage
from milepost.fleet.pools import Backend
from milepost.gateway.context import Context
from milepost.gateway.exchange import MAX_FAILED_BACKENDS, Attempt, Attempts, Exchange, NotServed

# Engines that may end under one request for no known cause. It may be what kills them.
MAX_KILLED = 2
# For one request on one backend, whose queue of new connections a burst can overflow.
MAX_CONNECT_TIMEOUTS = 3
# While Milepost has no file descriptor to spare: the mean seconds between tries, and their limit.
SHORTAGE_PAUSE = 0.5
SHORTAGE_TIMEOUT = 30.0


async def may_retry(
    context: Context, exchange: Exchange, attempt: Attempt, failure: NotServed
) -> bool:
    """Note a failed attempt, and tell whether the request may be sent again.

    It may unless it has effects, or looks like the cause. It goes back to a backend that took it
    only after a restart.
    """
    backend = attempt.backend
    attempts = exchange.attempts
    if failure.unreachable and is_own_shortage(failure.unreachable):
        await _wait_out_shortage(attempts, context.clock())
        return True

    attempts.avoided += (backend.name,)
    has_tries_left = attempts.avoided.count(backend.name) < MAX_CONNECT_TIMEOUTS
    may_go_back = _was_slow_to_connect(backend, failure) and has_tries_left
    if not may_go_back:
        attempts.tried.append(backend.name)
    if failure.unreachable:
        context.monitor.unreachable(backend, failure.unreachable)
    if failure.lost or failure.answer:
        attempts.failed_on += (backend.name,)
    if failure.lost and not await _may_repeat(context, exchange, attempt):
        return False
    context.metrics.retries.labels(backend.name).inc()
    return True


def unserved(context: Context, exchange: Exchange) -> ProxyError:
    """Return the error for a request that no backend is left to take."""
    if failure := exchange.attempts.failure:
        if failure.answer:
            return failure.answer
        tried = exchange.attempts.tried
        if tried and failure.lost:
            message = f"Backend {tried[-1]} gave no answer ({failure})."
            return ProxyError(502, "backend_failed", message)
    if owner := exchange.target.owner:
        message = (
            f"That response is stored on backend {owner.name}, which is down. "
            "Send the whole conversation again."
        )
        return unavailable("response_backend_down", message)

    for_model = ""
    if exchange.pool and exchange.pool.model:
        for_model = f" for the model {exchange.pool.model}"
    if context.fleet.is_drained(exchange.pool):
        message = (
            f"Every backend{for_model} is drained. "
            "Resume one on the dashboard, or through the admin API."
        )
        return unavailable("backends_drained", message)
    return unavailable("no_backend", f"No backend is available{for_model}.")


def _was_slow_to_connect(backend: Backend, failure: NotServed) -> bool:
    """Tell whether a healthy backend only failed to accept the connection in time."""
    timed_out = isinstance(failure.unreachable, aiohttp.ConnectionTimeoutError)
    return timed_out and backend.usable and not failure.lost


async def _may_repeat(context: Context, exchange: Exchange, attempt: Attempt) -> bool:
    """Tell whether a request that was sent and got no answer may be sent again."""
    attempts = exchange.attempts
    process = attempt.process
    if exchange.has_effects and attempt.sent is not None:
        return False
    if process.ended_at is None and attempt.stall is None:
        await context.monitor.check_death(attempt.backend, process)

    is_frozen = attempt.stall is not None and attempt.stall.frozen
    if process.ended_at is not None or is_frozen:
        attempts.outlived += (process,)
        # `suspects` judges the ends whose exit status is known.
        unexplained = {ended for ended in attempts.outlived if ended.status is None}
        return len(unexplained) < MAX_KILLED
    if not context.fleet.serving(exchange.pool, exchange.target.owner, attempts.tried):
        return False
    return len(set(attempts.failed_on)) < MAX_FAILED_BACKENDS


async def _wait_out_shortage(attempts: Attempts, now: float) -> None:
    """Pause until other requests may have given back a file descriptor.

    Raises ProxyError once the shortage has lasted too long, which frees this request's own.
    """
    if not attempts.short_since:
        attempts.short_since = now
    if now - attempts.short_since >= SHORTAGE_TIMEOUT:
        message = (
            "Milepost has no file descriptor or port left for this request. "
            "Raise its limit on open files."
        )
        raise unavailable("overloaded", message, close=True)
    await asyncio.sleep(random.uniform(0, 2 * SHORTAGE_PAUSE))
