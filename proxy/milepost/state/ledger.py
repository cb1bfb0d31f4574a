"""The local copy of the fleet's state, from which decisions are made without I/O."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from milepost.cache.mirror import Offer, Outcome
from milepost.routing.choice import Bid, Decision, Demand, Strategy, choose
from milepost.routing.cost import Cost
from milepost.routing.scenes import outlook_for, scene_for
from milepost.routing.standing import Queue, Running, Standing
from milepost.routing.threads import Threads, Turn
from milepost.state.changes import Change, Prepared, Relieved, Started, Tried
from milepost.steering.chores import Occasion, plan_chore
from milepost.steering.slotted import Slotted
from milepost.steering.steps import Plan
from milepost.steering.store import Store, Visit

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
    own_cached: int | None = None  # the engine's count for the request itself, which includes what was primed
    finished: bool = False  # the answer was seen to its end, so what the slot holds is known


class Ledger:
    """Changes only through these methods, so replaying the same calls on another replica gives the same ledger."""

    def __init__(self, most_threads: int, store: Store | None = None) -> None:
        self.store = store
        self.standings: dict[str, Standing] = {}
        self.threads = Threads(most_threads)
        self.responses: OrderedDict[str, str] = OrderedDict()

    def decide(
        self, demand: Demand, backends: Sequence[str], queues: Mapping[str, Queue], strategy: Strategy, now: float
    ) -> Decision:
        """Changes nothing."""
        standings = [self.standings[name] for name in backends]
        return choose(demand, standings, queues, self.threads, strategy, now, self.store)

    def chore(self, backend: str, occasion: Occasion, now: float) -> Plan:
        """What the store would do now on a backend, with no request to serve. Changes nothing."""
        if self.store is None:
            return Plan()
        scene = scene_for(self.store, self.standings[backend], outlook_for(self.store, self.threads, Turn(), now))
        return plan_chore(scene, occasion) if scene else Plan()

    def errand(self, backend: str, plan: Plan) -> tuple[Demand, Bid]:
        """What to claim in order to carry out a chore."""
        return Demand(), Bid(backend, Offer(), Cost(), len(self.standings[backend].running), ready=True, plan=plan)

    def enrol(self, standing: Standing) -> None:
        """Start afresh with a backend. Its requests in progress stay counted until they end."""
        if old := self.standings.get(standing.name):
            standing.running = old.running
        self.standings[standing.name] = standing
        self._reset_store(standing)

    def clear(self, backend: str) -> None:
        if standing := self.standings.get(backend):
            standing.mirror.clear()
            self._reset_store(standing)

    def begin(self, claim: Claim) -> None:
        standing, ask, bid = self.standings[claim.bid.backend], claim.demand.ask, claim.bid
        if bid.plan is not None and self.store and isinstance(standing.mirror, Slotted):
            visit = Visit(standing.name, bid.plan, ask, bid.offer)
            continues = self.threads.parent(claim.demand.turn) is not None
            self.store.begin(claim.ticket, visit, standing.mirror, continues, claim.started)
        if ask is not None:
            standing.mirror.begin(claim.ticket, ask, bid.offer.hint, claim.started)
        standing.running[claim.ticket] = Running(claim.started, bid.cost.read + bid.cost.files, seated=ask is not None)

    def finish(self, claim: Claim, report: Report, now: float) -> None:
        standing, ask, turn = self.standings[claim.bid.backend], claim.demand.ask, claim.demand.turn
        del standing.running[claim.ticket]
        if ask is not None:
            standing.mirror.finish(claim.ticket, report.outcome, now)
        if self.store and isinstance(standing.mirror, Slotted):
            self.store.finish(claim.ticket, standing.mirror, report.finished, report.own_cached, now)
        if ask is not None and report.outcome.reached:
            self.threads.advance(turn, standing.name, now)
            if self.store:
                self.store.follow(ask, turn.outline, now)
        if report.prefill_seconds is not None:
            standing.speed.learn_prefill(report.read_tokens, report.prefill_seconds)
        if report.reply_seconds is not None:
            standing.speed.learn_reply(report.reply_seconds)

    def apply(self, change: Change, now: float) -> int:
        """Returns how many conversations it dropped."""
        if (store := self.store) is None:
            return 0
        match change:
            case Started(ticket):
                store.started(ticket)
            case Prepared(backend, ticket, progress) if isinstance(mirror := self.standings[backend].mirror, Slotted):
                store.prepared(ticket, progress, mirror, now)
            case Tried(backend, finding, vault) if isinstance(mirror := self.standings[backend].mirror, Slotted):
                store.found(backend, finding, vault, mirror)
            case Relieved(pressure, None):
                return store.catalogue.relieve(pressure, now)
            case Relieved(pressure, str(backend)) if (stance := store.stances.get(backend)) and stance.finding.vault:
                return store.catalogue.relieve(pressure, now, stance.finding.vault)
        return 0

    def _reset_store(self, standing: Standing) -> None:
        if self.store and isinstance(standing.mirror, Slotted):
            self.store.reset(standing.name)
        elif self.store:
            self.store.stances.pop(standing.name, None)

    def note_response(self, response_id: str, backend: str) -> None:
        self.responses[response_id] = backend
        self.responses.move_to_end(response_id)
        if len(self.responses) > MOST_RESPONSES:
            self.responses.popitem(last=False)
