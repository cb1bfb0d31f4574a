"""The store's state, and how each event changes it."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace

from milepost.core.backend_state import BackendState
from milepost.core.plan import Inspect, Plan, Probe, Progress, Scrub
from milepost.core.protocols import Outlook, has_slots
from milepost.core.request import Candidate, Lease, RoutingRequest, Usage
from milepost.core.slot_files import CompatGroup, SlotFile, Tombstone, Weights
from milepost.store.backend import SHORTEST_SLEEP, StoreBackend
from milepost.store.catalogue import Catalogue
from milepost.store.changes import (
    CatalogueContents,
    FilesFrozen,
    FilesJudged,
    FilesProbed,
    PressureReported,
    StoreState,
)
from milepost.store.limits import Spent, StoreLimits, WriteLimit
from milepost.store.planner import plan_request
from milepost.store.pricing import priced_candidates
from milepost.store.recognition import best_gain
from milepost.store.view import SHORTEST_GAIN, StoreView

FAILED_SAVES = 3  # in a row, before the store gives up on a backend for a while
PROBE_START_SECONDS = 1.0  # in which a probe finds a slot, unless a running request's own is unknown
MOST_NOTICES = 64
MAX_SUSPECTS = 64
INTRUDER = "a slot did not hold what Milepost left there, and was not saved; is another client using the engine?"


@dataclass(slots=True)
class CheckpointStore:
    """The `Store` of `--steer store`."""

    limits: StoreLimits
    catalogue: Catalogue = field(default_factory=Catalogue)
    backends: dict[str, StoreBackend] = field(default_factory=dict)
    paused: bool = False  # by this replica's own reading of the host's memory
    in_ram: bool = False  # the mounted folder is, by this replica's own reading
    has_tiers: bool = False  # in the mounted folder
    kept_whole: set[str] = field(default_factory=set)  # groups whose files this replica has found that it cannot split
    replicas: int = 1
    adrift: bool = False  # this replica cannot hear the others
    quiet_until: float = 0.0
    notices: deque[tuple[str, str]] = field(default_factory=lambda: deque(maxlen=MOST_NOTICES))  # backend, warning
    suspects: deque[tuple[str, int]] = field(default_factory=lambda: deque(maxlen=MAX_SUSPECTS))  # names and sizes

    @property
    def other_folders(self) -> set[str]:
        """Give the groups whose files are not in the mounted folder."""
        found = (backend.capabilities for backend in self.backends.values())
        return {each.group for each in found if each.group and each.other_folder}

    def view(self, state: BackendState, outlook: Outlook) -> StoreView | None:
        """Give the view of a backend, or None if it may use no files now, as while other replicas go unheard."""
        backend, mirror, now = self.backends.get(state.name), state.mirror, outlook.now
        if backend is None or self.adrift or now < self.quiet_until or not has_slots(mirror):
            return None
        if (group := self.catalogue.groups.get(backend.group(now) or "")) is None:
            return None
        return StoreView(self, backend, group, mirror, state, outlook)

    def candidates(self, backend: BackendState, request: RoutingRequest, outlook: Outlook) -> list[Candidate]:
        view = self.view(backend, outlook)
        found = priced_candidates(view, request) if view else backend.mirror.match(request)
        if self.is_pending(backend.name) and self._needs_group_first(backend):
            return [Candidate(waits_for="probe")]
        if prospects := self._prospects(backend.name, outlook.now):
            gain, probe_tokens = best_gain(self.catalogue, prospects, request.prompt)
            without_waiting = max((candidate.reuse * (1 - candidate.risk) for candidate in found), default=0)
            speed = outlook.prefill_speed(backend)
            held_up = _seconds_beside_unnamed(backend, request, outlook.now)
            is_overdue = held_up > PROBE_START_SECONDS + speed.seconds(0, gain)
            if gain > without_waiting + SHORTEST_GAIN and not is_overdue:
                return [Candidate(gain + probe_tokens, file_seconds=speed.seconds(0, probe_tokens), waits_for="probe")]
        return found

    def plan(self, backend: BackendState, request: RoutingRequest, winner: Candidate, outlook: Outlook) -> Plan | None:
        if (view := self.view(backend, outlook)) is None:
            return None if winner.scrub is None else Plan((Scrub(winner.scrub),))
        plan = plan_request(view, request, winner)
        # The adapters in force can change at any time, so even an empty plan is run to check them.
        return plan if plan.step_names or plan.drops or view.capabilities.adapters else None

    def apply(self, change: object, backends: Mapping[str, BackendState], now: float) -> int:
        match change:
            case FilesProbed(name):
                self._probed(change)
                self._calibrate(backends.get(name))
            case FilesJudged(synced, lost):
                self.catalogue.note_synced(synced)
                self.catalogue.drop(lost)
            case PressureReported(pressure, None):
                return self.catalogue.relieve(pressure, now)
            case PressureReported(pressure, str(name)) if name in self.backends:
                group_id = self.backends[name].capabilities.group
                return self.catalogue.relieve(pressure, now, group_id) if group_id else 0
            case FilesFrozen(quiet_until):
                self.quiet_until = max(self.quiet_until, quiet_until)
            case CatalogueContents():
                self.catalogue.take_in(change)
            case StoreState():
                self.catalogue.take_in(change.contents)
                self.catalogue.plans |= change.plans
                self.catalogue.spent |= change.spent
                self.backends |= deepcopy(change.backends)
                self.quiet_until = change.quiet_until
        return 0

    def snapshot(self) -> StoreState:
        catalogue = self.catalogue
        plans, spent = dict(catalogue.plans), dict(catalogue.spent)
        return StoreState(catalogue.contents(), plans, deepcopy(self.backends), self.quiet_until, spent)

    def splits(self, name: str) -> bool:
        """Tell whether this replica keeps a backend's files as pieces."""
        if name not in self.backends:
            return False
        if self.limits.owns_memory:
            return True
        found = self.backends[name].capabilities
        can_be_cut = found.resumes in ("anywhere", "checkpoints")
        return self.has_tiers and can_be_cut and not found.other_folder and found.group not in self.kept_whole

    def is_pending(self, name: str) -> bool:
        """Tell whether a backend has started or changed, and its group is yet to be found. Not while Redis is away."""
        return name in self.backends and self.backends[name].pending and not self.adrift

    def has_unsaved(self, state: BackendState) -> bool:
        """Tell whether an idle slot holds a conversation that no file would bring back."""
        known = self.backends.get(state.name)
        if known is None or not has_slots(state.mirror):
            return False
        group = known.capabilities.group or ""
        held = [entry for _, entry in state.mirror.idle() if entry]
        return any(self.catalogue.unsaved(group, entry) > SHORTEST_GAIN for entry in held)

    def allowance(self, backend: StoreBackend, now: float) -> tuple[float, float]:
        """Give the bytes that a backend may still write, and how many times over a save must repay its cost."""
        limit, spent = self._write_limit(backend)
        if limit is None:
            return math.inf, 1.0
        left = limit.left(spent, now) - 2 * sum(file.size for file in self.catalogue.being_written)
        return left, limit.scarcity(left)

    def reset(self, name: str) -> None:
        """Note that a backend is new, or has lost its cache."""
        self.backends.setdefault(name, StoreBackend()).pending = True

    def empty(self) -> None:
        self.catalogue = Catalogue(revision=self.catalogue.revision + 1)
        self.backends.clear()

    def _needs_group_first(self, state: BackendState) -> bool:
        """Tell whether a request must wait the moment that it takes to find a group, for which nothing is computed.

        It could overwrite a conversation that cannot be saved until then. And where there are adapters, a slot that is
        filled before their scales have been read could be saved under the wrong ones.
        """
        has_adapters = bool(self.backends[state.name].capabilities.adapters)
        return has_adapters or self.has_unsaved(state)

    def _prospects(self, name: str, now: float) -> Sequence[tuple[str, int]]:
        """List the groups whose files a backend may be able to use once it has been probed further."""
        backend = self.backends.get(name)
        if backend is None or self.adrift or now < backend.off_until:
            return ()
        if backend.pending:
            return [(group, 0) for group in self.catalogue.groups]
        return backend.capabilities.prospects

    def _probed(self, probed: FilesProbed) -> None:
        name, capabilities, group = probed.backend, probed.capabilities, probed.group
        backend = self.backends.get(name, StoreBackend())
        if backend.capabilities.group not in (capabilities.group, probed.absorbs):
            backend = StoreBackend(spent=backend.spent)
        if backend.capabilities.instance != capabilities.instance:
            backend.longest_pause = SHORTEST_SLEEP
        backend.capabilities = capabilities
        backend.pending = False
        backend.restores_work |= capabilities.erases and capabilities.resumes is not None  # a probe restored a file
        self.backends[name] = backend
        if group:
            known = self.catalogue.groups.get(group.id, group)
            self.catalogue.groups[group.id] = replace(group, members=tuple(dict.fromkeys([*known.members, name])))
            if group.marker_bytes:  # it may have been retired, and measured again
                self.catalogue.tombstones.pop(group.marker, None)
            if group.resumes and known.resumes is None:
                self.catalogue.hand_over(group.id, group)
            if absorbed := self.catalogue.groups.get(probed.absorbs or ""):
                self._absorb(absorbed, self.catalogue.groups[group.id])
        self.catalogue.revision += 1
        self._retire_groups()

    def _absorb(self, old: CompatGroup, new: CompatGroup) -> None:
        """Move a group's files and engines to one that is the same. Nothing is then left to recognise the old by."""
        groups = self.catalogue.groups
        self.catalogue.hand_over(old.id, new)
        groups[new.id] = replace(new, members=tuple(dict.fromkeys([*new.members, *old.members])))
        marker_bytes = old.marker_bytes or new.marker_bytes  # a probe may have begun to write it
        groups[old.id] = replace(old, weights=Weights(old.weights.shape), fingerprints=(), marker_bytes=marker_bytes)
        for backend in self.backends.values():
            if backend.capabilities.group == old.id:
                backend.capabilities = replace(backend.capabilities, group=new.id, resumes=new.resumes)

    def begin(self, lease: Lease, plan: Plan) -> None:
        """Reserve what a plan needs."""
        if plan.restore and (file := self.catalogue.files.get(plan.restore.file.name)):
            self.catalogue.touch(file, file.entry.last_message_hash, lease.started)
        self.catalogue.reserve(lease.ticket, plan)
        self.backends.setdefault(lease.candidate.backend, StoreBackend())

    def plan_ended(self, state: BackendState, ticket: int, plan: Plan, progress: Progress, now: float) -> None:
        self.catalogue.settle(ticket, progress)
        if (backend := self.backends.get(state.name)) is None:
            return
        if progress.begun:
            self._note_saves(state.name, plan, progress, now)
        if plan.restore and progress.restored and plan.restore.until is None:
            backend.measure_restore(plan.restore.file.size, progress.restore_seconds)
        elif plan.restore and progress.restored is False:
            self.catalogue.drop([plan.restore.file.name])
        for step in plan.steps if progress.complete else ():
            if isinstance(step, Inspect):
                backend.longest_pause = max(backend.longest_pause, step.pause)
        for step in plan.steps:
            if isinstance(step, Probe) and has_slots(state.mirror):
                state.mirror.scrub(step.slot)  # for what a task does to the other slots
                state.mirror.load(step.slot, None)
        if progress.intruded:
            self.notices.append((state.name, INTRUDER))
        self._calibrate(state)

    def request_ended(self, lease: Lease, request: RoutingRequest, usage: Usage, now: float) -> None:
        """Check that a restore was of use, and keep a session's last file its own while turns go by unsaved."""
        name, expected, cached = lease.candidate.backend, lease.candidate.reuse, usage.reported_cached
        if backend := self.backends.get(name):
            backend.age(now)
        plan, restored = lease.candidate.plan, lease.progress is not None and lease.progress.restored
        if restored and plan and plan.restore and not usage.reached:
            self._suspect(plan.restore.file, output_began=usage.output > 0)
        if backend and restored and cached is not None:
            if cached >= expected // 2:
                backend.restores_work = True
            elif not backend.restores_work and expected > 2 * request.tolerance:
                self._back_off(name, "its restores succeed but the prompt is read again all the same", now)
        for group in self.catalogue.groups if usage.reached else ():
            for file in self.catalogue.chain(group, request.prompt)[-1:]:
                if file.entry.last_message_hash in request.message_hashes[:-1]:
                    self.catalogue.touch(file, request.last_message_hash, now)

    def _suspect(self, file: SlotFile, output_began: bool) -> None:
        """Drop a file whose request broke off, since it may be what killed the engine.

        A state from which output was computed gets a second chance. If the engine lives, nothing is lost: the slot
        still holds the conversation, and is saved again.
        """
        if output_began and (file.name, file.size) not in self.suspects:
            self.suspects.append((file.name, file.size))
        else:
            self.catalogue.drop([file.name])

    def _write_limit(self, backend: StoreBackend) -> tuple[WriteLimit | None, Spent]:
        if self.limits.writes is not None:
            return WriteLimit.hourly(self.limits.writes), backend.spent
        group = self.catalogue.groups.get(backend.capabilities.group or "")
        if group is None or (self.in_ram and not backend.capabilities.other_folder):
            return None, Spent()
        return WriteLimit.daily(), self.catalogue.spent.get(group.disk, Spent())

    def _note_saves(self, name: str, plan: Plan, progress: Progress, now: float) -> None:
        backend, total = self.backends[name], 0
        for save in plan.saves:
            written, thinned = progress.written.get(save.file.name), progress.thinned.get(save.file.name)
            if written:
                backend.measure_save(written.size, written.seconds + (thinned.seconds if thinned else 0.0), now)
                total += thinned.written if thinned else 0
                if not self.limits.owns_memory:
                    total += written.size
            elif save.file.name in progress.begun and not self.limits.owns_memory:
                total += save.file.size
        limit, spent = self._write_limit(backend)
        if limit and self.limits.writes is not None:
            backend.spent = limit.spend(spent, total, now)
        elif limit and (group := self.catalogue.groups.get(backend.capabilities.group or "")):
            self.catalogue.spent[group.disk] = limit.spend(spent, total, now)
        if progress.written:
            backend.failed_saves = 0
        elif progress.complete and not progress.intruded:
            backend.failed_saves += 1
        if backend.failed_saves >= FAILED_SAVES:
            self._back_off(name, "its saves keep failing; is the folder full or read-only?", now)

    def _back_off(self, name: str, reason: str, now: float) -> None:
        self.backends[name].back_off(reason, now)
        self.notices.append((name, f"saving and restoring are switched off: {reason}"))

    def _calibrate(self, state: BackendState | None) -> None:
        if state is None or not has_slots(mirror := state.mirror):
            return
        capabilities = self.backends[state.name].capabilities
        if capabilities.resumes and (group := self.catalogue.groups.get(capabilities.group or "")):
            sizes = group.sizes
            mirror.calibrate(capabilities.resumes == "anywhere", sizes.full_attention_per_token, sizes.checkpoint)

    def _retire_groups(self) -> None:
        """Forget the groups that no engine uses. Each stays while it has files, in case its model comes back."""
        catalogue = self.catalogue
        wanted = {backend.capabilities.group for backend in self.backends.values()}
        wanted |= {file.group for file in catalogue.files.values()} | {plan.group for plan in catalogue.plans.values()}
        for group in [group for group in catalogue.groups.values() if group.id not in wanted]:
            if group.marker_bytes:
                catalogue.tombstones[group.marker] = Tombstone(group.marker, group.id, group.marker_bytes)
                catalogue.groups[group.id] = replace(group, marker_bytes=0, resumes=None)
            elif all(each.blank for each in catalogue.tombstones.values() if each.group == group.id):
                left = catalogue.tombstones.items()
                catalogue.tombstones = {name: each for name, each in left if each.group != group.id}
                del catalogue.groups[group.id]


def _seconds_beside_unnamed(backend: BackendState, request: RoutingRequest, now: float) -> float:
    """Return how long a request has waited while one runs that named no slot, which may hold up a probe to its end."""
    started = min((lease.started for lease in backend.unnamed_leases()), default=now)
    return now - max(started, request.arrived)
