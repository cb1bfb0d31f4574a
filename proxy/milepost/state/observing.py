"""A finished request, put in the history's terms."""

from milepost.cache.mirror import Ask
from milepost.insight.causes import Served
from milepost.insight.history import History
from milepost.insight.tally import Record
from milepost.state.claims import Claim, Report


def observe(history: History, claim: Claim, ask: Ask, report: Report, rate: float | None, now: float) -> None:
    demand, bid, outcome = claim.demand, claim.bid, report.outcome
    failed_restore = outcome.cached is None and report.own_cached is not None
    cached, predicted = 0 if failed_restore else outcome.cached, bid.offer.reuse
    turn = Served(demand.request, bid.backend, now, ask.prompt, demand.turn.message_hashes, demand.traits, ask.route)
    diagnosis = history.judge(turn, predicted if cached is None else cached, predicted, ask.tolerance)
    record = Record(
        demand.request,
        now,
        bid.backend,
        ask.model,
        ask.route,
        demand.turn.chain,
        ask.prompt.tokens,
        predicted,
        cached,
        diagnosis,
        report.inferred,
        report.first_token,
        bid.plan.step_names if bid.plan else (),
        demand.tenant,
    )
    history.add(record, rate)
