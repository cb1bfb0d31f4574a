"""Write each request's line in the log, and count it in the metrics.

Neither holds prompt text, keys or the query string.
"""

from typing import Any

import structlog

from milepost.dialects import Reply
from milepost.gateway.context import Context
from milepost.gateway.exchange import Attempt, Exchange
from milepost.gateway.metering import METERED, totals_of
from milepost.metrics import Metrics

log = structlog.get_logger()

MAX_LOGGED_PATH = 200  # characters


def log_request(context: Context, exchange: Exchange) -> None:
    """Log and count a request that has ended, and add it to the trace of --record."""
    now = context.clock()
    attempt = exchange.attempts.latest
    answer = exchange.answer
    backend = ""
    if attempt:
        backend = attempt.backend.name
    model = None
    if exchange.pool:
        model = exchange.pool.model

    line: dict[str, Any] = {
        "id": exchange.id,
        "method": exchange.http.method,
        "path": exchange.http.rel_url.raw_path[:MAX_LOGGED_PATH],
        "status": answer.status,
        "seconds": round(now - exchange.arrived, 4),
        "backend": backend or None,
        "model": model,
        "tenant": exchange.caller.tenant_name or None,
        "user": exchange.caller.user or None,
        "error": answer.error,
        "retried": exchange.attempts.tried or None,
    }
    context.metrics.requests.labels(backend, exchange.route or "refused", answer.status).inc()
    if attempt and exchange.dialect:
        line |= _routing_fields(exchange, attempt)
        _count_answer(exchange, attempt, context.metrics)

    known = {key: value for key, value in line.items() if value is not None}
    if answer.error:
        log.warning("request", **known)
    else:
        log.info("request", **known)
    context.carryover.failed.note(exchange, now)
    if context.tenancy.tells_callers_apart and exchange.route in METERED:
        context.tenancy.meter.count(exchange.caller, totals_of(exchange, now))
    if context.recorder:
        context.recorder.note(exchange, now)


def _routing_fields(exchange: Exchange, attempt: Attempt) -> dict[str, Any]:
    """Return the log's fields on what was predicted for a prompt, and what the engine did."""
    candidate = attempt.lease.candidate
    reply = attempt.received.reply
    line: dict[str, Any] = {}
    if identity := exchange.identity:
        line["prompt_tokens"] = identity.prompt.tokens
        line["count"] = "exact" if identity.exact else "approximate"
        line["predicted_reuse"] = candidate.reuse
    line["counted_tokens"] = reply.prompt_tokens
    line["cached_tokens"] = _reported_cached_tokens(reply)
    line["cache"] = _cache_result(reply)
    if attempt.diagnosis:
        line["cause"] = attempt.diagnosis.cause
    line["hint"] = candidate.hint
    if candidate.plan:
        line["steps"] = list(candidate.plan.step_names) or None
    line["waited"] = round(attempt.lease.started - exchange.arrived, 4)
    return line


def _count_answer(exchange: Exchange, attempt: Attempt, metrics: Metrics) -> None:
    """Count the latency and the tokens of a prompt that was answered."""
    received = attempt.received
    if received.status != 200 or received.first_byte is None:
        return
    backend = attempt.backend.name
    reply = received.reply
    metrics.first_byte.labels(backend).observe(received.first_byte - exchange.arrived)
    metrics.lookups.labels(backend, _cache_result(reply)).inc()
    metrics.predicted_tokens.labels(backend).inc(attempt.lease.candidate.reuse)
    metrics.prompt_tokens.labels(backend).inc(reply.prompt_tokens or 0)
    metrics.cached_tokens.labels(backend).inc(_reported_cached_tokens(reply) or 0)


def _reported_cached_tokens(reply: Reply) -> int | None:
    """Return the engine's own count of cached tokens, and never one inferred from timing."""
    if reply.inferred:
        return None
    return reply.cached_tokens


def _cache_result(reply: Reply) -> str:
    """Return `hit`, `miss` or `unknown`. A result that comes from timing starts `inferred_`."""
    if reply.cached_tokens is None:
        return "unknown"
    result = "hit" if reply.cached_tokens else "miss"
    if reply.inferred:
        return f"inferred_{result}"
    return result
