"""The choose phase: decide where a request may go, at first and after each failure, and wait for a place there."""

import asyncio
import random
from functools import partial

import aiohttp
from xxhash import xxh3_64_intdigest

from milepost.core.errors import ProxyError, unavailable
from milepost.core.request import Usage
from milepost.engines.client import is_own_shortage
from milepost.fleet.pools import Backend
from milepost.gateway.context import Context
from milepost.gateway.exchange import Attempt, Exchange, NotServed
from milepost.gateway.routes import READS, Route

READ_BACK_WAIT = 0.05  # seconds
MOST_LOST = 2  # backends that one request may be sent to and vanish on: it may be what kills them
MOST_CONNECT_TIMEOUTS = 3  # for one request on one backend, whose queue of new connections a burst can overflow
SHORTAGE_PAUSE = 0.5  # seconds, on average, between tries while Milepost has no file descriptor to spare
SHORTAGE_SECONDS = 30.0
SAFE_METHODS = (*READS, "OPTIONS")


async def choose(context: Context, exchange: Exchange) -> Attempt | None:
    """Wait for a lease. None once no backend is left."""
    again, names = exchange.attempt is not None, partial(_eligible, context, exchange)
    if not again and context.hung:
        exchange.avoided = context.hung.get(_retry_key(exchange), ())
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
        if backend := context.fleet.backends.get(lease.candidate.backend):
            exchange.attempt = Attempt(lease, backend, exchange, backend.client.clock.now)
            if exchange.pool:  # other routes say nothing of the engine's progress
                backend.evidence.requests.add(exchange.attempt)
            return exchange.attempt
        context.state.release(lease, Usage())  # it was removed while Redis answered


async def may_retry(context: Context, exchange: Exchange, backend: Backend, failure: NotServed) -> bool:
    """Note a failed attempt, and tell whether the request may be sent again.

    It may if the backend has done nothing with it, or has died, which undoes whatever it had computed.
    """
    exchange.lost += failure.lost
    if failure.unreachable and is_own_shortage(failure.unreachable):
        await _wait_out_shortage(exchange, context.clock())
        return True
    exchange.avoided += (backend.name,)
    slow = isinstance(failure.unreachable, aiohttp.ConnectionTimeoutError) and backend.usable and not failure.lost
    if not slow or exchange.avoided.count(backend.name) >= MOST_CONNECT_TIMEOUTS:
        exchange.tried.append(backend.name)
    if failure.unreachable:
        context.monitor.unreachable(backend, failure.unreachable)
    if failure.lost and exchange.http.method not in SAFE_METHODS:
        harmless = not has_effects(exchange) and (failure.untouched or await context.monitor.has_died(backend))
        if not harmless:
            note_hung(context, exchange, backend.name)
            return False
    context.metrics.retries.labels(backend.name).inc()
    return exchange.lost < MOST_LOST


def has_effects(exchange: Exchange) -> bool:
    """Tell whether a backend may do more with the request than compute an answer, which ends with the connection."""
    if exchange.http.method in SAFE_METHODS:
        return False
    if exchange.pool is None or (exchange.attempt and exchange.attempt.outlives_client):
        return True
    return bool(exchange.fields.get("background") or exchange.fields.get("conversation"))


def note_hung(context: Context, exchange: Exchange, backend: str) -> None:
    """Have the client's own retry avoid a backend."""
    key = _retry_key(exchange)
    context.hung[key] = (*(name for name in context.hung.get(key, ()) if name != backend), backend)


def unserved(exchange: Exchange) -> ProxyError:
    if exchange.tried and exchange.failure and exchange.failure.lost:
        return ProxyError(502, "backend_failed", f"Backend {exchange.tried[-1]} gave no answer ({exchange.failure}).")
    if owner := exchange.owner:
        message = f"That response is stored on backend {owner.name}, which is down. Send the whole conversation again."
        return unavailable("response_backend_down", message)
    model = f" for the model {exchange.pool.model}" if exchange.pool and exchange.pool.model else ""
    return unavailable("no_backend", f"No backend is available{model}.")


def _eligible(context: Context, exchange: Exchange) -> list[str]:
    fleet, ledger = context.fleet, context.state.ledger
    members = fleet.members(exchange.pool, exchange.owner, exchange.tried)
    backends = [each for each in members if each.usable]
    if not backends:  # their health may be out of date
        known = [each for each in members if each.name in ledger.backends]
        backends = [each for each in known if not (ledger.store and ledger.store.is_pending(each.name))]
    if exchange.avoided and backends:
        latest = {name: place for place, name in enumerate(exchange.avoided)}
        others = [each for each in backends if each.name not in latest]
        backends = others or [min(backends, key=lambda each: latest[each.name])]
    if exchange.route is Route.STABLE:
        backends = backends[:1] if exchange.tried else fleet.stable(backends)
    return [each.name for each in backends]


def _retry_key(exchange: Exchange) -> int:
    """Name a request by its prompt where that is known, since a retry may carry a new id or seed."""
    prompt = exchange.identity.prompt.keys if exchange.identity else exchange.body
    return hash((exchange.tenant_name, exchange.path, xxh3_64_intdigest(prompt)))


async def _wait_out_shortage(exchange: Exchange, now: float) -> None:
    """Pause until other requests may have given back a file descriptor. Giving up frees this one's own."""
    exchange.short_since = exchange.short_since or now
    if now - exchange.short_since >= SHORTAGE_SECONDS:
        message = "Milepost has no file descriptor or port left for this request. Raise its limit on open files."
        raise unavailable("overloaded", message, close=True)
    await asyncio.sleep(random.uniform(0, 2 * SHORTAGE_PAUSE))
