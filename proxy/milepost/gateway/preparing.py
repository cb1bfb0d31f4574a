"""The prepare phase: carry out the lease's plan, and add Milepost's own fields to the request."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from milepost.core.protocols import StepFailed
from milepost.dialects import add_fields
from milepost.engines.base import Fields
from milepost.fleet.pools import Backend
from milepost.gateway.context import Context
from milepost.gateway.exchange import Attempt, Exchange
from milepost.gateway.naming import with_real_name
from milepost.store.upkeep.probe import mounted_folder

INSPECT_TIMEOUT = 0.5  # seconds; an older llama.cpp answers only between batches


async def prepare(context: Context, exchange: Exchange, attempt: Attempt) -> bool:
    """Get the backend ready. False if the choice must be made again, as when it has lost its slots or a file fails."""
    lease, backend, was_usable = attempt.lease, attempt.backend, attempt.backend.usable
    plan, engine = lease.candidate.plan, backend.engine
    dialect = exchange.dialect.name if exchange.dialect else ""
    if hold := context.state.ledger.leases.get(lease.ticket, lease).hold:
        await asyncio.sleep(hold)
    await context.tenancy.wait_for_slot(attempt)
    if plan:
        folder = mounted_folder(context.settings, backend, context.executor)
        progress = await context.steering.run(lease, engine.driver(exchange.fields, dialect), folder)
        if plan.restore and progress.restored is False and plan.restore.file.name not in exchange.spoilt:
            exchange.spoilt += (plan.restore.file.name,)  # it has left the catalogue, and another file may serve
            return False
        if progress.emptied:
            return False
        if plan.primes and progress.complete:  # outside the plan, so that other requests need not wait for it
            context.metrics.steps.labels(backend.name, "prime").inc()
            with context.metrics.survive("prepare"):
                attempt.unprime = await engine.prime(exchange.fields, lease.candidate.hint)
        if plan.cuts and progress.complete:
            await _prefill_cuts(context, exchange, attempt, plan.cuts)
    if was_usable and not backend.usable:
        return False

    if exchange.path in engine.routes.unloads:
        with context.metrics.survive("prepare"):
            await context.pauses.wait_for_steps()
            await context.swaps.save_beside(backend)

    if (separating := await context.tenancy.fields(exchange, attempt)) is None:
        await context.monitor.check(backend)
        return False
    await _drop_hint_if_busy(context, attempt)
    added = {**_hints(context, exchange, attempt), **separating}
    attempt.body = add_fields(with_real_name(exchange, backend), added)
    if exchange.as_written and exchange.fold is None:  # the template has not refused this very request yet
        body, fields = exchange.as_written
        attempt.folded_body = attempt.body
        attempt.body = add_fields(with_real_name(replace(exchange, body=body, fields=fields), backend), added)
    return True


async def _prefill_cuts(context: Context, exchange: Exchange, attempt: Attempt, lengths: Sequence[int]) -> None:
    """Prefill the prompt's starts in the chosen slot, and name that slot, so that the request goes on from them."""
    candidate, backend = attempt.lease.candidate, attempt.backend
    candidate.hint = candidate.slot
    await _drop_hint_if_busy(context, attempt)
    if candidate.hint is None or exchange.identity is None:
        return
    context.metrics.steps.labels(backend.name, "prime").inc(len(lengths))
    attempt.sent = context.clock()  # if its client leaves, the slot keeps what was prefilled
    with context.metrics.survive("prepare"):
        attempt.unprime = await backend.engine.prefill_cuts(candidate.hint, exchange.identity.token_ids(), lengths)


async def _drop_hint_if_busy(context: Context, attempt: Attempt) -> None:
    """Leave the choice of a slot to the engine unless the chosen one is known to be idle, or the request could wait.

    The engine is asked only while a request runs that named no slot, since that one may be in any.
    """
    candidate, state = attempt.lease.candidate, context.state.ledger.backends.get(attempt.backend.name)
    if candidate.hint is None or candidate.slot is None or state is None:
        return
    others = [lease for lease in state.running.values() if lease.request and lease.ticket != attempt.lease.ticket]
    named = {lease.candidate.hint for lease in others}
    if candidate.hint in named or (None in named and not await _is_idle(attempt.backend, candidate.slot)):
        candidate.hint, candidate.read_back = None, True


async def _is_idle(backend: Backend, slot: int) -> bool:
    with suppress(StepFailed, TimeoutError):
        if driver := backend.engine.driver():
            lengths = await asyncio.wait_for(driver.inspect(), INSPECT_TIMEOUT)
            return slot < len(lengths) and lengths[slot] is not None
    return False


def _hints(context: Context, exchange: Exchange, attempt: Attempt) -> Fields:
    lease = attempt.lease
    if lease.request and lease.request.steer:
        with context.metrics.survive("prepare"):
            return attempt.backend.engine.hint_fields(lease.request, lease.candidate, exchange.fields)
    return {}
