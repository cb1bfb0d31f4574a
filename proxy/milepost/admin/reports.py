"""/admin/requests and /admin/stats."""

from collections.abc import Iterator

from milepost.admin.advice import advice, store_advice
from milepost.admin.calls import Call, page
from milepost.admin.chains import chain_id
from milepost.admin.schemas import FindingView, Page, Period, RequestView, Stats
from milepost.core.errors import ProxyError, quoted
from milepost.gateway.context import Context
from milepost.insight.advice import ADVICE, advice_for, sentence
from milepost.insight.history import Record

ENOUGH_UNCOUNTED = 3


async def list_requests(context: Context, call: Call) -> Page[RequestView]:
    """List recent requests, the newest first."""
    records = reversed(context.state.ledger.history.records)
    wanted = [record for record in records if record.diagnosis.cause or not call.query.misses]
    wanted = [record for record in wanted if record.diagnosis.lost or not call.query.reread]
    return page(wanted, call.query, lambda shown: [*map(_view, shown)])


async def show_request(context: Context, call: Call) -> RequestView:
    """Show one request, by its `x-request-id`."""
    for record in reversed(context.state.ledger.history.records):
        if record.id == call.subject:
            return _view(record)
    raise ProxyError(404, "request_not_found", f"No recent request has the id {quoted(call.subject)}.")


async def show_stats(context: Context, call: Call) -> Stats:
    """Give reuse, savings, prediction error, misses by cause, and findings."""
    state, store, tally = context.state, context.state.ledger.store, context.state.ledger.history.tally
    total = tally.total
    return Stats(
        state.status,
        state.replicas,
        context.settings.steer,
        context.clock(),
        total.requests,
        len(context.queue),
        total.counted,
        total.cached,
        total.seconds_saved,
        _share(total.cached, total.counted),
        _share(total.mispredicted, total.counted),
        store.catalogue.size if store else None,
        store.rules.budget if store else None,
        dict(tally.misses),
        [*_findings(context)],
        [
            Period(at, sums.requests, _share(sums.cached, sums.counted), _share(sums.first_tokens, sums.timed))
            for at, sums in sorted(tally.periods.items())
        ],
    )


def _findings(context: Context) -> Iterator[FindingView]:
    ledger = context.state.ledger
    for kind, seen in ledger.history.tally.findings.items():
        yield FindingView(kind, *ADVICE[kind], count=seen.count, tokens_lost=seen.lost, request=seen.request)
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


def _view(record: Record) -> RequestView:
    diagnosis, advised = record.diagnosis, advice_for(record.diagnosis)
    return RequestView(
        record.id,
        record.at,
        record.backend,
        record.model,
        record.dialect,
        record.tenant or None,
        chain_id(record.chain),
        record.tokens,
        record.predicted,
        record.cached,
        record.inferred,
        record.first_token,
        list(record.steps),
        diagnosis.cause,
        diagnosis.part,
        diagnosis.pattern,
        diagnosis.culprit if diagnosis.cause == "evicted" else None,
        diagnosis.lost,
        sentence(diagnosis),
        advised.fix if advised else None,
    )
