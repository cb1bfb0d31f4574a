"""The store's state, and how each event changes it.

The scheduler asks `candidates` and `plan`, which change nothing. The ledger then reports what
happens to a request, in this order: `begin`, `plan_ended`, `request_ended`. Everything else that
concerns files comes through `apply`.
"""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import NamedTuple

from milepost.core.backend_state import BackendState
from milepost.core.plan import Inspect, Plan, Probe, Progress, Scrub
from milepost.core.protocols import PricingContext, has_slots
from milepost.core.request import Candidate, Lease, RoutingRequest, Usage
from milepost.core.slot_files import SlotFile
from milepost.store.backend import MIN_SLEEP_SECONDS, StoreBackend
from milepost.store.catalogue import Catalogue
from milepost.store.changes import (
    CatalogueContents,
    FilesFrozen,
    FilesJudged,
    FilesProbed,
    PressureReported,
    StoreState,
)
from milepost.store.groups import merge_groups, record_group, retire_groups
from milepost.store.limits import Spent, StoreLimits, WriteLimit
from milepost.store.planner import plan_request
from milepost.store.pricing import priced_candidates, probe_candidate
from milepost.store.view import NEGLIGIBLE_TOKENS, StoreView

MAX_FAILED_SAVES = 3  # in a row, before the store gives up on a backend for a while
MAX_NOTICES = 64
MAX_SUSPECTS = 64
WRITES_PER_BYTE = 2  # of a save in progress: the file, and then its pieces or its thinning

FOREIGN_CLIENT = (
    "a slot did not hold what Milepost left there, and was not saved; "
    "is another client using the engine?"
)
SAVES_FAIL = "its saves keep failing; is the folder full or read-only?"
RESTORES_ARE_USELESS = "its restores succeed but the prompt is read again all the same"


class Allowance(NamedTuple):
    """What the write limit leaves to one backend."""

    bytes_left: float
    scarcity: float  # how many times over a save must repay its cost


@dataclass(slots=True)
class CheckpointStore:
    """The `Store` of `--steer store`: the catalogue, and what is known of each backend."""

    limits: StoreLimits
    catalogue: Catalogue = field(default_factory=Catalogue)
    backends: dict[str, StoreBackend] = field(default_factory=dict)
    # The RAM for the next save is still being made ready, so one that started now would be slow.
    is_reserving: bool = False
    paused: bool = False  # saves are paused, by this replica's own reading of the host's memory
    in_ram: bool = False  # the mounted folder is in RAM, by this replica's own reading
    has_tiers: bool = False  # the mounted folder has a disk tier, so files can be split
    # The groups whose files this replica has found that it cannot split.
    kept_whole: set[str] = field(default_factory=set)
    replicas: int = 1
    disconnected: bool = False  # this replica cannot hear the others
    quiet_until: float = 0.0  # no file is touched before this time; see `FilesFrozen`
    # The warnings that are yet to be logged, each after its backend's name.
    notices: deque[tuple[str, str]] = field(default_factory=lambda: deque(maxlen=MAX_NOTICES))
    # The name and size of each file that has had its second chance; see `_suspect`.
    suspects: deque[tuple[str, int]] = field(default_factory=lambda: deque(maxlen=MAX_SUSPECTS))

    # Decisions

    def view(self, state: BackendState, pricing: PricingContext) -> StoreView | None:
        """Return the view of a backend, or None if it may use no files now."""
        backend = self.backends.get(state.name)
        mirror = state.mirror
        if backend is None or not has_slots(mirror):
            return None
        if self.disconnected or pricing.now < self.quiet_until:  # others may be using the files
            return None
        group = self.catalogue.groups.get(backend.group(pricing.now) or "")
        if group is None:
            return None
        return StoreView(self, backend, group, mirror, state, pricing)

    def candidates(
        self, backend: BackendState, request: RoutingRequest, pricing: PricingContext
    ) -> list[Candidate]:
        """List a backend's candidates with their saves and restores, or a wait for its probe."""
        if view := self.view(backend, pricing):
            found = priced_candidates(view, request)
        else:
            found = backend.mirror.match(request)
        if self.is_pending(backend.name) and self._needs_group_first(backend):
            return [Candidate(waits_for="probe")]
        if prospects := self._prospects(backend.name, pricing.now):
            waiting = probe_candidate(self.catalogue, prospects, backend, request, pricing, found)
            if waiting is not None:
                return [waiting]
        return found

    def plan(
        self,
        backend: BackendState,
        request: RoutingRequest,
        winner: Candidate,
        pricing: PricingContext,
    ) -> Plan | None:
        """Return the steps that must come before a request, or None if there are none."""
        view = self.view(backend, pricing)
        if view is None:
            if winner.clearing.scrub is None:
                return None
            return Plan((Scrub(winner.clearing.scrub),))
        plan = plan_request(view, request, winner)
        # The adapters in force can change at any time, so even an empty plan is run to check them.
        if plan.step_names or plan.drops or view.capabilities.adapters:
            return plan
        return None

    def _needs_group_first(self, state: BackendState) -> bool:
        """Tell whether a request must wait until its backend's group has been found.

        That takes a moment, since the engine computes nothing for it. The request could overwrite
        a conversation that cannot be saved until then. And where there are adapters, a slot that
        is filled before their scales have been read could be saved under the wrong ones.
        """
        has_adapters = bool(self.backends[state.name].capabilities.adapters)
        return has_adapters or self.has_unsaved(state)

    def _prospects(self, name: str, now: float) -> Sequence[tuple[str, int]]:
        """List the groups that a backend may join, each with the tokens of probes until then."""
        backend = self.backends.get(name)
        if backend is None or self.disconnected or now < backend.off_until:
            return ()
        if backend.pending:
            return [(group, 0) for group in self.catalogue.groups]
        return backend.capabilities.prospects

    # Questions

    @property
    def other_folders(self) -> set[str]:
        """Return the groups whose files are not in the mounted folder."""
        probed = (backend.capabilities for backend in self.backends.values())
        return {found.group for found in probed if found.group and found.other_folder}

    def splits(self, name: str) -> bool:
        """Tell whether this replica keeps a backend's files as pieces."""
        if name not in self.backends:
            return False
        if self.limits.owns_memory:
            return True
        capabilities = self.backends[name].capabilities
        if not self.has_tiers or capabilities.other_folder:
            return False
        can_be_cut = capabilities.resumes in ("anywhere", "checkpoints")
        return can_be_cut and capabilities.group not in self.kept_whole

    def is_pending(self, name: str) -> bool:
        """Tell whether a backend has started or changed, and its group is being found.

        No group is found while Redis is away, so no backend counts as pending then.
        """
        if self.disconnected or name not in self.backends:
            return False
        return self.backends[name].pending

    def has_unsaved(self, state: BackendState) -> bool:
        """Tell whether an idle slot holds a conversation that no file would bring back."""
        backend = self.backends.get(state.name)
        if backend is None or not has_slots(state.mirror):
            return False
        group = backend.capabilities.group or ""
        held = [entry for _, entry in state.mirror.idle() if entry]
        return any(self.catalogue.unsaved(group, entry) > NEGLIGIBLE_TOKENS for entry in held)

    def allowance(self, backend: StoreBackend, now: float) -> Allowance:
        """Return what a backend may still write, once the saves in progress have ended."""
        limit, spent = self._write_limit(backend)
        if limit is None:
            return Allowance(math.inf, 1.0)
        in_progress = sum(file.size for file in self.catalogue.being_written)
        bytes_left = limit.left(spent, now) - WRITES_PER_BYTE * in_progress
        return Allowance(bytes_left, limit.scarcity(bytes_left))

    def _write_limit(self, backend: StoreBackend) -> tuple[WriteLimit | None, Spent]:
        """Return the write limit that holds for a backend, and what has been spent against it."""
        if self.limits.writes is not None:
            return WriteLimit.hourly(self.limits.writes), backend.spent
        group = self.catalogue.groups.get(backend.capabilities.group or "")
        saves_to_ram = self.in_ram and not backend.capabilities.other_folder
        if group is None or saves_to_ram:
            return None, Spent()
        return WriteLimit.daily(), self.catalogue.spent.get(group.disk, Spent())

    def snapshot(self) -> StoreState:
        """Return a copy of all that replicas share, which `apply` takes back in."""
        catalogue = self.catalogue
        return StoreState(
            contents=catalogue.contents(),
            plans=dict(catalogue.plans),
            backends=deepcopy(self.backends),
            quiet_until=self.quiet_until,
            spent=dict(catalogue.spent),
        )

    # Changes to backends and files

    def apply(self, change: object, backends: Mapping[str, BackendState], now: float) -> int:
        """Take in a change that concerns only files, and return how many sessions it dropped."""
        match change:
            case FilesProbed(name):
                self._record_probe(change)
                self._calibrate(backends.get(name))
            case FilesJudged(synced, lost):
                self.catalogue.note_synced(synced)
                self.catalogue.drop(lost)
            case PressureReported(pressure, None):
                return self.catalogue.relieve(pressure, now)
            case PressureReported(pressure, str(name)) if name in self.backends:
                if group_id := self.backends[name].capabilities.group:
                    return self.catalogue.relieve(pressure, now, group_id)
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

    def reset(self, name: str) -> None:
        """Note that a backend is new, or has lost its cache, so its group must be found again."""
        self.backends.setdefault(name, StoreBackend()).pending = True

    def empty(self) -> None:
        """Forget every file and backend. The files themselves are left as they are."""
        self.catalogue = Catalogue(revision=self.catalogue.revision + 1)
        self.backends.clear()

    def _record_probe(self, probed: FilesProbed) -> None:
        """Record what a probe has found of a backend and its group."""
        catalogue = self.catalogue
        capabilities = probed.capabilities
        backend = self.backends.get(probed.backend, StoreBackend())
        keeps_its_files = backend.capabilities.group in (capabilities.group, probed.absorbs)
        if not keeps_its_files:
            backend = StoreBackend(spent=backend.spent)
        if backend.capabilities.instance != capabilities.instance:
            backend.longest_pause = MIN_SLEEP_SECONDS
        backend.capabilities = capabilities
        backend.pending = False
        if capabilities.erases and capabilities.resumes is not None:  # a probe restored a file
            backend.restores_work = True
        self.backends[probed.backend] = backend

        if probed.group:
            record_group(catalogue, probed.group, probed.backend)
            if absorbed := catalogue.groups.get(probed.absorbs or ""):
                kept = catalogue.groups[probed.group.id]
                merge_groups(catalogue, self.backends.values(), absorbed, kept)
        for known in self.backends.values():  # a merge may have shown another's model too
            group = catalogue.groups.get(known.capabilities.group or "")
            known.capabilities = known.capabilities.checked_against(group)
        catalogue.revision += 1
        retire_groups(catalogue, self.backends.values())

    def _calibrate(self, state: BackendState | None) -> None:
        """Tell a backend's mirror what the files have shown of its model."""
        if state is None:
            return
        mirror = state.mirror
        if not has_slots(mirror):
            return
        capabilities = self.backends[state.name].capabilities
        group = self.catalogue.groups.get(capabilities.group or "")
        if capabilities.resumes and group:
            can_rewind = capabilities.resumes == "anywhere"
            sizes = group.sizes
            mirror.calibrate(can_rewind, sizes.full_attention_per_token, sizes.checkpoint)

    # The life of a request

    def begin(self, lease: Lease, plan: Plan) -> None:
        """Reserve what a plan needs, and mark the file that it restores as just used."""
        if plan.restore:
            file = self.catalogue.files.get(plan.restore.file.name)
            if file is not None:
                self.catalogue.touch(file, file.entry.last_message_hash, lease.started)
        self.catalogue.reserve(lease.ticket, plan)
        self.backends.setdefault(lease.candidate.backend, StoreBackend())

    def plan_ended(
        self, state: BackendState, ticket: int, plan: Plan, progress: Progress, now: float
    ) -> None:
        """Record what a plan did to the files, and learn from how its steps went."""
        self.catalogue.settle(ticket, progress)
        backend = self.backends.get(state.name)
        if backend is None:
            return
        if progress.begun:
            self._note_saves(state.name, plan, progress, now)
        self._note_restore(backend, plan, progress)
        for step in plan.steps:
            if isinstance(step, Inspect) and progress.complete:  # the slots outlasted the pause
                backend.longest_pause = max(backend.longest_pause, step.pause)
            elif isinstance(step, Probe) and has_slots(state.mirror):
                state.mirror.scrub(step.slot)  # for what a task does to the other slots
                state.mirror.load(step.slot, None)
        if progress.foreign_client_seen:
            self.notices.append((state.name, FOREIGN_CLIENT))
        self._calibrate(state)

    def request_ended(
        self, lease: Lease, request: RoutingRequest, usage: Usage, now: float
    ) -> None:
        """Check that a request's restore was of use, and note that its conversation has gone on."""
        backend = self.backends.get(lease.candidate.backend)
        if backend:
            backend.age(now)
        if lease.progress is not None and lease.progress.restored:
            plan = lease.candidate.plan
            if plan and plan.restore and not usage.reached:
                self._suspect(plan.restore.file, output_began=usage.output > 0)
            if backend and usage.reported_cached is not None:
                self._check_reuse(lease.candidate, request, usage.reported_cached, now)
        if usage.reached:
            self._follow_conversation(request, now)

    def _note_saves(self, name: str, plan: Plan, progress: Progress, now: float) -> None:
        """Time a plan's saves, count their bytes, and back off if saves keep failing."""
        backend = self.backends[name]
        for save in plan.saves:
            if written := progress.written.get(save.file.name):
                seconds = written.seconds
                if thinned := progress.thinned.get(save.file.name):
                    seconds += thinned.seconds
                backend.measure_save(written.size, seconds, now)
        self._spend(backend, _bytes_to_disk(plan, progress, self.limits), now)
        if progress.written:
            backend.failed_saves = 0
        elif progress.complete and not progress.foreign_client_seen:
            backend.failed_saves += 1
        if backend.failed_saves >= MAX_FAILED_SAVES:
            self._back_off(name, SAVES_FAIL, now)

    def _spend(self, backend: StoreBackend, size: int, now: float) -> None:
        """Count bytes against a backend's own write limit, or else against its disk's."""
        limit, spent = self._write_limit(backend)
        if limit is None:
            return
        if self.limits.writes is not None:
            backend.spent = limit.spend(spent, size, now)
        elif group := self.catalogue.groups.get(backend.capabilities.group or ""):
            self.catalogue.spent[group.disk] = limit.spend(spent, size, now)

    def _note_restore(self, backend: StoreBackend, plan: Plan, progress: Progress) -> None:
        """Time the restore of a whole file, or drop a file whose restore failed."""
        restore = plan.restore
        if restore is None:
            return
        if progress.restored and restore.until is None:
            backend.measure_restore(restore.file.size, progress.restore_seconds)
        elif progress.restored is False:
            self.catalogue.drop([restore.file.name])

    def _suspect(self, file: SlotFile, output_began: bool) -> None:
        """Drop a file whose request broke off, since it may be what killed the engine.

        A state from which output was computed gets a second chance. If the engine lives, nothing
        is lost: the slot still holds the conversation, and is saved again.
        """
        if output_began and (file.name, file.size) not in self.suspects:
            self.suspects.append((file.name, file.size))
        else:
            self.catalogue.drop([file.name])

    def _check_reuse(
        self, candidate: Candidate, request: RoutingRequest, cached: int, now: float
    ) -> None:
        """Back off from a backend where this restore spared little, and none has ever worked."""
        backend = self.backends[candidate.backend]
        if cached >= candidate.reuse // 2:
            backend.restores_work = True
        elif not backend.restores_work and candidate.reuse > 2 * request.tolerance:
            self._back_off(candidate.backend, RESTORES_ARE_USELESS, now)

    def _follow_conversation(self, request: RoutingRequest, now: float) -> None:
        """Keep a conversation's last file tied to it, while its turns go by unsaved."""
        for group in self.catalogue.groups:
            chain = self.catalogue.chain(group, request.prompt)
            if chain and chain[-1].entry.last_message_hash in request.message_hashes[:-1]:
                self.catalogue.touch(chain[-1], request.last_message_hash, now)

    def _back_off(self, name: str, reason: str, now: float) -> None:
        self.backends[name].back_off(reason, now)
        self.notices.append((name, f"saving and restoring are switched off: {reason}"))


def _bytes_to_disk(plan: Plan, progress: Progress, limits: StoreLimits) -> int:
    """Count the bytes that a plan's saves wrote to disk. A failed save counts in full."""
    engine_writes_to_disk = not limits.owns_memory
    total = 0
    for save in plan.saves:
        name = save.file.name
        if name in progress.written:
            if name in progress.thinned:
                total += progress.thinned[name].written
            if engine_writes_to_disk:
                total += progress.written[name].size
        elif name in progress.begun and engine_writes_to_disk:
            total += save.file.size
    return total
