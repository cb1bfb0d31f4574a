"""Refuse a request that kills engines, and send those that may have done so one at a time.

`fleet/crashes.py` says who is to blame. Turns are taken only where a model has one backend, as under `milepost run`.
"""

import asyncio
import math

from milepost.core.errors import ProxyError
from milepost.fleet.crashes import MEMORY_SECONDS, Loss, Part, Turn
from milepost.gateway.context import Context
from milepost.gateway.exchange import Attempt, Exchange
from milepost.gateway.identifying import identify

SUSPECT_TIMEOUT = 30.0  # seconds for which a request that was in one crash waits for the suspects before it
HEAD_START_SECONDS = 1.0  # after a restart, for which the suspects have the engine to themselves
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
    crashes.line[exchange] = Turn(exchange.digest, attempt.lease.ticket)  # the last one sent is the likeliest culprit


async def wait_for_turn(context: Context, exchange: Exchange) -> None:
    """Wait until the suspects that are ahead of this request have ended.

    A direct connection would have failed a suspect, so it can afford to wait. Any other request waits a moment at most.
    """
    crashes, pool = context.fleet.crashes, exchange.pool
    if pool is None or len(pool.backends) > 1:
        return
    (backend,) = pool.backends
    process, clock = backend.process, backend.client.clock
    rank = -math.inf
    deadline = process.answered_at + HEAD_START_SECONDS
    if crashes.is_suspect(exchange.digest):
        rank = crashes.line.setdefault(exchange, Turn(exchange.digest, -exchange.arrived)).rank
        deadline = clock.now + SUSPECT_TIMEOUT
        if crashes.blame(exchange.digest) > 1:  # one more crash beside the culprit would have it refused
            deadline = math.inf
    while process.ended_at is None and clock.now < deadline and crashes.has_suspect_ahead(rank, backend.name):  # noqa: ASYNC110
        await asyncio.sleep(POLL_SECONDS)
    refuse_culprit(context, exchange)


def leave_line(context: Context, exchange: Exchange) -> None:
    context.fleet.crashes.line.pop(exchange, None)
