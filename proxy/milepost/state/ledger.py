"""The local copy of the fleet's state, from which decisions are made without I/O."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from milepost.cache.mirror import Outcome
from milepost.routing.choice import Bid, Decision, Demand, Strategy, choose
from milepost.routing.standing import Queue, Running, Standing
from milepost.routing.threads import Threads

MOST_RESPONSES = 100_000


@dataclass(frozen=True, slots=True)
class Claim:
    """A request's place on a backend, from the decision to the end of the response."""

    ticket: int
    demand: Demand
    bid: Bid
    started: float


@dataclass(frozen=True, slots=True)
class Report:
    outcome: Outcome = Outcome(reached=0)  # noqa: RUF009 - frozen
    read_tokens: int = 0
    prefill_seconds: float | None = None
    reply_seconds: float | None = None


class Ledger:
    """Changes only through these methods, so replaying the same calls on another replica gives the same ledger."""

    def __init__(self, most_threads: int) -> None:
        self.standings: dict[str, Standing] = {}
        self.threads = Threads(most_threads)
        self.responses: OrderedDict[str, str] = OrderedDict()

    def decide(
        self, demand: Demand, backends: Sequence[str], queues: Mapping[str, Queue], strategy: Strategy, now: float
    ) -> Decision:
        """Changes nothing."""
        return choose(demand, [self.standings[name] for name in backends], queues, self.threads, strategy, now)

    def enrol(self, standing: Standing) -> None:
        """Start afresh with a backend. Its requests in progress stay counted until they end."""
        if old := self.standings.get(standing.name):
            standing.running = old.running
        self.standings[standing.name] = standing

    def clear(self, backend: str) -> None:
        if standing := self.standings.get(backend):
            standing.mirror.clear()

    def begin(self, claim: Claim) -> None:
        standing, ask = self.standings[claim.bid.backend], claim.demand.ask
        if ask is not None:
            standing.mirror.begin(claim.ticket, ask, claim.bid.offer.hint, claim.started)
        standing.running[claim.ticket] = Running(claim.started, claim.bid.cost.read, seated=ask is not None)

    def finish(self, claim: Claim, report: Report, now: float) -> None:
        standing = self.standings[claim.bid.backend]
        del standing.running[claim.ticket]
        if claim.demand.ask is None:
            return
        standing.mirror.finish(claim.ticket, report.outcome, now)
        if report.outcome.reached:
            self.threads.advance(claim.demand.turn, standing.name, now)
        if report.prefill_seconds is not None:
            standing.speed.learn_prefill(report.read_tokens, report.prefill_seconds)
        if report.reply_seconds is not None:
            standing.speed.learn_reply(report.reply_seconds)

    def note_response(self, response_id: str, backend: str) -> None:
        self.responses[response_id] = backend
        self.responses.move_to_end(response_id)
        if len(self.responses) > MOST_RESPONSES:
            self.responses.popitem(last=False)
