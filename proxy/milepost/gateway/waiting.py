"""Hold a request whose backends are starting, as when an engine loads its model or has just been added.

A request never waits for a verdict on a backend that is running: such a backend is tried, whatever its health.
"""

import asyncio
from collections.abc import Sequence

from milepost.fleet.pools import Backend, Fleet, Health
from milepost.gateway.context import Context
from milepost.gateway.exchange import Exchange

POLL_SECONDS = 0.05
RESEND_SECONDS = 0.25  # between tries on a backend that is running, and has turned the request away
REPLACEMENT_TIMEOUT = 5.0  # for which a queued request outlasts its last backend, which may be about to be added again


def is_ready(fleet: Fleet) -> bool:
    """Tell whether a backend is up, and none is still to be asked for its models."""
    backends = fleet.backends.values()
    return any(backend.usable for backend in backends) and not is_changing(fleet)


async def wait_for_backend(context: Context, exchange: Exchange) -> None:
    """Wait until any backend is running, unless all are drained."""
    fleet = context.fleet
    if not any(backend.running for backend in fleet.backends.values()):
        await _probe_now(list(fleet.backends.values()), POLL_SECONDS)
    while _may_wait(context, exchange) and not fleet.is_drained(None):
        if any(backend.running for backend in fleet.backends.values()):
            return
        await asyncio.sleep(POLL_SECONDS)


async def wait_to_retry(context: Context, exchange: Exchange, backends: Sequence[Backend]) -> bool:
    """Wait until it is worth trying again. False if the request may wait no longer.

    `backends` are those that might serve it. Any that has just been added might too.
    """
    fleet = context.fleet
    if is_changing(fleet):
        await asyncio.sleep(POLL_SECONDS)
        return True
    absent = [backend for backend in backends if not backend.running and backend.name not in exchange.tried]
    if absent and not exchange.has_rechecked:  # their health may be out of date
        exchange.has_rechecked = True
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
    exchange.tried.clear()
    return True


async def _wait_for_change(context: Context, exchange: Exchange, backends: Sequence[Backend]) -> None:
    """Wait until one of the backends runs or is drained, the fleet changes, or the request is found to be a culprit."""
    fleet = context.fleet
    if any(backend.running for backend in backends) or not backends:
        await asyncio.sleep(RESEND_SECONDS)
    while backends and _may_wait(context, exchange) and exchange.revision == fleet.revision:
        if any(backend.running and not backend.frozen.is_set() for backend in backends):
            return
        if any(backend.draining for backend in backends) or fleet.crashes.is_culprit(exchange.digest):
            await asyncio.sleep(POLL_SECONDS)
            return
        await asyncio.sleep(POLL_SECONDS)


async def _probe_now(backends: Sequence[Backend], seconds: float) -> None:
    """Have backends probed, and wait until one of them runs or all have been asked."""
    for backend in backends:
        (backend.server or backend).wanted.set()
        backend.wanted.set()
    probes = [asyncio.create_task(backend.checked.wait()) for backend in backends]
    try:
        for probed in asyncio.as_completed(probes, timeout=seconds):
            await probed
            if any(backend.running for backend in backends):
                return
    except TimeoutError:
        return
    finally:
        for probe in probes:
            probe.cancel()


def _awaits_replacement(context: Context, exchange: Exchange) -> bool:
    """Tell whether the backends that a request was waiting for have all been removed, only a moment ago."""
    pool, present = exchange.pool, context.fleet.backends
    if pool is None or any(present.get(backend.name) is backend for backend in pool.backends):
        return False
    if exchange.orphaned_at is None:
        exchange.orphaned_at = context.clock()
    return context.clock() - exchange.orphaned_at < REPLACEMENT_TIMEOUT


def is_changing(fleet: Fleet) -> bool:
    """Tell whether a backend has just been added, and its first probe has yet to end."""
    return any(backend.health is Health.UNKNOWN for backend in fleet.backends.values())


def _may_wait(context: Context, exchange: Exchange) -> bool:
    limit = context.settings.backend_wait
    return limit > 0 and context.clock() - exchange.arrived < limit and not context.traffic.draining
