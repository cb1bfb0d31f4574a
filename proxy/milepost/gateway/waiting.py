"""Hold requests while no backend is up, as when an engine loads its model or starts again after a crash."""

import asyncio

from milepost.fleet.pools import Fleet, Health
from milepost.gateway.context import Context
from milepost.gateway.exchange import Exchange

POLL_SECONDS = 0.05


def is_ready(fleet: Fleet) -> bool:
    """Tell whether a backend is up, and none is still to be asked for its models."""
    backends = fleet.backends.values()
    return any(each.usable for each in backends) and all(each.health != Health.UNKNOWN for each in backends)


async def wait_for_backend(context: Context, exchange: Exchange) -> None:
    while _may_wait(context, exchange) and not is_ready(context.fleet):  # noqa: ASYNC110 - the probes are polls too
        await asyncio.sleep(POLL_SECONDS)


async def wait_to_retry(context: Context, exchange: Exchange) -> bool:
    """Wait for one of the backends that have failed a request to come back. False if the request may wait no longer."""
    if not _may_wait(context, exchange):
        return False
    await asyncio.sleep(POLL_SECONDS)  # its health may not show the failure yet
    await wait_for_backend(context, exchange)
    exchange.tried.clear()
    return True


def _may_wait(context: Context, exchange: Exchange) -> bool:
    limit = context.settings.backend_wait
    return limit > 0 and context.clock() - exchange.arrived < limit and not context.traffic.draining
