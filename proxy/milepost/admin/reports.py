"""/admin/requests, /admin/queue and /admin/stats."""

from collections.abc import Iterator
from importlib.metadata import version

from milepost.admin.advice import advice, fleet_advice, store_advice
from milepost.admin.calls import Call, page
from milepost.admin.chains import chain_id, parse_chain_id
from milepost.admin.schemas import FindingView, Page, Period, RequestView, Stats, WaitingView
from milepost.core.errors import ProxyError, quoted
from milepost.gateway.advising import advise
from milepost.gateway.context import Context
from milepost.insight.advice import kind_of, sentence
from milepost.insight.history import Record
from milepost.state.queue import Waiting

ENOUGH_UNCOUNTED = 3
VERSION = version("milepost")


async def list_requests(context: Context, call: Call) -> Page[RequestView]:
    """List recent requests, the newest first."""
    records = reversed(context.state.ledger.history.records)
    wanted = [record for record in records if record.diagnosis.cause or not call.query.misses]
    wanted = [record for record in wanted if record.diagnosis.lost or not call.query.reread]
    if call.query.chain:
        chain = parse_chain_id(call.query.chain)
        wanted = [record for record in wanted if record.chain == chain]
    return page(wanted, call.query, lambda shown: [_view(context, record) for record in shown])


async def show_request(context: Context, call: Call) -> RequestView:
    """Show one request, by its `x-request-id`."""
    for record in reversed(context.state.ledger.history.records):
        if record.id == call.subject:
            return _view(context, record)
    raise ProxyError(404, "request_not_found", f"No recent request has the id {quoted(call.subject)}.")


async def list_waiting(context: Context, call: Call) -> Page[WaitingView]:
    """List the requests that wait in this replica, in the queue's order, each with its reason."""
    return page(context.queue.waiting(), call.query, lambda shown: [*map(_waiting_view, shown)])


async def show_stats(context: Context, call: Call) -> Stats:
    """Give reuse, Milepost's own gain, prediction error, misses by cause, and findings."""
    state, store, tally = context.state, context.state.ledger.store, context.state.ledger.history.tally
    total = tally.total
    return Stats(
        version=VERSION,
        state=state.status,
        replicas=state.replicas,
        steer=context.settings.steer,
        now=context.clock(),
        requests=total.requests,
        waiting=len(context.queue),
        prompt_tokens=total.counted,
        tokens_reused=total.cached,
        seconds_reused=total.seconds_reused,
        tokens_saved=total.gain,
        seconds_saved=total.seconds_gained,
        reuse=_share(total.cached, total.counted),
        prediction_error=_share(total.mispredicted, total.counted),
        store_bytes=store.catalogue.size if store else None,
        store_budget=store.limits.budget if store else None,
        misses=dict(tally.misses),
        findings=[*_findings(context)],
        timeline=[
            Period(at, sums.requests, _share(sums.cached, sums.counted), _share(sums.first_tokens, sums.timed))
            for at, sums in sorted(tally.periods.items())
        ],
    )


def _findings(context: Context) -> Iterator[FindingView]:
    ledger = context.state.ledger
    yield from fleet_advice(context.fleet)
    for kind, seen in ledger.history.tally.findings.items():
        title, fix = advise(context, kind, seen.backend)
        yield FindingView(kind, title, fix, count=seen.count, tokens_lost=seen.lost, request=seen.request)
    counted: dict[str, list[bool]] = {}
    for record in ledger.history.records:
        if record.predicted:
            counted.setdefault(record.backend, []).append(record.cached is not None)
    for name, backend in context.fleet.backends.items():
        known, counts = ledger.store.backends.get(name) if ledger.store else None, counted.get(name, [])
        unable = None
        if ledger.store and known:
            unable = known.off_reason if context.clock() < known.off_until else known.capabilities.reason
            yield from store_advice(ledger.store, name, context.clock())
        yield from advice(backend, context.settings, unable, len(counts) >= ENOUGH_UNCOUNTED and not any(counts))


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _view(context: Context, record: Record) -> RequestView:
    diagnosis, kind = record.diagnosis, kind_of(record.diagnosis)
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
        evicted_by=diagnosis.culprit if diagnosis.cause == "evicted" else None,
        tokens_lost=diagnosis.lost,
        tokens_saved=record.gain,
        explanation=sentence(diagnosis),
        fix=advise(context, kind, record.backend).fix if kind else None,
    )


def _waiting_view(waiting: Waiting) -> WaitingView:
    request = waiting.request
    return WaitingView(
        id=request.id or None if request else None,
        chain=chain_id(request.prompt.chain) if request else None,
        model=request.model if request else None,
        tenant=request.tenant or None if request else None,
        prompt_tokens=request.prompt.tokens if request else None,
        backend=waiting.backend,
        reason=waiting.reason,
        seconds=waiting.seconds,
    )
