"""The local copy of the fleet's state, from which decisions are made without I/O.

Most changes are the life of a lease:

1. `LeaseBegun` takes its place, and tells the mirror of its plan and its request in advance.
2. `PlanEnded`, if it has a plan, says which steps worked, and lets other requests start again.
3. `LeaseEnded` frees its place, and teaches the mirror, the sessions, the store and the history.
"""

import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import partial

from milepost.core.backend_state import BackendState
from milepost.core.plan import Plan, Progress
from milepost.core.prompt import Prompt
from milepost.core.protocols import NullMirror, PricingContext, Store
from milepost.core.request import Candidate, Lease, RoutingRequest, Usage
from milepost.insight.gain import NO_GAIN, direct_of
from milepost.insight.history import History
from milepost.scheduler.arrival import arrival
from milepost.scheduler.choice import NullStore, Queue, Strategy, choose
from milepost.scheduler.fit import with_room_in_context
from milepost.scheduler.sessions import Sessions
from milepost.scheduler.shortlist import SMALL_FLEET, Shortlist
from milepost.state import changes
from milepost.state.mirroring import follow_plan, follow_request, slot_mirror
from milepost.state.overrides import Override, Overrides
from milepost.state.pace import MeasuredPace
from milepost.state.slot_users import SlotUsers
from milepost.state.usage import UsageBook
from milepost.store import pins
from milepost.store.changes import FilesFrozen
from milepost.store.jobs import Job, plan_job
from milepost.store.store import CheckpointStore
from milepost.store.view import StoreView

MAX_RESPONSES = 100_000  # whose backend and tenant are remembered


class Ledger:
    """All that decisions read.

    It changes through `apply`, so the same changes give the same ledger on another replica.
    """

    def __init__(self, max_sessions: int, store: CheckpointStore | None = None) -> None:
        self.store = store  # None without `--steer store`
        self._any_store: Store = store or NullStore()
        self.backends: dict[str, BackendState] = {}  # by name
        self.seen: dict[str, changes.BackendSeen] = {}  # what each backend was last seen to run
        self.leases: dict[int, Lease] = {}  # by ticket
        self.sessions = Sessions(max_sessions)
        self.responses = OrderedDict[str, changes.ResponseStored]()  # by id, the oldest first
        self.responses_stored = 0  # ever, with those that have been forgotten
        self.overrides = Overrides()
        self.usage = UsageBook()
        self.history = History(self._is_drained)
        self.slot_users = SlotUsers()
        # Deletes what is kept of a chain outside the ledger, whichever replica has forgotten it.
        self.on_chain_forgotten: Callable[[int], None] = lambda chain: None
        self._shortlist = Shortlist()

    def decide(
        self,
        request: RoutingRequest | None,
        names: Sequence[str],
        *,
        queues: Mapping[str, Queue],
        strategy: Strategy,
        now: float,
        admission_wait: float = 0.0,
    ) -> list[Candidate]:
        """Rank the ways to serve a request on the named backends, the best first. Change nothing.

        Only a request that is younger than `admission_wait` seconds may be held for admission.
        """
        backends: Sequence[BackendState] = [self.backends[name] for name in names]
        may_hold = False
        if request:
            may_hold = now - request.arrived < admission_wait
            if len(backends) > 1:
                backends = with_room_in_context(request, backends)
            if len(backends) > SMALL_FLEET:
                backends = self._shortlist.narrow(request, backends, queues, self.sessions)
        ranked = choose(
            request,
            backends,
            queues=queues,
            sessions=self.sessions,
            store=self._any_store,
            strategy=strategy,
            now=now,
            may_hold=may_hold,
        )
        ranked[0].ranking = ranked[0].ranking._replace(choices=len(names))
        return ranked

    def job(self, backend: str, job: Job, now: float) -> Plan:
        """Plan one of the store's own jobs on a backend, with no request. Change nothing."""
        view = self.store_view(backend, now)
        if view is None:
            return Plan()
        return plan_job(view, job)

    def store_view(self, backend: str, now: float) -> StoreView | None:
        """Return a backend as the store's decisions see it, or None if it may use no files now."""
        if self.store is None or backend not in self.backends:
            return None
        pricing = PricingContext(now, partial(self.sessions.p_return, now=now))
        return self.store.view(self.backends[backend], pricing)

    def add_backend(self, state: BackendState) -> None:
        """Add a backend, or replace its state. Its running requests stay counted until they end."""
        if old := self.backends.get(state.name):
            state.running = old.running
            state.busy_slots = old.busy_slots
            state.preparing = old.preparing
        self.backends[state.name] = state

    def remove_backend(self, name: str) -> None:
        """Drop a backend's state, unless a request there has yet to end."""
        if name in self.backends and not self.backends[name].running:
            del self.backends[name]
            self.sessions.live.pop(name, None)

    def empty(self) -> None:
        """Make way for a snapshot. Overrides, responses and usage stay, and may be heard again."""
        for backend in self.backends.values():
            backend.clear()
        self.seen.clear()
        self.usage.doubt()
        self.leases.clear()
        self.sessions.clear()
        self._shortlist.clear()
        self.history = History(self._is_drained)
        self.slot_users.doubt()
        if self.store:
            self.store.empty()

    def apply(self, change: changes.Change, now: float) -> int:  # noqa: C901 - one flat table
        """Apply a change, and return how many saved sessions it dropped.

        A change may be heard twice, or too late. It then fails its guard, and reaches the store,
        which ignores whatever does not concern files.
        """
        match change:
            case changes.LeaseBegun(lease) if lease.ticket not in self.leases:
                self._begin_lease(lease)
            case changes.LeaseEnded(ticket, usage) if ticket in self.leases:
                self._end_lease(self.leases.pop(ticket), usage, now)
            case changes.PlanEnded(ticket, progress) if ticket in self.leases:
                self._end_plan(self.leases[ticket], progress, now)
            case changes.LeaseResumed(lease) if lease.ticket not in self.leases:
                self._take_place(lease)
            case changes.ReplicaLost(replica):
                self._end_leases_of(replica, now)
            case changes.SessionHeld(key):
                self.sessions.leave(key)
            case changes.ResponseStored():
                self._store_response(change)
            case changes.UsageCounted(rows):
                self.usage.merge(rows)
            case changes.BackendSeen() if self.seen.get(change.backend) != change:
                self._note_new_identity(change, now)
            case changes.CacheLost(name):
                self._lose_cache(name, now)
            case Override() if self.overrides.add(change):
                self._obey(change, now)
            case changes.ChainForgotten(chain):
                self.sessions.forget_chain(chain)
                self.on_chain_forgotten(chain)
                self.history.forget(chain)
                if self.store:
                    return pins.forget(self.store.catalogue, chain)
            case changes.HistoryState(turns, records, tally, cleared, conversations):
                self.history.restore(turns, records, tally, cleared, conversations)
                self._update_pins(now)
            case changes.MirrorState():
                self._restore_mirror(change)
            case changes.SessionsState(sessions, labels):
                self.sessions.restore(sessions, labels)
            case FilesFrozen(quiet_until):
                self.slot_users.doubt(quiet_until)
                self._any_store.apply(change, self.backends, now)
            case _:
                return self._any_store.apply(change, self.backends, now)
        return 0

    def _backend(self, name: str) -> BackendState:
        """Return a backend's state. One that only other replicas have reached gets a blank one."""
        if name not in self.backends:
            self.backends[name] = BackendState(name, NullMirror())
        return self.backends[name]

    def _begin_lease(self, lease: Lease) -> None:
        """Note whom a new lease pushes out, begin its plan, and take its place."""
        if lease.request and (lease.evicts or lease.displaces):
            self.history.displace(lease.request.origin.id, lease)
        plan = lease.candidate.plan
        if plan is not None:
            backend = self._backend(lease.candidate.backend)
            backend.preparing = lease.ticket  # keeps other requests out until the plan has ended
            follow_plan(backend, plan, lease.started)
            if self.store:
                self.store.begin(lease, plan)
        self._take_place(lease)

    def _take_place(self, lease: Lease) -> None:
        """Count a lease as running on its backend, and begin its request there."""
        backend = self._backend(lease.candidate.backend)
        request = lease.request
        if request is not None:
            follow_request(backend, lease, request)
            if not request.is_in_pause:
                self._begin_turn(lease, request, backend)
            tokens_to_parse = request.prompt.tokens
            if backend.preparing == lease.ticket:
                # Its plan's steps go first. They have no prompt, but they too must keep the order.
                tokens_to_parse = 0
            _time_arrival(backend, lease, tokens_to_parse, lease.started)
        backend.start(lease)
        self.leases[lease.ticket] = lease

    def _begin_turn(self, lease: Lease, request: RoutingRequest, backend: BackendState) -> None:
        """Note the start of a client's request, for the gain, the shortlist and admission."""
        if direct := direct_of(backend.mirror):
            direct.begin(lease, MeasuredPace(backend, self.history, self.store))
        self._note_sent(request.prompt, backend.name)
        has_bounded_cache = backend.mirror.capacity.tokens < sys.maxsize
        if has_bounded_cache:
            self.sessions.begin(lease.ticket, request, backend.name)

    def _note_sent(self, prompt: Prompt, backend: str) -> None:
        """Tell the shortlist where a prompt went, if the fleet is large enough to need one."""
        if len(self.backends) > SMALL_FLEET:
            self._shortlist.note(prompt, backend)

    def _end_plan(self, lease: Lease, progress: Progress, now: float) -> None:
        """Take in what a lease's plan did, and let other requests start on its backend again."""
        backend = self.backends[lease.candidate.backend]
        if backend.preparing == lease.ticket:
            backend.preparing = None
        if lease.request and lease.ticket in self.leases:  # its request is sent only now
            _time_arrival(backend, lease, lease.request.prompt.tokens, now)
            slot_mirror(backend).task_started()
        plan = lease.candidate.plan
        is_first_report = lease.progress is None
        if is_first_report:
            self.history.store_work.note(backend.name, lease.started, now)
        if self.store and plan and is_first_report:
            self.store.plan_ended(backend, lease.ticket, plan, progress, now)
            pins.repin(self.store.catalogue, self.sessions.pins)
        lease.progress = progress

    def _end_lease(self, lease: Lease, usage: Usage, now: float) -> None:
        """Free the place of a lease that has left `leases`, and learn from its usage."""
        backend = self.backends[lease.candidate.backend]
        plan = lease.candidate.plan
        if plan and lease.progress is None:
            self._end_plan(lease, Progress.unknown(plan), now)
        backend.end(lease.ticket, usage, now)
        self.slot_users.lease_ended(lease, usage)
        request = lease.request
        if request is None:
            return
        backend.mirror.finish(lease.ticket, usage, now)
        if request.is_in_pause:
            self.history.observe_pause(request, usage, now)
        else:
            self._end_turn(lease, request, backend, usage, now)

    def _end_turn(
        self, lease: Lease, request: RoutingRequest, backend: BackendState, usage: Usage, now: float
    ) -> None:
        """Note the end of a client's request, for its session, the store and the history."""
        gain = NO_GAIN
        if direct := direct_of(backend.mirror):
            gain = direct.finish(lease, usage, now)

        was_served = bool(usage.reached)
        if backend.name in self.sessions.live:
            live = self.sessions.live[backend.name]
            if usage.finished:
                live.note_prefill(lease.ticket, usage.prefilled)
            may_return = was_served and not request.origin.side
            live.end(lease.ticket, may_return, now, took=now - lease.started)
        plan = lease.candidate.plan
        if was_served:
            self.sessions.advance(request, backend.name, now)
        elif plan and plan.restore:
            was_restored = lease.progress is not None and lease.progress.restored
            if not was_restored:  # although the mirror was told so when the plan began
                slot_mirror(backend).load(plan.restore.slot, None)

        if self.store:
            self.store.request_ended(lease, request, usage, now)
        if usage.first_token is not None:
            self.history.observe(request, lease.candidate, usage, state=backend, gain=gain, now=now)
            if self.sessions.pins:
                self._follow_pin(request.prompt.chain, now)

    def _follow_pin(self, chain: int, now: float) -> None:
        """Move a conversation's pin on to its latest chain, if its system prompt has changed."""
        pinned = self.sessions.pins
        if chain not in pinned and not self.history.conversations.chains_of(chain).isdisjoint(
            pinned
        ):
            self._update_pins(now)

    def _is_drained(self, backend: str) -> bool:
        """Tell whether an operator has drained or removed a backend."""
        membership = self.overrides.of("member").get(backend)
        was_removed = membership is not None and membership.value is None
        return was_removed or bool(self.overrides.value("drain", backend))

    def _end_leases_of(self, replica: int, now: float) -> None:
        """End a lost replica's leases, as if their requests had reached no engine."""
        orphans = [lease for lease in self.leases.values() if lease.replica == replica]
        for lease in orphans:
            self._end_lease(self.leases.pop(lease.ticket), Usage(), now)

    def _restore_mirror(self, state: changes.MirrorState) -> None:
        """Add part of another replica's mirror to ours, and take that replica's measured speeds."""
        backend = self._backend(state.backend)
        backend.mirror.restore(state.snapshot)
        if direct := direct_of(backend.mirror):
            direct.mirror.restore(state.snapshot)
        backend.prefill = copy(state.prefill)
        backend.outputs = copy(state.outputs)
        for stored in state.snapshot.entries:
            self._note_sent(stored.entry.prompt, state.backend)

    def _obey(self, override: Override, now: float) -> None:
        """Act on an override that pins or unpins a conversation, or that removes a backend."""
        if override.kind == "pin":
            self._update_pins(now)
        elif override.kind == "member" and override.value is None:
            name = override.subject
            self._note_new_identity(changes.BackendSeen(name, "removed"), now)
            del self.seen[name]
            del self.history.cleared[name]
            self.history.store_work.forget(name)

    def _update_pins(self, now: float) -> None:
        """Give the sessions and the store the pins that stand."""
        ends: dict[int, float] = {}  # by chain
        for pin in self.overrides.of("pin").values():
            if isinstance(pin.value, float):  # a withdrawn pin has None
                chains = self.history.conversations.chains_to_pin(int(pin.subject, 16))
                ends |= dict.fromkeys(chains, pin.value)
        self.sessions.pins = {chain: until for chain, until in ends.items() if until > now}
        if self.store:
            pins.repin(self.store.catalogue, self.sessions.pins)

    def _note_new_identity(self, seen: changes.BackendSeen, now: float) -> None:
        """Note that a backend now runs another process or model, or none, so its cache is gone."""
        self.seen[seen.backend] = seen
        if self.store:
            if seen.slotted:
                self.store.reset(seen.backend)
            elif seen.identity:  # it is up, and has no slots to save
                self.store.backends.pop(seen.backend, None)
        self._lose_cache(seen.backend, now)

    def _lose_cache(self, name: str, now: float) -> None:
        """Forget what a backend had cached, and note the time, which explains later misses."""
        self.history.cleared[name] = now
        if name in self.backends:
            self.backends[name].mirror.clear()
        if self.store and name in self.store.backends:
            self.store.reset(name)

    def _store_response(self, stored: changes.ResponseStored) -> None:
        """Remember a response's backend and tenant. An id stays with its first owner."""
        known = self.responses.get(stored.response_id)
        is_anothers = known is not None and known.owner != stored.owner
        if is_anothers or known == stored:
            return
        self.responses[stored.response_id] = stored
        self.responses.move_to_end(stored.response_id)
        self.responses_stored += 1
        if len(self.responses) > MAX_RESPONSES:
            self.responses.popitem(last=False)


def _time_arrival(backend: BackendState, lease: Lease, tokens: int, now: float) -> None:
    """Set how long to hold a lease's request, on an engine where it could take another's slot."""
    if lease.candidate.slot is not None and backend.n_slots != 1:
        lease.arrives, lease.hold = arrival(lease, tokens, backend.running.values(), now)
