"""The learn phase: what an attempt says about the backend, and the record of the request."""

from typing import Any

import structlog

from milepost.admin.metrics import Metrics
from milepost.cache.mirror import Ask, Outcome, Verdict
from milepost.gateway.exchange import Attempt, Exchange
from milepost.state.ledger import Report

log = structlog.get_logger()

SHORT_REPLY = 8  # tokens; an unstreamed answer this short took about as long as its prefill
LOGGED_PATH = 200


def report(attempt: Attempt, now: float) -> Report:
    ask, reply = attempt.claim.demand.ask, attempt.reply
    if ask is None or attempt.sent is None or attempt.broken or reply.failed or attempt.status not in (None, 200):
        return Report()
    if attempt.first_byte is None:
        return Report(Outcome(_reached_when_cancelled(attempt, ask, now - attempt.sent)))
    tokens, cached = ask.prompt.tokens, reply.cached_tokens
    scale = tokens / reply.prompt_tokens if reply.prompt_tokens else 1.0
    outcome = Outcome(tokens, round((reply.output_tokens or 0) * scale), cached and round(cached * scale))
    reused = attempt.claim.bid.offer.reuse if outcome.cached is None else outcome.cached
    prefill = reply.prefill_seconds
    if prefill is None and (attempt.streamed or (reply.output_tokens or SHORT_REPLY + 1) <= SHORT_REPLY):
        prefill = attempt.first_byte - attempt.sent
    rest = now - attempt.sent - (attempt.claim.bid.cost.read if prefill is None else prefill)
    return Report(outcome, tokens - reused, prefill, max(rest, 1e-3))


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
    bid, identity = attempt.claim.bid, exchange.identity
    return {
        "prompt_tokens": identity.prompt.tokens if identity else None,
        "count": ("exact" if identity.exact else "approximate") if identity else None,
        "predicted_reuse": bid.offer.reuse if identity else None,
        "cached_tokens": attempt.reply.cached_tokens,
        "cache": str(Verdict.of(attempt.reply.cached_tokens)),
        "slot": bid.offer.hint,
        "waited": round(attempt.claim.started - exchange.arrived, 4),
    }


def _count(exchange: Exchange, attempt: Attempt, metrics: Metrics) -> None:
    if attempt.status != 200 or attempt.first_byte is None:
        return
    backend, reply = attempt.claim.bid.backend, attempt.reply
    metrics.first_byte.labels(backend).observe(attempt.first_byte - exchange.arrived)
    metrics.lookups.labels(backend, Verdict.of(reply.cached_tokens)).inc()
    metrics.predicted_tokens.labels(backend).inc(attempt.claim.bid.offer.reuse)
    metrics.prompt_tokens.labels(backend).inc(reply.prompt_tokens or 0)
    metrics.cached_tokens.labels(backend).inc(reply.cached_tokens or 0)
