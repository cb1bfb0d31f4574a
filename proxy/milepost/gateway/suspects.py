"""Refuse a request that kills engines, and send those that may have done so one at a time.

`fleet/crashes.py` says who is to blame. Turns are taken only where a model has one backend, as under `milepost run`.
"""

import asyncio

from milepost.core.errors import ProxyError
from milepost.fleet.crashes import MEMORY_SECONDS, Loss, Part
from milepost.gateway.context import Context
from milepost.gateway.exchange import Attempt, Exchange
from milepost.gateway.identifying import identify

SUSPECT_TIMEOUT = 30.0  # seconds for which a suspect waits for those before it
BYSTANDER_TIMEOUT = 5.0  # and for which any other request waits for the suspects
POLL_SECONDS = 0.02


def refuse_culprit(context: Context, exchange: Exchange) -> None:
    """Raise an error, with a status that clients do not retry, if this request is known to kill the engine."""
    if context.fleet.crashes.is_culprit(exchange.digest):
        message = (
            f"This request crashed the engine, so Milepost does not send it again for {MEMORY_SECONDS / 60:g} minutes. "
            "The engine's log may say why. A changed request is sent as usual."
        )
        raise ProxyError(422, "request_crashes_engine", message)


async def identify_safely(context: Context, exchange: Exchange) -> None:
    """Identify a request, unless asking for its tokens seems to kill the engine. The request itself is still sent."""
    ended = [process for process in exchange.dropped_by if process.ended_at is not None]
    exchange.is_opaque = len(ended) > 1 or any(process.has_faulted for process in ended)
    backends = exchange.pool.backends if exchange.pool else []
    before = {backend.process: backend.process.dropped_calls for backend in backends}
    await identify(context, exchange)
    exchange.dropped_by = (*ended, *(process for process, calls in before.items() if process.dropped_calls > calls))


def note_loss(context: Context, exchange: Exchange, attempt: Attempt) -> None:
    """Note that a backend did not see a request through. That counts only if its process turns out to have ended."""
    crashes, backend, progress = context.fleet.crashes, attempt.backend, attempt.lease.progress
    if attempt.place != attempt.process.started:
        part = Part.AMONG_OTHERS
    elif attempt.first_byte is not None or (progress and progress.restored):
        part = Part.ALONE_AFTER_WORK
    else:
        part = Part.ALONE
    crashes.note_loss(exchange.digest, attempt.process, Loss(backend.client.clock.now, part, backend.name))
    crashes.line.setdefault(exchange, exchange.digest)


async def wait_for_turn(context: Context, exchange: Exchange) -> None:
    """Wait, for a short while at most, until the suspects that are ahead of this request have ended."""
    crashes, pool = context.fleet.crashes, exchange.pool
    if pool is None or len(pool.backends) > 1:
        return
    (backend,) = pool.backends
    timeout = BYSTANDER_TIMEOUT
    if crashes.is_suspect(exchange.digest):
        crashes.line.setdefault(exchange, exchange.digest)
        timeout = SUSPECT_TIMEOUT
    process, deadline = backend.process, backend.client.clock.now + timeout
    while crashes.is_behind_suspect(exchange, backend.name):
        if process.ended_at is not None or backend.client.clock.now >= deadline:
            break
        await asyncio.sleep(POLL_SECONDS)
    refuse_culprit(context, exchange)


def leave_line(context: Context, exchange: Exchange) -> None:
    context.fleet.crashes.line.pop(exchange, None)
