"""The local copy of the fleet's state, from which decisions are made without I/O."""

import sys
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial

from milepost.core.backend_state import BackendState
from milepost.core.plan import Discard, Erase, Plan, Progress, Restore, Scrub
from milepost.core.prompt import Prompt
from milepost.core.protocols import NullMirror, Outlook, SlotMirror, Store, has_slots
from milepost.core.request import Candidate, Lease, RoutingRequest, Usage
from milepost.insight.gain import direct_of
from milepost.insight.history import History
from milepost.scheduler.arrival import arrival
from milepost.scheduler.choice import NullStore, Queue, Strategy, choose
from milepost.scheduler.fit import with_room_in_context
from milepost.scheduler.sessions import Sessions
from milepost.scheduler.shortlist import SMALL_FLEET, Shortlist
from milepost.state import changes
from milepost.state.overrides import Override, Overrides
from milepost.state.slot_users import SlotUsers
from milepost.store import pins
from milepost.store.changes import FilesFrozen
from milepost.store.jobs import Job, plan_job
from milepost.store.store import CheckpointStore
from milepost.store.view import StoreView

MOST_RESPONSES = 100_000


class Ledger:
    """Changes only through `apply`, so the same changes give the same ledger on another replica."""

    def __init__(self, max_sessions: int, store: CheckpointStore | None = None) -> None:
        self.store = store
        self._any_store: Store = store or NullStore()
        self.backends: dict[str, BackendState] = {}
        self.seen: dict[str, changes.BackendSeen] = {}
        self.leases: dict[int, Lease] = {}  # by ticket
        self.sessions = Sessions(max_sessions)
        self.responses = OrderedDict[str, changes.ResponseStored]()
        self.responses_stored = 0  # ever
        self.overrides = Overrides()
        self.history = History()
        self.slot_users = SlotUsers()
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
        """Rank the ways to serve a request on these backends, the winner first. Changes nothing."""
        backends: Sequence[BackendState] = [self.backends[name] for name in names]
        sessions, store = self.sessions, self._any_store
        if request and len(backends) > 1:
            backends = with_room_in_context(request, backends)
        if len(backends) > SMALL_FLEET and request:
            backends = self._shortlist.narrow(request, backends, queues, sessions)
        ranked = choose(
            request,
            backends,
            queues=queues,
            sessions=sessions,
            store=store,
            strategy=strategy,
            now=now,
            may_hold=bool(request and now - request.arrived < admission_wait),
        )
        ranked[0].choices = len(names)
        return ranked

    def job(self, backend: str, job: Job, now: float) -> Plan:
        """Plan what the store would do now on a backend, with no request to serve. Changes nothing."""
        view = self.store_view(backend, now)
        return plan_job(view, job) if view else Plan()

    def store_view(self, backend: str, now: float) -> StoreView | None:
        """Return a backend as the store's decisions see it, or None if it may use no files now."""
        if self.store is None or backend not in self.backends:
            return None
        return self.store.view(self.backends[backend], Outlook(now, partial(self.sessions.p_return, now=now)))

    def add_backend(self, state: BackendState) -> None:
        """Take a new mirror for a backend. Its requests in progress stay counted until they end."""
        if old := self.backends.get(state.name):
            state.running, state.busy_slots, state.preparing = old.running, old.busy_slots, old.preparing
        self.backends[state.name] = state

    def remove_backend(self, name: str) -> None:
        """Drop its mirror, unless a request there has yet to end."""
        if name in self.backends and not self.backends[name].running:
            del self.backends[name]
            self.sessions.live.pop(name, None)

    def empty(self) -> None:
        """Make way for a snapshot. Overrides and responses stay, since hearing them again does no harm."""
        for backend in self.backends.values():
            backend.clear()
        for collection in (self.seen, self.leases, self.sessions, self._shortlist):
            collection.clear()
        self.history = History()
        self.slot_users.doubt()
        if self.store:
            self.store.empty()

    def apply(self, change: changes.Change, now: float) -> int:  # noqa: C901 - one flat table
        """Apply a change, and return how many sessions it dropped."""
        match change:
            case changes.LeaseBegun(lease) if lease.ticket not in self.leases:
                if lease.request and (lease.evicts or lease.displaces):
                    self.history.displace(lease.request.id, lease)
                if lease.candidate.plan is not None:
                    self._begin_plan(lease, lease.candidate.plan)
                self._begin(lease)
            case changes.LeaseEnded(ticket, usage) if ticket in self.leases:
                self._finish(self.leases.pop(ticket), usage, now)
            case changes.PlanEnded(ticket, progress) if ticket in self.leases:
                self._plan_ended(self.leases[ticket], progress, now)
            case changes.LeaseResumed(lease) if lease.ticket not in self.leases:
                self._begin(lease)
            case changes.ReplicaLost(replica):
                for lease in [lease for lease in self.leases.values() if lease.replica == replica]:
                    self._finish(self.leases.pop(lease.ticket), Usage(), now)
            case changes.SessionHeld(key):
                self.sessions.leave(key)
            case changes.ResponseStored():
                self._store_response(change)
            case changes.BackendSeen() if self.seen.get(change.backend) != change:
                self._see(change, now)
            case changes.CacheLost(name):
                self._lose_cache(name, now)
            case Override() if self.overrides.add(change):
                self._obey(change, now)
            case changes.ChainForgotten(chain):
                self.sessions.forget_chain(chain)
                return pins.forget(self.store.catalogue, chain) if self.store else 0
            case changes.HistoryState(turns, records, tally, cleared):
                self.history.restore(turns, records, tally, cleared)
            case changes.MirrorState(name, snapshot, prefill, outputs):
                backend = self._backend(name)
                backend.mirror.restore(snapshot)
                if direct := direct_of(backend.mirror):
                    direct.mirror.restore(snapshot)
                backend.prefill, backend.outputs = copy(prefill), copy(outputs)
                for stored in snapshot.entries:
                    self._note_sent(stored.entry.prompt, name)
            case changes.SessionsState(sessions, labels):
                self.sessions.restore(sessions, labels)
            case FilesFrozen(quiet_until):
                self.slot_users.doubt(quiet_until)
                self._any_store.apply(change, self.backends, now)
            case _:
                return self._any_store.apply(change, self.backends, now)
        return 0

    def _note_sent(self, prompt: Prompt, backend: str) -> None:
        if len(self.backends) > SMALL_FLEET:
            self._shortlist.note(prompt, backend)

    def _backend(self, name: str) -> BackendState:
        if name not in self.backends:
            self.backends[name] = BackendState(name, NullMirror())
        return self.backends[name]

    def _slot_mirror(self, name: str) -> SlotMirror:
        mirror = self._backend(name).mirror
        return mirror if has_slots(mirror) else NullMirror()

    def _begin_plan(self, lease: Lease, plan: Plan) -> None:
        """Apply a plan's steps to the mirror as if they had worked, and keep other requests out until they have."""
        name = lease.candidate.backend
        self._backend(name).preparing = lease.ticket
        mirror = self._slot_mirror(name)
        for step in plan.steps:
            match step:
                case Scrub(slot):
                    mirror.scrub(slot)
                case Discard(slot=int(slot)) | Erase(slot):
                    mirror.load(slot, None)
                case Restore(slot, file):
                    mirror.load(slot, replace(file.entry, used=lease.started))
        if self.store:
            self.store.begin(lease, plan)

    def _begin(self, lease: Lease) -> None:
        backend, request, candidate = self._backend(lease.candidate.backend), lease.request, lease.candidate
        if request is not None:
            if request.primer and not (candidate.plan and candidate.plan.primes):
                request = replace(request, primer=0)
            if candidate.plan and candidate.plan.cuts:
                request = replace(request, cuts=candidate.plan.cuts)
            hint = candidate.hint
            if request.isolated and candidate.slot is not None:
                hint = candidate.slot
            backend.mirror.begin(lease.ticket, request, hint, lease.started)
            if not request.is_in_pause:
                self._begin_turn(lease, request, backend)
            # A step reaches the engine at once, with no prompt to parse. It too must come after the earlier requests.
            _time_arrival(
                backend, lease, 0 if backend.preparing == lease.ticket else request.prompt.tokens, lease.started
            )
        backend.start(lease)
        self.leases[lease.ticket] = lease

    def _begin_turn(self, lease: Lease, request: RoutingRequest, backend: BackendState) -> None:
        if direct := direct_of(backend.mirror):
            direct.begin(lease)
        self._note_sent(request.prompt, backend.name)
        if backend.mirror.capacity.tokens < sys.maxsize:
            self.sessions.begin(lease.ticket, request, backend.name)

    def _plan_ended(self, lease: Lease, progress: Progress, now: float) -> None:
        backend, plan = self.backends[lease.candidate.backend], lease.candidate.plan
        if backend.preparing == lease.ticket:
            backend.preparing = None
        if lease.request and lease.ticket in self.leases:  # its request leaves only now
            _time_arrival(backend, lease, lease.request.prompt.tokens, now)
            self._slot_mirror(backend.name).task_started()
        if self.store and plan and lease.progress is None:
            self.store.plan_ended(backend, lease.ticket, plan, progress, now)
            pins.repin(self.store.catalogue, self.sessions.pins)
        lease.progress = progress

    def _finish(self, lease: Lease, usage: Usage, now: float) -> None:
        backend, request, plan = self.backends[lease.candidate.backend], lease.request, lease.candidate.plan
        if plan and lease.progress is None:
            self._plan_ended(lease, Progress.unknown(plan), now)
        backend.end(lease.ticket, usage, now)
        self.slot_users.lease_ended(lease, usage)
        if request is None:
            return
        backend.mirror.finish(lease.ticket, usage, now)
        if request.is_in_pause:
            self.history.observe_pause(request, usage, state=backend, now=now)
            return
        direct = direct_of(backend.mirror)
        gain = direct.finish(lease, usage, now) if direct else 0
        if backend.name in self.sessions.live:
            self.sessions.live[backend.name].end(lease.ticket, bool(usage.reached) and not request.side, now)
        if usage.reached:
            self.sessions.advance(request, backend.name, now)
        elif plan and plan.restore and not (lease.progress and lease.progress.restored):
            self._slot_mirror(backend.name).load(plan.restore.slot, None)
        if self.store:
            self.store.request_ended(lease, request, usage, now)
        if usage.first_token is not None:
            self.history.observe(request, lease.candidate, usage, state=backend, gain=gain, now=now)

    def _obey(self, override: Override, now: float) -> None:
        if override.kind == "pin":
            given = self.overrides.of("pin").values()
            ends = {int(each.subject, 16): each.value for each in given if isinstance(each.value, float)}
            self.sessions.pins = {chain: until for chain, until in ends.items() if until > now}
            if self.store:
                pins.repin(self.store.catalogue, self.sessions.pins)
        elif override.kind == "member" and override.value is None:
            self._see(changes.BackendSeen(override.subject, "removed"), now)
            del self.seen[override.subject], self.history.cleared[override.subject]

    def _see(self, seen: changes.BackendSeen, now: float) -> None:
        self.seen[seen.backend] = seen
        if self.store and seen.slotted:
            self.store.reset(seen.backend)
        elif self.store and seen.identity:
            self.store.backends.pop(seen.backend, None)
        self._lose_cache(seen.backend, now)

    def _lose_cache(self, name: str, now: float) -> None:
        self.history.cleared[name] = now
        if name in self.backends:
            self.backends[name].mirror.clear()
        if self.store and name in self.store.backends:
            self.store.reset(name)

    def _store_response(self, stored: changes.ResponseStored) -> None:
        """Remember a response's backend and tenant. An id stays with its first owner."""
        known = self.responses.get(stored.response_id)
        if known and (known == stored or known.tenant != stored.tenant):
            return
        self.responses[stored.response_id] = stored
        self.responses.move_to_end(stored.response_id)
        self.responses_stored += 1
        if len(self.responses) > MOST_RESPONSES:
            self.responses.popitem(last=False)


def _time_arrival(backend: BackendState, lease: Lease, tokens: int, now: float) -> None:
    if lease.candidate.slot is not None and backend.n_slots != 1:
        lease.arrives, lease.hold = arrival(lease, tokens, backend.running.values(), now)
