"""The local copy of the fleet's state, from which decisions are made without I/O."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from copy import copy, deepcopy

from milepost.cache.mirror import Offer
from milepost.cache.prompt import Prompt
from milepost.cache.unseen import Unseen
from milepost.insight.history import History
from milepost.routing.arrival import arrival
from milepost.routing.choice import Bid, Decision, Demand, Strategy, choose
from milepost.routing.cost import Cost
from milepost.routing.scenes import outlook_for, scene_for
from milepost.routing.shortlist import SMALL_FLEET, Prefixes, shortlist
from milepost.routing.standing import Queue, Standing
from milepost.routing.threads import Threads, Turn
from milepost.state import changes
from milepost.state.changes import Change, Sighted
from milepost.state.claims import Claim, Report
from milepost.state.observing import observe
from milepost.state.orders import Order, Orders
from milepost.state.storing import apply_to_store
from milepost.steering import pins
from milepost.steering.chores import Occasion, plan_chore
from milepost.steering.slotted import Slotted, is_slotted
from milepost.steering.steps import Plan
from milepost.steering.store import Store, Visit

MOST_RESPONSES = 100_000


class Ledger:
    """Changes only through `apply`, so the same changes give the same ledger on another replica."""

    def __init__(self, most_threads: int, store: Store | None = None) -> None:
        self.store = store
        self.standings: dict[str, Standing] = {}
        self.sightings: dict[str, Sighted] = {}
        self.claims: dict[int, Claim] = {}  # by ticket
        self.threads = Threads(most_threads)
        self.responses: OrderedDict[str, str] = OrderedDict()
        self.prefixes = Prefixes()
        self.orders = Orders()
        self.history = History()

    def decide(
        self, demand: Demand, backends: Sequence[str], queues: Mapping[str, Queue], strategy: Strategy, now: float
    ) -> Decision:
        """Changes nothing."""
        standings = [self.standings[name] for name in backends]
        if len(standings) > SMALL_FLEET and demand.ask:
            home = self.threads.home(self.threads.parent(demand.turn))
            standings = shortlist(demand.ask, home, standings, queues, self.threads, self.prefixes)
        return choose(demand, standings, queues, self.threads, strategy, now, self.store)

    def hold(self, claim: Claim) -> float:
        """Seconds to wait before sending, so that the request overtakes no earlier one."""
        running = self._standing(claim.bid.backend).running.get(claim.ticket)
        return running.arrival.hold if running and running.arrival else 0.0

    def chore(self, backend: str, occasion: Occasion, now: float) -> Plan:
        """What the store would do now on a backend, with no request to serve. Changes nothing."""
        if self.store is None or backend not in self.standings:
            return Plan()
        scene = scene_for(self.store, self.standings[backend], outlook_for(self.store, self.threads, Turn(), now))
        return plan_chore(scene, occasion) if scene else Plan()

    def errand(self, backend: str, plan: Plan) -> tuple[Demand, Bid]:
        """What to claim in order to carry out a chore."""
        return Demand(), Bid(backend, Offer(), Cost(), len(self.standings[backend].running), ready=True, plan=plan)

    def enrol(self, standing: Standing) -> None:
        """Take a new mirror for a backend. Its requests in progress stay counted until they end."""
        if old := self.standings.get(standing.name):
            standing.running, standing.seated = old.running, old.seated
        self.standings[standing.name] = standing

    def dismiss(self, backend: str) -> None:
        """Drop its mirror, unless a request there has yet to end."""
        if (standing := self.standings.get(backend)) and not standing.running:
            del self.standings[backend]

    def empty(self) -> None:
        """Make way for a snapshot. Orders stay, since hearing them again in any order does no harm."""
        for standing in self.standings.values():
            standing.mirror.clear()
            standing.vacate()
        for collection in (self.sightings, self.claims, self.threads, self.responses, self.prefixes):
            collection.clear()
        self.history = History()
        if self.store:
            self.store.empty()

    def apply(self, change: Change, now: float) -> int:  # noqa: C901 - one flat table
        """Returns how many conversations it dropped."""
        match change:
            case changes.Begun(claim) if claim.ticket not in self.claims:
                self.history.displace(claim.demand.request, claim.bid.backend, claim.evicts, claim.unseats)
                self._steer(claim)
                self._begin(claim)
            case changes.Resumed(claim) if claim.ticket not in self.claims:
                self._begin(claim)
            case changes.Ended(ticket, report) if ticket in self.claims:
                self._finish(self.claims.pop(ticket), report, now)
            case changes.Gone(replica):
                for claim in [claim for claim in self.claims.values() if claim.replica == replica]:
                    self._finish(self.claims.pop(claim.ticket), Report(), now)
            case changes.Noted(response_id, backend):
                self._note(response_id, backend)
            case Sighted() if self.sightings.get(change.backend) != change:
                self._sight(change, now)
            case changes.Cleared(backend):
                self._clear(backend, now)
            case Order() if self.orders.give(change):
                self._obey(change, now)
            case changes.Forgotten(chain):
                self.threads.forget_chain(chain)
                return pins.forget(self.store.catalogue, chain) if self.store else 0
            case changes.Recalled():
                self._recall(change)
            case changes.Adopted(backend, contents, prefill, replies):
                standing = self._standing(backend)
                standing.mirror.adopt(contents)
                for held in contents.held:
                    self._note_prefixes(held.entry.prompt, backend)
                standing.speed.prefill, standing.speed.replies = copy(prefill), copy(replies)
            case changes.Remembered(threads, labels):
                self.threads.adopt(threads, labels)
            case _ if self.store:
                return apply_to_store(self.store, change, self._slotted, now)
        return 0

    def _note_prefixes(self, prompt: Prompt, backend: str) -> None:
        if len(self.standings) > SMALL_FLEET:
            self.prefixes.note(prompt, backend)

    def _standing(self, backend: str) -> Standing:
        if backend not in self.standings:
            self.standings[backend] = Standing(backend, Unseen())
        return self.standings[backend]

    def _slotted(self, backend: str) -> Slotted:
        mirror = self._standing(backend).mirror
        return mirror if is_slotted(mirror) else Unseen()

    def _steer(self, claim: Claim) -> None:
        bid = claim.bid
        if bid.plan is not None and self.store:
            visit = Visit(bid.backend, bid.plan, claim.demand.ask, bid.offer)
            continues = self.threads.parent(claim.demand.turn) is not None
            self.store.begin(claim.ticket, visit, self._slotted(bid.backend), continues, claim.started)

    def _begin(self, claim: Claim) -> None:
        standing, ask, bid = self._standing(claim.bid.backend), claim.demand.ask, claim.bid
        due = None
        if ask is not None:
            # The store's requests take turns by another means: each waits until the engine has taken up the last.
            if bid.offer.slot is not None and bid.plan is None and standing.seats != 1:
                earlier = (each.arrival for each in standing.running.values() if each.arrival)
                due = arrival(ask.prompt.tokens, earlier, claim.started)
            standing.mirror.begin(claim.ticket, ask, bid.offer.hint, due.at if due else claim.started)
            self._note_prefixes(ask.prompt, standing.name)
        standing.start(claim.ticket, bid.cost.read + bid.cost.files, ask is not None, claim.started, due)
        self.claims[claim.ticket] = claim

    def _finish(self, claim: Claim, report: Report, now: float) -> None:
        standing, ask, turn = self.standings[claim.bid.backend], claim.demand.ask, claim.demand.turn
        standing.end(claim.ticket, now)
        if self.store:  # an answer may come before the request is seen to start
            self.store.started(claim.ticket, self._slotted)
        if ask is not None:
            standing.mirror.finish(claim.ticket, report.outcome, now)
        if self.store and claim.bid.plan is not None:
            self.store.finish(claim.ticket, self._slotted(standing.name), report.finished, report.own_cached, now)
        if ask is not None and report.outcome.reached:
            self.threads.advance(turn, standing.name, now)
            if self.store:
                self.store.follow(ask, turn.outline, now)
        if self.store and claim.bid.plan is not None:
            pins.repin(self.store.catalogue, self.threads.pins)
        if report.prefill_seconds is not None:
            standing.speed.learn_prefill(report.read_tokens, report.prefill_seconds)
        if report.reply_seconds is not None:
            standing.speed.learn_reply(report.reply_seconds)
        if ask is not None and report.first_token is not None:
            observe(self.history, claim, ask, report, standing.speed.prefill_rate, now)

    def _obey(self, order: Order, now: float) -> None:
        if order.kind == "pin":
            given = self.orders.of("pin").values()
            ends = {int(each.subject, 16): each.value for each in given if isinstance(each.value, float)}
            self.threads.pins = {chain: until for chain, until in ends.items() if until > now}
            if self.store:
                pins.repin(self.store.catalogue, self.threads.pins)
        elif order.kind == "member" and order.value is None:
            self._sight(Sighted(order.subject, "removed"), now)
            del self.sightings[order.subject], self.history.cleared[order.subject]

    def _recall(self, recalled: changes.Recalled) -> None:
        for turn in recalled.turns:
            self.history.remember(copy(turn))
        self.history.records.extend(recalled.records)
        self.history.cleared.update(recalled.cleared)
        self.history.tally = deepcopy(recalled.tally) or self.history.tally

    def _sight(self, sighted: Sighted, now: float) -> None:
        self.sightings[sighted.backend] = sighted
        if self.store and sighted.slotted:
            self.store.reset(sighted.backend)
        elif self.store and sighted.identity:
            self.store.dismiss(sighted.backend)
        self._clear(sighted.backend, now)

    def _clear(self, backend: str, now: float) -> None:
        self.history.cleared[backend] = now
        if standing := self.standings.get(backend):
            standing.mirror.clear()
        if self.store and backend in self.store.stances:
            self.store.reset(backend)

    def _note(self, response_id: str, backend: str) -> None:
        self.responses[response_id] = backend
        self.responses.move_to_end(response_id)
        if len(self.responses) > MOST_RESPONSES:
            self.responses.popitem(last=False)
