"""The learn phase: what an attempt says about the backend, and the record of the request."""

from typing import Any

import structlog

from milepost.cache.mirror import Ask, Outcome, Verdict
from milepost.gateway.exchange import Attempt, Exchange
from milepost.insight.causes import Diagnosis
from milepost.insight.history import History
from milepost.insight.tally import RECURRING
from milepost.insight.wording import ADVICE
from milepost.metrics import Metrics
from milepost.state.claims import Report
from milepost.store.plan import Progress

log = structlog.get_logger()

SHORT_REPLY = 8  # tokens; an unstreamed answer this short took about as long as its prefill
LOGGED_PATH = 200


def report(attempt: Attempt, progress: Progress, arrived: float, now: float) -> Report:
    """Sum up an attempt for the ledger, in the prompt's own tokens."""
    ask, bid, reply = attempt.claim.demand.ask, attempt.claim.bid, attempt.reply
    if ask is None or attempt.sent is None or attempt.broken or reply.failed or attempt.status not in (None, 200):
        return Report()
    if attempt.first_byte is None:
        return Report(Outcome(_reached_when_cancelled(attempt, ask, now - attempt.sent)))
    tokens, cached = ask.prompt.tokens, reply.cached_tokens
    scale = tokens / reply.prompt_tokens if reply.prompt_tokens else 1.0
    cached = cached and round(cached * scale)
    # The mirror was told of a restore that did not happen, and must not blame its own rules.
    as_planned = not (bid.plan and bid.plan.restore) or progress.restored
    output = round((reply.output_tokens or 0) * scale)
    outcome = Outcome(tokens, output, cached if as_planned else None, reply.prompt_tokens)
    prefill = reply.prefill_seconds
    if prefill is None and not attempt.streamed and (reply.output_tokens or SHORT_REPLY + 1) <= SHORT_REPLY:
        prefill = attempt.first_byte - attempt.sent
    rest = now - attempt.sent - (bid.cost.read if prefill is None else prefill)
    read = tokens - (bid.offer.reuse if cached is None else cached)
    first = attempt.first_byte - arrived if attempt.streamed or prefill is None else attempt.sent - arrived + prefill
    return Report(outcome, read, prefill, max(rest, 1e-3), cached, reply.finished, first, reply.inferred)


def note_finding(history: History, request: str) -> Diagnosis | None:
    """The diagnosis of a request that has just ended. Warns if it makes a pattern a finding."""
    if not history.records or (latest := history.records[-1]).id != request:
        return None
    pattern = latest.diagnosis.pattern
    if pattern and history.tally.recurrences[pattern].count == RECURRING:
        log.warning(ADVICE[pattern].title, fix=ADVICE[pattern].fix, id=request)
    return latest.diagnosis


def _reached_when_cancelled(attempt: Attempt, ask: Ask, seconds: float) -> int:
    """Engines keep the batches that they had read, so a client's retry belongs on the same backend."""
    bid = attempt.claim.bid
    share = min(seconds / bid.cost.read, 1.0) if bid.cost.read else 1.0
    return max(bid.offer.reuse + int((ask.prompt.tokens - bid.offer.reuse) * share), 1)


def record(exchange: Exchange, metrics: Metrics, now: float) -> None:
    """One line and the counters. Neither holds prompt text, keys or the query string."""
    request, attempt = exchange.request, exchange.attempt
    backend = attempt.claim.bid.backend if attempt else ""
    line: dict[str, Any] = {
        "id": exchange.id,
        "method": request.method,
        "path": request.rel_url.raw_path[:LOGGED_PATH],
        "status": exchange.status,
        "seconds": round(now - exchange.arrived, 4),
        "backend": backend or None,
        "model": exchange.pool.model if exchange.pool else None,
        "tenant": exchange.tenant.name if exchange.tenant else None,
        "error": exchange.error,
        "retried": exchange.tried or None,
    }
    metrics.requests.labels(backend, exchange.route or "refused", exchange.status).inc()
    if attempt and exchange.dialect:
        line |= _routing(exchange, attempt)
        _count(exchange, attempt, metrics)
    say = log.warning if exchange.error else log.info
    say("request", **{key: value for key, value in line.items() if value is not None})


def _routing(exchange: Exchange, attempt: Attempt) -> dict[str, Any]:
    bid, identity, reply = attempt.claim.bid, exchange.identity, attempt.reply
    return {
        "prompt_tokens": identity.prompt.tokens if identity else None,
        "count": ("exact" if identity.exact else "approximate") if identity else None,
        "predicted_reuse": bid.offer.reuse if identity else None,
        "cached_tokens": None if reply.inferred else reply.cached_tokens,
        "cache": str(Verdict.of(reply.cached_tokens, reply.inferred)),
        "cause": attempt.diagnosis.cause if attempt.diagnosis else None,
        "hint": bid.offer.hint,
        "steps": list(bid.plan.step_names) or None if bid.plan else None,
        "waited": round(attempt.claim.started - exchange.arrived, 4),
    }


def _count(exchange: Exchange, attempt: Attempt, metrics: Metrics) -> None:
    if attempt.status != 200 or attempt.first_byte is None:
        return
    backend, reply = attempt.claim.bid.backend, attempt.reply
    metrics.first_byte.labels(backend).observe(attempt.first_byte - exchange.arrived)
    metrics.lookups.labels(backend, Verdict.of(reply.cached_tokens, reply.inferred)).inc()
    metrics.predicted_tokens.labels(backend).inc(attempt.claim.bid.offer.reuse)
    metrics.prompt_tokens.labels(backend).inc(reply.prompt_tokens or 0)
    metrics.cached_tokens.labels(backend).inc(0 if reply.inferred else reply.cached_tokens or 0)
    if attempt.diagnosis and attempt.diagnosis.cause:
        metrics.misses.labels(backend, attempt.diagnosis.cause).inc()
