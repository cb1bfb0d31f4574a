"""The learn phase: end the lease with what the attempt says about its backend, and record the request."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import structlog

from milepost.core.backend_state import BackendState
from milepost.core.protocols import StepFailed
from milepost.core.request import Lease, Usage
from milepost.dialects import Reply
from milepost.engines.timing import inferred_reuse
from milepost.gateway import counting, prefilling
from milepost.gateway.advising import advise
from milepost.gateway.context import Context
from milepost.gateway.exchange import Attempt, Exchange
from milepost.gateway.watching import stop_watching
from milepost.insight.history import RECURRING, Record
from milepost.metrics import Metrics

log = structlog.get_logger()

SHORT_OUTPUT = 8  # tokens; an unstreamed answer this short took about as long as its prefill
READ_BACK_SECONDS = 1.0  # the slot stays leased meanwhile
LOGGED_PATH = 200


def learn(context: Context, exchange: Exchange, attempt: Attempt) -> None:
    """Release the attempt's lease. This is the one exit, and it never waits, so a cancellation cannot cut it short."""
    usage, lease, backend = Usage(), attempt.lease, attempt.backend
    attempt.exchange = None
    with context.metrics.survive("learn"):
        stop_watching(context, exchange, attempt)
        counting.answer_ended(context, exchange, attempt)
        if lease.request and attempt.sent is not None and attempt.status in (None, 200):
            state = context.state.ledger.backends[backend.name]
            reports_reuse = backend.engine.info.reports_reuse or bool(backend.engine.counts_reuse)
            complete_reply(attempt.reply, lease, state, sent=attempt.sent, reports_reuse=reports_reuse)
            if not (attempt.broken or attempt.reply.failed):
                first_output = _first_output(attempt)
                timing = Timing(exchange.arrived, attempt.sent, first_output, context.clock(), attempt.streamed)
                usage = usage_of(lease, attempt.reply, timing)
                prefilling.note_turn(context, exchange, attempt, usage)
            elif attempt.reply.first_token is not None:
                usage = Usage(output=1)  # so a file that was restored for it was not plainly what broke it
    if lease.candidate.read_back and usage.reached and lease.request and lease.request.steer:
        task = asyncio.create_task(_read_back(context, attempt, usage))
        context.reading_back.add(task)
        task.add_done_callback(context.reading_back.discard)
    else:
        _release(context, attempt, usage)


async def finish_learning(context: Context) -> None:
    """Wait until the last requests' leases have ended, since only a slot that is known to be idle can be saved."""
    await context.pauses.close()
    await asyncio.gather(*context.reading_back)


class Timing(NamedTuple):
    """When things happened to one attempt."""

    arrived: float
    sent: float
    first_output: float | None  # None if it ended during the prefill
    ended: float
    streamed: bool


def _first_output(attempt: Attempt) -> float | None:
    """Return when output first came. An engine may open a stream before it prefills, so its first byte says nothing."""
    if attempt.streamed and attempt.watcher and not attempt.reply.finished:
        return attempt.reply.first_output
    return attempt.reply.first_output or attempt.first_byte


def complete_reply(reply: Reply, lease: Lease, state: BackendState, *, sent: float, reports_reuse: bool) -> None:
    """Fill in from timing what the engine does not say: how long it prefilled and, if need be, how much it reused."""
    request, source = lease.request, lease.candidate.source
    had_to_load = request and source is None and request.model in state.load_seconds
    if reply.prefill_seconds is None and reply.first_token is not None and not had_to_load:
        reply.prefill_seconds = reply.first_token - sent
    if reports_reuse:
        return
    reply.cached_tokens = None
    if request and source and reply.prefill_seconds is not None and (speed := state.prefill_speed):
        tokens = reply.prompt_tokens or request.prompt.tokens
        predicted, shared = (min(each, tokens - 1) for each in (lease.candidate.reuse, source.common(request.prompt)))
        rate = speed.rate_at(tokens / 2)  # the mean of a miss
        reused = inferred_reuse(tokens, predicted, shared, seconds=reply.prefill_seconds, rate=rate)
        reply.cached_tokens, reply.inferred = reused, reused is not None


def usage_of(lease: Lease, reply: Reply, timing: Timing) -> Usage:
    """Sum up an attempt for the ledger, in the prompt's own tokens."""
    assert lease.request is not None
    tokens, candidate = lease.request.prompt.tokens, lease.candidate
    if timing.first_output is None:  # engines keep the batches that they had prefilled, so a retry belongs there
        expected = candidate.cost.prefill
        share = min((timing.ended - timing.sent) / expected, 1.0) if expected else 1.0
        return Usage(reached=max(candidate.reuse + int((tokens - candidate.reuse) * share), 1))

    scale = tokens / reply.prompt_tokens if reply.prompt_tokens else 1.0
    cached = reply.cached_tokens and round(reply.cached_tokens * scale)
    # The mirror was told of a restore that did not happen, and must not blame its own rules.
    restore_failed = candidate.plan and candidate.plan.restore and not (lease.progress and lease.progress.restored)
    prefill = reply.prefill_seconds
    if prefill is None and not timing.streamed and 0 < (reply.output_tokens or 0) <= SHORT_OUTPUT:
        prefill = timing.first_output - timing.sent
    first_token = timing.first_output if timing.streamed or prefill is None else timing.sent + prefill
    prefill_end = timing.sent + (candidate.cost.prefill if prefill is None else prefill)
    return Usage(
        reached=tokens,
        output=round((reply.output_tokens or 0) * scale),
        cached=None if restore_failed else cached,
        counted=reply.prompt_tokens,
        reported_cached=cached,
        inferred=reply.inferred,
        prefilled=tokens - (candidate.reuse if cached is None else cached),
        prefill_seconds=prefill,
        output_seconds=max(timing.ended - prefill_end, 1e-3),
        first_token=first_token - timing.arrived,
        finished=reply.finished,
    )


async def _read_back(context: Context, attempt: Attempt, usage: Usage) -> None:
    """Find out which slot the engine picked. The client has had its answer, or has left."""
    try:
        with suppress(StepFailed, TimeoutError):
            if driver := attempt.backend.engine.driver():
                usage = replace(usage, slot_lengths=await asyncio.wait_for(driver.inspect(), READ_BACK_SECONDS))
    finally:
        _release(context, attempt, usage)


def _release(context: Context, attempt: Attempt, usage: Usage) -> None:
    """End the lease, take its diagnosis, and warn if that makes a client's pattern a finding."""
    with context.metrics.survive("learn"):
        context.state.release(attempt.lease, usage)
        history, request = context.state.ledger.history, attempt.lease.request
        if request and usage.first_token is not None and history.records and history.records[-1].id == request.id:
            attempt.diagnosis = history.records[-1].diagnosis
            _count_outcome(history.records[-1], context.metrics)
            pattern = attempt.diagnosis.pattern
            if pattern and history.tally.recurrences[pattern].count == RECURRING:
                advice = advise(context, pattern, attempt.backend.name)
                log.warning(advice.title, fix=advice.fix, id=request.id)


def record(context: Context, exchange: Exchange) -> None:
    """Write the request's line in the log, and count it. Neither holds prompt text, keys or the query string."""
    http, attempt, now = exchange.http, exchange.attempt, context.clock()
    backend = attempt.backend.name if attempt else ""
    line: dict[str, Any] = {
        "id": exchange.id,
        "method": http.method,
        "path": http.rel_url.raw_path[:LOGGED_PATH],
        "status": exchange.status,
        "seconds": round(now - exchange.arrived, 4),
        "backend": backend or None,
        "model": exchange.pool.model if exchange.pool else None,
        "tenant": exchange.tenant_name or None,
        "error": exchange.error,
        "retried": exchange.tried or None,
    }
    context.metrics.requests.labels(backend, exchange.route or "refused", exchange.status).inc()
    if attempt and exchange.dialect:
        line |= _routing(exchange, attempt)
        _count(exchange, attempt, context.metrics)
    say = log.warning if exchange.error else log.info
    say("request", **{key: value for key, value in line.items() if value is not None})
    if context.recorder:
        context.recorder.note(exchange, now)


def _verdict(reply: Reply) -> str:
    if reply.cached_tokens is None:
        return "unknown"
    return ("inferred_" if reply.inferred else "") + ("hit" if reply.cached_tokens else "miss")


def _routing(exchange: Exchange, attempt: Attempt) -> dict[str, Any]:
    candidate, reply = attempt.lease.candidate, attempt.reply
    line: dict[str, Any] = {}
    if identity := exchange.identity:
        count = "exact" if identity.exact else "approximate"
        line = {"prompt_tokens": identity.prompt.tokens, "count": count, "predicted_reuse": candidate.reuse}
    return line | {
        "counted_tokens": reply.prompt_tokens,
        "cached_tokens": None if reply.inferred else reply.cached_tokens,
        "cache": _verdict(reply),
        "cause": attempt.diagnosis.cause if attempt.diagnosis else None,
        "hint": candidate.hint,
        "steps": list(candidate.plan.step_names) or None if candidate.plan else None,
        "waited": round(attempt.lease.started - exchange.arrived, 4),
    }


def _count(exchange: Exchange, attempt: Attempt, metrics: Metrics) -> None:
    if attempt.status != 200 or attempt.first_byte is None:
        return
    backend, reply = attempt.backend.name, attempt.reply
    metrics.first_byte.labels(backend).observe(attempt.first_byte - exchange.arrived)
    metrics.lookups.labels(backend, _verdict(reply)).inc()
    metrics.predicted_tokens.labels(backend).inc(attempt.lease.candidate.reuse)
    metrics.prompt_tokens.labels(backend).inc(reply.prompt_tokens or 0)
    metrics.cached_tokens.labels(backend).inc(0 if reply.inferred else reply.cached_tokens or 0)


def _count_outcome(served: Record, metrics: Metrics) -> None:
    """Count a request's gain and its miss. Where slots are read back, these are known only after it has been logged."""
    if served.gain:
        counter = metrics.gained_tokens if served.gain > 0 else metrics.lost_tokens
        counter.labels(served.backend).inc(abs(served.gain))
    if served.diagnosis.cause:
        metrics.misses.labels(served.backend, served.diagnosis.cause).inc()
