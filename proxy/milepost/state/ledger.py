"""The local copy of the fleet's state, from which decisions are made without I/O."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import replace

from milepost.cache.mirror import Offer
from milepost.cache.unseen import Unseen
from milepost.core.prompt import Prompt
from milepost.core.slot_mirror import SlotMirror, has_slots
from milepost.insight.history import History
from milepost.routing.arrival import Arrival, arrival
from milepost.routing.choice import Bid, Decision, Demand, Strategy, choose
from milepost.routing.cost import Cost
from milepost.routing.shortlist import SMALL_FLEET, Prefixes, shortlist
from milepost.routing.standing import Queue, Standing
from milepost.routing.threads import Threads
from milepost.routing.views import view_of
from milepost.state import changes
from milepost.state.changes import Change, Sighted
from milepost.state.claims import Claim, Report
from milepost.state.observing import observe
from milepost.state.orders import Order, Orders
from milepost.state.storing import apply_to_store
from milepost.store import pins
from milepost.store.jobs import Occasion, plan_job
from milepost.store.plan import Discard, Plan, Progress, Restore, Scrub
from milepost.store.store import Lease, Store

MOST_RESPONSES = 100_000


class Ledger:
    """Changes only through `apply`, so the same changes give the same ledger on another replica."""

    def __init__(self, most_threads: int, store: Store | None = None) -> None:
        self.store = store
        self.standings: dict[str, Standing] = {}
        self.sightings: dict[str, Sighted] = {}
        self.claims: dict[int, Claim] = {}  # by ticket
        self.threads = Threads(most_threads)
        self.responses: OrderedDict[str, changes.Noted] = OrderedDict()
        self.responses_noted = 0  # ever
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

    def job(self, backend: str, occasion: Occasion, now: float) -> Plan:
        """Plan what the store would do now on a backend, with no request to serve. Changes nothing."""
        standing = self.standings.get(backend)
        view = view_of(self.store, standing, self.threads, now) if self.store and standing else None
        return plan_job(view, occasion) if view else Plan()

    def job_bid(self, backend: str, plan: Plan) -> tuple[Demand, Bid]:
        """Give what to claim in order to carry out a job."""
        return Demand(), Bid(backend, Offer(), Cost(), len(self.standings[backend].running), ready=True, plan=plan)

    def enrol(self, standing: Standing) -> None:
        """Take a new mirror for a backend. Its requests in progress stay counted until they end."""
        if old := self.standings.get(standing.name):
            standing.running, standing.seated, standing.preparing = old.running, old.seated, old.preparing
        self.standings[standing.name] = standing

    def dismiss(self, backend: str) -> None:
        """Drop its mirror, unless a request there has yet to end."""
        if (standing := self.standings.get(backend)) and not standing.running:
            del self.standings[backend]

    def empty(self) -> None:
        """Make way for a snapshot. Orders and responses stay, since hearing them again does no harm."""
        for standing in self.standings.values():
            standing.mirror.clear()
            standing.vacate()
        for collection in (self.sightings, self.claims, self.threads, self.prefixes):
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
            case changes.Prepared(backend, ticket, progress) if ticket in self.claims:
                self._prepared(self.claims[ticket], progress, now)
            case changes.Ended(ticket, report) if ticket in self.claims:
                self._finish(self.claims.pop(ticket), report, now)
            case changes.Gone(replica):
                for claim in [claim for claim in self.claims.values() if claim.replica == replica]:
                    self._finish(self.claims.pop(claim.ticket), Report(), now)
            case changes.Noted():
                self._note(change)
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
                return apply_to_store(self.store, change, self._slot_mirror, now)
        return 0

    def _note_prefixes(self, prompt: Prompt, backend: str) -> None:
        if len(self.standings) > SMALL_FLEET:
            self.prefixes.note(prompt, backend)

    def _standing(self, backend: str) -> Standing:
        if backend not in self.standings:
            self.standings[backend] = Standing(backend, Unseen())
        return self.standings[backend]

    def _slot_mirror(self, backend: str) -> SlotMirror:
        mirror = self._standing(backend).mirror
        return mirror if has_slots(mirror) else Unseen()

    def _steer(self, claim: Claim) -> None:
        """Apply a plan's steps to the mirror as if they had worked, and keep other requests out until they have."""
        bid = claim.bid
        if bid.plan is None:
            return
        self._standing(bid.backend).preparing = claim.ticket
        mirror = self._slot_mirror(bid.backend)
        for step in bid.plan.steps:
            match step:
                case Scrub(slot):
                    mirror.scrub(slot)
                case Discard(slot=int(slot)):
                    mirror.load(slot, None)
                case Restore(slot, file):
                    mirror.load(slot, replace(file.entry, used=claim.started))
        if self.store:
            self.store.begin(claim.ticket, Lease(bid.backend, bid.plan, claim.demand.ask, bid.offer), claim.started)

    def _begin(self, claim: Claim) -> None:
        standing, ask, bid = self._standing(claim.bid.backend), claim.demand.ask, claim.bid
        if ask is not None:
            if ask.primer and not (bid.plan and bid.plan.primes):
                ask = replace(ask, primer=0)
            standing.mirror.begin(claim.ticket, ask, bid.offer.hint, claim.started)
            self._note_prefixes(ask.prompt, standing.name)
        due = _arrival(standing, claim, claim.started)
        standing.start(claim.ticket, bid.cost.read + bid.cost.files, ask is not None, claim.started, due)
        self.claims[claim.ticket] = claim

    def _prepared(self, claim: Claim, progress: Progress, now: float) -> None:
        standing, mirror = self.standings[claim.bid.backend], self._slot_mirror(claim.bid.backend)
        if standing.preparing == claim.ticket:
            standing.preparing = None
        if claim.demand.ask:  # its request leaves only now
            running = standing.running.pop(claim.ticket)
            standing.running[claim.ticket] = replace(running, arrival=_arrival(standing, claim, now))
            mirror.task_started()
        if self.store:
            self.store.prepared(claim.ticket, progress, mirror, now)
            pins.repin(self.store.catalogue, self.threads.pins)

    def _finish(self, claim: Claim, report: Report, now: float) -> None:
        standing, ask, turn = self.standings[claim.bid.backend], claim.demand.ask, claim.demand.turn
        standing.end(claim.ticket, now)
        if ask is not None:
            standing.mirror.finish(claim.ticket, report.outcome, now)
        if self.store and claim.bid.plan is not None:
            served = report.outcome.reached > 0
            self.store.finish(claim.ticket, self._slot_mirror(standing.name), served, report.own_cached, now)
        if ask is not None and report.outcome.reached:
            self.threads.advance(turn, standing.name, now)
            if self.store:
                self.store.follow(standing.name, ask, turn.message_hashes, now)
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
        if self.store and backend in self.store.backends:
            self.store.reset(backend)

    def _note(self, noted: changes.Noted) -> None:
        """An id stays with its first owner."""
        known = self.responses.get(noted.response_id)
        if known and (known == noted or known.tenant != noted.tenant):
            return
        self.responses[noted.response_id] = noted
        self.responses.move_to_end(noted.response_id)
        self.responses_noted += 1
        if len(self.responses) > MOST_RESPONSES:
            self.responses.popitem(last=False)


def _arrival(standing: Standing, claim: Claim, now: float) -> Arrival | None:
    """Time a request's way to an engine with several slots, where the order of arrival can decide which it gets."""
    ask, offer = claim.demand.ask, claim.bid.offer
    if ask is None or offer.slot is None or standing.seats == 1:
        return None
    earlier = (each.arrival for each in standing.running.values() if each.arrival)
    # A step reaches the engine at once, with no prompt to parse. It too must come after the earlier requests.
    tokens = 0 if standing.preparing == claim.ticket else ask.prompt.tokens
    return arrival(tokens, earlier, now, named=offer.hint is not None or ask.slot is not None)
