"""The prepare phase: carry out the lease's plan, and add Milepost's own fields to the request."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from milepost.core.plan import Plan, Progress
from milepost.core.protocols import StepFailed
from milepost.dialects import add_fields
from milepost.dialects.stream_usage import usage_fields
from milepost.engines.base import Fields, ModelUse
from milepost.fleet.pools import Backend
from milepost.gateway.context import Context
from milepost.gateway.exchange import Attempt, Attempts, Content, Exchange, Outgoing, Unprime
from milepost.gateway.model_use import unload_elsewhere
from milepost.gateway.naming import with_real_name
from milepost.store.upkeep.probe import mounted_folder

INSPECT_TIMEOUT = 0.5  # seconds; an older llama.cpp answers only between batches


async def prepare(context: Context, exchange: Exchange, attempt: Attempt) -> Outgoing | None:
    """Get a backend ready for a request, and return what is to be sent to it.

    Return None if the choice must be made again, as when the backend has lost its slots or a saved
    file has failed.
    """
    lease = attempt.lease
    backend = attempt.backend
    engine = backend.engine
    plan = lease.candidate.plan
    was_usable = backend.usable
    if hold_seconds := context.state.ledger.leases.get(lease.ticket, lease).hold:
        await asyncio.sleep(hold_seconds)  # so that it overtakes no earlier request
    await context.tenancy.wait_for_slot(attempt)

    unprime: Unprime | None = None
    if plan:
        dialect = exchange.dialect.name if exchange.dialect else ""
        folder = mounted_folder(context.settings, backend, context.executor)
        driver = engine.driver(exchange.fields, dialect)
        progress = await context.steering.run(lease, driver, folder)
        if _note_failed_restore(exchange.attempts, plan, progress) or progress.emptied:
            return None
        with context.metrics.survive("prepare"):
            _prefetch_for_next_in_line(context, backend)
        # These two are outside the plan's steps, so that other requests need not wait for them.
        if plan.primes and progress.complete:
            context.metrics.steps.labels(backend.name, "prime").inc()
            with context.metrics.survive("prepare"):
                unprime = await engine.prime(exchange.fields, lease.candidate.hint)
        if plan.cuts and progress.complete:
            unprime = await _prefill_cuts(context, exchange, attempt, plan.cuts, unprime)
    if was_usable and not backend.usable:
        return None

    use = engine.model_use(exchange.path, exchange.fields)
    may_evict = engine.swaps_models and use in (ModelUse.LOADS, ModelUse.UNLOADS)
    if may_evict or exchange.path in engine.routes.unloads:
        await save_before_unload(context, backend)
    if use is ModelUse.UNLOADS:
        with context.metrics.survive("prepare"):
            await unload_elsewhere(exchange, backend)

    tenancy_fields = await context.tenancy.fields(exchange, attempt)
    if tenancy_fields is None:
        await context.monitor.check(backend)
        return None
    await _drop_hint_if_busy(context, attempt)
    for_usage = _usage_fields(context, exchange, backend)
    added = {**_hint_fields(context, exchange, attempt), **for_usage, **tenancy_fields}
    return _outgoing(exchange, backend, added, unprime)._replace(hides_usage=bool(for_usage))


def _prefetch_for_next_in_line(context: Context, backend: Backend) -> None:
    """Get the file of the first waiting request into RAM, while this one runs.

    Conversations that take turns in a full KV pool would otherwise each wait for a build.
    """
    tiered = context.steering.tiered
    if tiered is None:
        return
    request = next((waiting.request for waiting in context.queue.waiting()), None)
    if request is None:
        return
    file = context.queue.rank(request, [backend.name])[0].files.restore
    if file and request.continues(file.entry):  # otherwise only the file's start is needed
        tiered.tiers.prefetch(file.name)


async def save_before_unload(context: Context, backend: Backend) -> None:
    """Save the slots that a request may wipe, once those that have just ended are known as idle."""
    with context.metrics.survive("prepare"):
        await context.carryover.wait_for_read_backs()
        await context.pauses.wait_for_steps()
        await context.swaps.save_beside(backend)


def _note_failed_restore(attempts: Attempts, plan: Plan, progress: Progress) -> bool:
    """Note a file that could not be restored, and tell whether that is its first failure here.

    The file has then left the catalogue, and another may serve the request.
    """
    if not plan.restore or progress.restored is not False:
        return False
    name = plan.restore.file.name
    if name in attempts.failed_files:
        return False
    attempts.failed_files += (name,)
    return True


def _outgoing(
    exchange: Exchange, backend: Backend, added: Fields, unprime: Unprime | None
) -> Outgoing:
    """Return the request for a backend, with the `added` fields.

    It goes as its client wrote it, unless the template has refused this very request.
    """
    current = Content(exchange.body, exchange.fields)
    body = add_fields(with_real_name(exchange, current, backend), added)
    folding = exchange.folding
    if folding.as_written is None or folding.trial is not None:
        return Outgoing(body, None, unprime)
    unfolded_body = add_fields(with_real_name(exchange, folding.as_written, backend), added)
    return Outgoing(unfolded_body, folded_body=body, unprime=unprime)


async def _prefill_cuts(
    context: Context,
    exchange: Exchange,
    attempt: Attempt,
    lengths: Sequence[int],
    unprime: Unprime | None,
) -> Unprime | None:
    """Prefill the prompt's starts in the chosen slot, and name that slot for the request.

    Return what hides this work from the answer's usage, or the given `unprime` if none was done.
    """
    candidate = attempt.lease.candidate
    backend = attempt.backend
    candidate.hint = candidate.slot
    await _drop_hint_if_busy(context, attempt)
    identity = exchange.identity
    if candidate.hint is None or identity is None:
        return unprime
    context.metrics.steps.labels(backend.name, "prime").inc(len(lengths))
    attempt.sent = context.clock()  # if its client leaves, the slot keeps what was prefilled
    with context.metrics.survive("prepare"):
        return await backend.engine.prefill_cuts(candidate.hint, identity.token_ids(), lengths)
    return unprime


async def _drop_hint_if_busy(context: Context, attempt: Attempt) -> None:
    """Leave the choice of a slot to the engine, unless the chosen one is known to be idle.

    A request that named a busy slot would wait for it. The engine is asked only while a request
    runs that named no slot, since that one may be in any.
    """
    candidate = attempt.lease.candidate
    state = context.state.ledger.backends.get(attempt.backend.name)
    if candidate.hint is None or candidate.slot is None or state is None:
        return
    others_hints = {
        lease.candidate.hint
        for lease in state.running.values()
        if lease.request and lease.ticket != attempt.lease.ticket
    }
    may_be_busy = candidate.hint in others_hints
    if not may_be_busy and None in others_hints:
        may_be_busy = not await _is_idle(attempt.backend, candidate.slot)
    if may_be_busy:
        candidate.hint = None
        candidate.doubt = candidate.doubt._replace(read_back=True)


async def _is_idle(backend: Backend, slot: int) -> bool:
    """Tell whether the engine says, in time, that a slot is idle."""
    with suppress(StepFailed, TimeoutError):
        if driver := backend.engine.driver():
            lengths = await asyncio.wait_for(driver.inspect(), INSPECT_TIMEOUT)
            return slot < len(lengths) and lengths[slot] is not None
    return False


def _usage_fields(context: Context, exchange: Exchange, backend: Backend) -> Fields:
    """Return the fields without which the engine would not count a stream for its user's usage."""
    may_ask = backend.engine.counts_if_asked and context.settings.steer != "off"
    if may_ask and exchange.dialect and context.tenancy.tells_callers_apart:
        return usage_fields(exchange.dialect.name, exchange.fields)
    return {}


def _hint_fields(context: Context, exchange: Exchange, attempt: Attempt) -> Fields:
    """Return the fields that steer the engine, such as the slot to use."""
    lease = attempt.lease
    engine = attempt.backend.engine
    if lease.request and lease.request.steer:
        with context.metrics.survive("prepare"):
            return engine.hint_fields(lease.request, lease.candidate, exchange.fields)
    return {}
