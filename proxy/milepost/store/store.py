"""The store's state, and how each event changes it."""

import math
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from milepost.cache.mirror import Ask, Offer
from milepost.core.compat import Capabilities, CompatGroup
from milepost.core.slot_mirror import SlotMirror
from milepost.store.backend import SHORTEST_SLEEP, StoreBackend
from milepost.store.catalogue import Catalogue
from milepost.store.files import Tombstone
from milepost.store.plan import Inspect, Plan, Progress
from milepost.store.rules import Rules
from milepost.store.writes import Spent, WriteLimit

FAILED_SAVES = 3  # in a row, before the store gives up on a backend for a while
MOST_NOTICES = 64
INTRUDER = "a slot did not hold what Milepost left there, and was not saved; is another client using the engine?"


@dataclass(frozen=True, slots=True)
class Lease:
    """A plan that the store has a hand in, from its claim to the end of its request."""

    backend: str
    plan: Plan
    ask: Ask | None = None  # None for the store's own jobs
    offer: Offer = Offer()  # noqa: RUF009 - frozen
    progress: Progress | None = None


@dataclass(slots=True)
class Store:
    rules: Rules
    catalogue: Catalogue = field(default_factory=Catalogue)
    backends: dict[str, StoreBackend] = field(default_factory=dict)
    leases: dict[int, Lease] = field(default_factory=dict)  # by ticket
    paused: bool = False  # by this replica's own reading of the host's memory
    in_ram: bool = False  # the mounted folder is, by this replica's own reading
    adrift: bool = False  # this replica cannot hear the others
    quiet_until: float = 0.0
    notices: deque[tuple[str, str]] = field(default_factory=lambda: deque(maxlen=MOST_NOTICES))  # backend, warning

    @property
    def other_folders(self) -> set[str]:
        """Give the groups whose files are not in the mounted folder."""
        found = (backend.capabilities for backend in self.backends.values())
        return {each.group for each in found if each.group and each.other_folder}

    def group_of(self, name: str, now: float) -> CompatGroup | None:
        """Give the group whose files a backend may use now. None while other replicas may be changing them unheard."""
        if (backend := self.backends.get(name)) is None or self.adrift or now < self.quiet_until:
            return None
        return self.catalogue.groups.get(backend.group(now) or "")

    def is_pending(self, name: str) -> bool:
        """Tell whether a backend must be probed before it takes a request. No probe runs while Redis is away."""
        return name in self.backends and self.backends[name].pending and not self.adrift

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
        self.leases.clear()

    def dismiss(self, name: str) -> None:
        """Forget a backend that the store no longer steers."""
        for ticket in [ticket for ticket, lease in self.leases.items() if lease.backend == name]:
            self.catalogue.settle(ticket, Progress.unknown(self.leases.pop(ticket).plan))
        self.backends.pop(name, None)

    def probed(self, name: str, capabilities: Capabilities, group: CompatGroup | None, mirror: SlotMirror) -> None:
        backend = self.backends.get(name, StoreBackend())
        if backend.capabilities.group != capabilities.group:
            backend = StoreBackend(spent=backend.spent)
        if backend.capabilities.instance != capabilities.instance:
            backend.longest_pause = SHORTEST_SLEEP
        backend.capabilities = capabilities
        backend.pending = group is not None and capabilities.resumes is None  # as version 1 stored it
        backend.restores_work |= capabilities.erases  # its probe has restored a file
        self.backends[name] = backend
        if group:
            known = self.catalogue.groups.get(group.id, group)
            self.catalogue.groups[group.id] = replace(group, members=tuple(dict.fromkeys([*known.members, name])))
        self.catalogue.revision += 1
        self._retire_groups()
        self._calibrate(backend, mirror)

    def begin(self, ticket: int, lease: Lease, now: float) -> None:
        self.leases[ticket] = lease
        if (restore := lease.plan.restore) and (file := self.catalogue.files.get(restore.file.name)):
            self.catalogue.touch(file, file.entry.last_message_hash, now)
        self.catalogue.lease(ticket, lease.plan)
        self.backends.setdefault(lease.backend, StoreBackend())

    def prepared(self, ticket: int, progress: Progress, mirror: SlotMirror, now: float) -> None:
        lease = self.leases.get(ticket)
        if lease is None or lease.progress is not None:
            return
        self.leases[ticket] = replace(lease, progress=progress)
        backend, plan = self.backends[lease.backend], lease.plan
        self.catalogue.settle(ticket, progress)
        self._note_saves(lease, progress, now)
        if plan.restore and progress.restored:
            backend.measure_restore(plan.restore.file.size, progress.restore_seconds)
        elif plan.restore and progress.restored is False:
            self.catalogue.drop([plan.restore.file.name])
        for step in plan.steps if progress.complete else ():
            if isinstance(step, Inspect):
                backend.longest_pause = max(backend.longest_pause, step.pause)
        if progress.readapted:
            backend.capabilities = replace(backend.capabilities, resumes=None)
        if progress.intruded:
            self.notices.append((lease.backend, INTRUDER))
        self._calibrate(backend, mirror)

    def finish(self, ticket: int, mirror: SlotMirror, served: bool, cached: int | None, now: float) -> None:
        """End a lease. `cached` is the engine's count for its request."""
        if (lease := self.leases.get(ticket)) and lease.progress is None:
            self.prepared(ticket, Progress.unknown(lease.plan), mirror, now)
        lease = self.leases.pop(ticket, None)
        if lease is None or lease.progress is None or (restore := lease.plan.restore) is None:
            return
        backend = self.backends[lease.backend]
        if not lease.progress.restored and not served:
            mirror.load(restore.slot, None)
        elif lease.progress.restored and lease.ask and cached is not None:
            if cached >= lease.offer.reuse // 2:
                backend.restores_work = True
            elif not backend.restores_work and lease.offer.reuse > 2 * lease.ask.tolerance:
                self._back_off(lease.backend, "its restores succeed but the prompt is read again all the same", now)

    def follow(self, name: str, ask: Ask, message_hashes: Collection[int], now: float) -> None:
        """Keep a conversation's last file its own while turns go by unsaved."""
        if backend := self.backends.get(name):
            backend.age(now)
        for group in self.catalogue.groups:
            for file in self.catalogue.chain(group, ask.prompt)[-1:]:
                if (
                    file.entry.last_message_hash != ask.last_message_hash
                    and file.entry.last_message_hash in message_hashes
                ):
                    self.catalogue.touch(file, ask.last_message_hash, now)

    def _write_limit(self, backend: StoreBackend) -> tuple[WriteLimit | None, Spent]:
        if self.rules.writes is not None:
            return WriteLimit.hourly(self.rules.writes), backend.spent
        group = self.catalogue.groups.get(backend.capabilities.group or "")
        if group is None or (self.in_ram and not backend.capabilities.other_folder):
            return None, Spent()
        return WriteLimit.daily(), self.catalogue.spent.get(group.disk, Spent())

    def _note_saves(self, lease: Lease, progress: Progress, now: float) -> None:
        if not progress.begun:
            return
        backend, total = self.backends[lease.backend], 0
        for save in lease.plan.saves:
            written, thinned = progress.written.get(save.file.name), progress.thinned.get(save.file.name)
            if written:
                backend.measure_save(written.size, written.seconds + (thinned.seconds if thinned else 0.0), now)
                total += written.size + (thinned.written if thinned else 0)
            elif save.file.name in progress.begun:
                total += save.file.size
        limit, spent = self._write_limit(backend)
        if limit and self.rules.writes is not None:
            backend.spent = limit.spend(spent, total, now)
        elif limit and (group := self.catalogue.groups.get(backend.capabilities.group or "")):
            self.catalogue.spent[group.disk] = limit.spend(spent, total, now)
        if progress.written:
            backend.failed_saves = 0
        elif progress.complete and not progress.intruded:
            backend.failed_saves += 1
        if backend.failed_saves >= FAILED_SAVES:
            self._back_off(lease.backend, "its saves keep failing; is the folder full or read-only?", now)

    def _back_off(self, name: str, reason: str, now: float) -> None:
        self.backends[name].back_off(reason, now)
        self.notices.append((name, f"saving and restoring are switched off: {reason}"))

    def _calibrate(self, backend: StoreBackend, mirror: SlotMirror) -> None:
        capabilities = backend.capabilities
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
                catalogue.groups[group.id] = replace(group, marker_bytes=0)
            elif all(each.blank for each in catalogue.tombstones.values() if each.group == group.id):
                left = catalogue.tombstones.items()
                catalogue.tombstones = {name: each for name, each in left if each.group != group.id}
                del catalogue.groups[group.id]
