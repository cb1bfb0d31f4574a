"""The learn phase: end an attempt's lease, with what its answer says about the backend's cache."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import structlog

from milepost.core.backend_state import BackendState
from milepost.core.protocols import StepFailed
from milepost.core.request import Lease, Usage
from milepost.dialects import Reply
from milepost.engines.mirrors.timing import inferred_reuse
from milepost.gateway import counting, prefilling
from milepost.gateway.advising import advise
from milepost.gateway.context import Context
from milepost.gateway.exchange import Attempt, Exchange, Received
from milepost.gateway.failures.watching import stop_watching
from milepost.insight.findings import RECURRING
from milepost.insight.history import Record
from milepost.metrics import Metrics
from milepost.store.io.busy_slots import DROP_TIMEOUT, other_requests, until_dropped

log = structlog.get_logger()

MAX_SHORT_OUTPUT = 8  # tokens; an unstreamed answer this short took about as long as its prefill
MIN_OUTPUT_SECONDS = 1e-3
READ_BACK_TIMEOUT = 1.0  # seconds; the slot stays leased meanwhile


class Timing(NamedTuple):
    """When things happened to one attempt."""

    arrived: float
    sent: float
    first_output: float | None  # None if it ended during the prefill
    ended: float
    streamed: bool


def learn(context: Context, exchange: Exchange, attempt: Attempt) -> None:
    """Release an attempt's lease, and tell the ledger what the engine did.

    Every attempt ends here. This never waits, so a cancellation cannot cut it short.
    """
    usage = Usage()
    attempt.exchange = None
    with context.metrics.survive("learn"):
        stop_watching(context, exchange, attempt)
        counting.answer_ended(context, exchange, attempt)
        was_refused = attempt.received.status not in (None, 200)
        if attempt.lease.request and attempt.sent is not None and not was_refused:
            usage = _measure(context, attempt, arrived=exchange.arrived, sent=attempt.sent)
            if not attempt.received.ended_badly:
                prefilling.note_turn(context, exchange, attempt, usage)

    if _needs_read_back(attempt.lease, usage) or _still_takes_awaited_room(context, attempt):
        reading_back = context.carryover.reading_back
        task = asyncio.create_task(_read_back_and_release(context, attempt, usage))
        reading_back.add(task)
        task.add_done_callback(reading_back.discard)
    else:
        _release(context, attempt, usage)


async def finish_learning(context: Context) -> None:
    """Wait until the last leases have ended, since only a slot known to be idle can be saved."""
    await context.pauses.close()
    await asyncio.gather(*context.carryover.reading_back)


# What the engine did


def _measure(context: Context, attempt: Attempt, *, arrived: float, sent: float) -> Usage:
    """Return the usage of a prompt that was sent to a backend, and not refused."""
    received = attempt.received
    engine = attempt.backend.engine
    state = context.state.ledger.backends[attempt.backend.name]
    reports_reuse = engine.info.reports_reuse or bool(engine.counts_reuse)
    complete_reply(received.reply, attempt.lease, state, sent=sent, reports_reuse=reports_reuse)

    if not received.ended_badly:
        timing = Timing(arrived, sent, _first_output(received), context.clock(), received.streamed)
        return usage_of(attempt.lease, received.reply, timing)
    if received.reply.first_token is not None:
        # The answer had begun, so a file that was restored for it was not plainly what broke it.
        return Usage(output=1)
    return Usage()


def _first_output(received: Received) -> float | None:
    """Return when an answer's first output came, or None if none did.

    An engine may open a stream before it prefills, so a stream's first byte says nothing.
    """
    reply = received.reply
    is_unfinished_stream = received.streamed and not reply.finished
    if is_unfinished_stream and received.watcher:
        return reply.first_output
    return reply.first_output or received.first_byte


def complete_reply(
    reply: Reply,
    lease: Lease,
    state: BackendState,
    *,
    sent: float,
    reports_reuse: bool,
) -> None:
    """Fill in from timing what an engine does not say: how long it prefilled, and what it reused.

    Without `reports_reuse`, the engine's own count of cached tokens is thrown away.
    """
    can_be_timed = reply.prefill_seconds is None and not _had_to_load(lease, state)
    if can_be_timed and reply.first_token is not None:
        reply.prefill_seconds = reply.first_token - sent
    if not reports_reuse:
        _infer_reuse(reply, lease, state)


def _had_to_load(lease: Lease, state: BackendState) -> bool:
    """Tell whether the time to the first token may include loading the model."""
    if lease.request is None or lease.candidate.source is not None:
        return False
    return lease.request.model in state.load_seconds


def _infer_reuse(reply: Reply, lease: Lease, state: BackendState) -> None:
    """Set a reply's cached tokens from the time of its prefill, or to None if that cannot tell."""
    reply.cached_tokens = None
    request = lease.request
    source = lease.candidate.source
    if request is None or source is None or reply.prefill_seconds is None:
        return
    speed = state.prefill_speed
    if not speed:
        return

    tokens = reply.prompt_tokens or request.prompt.tokens
    max_reuse = tokens - 1  # an engine always computes the last token
    predicted = min(lease.candidate.reuse, max_reuse)
    shared = min(source.common(request.prompt), max_reuse)
    rate = speed.rate_at(tokens / 2)  # the mean of a miss
    reused = inferred_reuse(tokens, predicted, shared, seconds=reply.prefill_seconds, rate=rate)
    reply.cached_tokens = reused
    reply.inferred = reused is not None


def usage_of(lease: Lease, reply: Reply, timing: Timing) -> Usage:
    """Sum up an attempt for the ledger, in the prompt's own tokens.

    Those may be estimates, so the engine's counts are scaled by the ratio of the two lengths.
    """
    assert lease.request is not None
    tokens = lease.request.prompt.tokens
    candidate = lease.candidate
    if timing.first_output is None:
        return Usage(reached=_reached_before_leaving(lease, tokens, timing.ended - timing.sent))

    scale = 1.0
    if reply.prompt_tokens:
        scale = tokens / reply.prompt_tokens
    output_tokens = reply.output_tokens or 0

    reported_cached: int | None = None
    reused = candidate.reuse
    if reply.cached_tokens is not None:
        reported_cached = round(reply.cached_tokens * scale)
        reused = reported_cached
    cached = reported_cached
    if _restore_failed(lease):
        # The mirror was told of a restore that did not happen, and must not blame its own rules.
        cached = None

    prefill_seconds = reply.prefill_seconds
    is_short_and_whole = not timing.streamed and 0 < output_tokens <= MAX_SHORT_OUTPUT
    if prefill_seconds is None and is_short_and_whole:
        prefill_seconds = timing.first_output - timing.sent

    first_token = timing.first_output
    prefill_end = timing.sent + candidate.cost.prefill
    if prefill_seconds is not None:
        prefill_end = timing.sent + prefill_seconds
        if not timing.streamed:  # its first output came only with its last
            first_token = _unstreamed_first_token(reply, timing.first_output, prefill_end)
        if candidate.doubt.any_slot:  # it was sent ahead, and waited for its slot first
            prefill_end = first_token

    return Usage(
        reached=tokens,
        output=round(output_tokens * scale),
        cached=cached,
        counted=reply.prompt_tokens,
        reported_cached=reported_cached,
        inferred=reply.inferred,
        prefilled=tokens - reused,
        prefill_seconds=prefill_seconds,
        output_seconds=max(timing.ended - prefill_end, MIN_OUTPUT_SECONDS),
        first_token=first_token - timing.arrived,
        finished=reply.finished,
    )


def _unstreamed_first_token(reply: Reply, answered: float, prefill_end: float) -> float:
    """Return when an answer that came whole had its first token.

    `prefill_end` is the earliest that it can have been. It was later if the request waited inside
    the engine, which only the time for its output can show.
    """
    if reply.output_seconds is None:
        return prefill_end
    return max(prefill_end, answered - reply.output_seconds)


def _reached_before_leaving(lease: Lease, tokens: int, seconds: float) -> int:
    """Estimate how far a prefill had got when it was left after so many seconds.

    Engines keep the batches that they had prefilled, so a retry belongs on the same backend.
    """
    candidate = lease.candidate
    share_done = 1.0
    if candidate.cost.prefill:
        share_done = min(seconds / candidate.cost.prefill, 1.0)
    prefilled = int((tokens - candidate.reuse) * share_done)
    return max(candidate.reuse + prefilled, 1)


def _restore_failed(lease: Lease) -> bool:
    """Tell whether a lease's plan had a restore that was not carried out."""
    plan = lease.candidate.plan
    if not plan or not plan.restore:
        return False
    return not (lease.progress and lease.progress.restored)


# Ending the lease


def _needs_read_back(lease: Lease, usage: Usage) -> bool:
    """Tell whether the engine should be asked which slot it picked for a request."""
    if not lease.candidate.doubt.read_back or not usage.reached:
        return False
    return lease.request is not None and lease.request.steer


def _still_takes_awaited_room(context: Context, attempt: Attempt) -> bool:
    """Tell whether a cancelled request may still fill a shared KV pool for which another waits.

    A prompt that overflows the pool before the engine has dropped that request fails, and so does
    every other request there.
    """
    received = attempt.received
    was_running = attempt.sent is not None and received.status in (None, 200)
    if not was_running or received.reply.finished or received.broken:
        return False
    return any(waiting.reason == "kv_pool" for waiting in context.queue.waiting())


async def _read_back_and_release(context: Context, attempt: Attempt, usage: Usage) -> None:
    """Ask the engine what has become of a request, and end its lease. Its client does not wait."""
    lease = attempt.lease
    state = context.state.ledger.backends.get(attempt.backend.name)
    try:
        driver = attempt.backend.engine.driver()
        if driver is None:
            return
        with suppress(StepFailed, TimeoutError):
            if state and _still_takes_awaited_room(context, attempt):
                others = partial(other_requests, state, lease.ticket)
                async with asyncio.timeout(DROP_TIMEOUT):  # an engine may not answer at all
                    await until_dropped(driver, lease.candidate.slot, others)
            if _needs_read_back(lease, usage):
                slot_lengths = await asyncio.wait_for(driver.inspect(), READ_BACK_TIMEOUT)
                usage = replace(usage, slot_lengths=slot_lengths)
    finally:
        _release(context, attempt, usage)


def _release(context: Context, attempt: Attempt, usage: Usage) -> None:
    """End an attempt's lease, and take over the ledger's diagnosis of its hit or miss."""
    with context.metrics.survive("learn"):
        context.state.release(attempt.lease, usage)
        served = _record_of(context, attempt.lease, usage)
        if served is not None:
            attempt.diagnosis = served.diagnosis
            _count_outcome(served, context.metrics)
            _warn_if_recurring(context, served, attempt.backend.name)


def _record_of(context: Context, lease: Lease, usage: Usage) -> Record | None:
    """Return the record that releasing a lease has just added to the history, if it added one."""
    records = context.state.ledger.history.records
    if lease.request is None or usage.first_token is None or not records:
        return None
    if records[-1].id != lease.request.origin.id:
        return None
    return records[-1]


def _count_outcome(served: Record, metrics: Metrics) -> None:
    """Count a request's gain and its miss.

    Where slots are read back, these are known only after the request has been logged.
    """
    if tokens_gained := served.gain.tokens:
        counter = metrics.lost_tokens
        if tokens_gained > 0:
            counter = metrics.gained_tokens
        counter.labels(served.backend).inc(abs(tokens_gained))
    if served.diagnosis.cause:
        metrics.misses.labels(served.backend, served.diagnosis.cause).inc()


def _warn_if_recurring(context: Context, served: Record, backend: str) -> None:
    """Log the advice on a client's pattern, once, when it has caused enough misses to report."""
    pattern = served.diagnosis.pattern
    if not pattern:
        return
    if context.state.ledger.history.tally.recurrences[pattern].count == RECURRING:
        advice = advise(context, pattern, backend, served.diagnosis.detail)
        log.warning(advice.title, fix=advice.fix, id=served.id)
