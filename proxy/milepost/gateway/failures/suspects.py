"""Refuse a request that kills engines, and send those that may have done so one at a time.

`fleet/crashes.py` says who is to blame. Turns are taken only where a model has one backend, as
under `milepost run`.
"""

import asyncio
import math

from milepost.core.errors import ProxyError
from milepost.fleet.crashes import MEMORY_SECONDS, Loss, Part, Process, Turn
from milepost.gateway.context import Context
from milepost.gateway.exchange import Attempt, Exchange
from milepost.gateway.phases.identify import identify

SUSPECT_TIMEOUT = 30.0  # seconds for which a request of one crash waits for the suspects before it
HEAD_START_SECONDS = 1.0  # after a restart, for which the suspects have the engine to themselves
POLL_SECONDS = 0.02


def refuse_culprit(context: Context, exchange: Exchange) -> None:
    """Refuse a request that is known to kill the engine, with a status that is not retried."""
    if context.fleet.crashes.is_culprit(exchange.digest):
        minutes = MEMORY_SECONDS / 60
        message = (
            "This request crashed the engine, "
            f"so Milepost does not send it again for {minutes:g} minutes. "
            "The engine's log may say why. A changed request is sent as usual."
        )
        raise ProxyError(422, "request_crashes_engine", message)


async def identify_safely(context: Context, exchange: Exchange) -> None:
    """Identify a request, but do not ask for its tokens if that seems to kill the engine.

    It seems to if a process dropped such a call and then crashed, or if two did and then ended.
    The request itself is still sent.
    """
    attempts = exchange.attempts
    ended = [process for process in attempts.dropped_by if process.ended_at is not None]
    is_opaque = len(ended) > 1 or any(process.has_faulted for process in ended)

    dropped_before: dict[Process, int] = {}
    if exchange.pool:
        for backend in exchange.pool.backends:
            dropped_before[backend.process] = backend.process.dropped_calls
    await identify(context, exchange, is_opaque=is_opaque)
    dropping = [
        process for process, calls in dropped_before.items() if process.dropped_calls > calls
    ]
    attempts.dropped_by = (*ended, *dropping)


def note_loss(context: Context, exchange: Exchange, attempt: Attempt) -> None:
    """Note that a backend did not see a request through.

    That counts against the request only if the backend's process turns out to have ended.
    """
    crashes = context.fleet.crashes
    backend = attempt.backend
    loss = Loss(backend.client.clock.now, _part_in_crash(attempt), backend.name)
    crashes.note_loss(exchange.digest, attempt.process, loss)
    # The last one sent, which has the highest ticket, is the likeliest culprit.
    crashes.line[exchange] = Turn(exchange.digest, attempt.lease.ticket)


def _part_in_crash(attempt: Attempt) -> Part:
    """Return how plainly a lost request is to blame, if its engine has crashed."""
    ran_alone = attempt.place == attempt.process.started
    if not ran_alone:
        return Part.AMONG_OTHERS
    progress = attempt.lease.progress
    followed_restore = progress is not None and bool(progress.restored)
    if attempt.received.first_byte is not None or followed_restore:
        return Part.ALONE_AFTER_WORK
    return Part.ALONE


async def wait_for_turn(context: Context, exchange: Exchange) -> None:
    """Wait until the suspects that are ahead of a request have ended.

    A direct connection would have failed a suspect, so it can afford to wait. Any other request
    waits a moment at most.
    """
    crashes = context.fleet.crashes
    pool = exchange.pool
    if pool is None or len(pool.backends) > 1:
        return
    (backend,) = pool.backends
    process = backend.process
    clock = backend.client.clock

    rank = -math.inf
    deadline = process.answered_at + HEAD_START_SECONDS
    if crashes.is_suspect(exchange.digest):
        # A client's own retry goes behind those that were lost, in the order of arrival.
        turn = crashes.line.setdefault(exchange, Turn(exchange.digest, -exchange.arrived))
        rank = turn.rank
        deadline = clock.now + SUSPECT_TIMEOUT
        if crashes.blame(exchange.digest) > 1:
            deadline = math.inf  # one more crash beside the culprit would have it refused
    while process.ended_at is None and clock.now < deadline:
        if not crashes.has_suspect_ahead(rank, backend.name):
            break
        await asyncio.sleep(POLL_SECONDS)
    refuse_culprit(context, exchange)


def leave_line(context: Context, exchange: Exchange) -> None:
    """Take a request that has ended out of the line of suspects."""
    context.fleet.crashes.line.pop(exchange, None)
