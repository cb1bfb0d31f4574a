"""Hold a request whose backends are starting, as when one loads its model or has just been added.

A request never waits for a verdict on a backend that is running. Such a backend is tried, whatever
its health.
"""

import asyncio
from collections.abc import Iterable, Sequence

from milepost.fleet.pools import Backend, Fleet, Health
from milepost.gateway.context import Context
from milepost.gateway.exchange import Exchange

POLL_SECONDS = 0.05
RESEND_SECONDS = 0.25  # between tries on a backend that is running, and has turned the request away
# For this long a queued request outlasts its last backend, which may be about to be added again.
REPLACEMENT_TIMEOUT = 5.0


def is_ready(fleet: Fleet) -> bool:
    """Tell whether a backend is up, and none is still to be asked for its models."""
    backends = fleet.backends.values()
    return any(backend.usable for backend in backends) and not is_changing(fleet)


def is_changing(fleet: Fleet) -> bool:
    """Tell whether a backend has just been added, and its first probe has yet to end."""
    return any(backend.health is Health.UNKNOWN for backend in fleet.backends.values())


async def wait_for_backend(context: Context, exchange: Exchange) -> None:
    """Wait until any backend is running, unless all are drained or --backend-wait runs out."""
    fleet = context.fleet
    if not _any_running(fleet.backends.values()):
        await _probe_now(list(fleet.backends.values()), POLL_SECONDS)
    while _may_wait(context, exchange) and not fleet.is_drained(None):
        if _any_running(fleet.backends.values()):
            return
        await asyncio.sleep(POLL_SECONDS)


async def wait_to_retry(context: Context, exchange: Exchange, backends: Sequence[Backend]) -> bool:
    """Wait until a request is worth trying again, or return False if it may wait no longer.

    `backends` are those that might serve it. Any that has just been added might too.
    """
    attempts = exchange.attempts
    if is_changing(context.fleet):
        await asyncio.sleep(POLL_SECONDS)
        return True
    untried = [backend for backend in backends if backend.name not in attempts.tried]
    absent = [backend for backend in untried if not backend.running]
    if absent and not attempts.has_rechecked:  # their health may be out of date
        attempts.has_rechecked = True
        await _probe_now(absent, context.settings.probe_timeout)
        return True
    if _awaits_replacement(context, exchange):
        await asyncio.sleep(POLL_SECONDS)
        return True
    if not backends and not context.monitor.awaits_addresses:
        return False
    if not _may_wait(context, exchange):
        return False
    await _wait_for_change(context, exchange, backends)
    attempts.tried.clear()
    return True


async def _wait_for_change(
    context: Context, exchange: Exchange, backends: Sequence[Backend]
) -> None:
    """Wait until a backend runs or is drained, the fleet changes, or the request is a culprit."""
    fleet = context.fleet
    if not backends or _any_running(backends):
        await asyncio.sleep(RESEND_SECONDS)
    if not backends:
        return
    while _may_wait(context, exchange) and exchange.target.revision == fleet.revision:
        if any(backend.running and not backend.frozen.is_set() for backend in backends):
            return
        is_draining = any(backend.draining for backend in backends)
        if is_draining or fleet.crashes.is_culprit(exchange.digest):
            await asyncio.sleep(POLL_SECONDS)
            return
        await asyncio.sleep(POLL_SECONDS)


async def _probe_now(backends: Sequence[Backend], seconds: float) -> None:
    """Have backends probed, and wait until one runs, all have been asked, or the time is up."""
    for backend in backends:
        if backend.server:
            backend.server.wanted.set()
        backend.wanted.set()
    probes = [asyncio.create_task(backend.checked.wait()) for backend in backends]
    try:
        for probed in asyncio.as_completed(probes, timeout=seconds):
            await probed
            if _any_running(backends):
                return
    except TimeoutError:
        return
    finally:
        for probe in probes:
            probe.cancel()


def _awaits_replacement(context: Context, exchange: Exchange) -> bool:
    """Tell whether a request's backends have all been removed, and only a moment ago."""
    if exchange.pool is None:
        return False
    present = context.fleet.backends
    if any(present.get(backend.name) is backend for backend in exchange.pool.backends):
        return False
    attempts = exchange.attempts
    if attempts.orphaned_at is None:
        attempts.orphaned_at = context.clock()
    return context.clock() - attempts.orphaned_at < REPLACEMENT_TIMEOUT


def _any_running(backends: Iterable[Backend]) -> bool:
    return any(backend.running for backend in backends)


def _may_wait(context: Context, exchange: Exchange) -> bool:
    """Tell whether a request is still within --backend-wait, and Milepost is not shutting down."""
    limit = context.settings.backend_wait
    if limit <= 0 or context.traffic.draining:
        return False
    return context.clock() - exchange.arrived < limit
