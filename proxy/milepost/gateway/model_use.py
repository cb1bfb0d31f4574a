"""Requests that load or unload a model, or only ask about one, on a server that swaps models."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

import structlog

from milepost.engines.base import LoadWish, ModelUse
from milepost.engines.client import NETWORK_ERRORS
from milepost.fleet.pools import Backend, Pool
from milepost.gateway.context import Context
from milepost.gateway.exchange import Content, Exchange
from milepost.gateway.naming import with_real_name

log = structlog.get_logger()

UNLOAD_TIMEOUT = 30.0  # seconds


def without_needless_load(exchange: Exchange, pool: Pool) -> Pool:
    """Return a pool with its server in place of each model that the request does not run.

    Milepost would otherwise load the model first, even for a request that unloads it.
    """
    if not any(backend.server for backend in pool.backends):
        return pool
    backends = []
    for backend in pool.backends:
        if backend.server and _use(exchange, backend) is ModelUse.NONE:
            backends.append(backend.server)
        else:
            backends.append(backend)
    return replace(pool, backends=backends)


async def load_for(context: Context, exchange: Exchange, backends: Sequence[Backend]) -> None:
    """Have one of a model's backends load it as a request wants it. Raises ProxyError."""
    wish = LoadWish(exchange.path, exchange.fields, exchange.http.query.get("autoload"))
    is_loaded = any(backend.usable and backend.engine.is_loaded_for(wish) for backend in backends)
    if not is_loaded:
        # A turn that has just ended must have freed its slot, or it would be evicted unsaved.
        await context.carryover.wait_for_read_backs()
    await context.swaps.load(backends, wish)


async def unload_elsewhere(exchange: Exchange, backend: Backend) -> None:
    """Pass a request that unloads a model on to the rest of its pool.

    The client is answered by `backend` alone, but its model may be in memory on any.
    """
    if exchange.pool is None:
        return
    others = [other for other in exchange.pool.backends if other is not backend and other.usable]
    unloading = [other for other in others if _use(exchange, other) is ModelUse.UNLOADS]
    await asyncio.gather(*(_unload(exchange, other) for other in unloading))


async def _unload(exchange: Exchange, backend: Backend) -> None:
    """Send a backend a copy of a request that unloads a model, and have it probed."""
    body = with_real_name(exchange, Content(exchange.body, exchange.fields), backend)
    try:
        async with backend.client.clock.timeout(UNLOAD_TIMEOUT):
            status = (await backend.client.call(exchange.path, body)).status
    except NETWORK_ERRORS:
        status = None
    if status != 200:
        log.warning("a backend did not unload a model", backend=backend.name, status=status)
    backend.wanted.set()


def _use(exchange: Exchange, backend: Backend) -> ModelUse:
    return backend.engine.model_use(exchange.path, exchange.fields)
