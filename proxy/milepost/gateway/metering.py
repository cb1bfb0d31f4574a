"""Count each user's requests, tokens and waits.

A request only adds to a sum in memory. The sums reach the ledger, and so Redis, once a second.
"""

import asyncio
import secrets
from collections.abc import Callable, Iterator

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from milepost.gateway.exchange import Attempt, Caller, Exchange
from milepost.gateway.routes.classify import Route
from milepost.state.local import State
from milepost.state.snapshot import usage_changes
from milepost.state.usage import NOTHING, Totals, UsageRow, day_of

FLUSH_SECONDS = 1.0
MAX_ACCOUNTS = 2500  # of each kind in a `Roll`
OTHERS = "(others)"  # the user who stands for all that come after
METERED = (Route.ROUTED, Route.INFERENCE, Route.SOCKET)  # the routes that run a model
LABELS = ("tenant", "user")
# What each of the totals means as a metric.
METRICS = {
    "requests": "A user's requests to a model",
    "failed_requests": "Those that ended in an error",
    "prompt_tokens": "A user's prompt tokens",
    "cached_tokens": "Those that backends did not read",
    "output_tokens": "A user's output tokens",
    "wait_seconds": "The time that a user's requests spent in Milepost before they had a backend",
}

Account = tuple[str, str]  # a tenant's name and a user's; either may be empty


class Roll:
    """The accounts that are counted under their own names.

    A gateway may name any number of users. They have a bound apart from those who have keys, and so
    crowd none of them out.
    """

    def __init__(self) -> None:
        self._with_keys: set[Account] = set()
        self._by_header: set[Account] = set()

    def account_of(self, caller: Caller) -> Account:
        """Return a caller's own account, or its tenant's `OTHERS` if there is no room for that."""
        enrolled = self._with_keys
        if caller.by_header and caller.account not in enrolled:
            enrolled = self._by_header
        if caller.account not in enrolled and len(enrolled) >= MAX_ACCOUNTS:
            return caller.tenant_name, OTHERS
        enrolled.add(caller.account)
        return caller.account


class Meter(Collector):
    """This process's count of the usage."""

    def __init__(self, state: State, clock: Callable[[], float]) -> None:
        self._state = state
        self._clock = clock
        self._source = secrets.randbits(48)
        self._day = day_of(clock())
        self._todays_roll = Roll()
        self._pending: dict[Account, Totals] = {}  # of `_day`, and not in the ledger yet
        self._metrics_roll = Roll()
        self._since_start: dict[Account, Totals] = {}
        self._timer: asyncio.TimerHandle | None = None

    def count(self, caller: Caller, totals: Totals) -> None:
        """Add to a caller's usage of today, and to its metrics."""
        today = day_of(self._clock())
        if today != self._day:
            self.flush()
            self._day = today
            self._todays_roll = Roll()
        account = self._todays_roll.account_of(caller)
        self._pending[account] = self._pending.get(account, NOTHING) + totals
        series = self._metrics_roll.account_of(caller)
        self._since_start[series] = self._since_start.get(series, NOTHING) + totals
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(FLUSH_SECONDS, self.flush)

    def flush(self) -> None:
        """Record in the ledger what has been counted since the last time."""
        if self._timer:
            self._timer.cancel()
            self._timer = None
        book = self._state.ledger.usage
        rows = []
        for account, added in self._pending.items():
            key = (self._day, self._source, *account)
            rows.append(UsageRow(*key, book.totals(key) + added))
        self._pending.clear()
        for change in usage_changes(rows):
            self._state.record(change)

    def render(self) -> bytes:
        """Return the users' metrics in Prometheus's text format."""
        return generate_latest(self)

    def collect(self) -> Iterator[CounterMetricFamily]:
        """Yield the users' metrics, if any user has been counted."""
        if not self._since_start:
            return
        for name, meaning in METRICS.items():
            metric = CounterMetricFamily(f"milepost_user_{name}", meaning, labels=LABELS)
            for account, totals in self._since_start.items():
                metric.add_metric(account, getattr(totals, name))
            yield metric


def totals_of(exchange: Exchange, now: float) -> Totals:
    """Return what a request that has ended adds to its user's usage."""
    attempt = exchange.attempts.latest
    if attempt is None:
        failed = exchange.answer.error is not None
        return Totals(1, failed_requests=int(failed), wait_seconds=now - exchange.arrived)

    received = attempt.received
    was_refused = received.status not in (None, 200)
    failed = was_refused or received.ended_badly or exchange.answer.error is not None
    waited = attempt.lease.started - exchange.arrived
    request = Totals(1, failed_requests=int(failed), wait_seconds=waited)
    # An unstreamed answer has no status until its end, and some streams none until their output.
    was_cancelled_early = received.status is None and attempt.sent is not None and not failed
    if received.status != 200 and not was_cancelled_early:
        return request
    return request + _tokens(attempt)


def _tokens(attempt: Attempt) -> Totals:
    """Return the engine's counts of an answer's tokens, with Milepost's own where it gave none.

    A stream has them at its end, and in some dialects only if the client asks.
    """
    reply = attempt.received.reply
    lease = attempt.lease
    if lease.request is None:
        return NOTHING
    if reply.prompt_tokens is None:
        return Totals(
            estimated_requests=1,
            prompt_tokens=lease.request.prompt.tokens,
            cached_tokens=lease.candidate.reuse,
            output_tokens=reply.output_tokens or lease.streamed_events,
        )
    output_tokens = reply.output_tokens or 0
    if not reply.finished:  # what the stream opened with is no count of its output
        output_tokens = max(output_tokens, lease.streamed_events)
    return Totals(
        estimated_requests=int(reply.inferred or not reply.finished),
        prompt_tokens=reply.prompt_tokens,
        cached_tokens=reply.cached_tokens or 0,
        output_tokens=output_tokens,
    )
