"""The routes that report on past traffic: /admin/requests, /admin/failures and /admin/stats."""

from collections.abc import Iterable, Iterator
from importlib.metadata import version

from milepost.admin.advice import engine_advice, fleet_advice, store_advice
from milepost.admin.calls import Call, page
from milepost.admin.chain_views import chain_id
from milepost.admin.in_progress import held_requests, running_attempts
from milepost.admin.schemas import (
    FailureView,
    FindingView,
    Page,
    Period,
    RequestView,
    Spared,
    Stats,
)
from milepost.admin.trouble import explain_failure, outage
from milepost.core.errors import ProxyError, quoted
from milepost.gateway.advising import advise
from milepost.gateway.context import Context
from milepost.gateway.failed import Failure
from milepost.insight.advice import kind_of, sentence
from milepost.insight.history import Record

MIN_UNCOUNTED_ANSWERS = 3  # before a backend is said not to count its cached tokens
VERSION = version("milepost")


async def list_requests(context: Context, call: Call) -> Page[RequestView]:
    """List recent requests, the newest first."""
    records = list(reversed(context.state.ledger.history.records))
    if call.query.misses:
        records = [record for record in records if record.diagnosis.cause]
    if call.query.reread:
        records = [record for record in records if record.diagnosis.lost]
    if wanted := call.query.chain.lower():
        records = [record for record in records if chain_id(record.chain).startswith(wanted)]
    if call.query.slowest:
        records.sort(key=lambda record: record.first_token or 0.0, reverse=True)
    return page(
        records, call.query, lambda shown: [_request_view(context, record) for record in shown]
    )


async def show_request(context: Context, call: Call) -> RequestView:
    """Show one request, by its `x-request-id`."""
    for record in reversed(context.state.ledger.history.records):
        if record.id == call.subject:
            return _request_view(context, record)
    message = f"No recent request has the id {quoted(call.subject)}."
    raise ProxyError(404, "request_not_found", message)


async def list_failures(context: Context, call: Call) -> Page[FailureView]:
    """List the latest requests that failed in this replica, the newest first."""
    failures = list(reversed(context.carryover.failed.latest))
    return page(failures, call.query, lambda shown: [*map(_failure_view, shown)])


async def show_stats(context: Context, call: Call) -> Stats:
    """Show reuse, Milepost's own gain, prediction error, misses by cause, and findings."""
    state = context.state
    tally = state.ledger.history.tally
    total = tally.total
    spared = state.ledger.history.total
    store_bytes = None
    store_budget = None
    if store := state.ledger.store:
        store_bytes = store.catalogue.size
        store_budget = store.limits.budget
    timeline = [
        Period(
            at=at,
            requests=sums.requests,
            reuse=_ratio(sums.cached, sums.counted),
            first_token_seconds=_ratio(sums.first_tokens, sums.timed),
        )
        for at, sums in sorted(tally.periods.items())
    ]
    return Stats(
        version=VERSION,
        state=state.status,
        replicas=state.replicas,
        steer=context.settings.steer,
        now=context.clock(),
        requests=total.requests,
        running=len(running_attempts(context)),
        waiting=len(context.queue) + len(held_requests(context)),
        failed=context.carryover.failed.count,
        outage=outage(context.fleet),
        prompt_tokens=total.counted,
        tokens_reused=total.cached,
        seconds_reused=total.seconds_reused,
        tokens_saved=total.gain,
        seconds_saved=total.seconds_gained,
        total=Spared(spared.seconds, spared.tokens, spared.requests, spared.since),
        reuse=_ratio(total.cached, total.counted),
        prediction_error=_ratio(total.mispredicted, total.counted),
        store_bytes=store_bytes,
        store_budget=store_budget,
        misses=dict(tally.misses),
        findings=list(_findings(context)),
        timeline=timeline,
    )


def _findings(context: Context) -> Iterator[FindingView]:
    """Yield the findings about the fleet, then about misses, and then about each backend."""
    ledger = context.state.ledger
    yield from fleet_advice(context.fleet)
    for kind, seen in ledger.history.tally.findings(context.clock()).items():
        title, fix = advise(context, kind, seen.backend, seen.detail)
        client = seen.client or None
        yield FindingView(kind, title, fix, None, seen.count, seen.lost, seen.request, client)

    without_counts = _backends_without_counts(ledger.history.records)
    for name, backend in context.fleet.backends.items():
        why_no_saves = None
        if ledger.store and name in ledger.store.backends:
            known = ledger.store.backends[name]
            why_no_saves = known.capabilities.reason
            if context.clock() < known.off_until:
                why_no_saves = known.off_reason
            yield from store_advice(ledger.store, name, context.clock())
        lacks_counts = name in without_counts
        yield from engine_advice(backend, context.settings, why_no_saves, lacks_counts=lacks_counts)


def _backends_without_counts(records: Iterable[Record]) -> set[str]:
    """Return the backends that gave no count of cached tokens whenever reuse was predicted."""
    was_counted: dict[str, list[bool]] = {}
    for record in records:
        if record.predicted:
            was_counted.setdefault(record.backend, []).append(record.cached is not None)
    return {
        name
        for name, answers in was_counted.items()
        if len(answers) >= MIN_UNCOUNTED_ANSWERS and not any(answers)
    }


def _ratio(part: float, whole: float) -> float | None:
    if not whole:
        return None
    return part / whole


def _request_view(context: Context, record: Record) -> RequestView:
    diagnosis = record.diagnosis
    evicted_by = None
    if diagnosis.cause == "evicted":
        evicted_by = diagnosis.culprit
    fix = None
    if kind := kind_of(diagnosis):
        fix = advise(context, kind, record.backend, diagnosis.detail).fix
    return RequestView(
        id=record.id,
        at=record.at,
        backend=record.backend,
        model=record.model,
        route=record.dialect,
        tenant=record.tenant or None,
        chain=chain_id(record.chain),
        prompt_tokens=record.tokens,
        predicted_reuse=record.predicted,
        actual_reuse=record.cached,
        inferred=record.inferred,
        first_token_seconds=record.first_token,
        steps=list(record.steps),
        cause=diagnosis.cause,
        part=diagnosis.part,
        pattern=diagnosis.pattern,
        evicted_by=evicted_by,
        tokens_lost=diagnosis.lost,
        tokens_saved=record.gain.tokens,
        seconds_saved=record.gain.seconds,
        client=record.client or None,
        explanation=sentence(diagnosis),
        fix=fix,
    )


def _failure_view(failure: Failure) -> FailureView:
    return FailureView(
        id=failure.id,
        at=failure.at,
        path=failure.path,
        status=failure.status,
        code=failure.code,
        client=failure.client or None,
        backend=failure.backend or None,
        explanation=explain_failure(failure),
    )
