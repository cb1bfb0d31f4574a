"""The store's state, and how each event changes it."""

from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from milepost.cache.entry import ATTENTION, HYBRID
from milepost.cache.mirror import Ask, Offer
from milepost.steering.catalogue import Catalogue
from milepost.steering.pricing import is_deep
from milepost.steering.rules import Rules
from milepost.steering.saved import Junk
from milepost.steering.slotted import Slotted
from milepost.steering.stance import REREADS, STRIKES, Finding, Stance
from milepost.steering.steps import Plan, Progress, Scrub
from milepost.steering.vault import Vault

NEED_MEMORY = 0.95
LEAST_NEED = 0.2  # a branch or a restart wants a file even where nothing is ever displaced
MOST_NOTICES = 64
INTRUDER = "a slot did not hold what Milepost left there; with --steer store, no other client may use the engine"


@dataclass(frozen=True, slots=True)
class Visit:
    """A request that the store has a hand in."""

    backend: str
    plan: Plan
    ask: Ask | None = None  # None for the store's own chores
    offer: Offer = Offer()  # noqa: RUF009 - frozen
    progress: Progress | None = None
    in_slot: bool = False  # what it resumes from was in a slot, and not in the host cache


@dataclass(slots=True)
class Store:
    rules: Rules
    catalogue: Catalogue = field(default_factory=Catalogue)
    stances: dict[str, Stance] = field(default_factory=dict)
    visits: dict[int, Visit] = field(default_factory=dict)  # by ticket
    need: float = 1.0
    paused: bool = False  # by this replica's own reading of the host's memory
    adrift: bool = False  # this replica cannot hear the others
    quiet_until: float = 0.0
    notices: deque[tuple[str, str]] = field(default_factory=lambda: deque(maxlen=MOST_NOTICES))  # backend, warning

    def reset(self, backend: str) -> None:
        """The backend is new, or has lost its cache."""
        self.stances.setdefault(backend, Stance()).pending = True

    def instance(self, backend: str) -> str:
        """The engine's process that plans are made for. Empty if they are safe on any."""
        stance = self.stances.get(backend)
        return stance.finding.instance if stance and not (self.adrift and stance.pending) else ""

    def unheard(self, now: float) -> bool:
        """Whether other replicas may be using the slots without this one's knowledge."""
        return self.adrift or now < self.quiet_until

    def reads_cold(self, ask: Ask, now: float) -> bool:
        """A replica that cannot be heard may send this request's twin between any two steps, so no guard would hold."""
        risky = ask.terse and ask.may_hint and self.unheard(now)
        return risky and any(stance.pending or stance.finding.aborts for stance in self.stances.values())

    def empty(self) -> None:
        self.catalogue = Catalogue(revision=self.catalogue.revision + 1)
        self.stances.clear()
        self.visits.clear()

    def dismiss(self, backend: str) -> None:
        """It is no longer a backend that the store steers."""
        for ticket in [ticket for ticket, visit in self.visits.items() if visit.backend == backend]:
            self.catalogue.settle(
                ticket, Progress(begun=[save.file.name for save in self.visits.pop(ticket).plan.saves])
            )
        self.stances.pop(backend, None)

    def doubt(self, mirror_of: Callable[[str], Slotted], quiet_until: float) -> None:
        self.quiet_until = max(self.quiet_until, quiet_until)
        for backend, stance in self.stances.items():
            stance.unknown |= {slot for slot, _ in mirror_of(backend).idle()}

    def found(self, backend: str, finding: Finding, vault: Vault | None, mirror: Slotted) -> None:
        before = self.stances.get(backend, Stance())
        stance = before if before.finding.vault == finding.vault else Stance(starting=before.starting)
        stance.finding, stance.pending, stance.unknown = finding, False, {slot for slot, _ in mirror.idle()}
        self.stances[backend] = stance
        if vault:
            vault = self.catalogue.vaults.get(vault.id, vault)
            self.catalogue.vaults[vault.id] = replace(vault, members=tuple(dict.fromkeys([*vault.members, backend])))
        self.catalogue.revision += 1
        self._retire_vaults()
        self._tell_kind(stance, mirror)

    def begin(self, ticket: int, visit: Visit, mirror: Slotted, continues: bool, now: float) -> None:
        stance, plan = self.stances.setdefault(visit.backend, Stance()), visit.plan
        if source := visit.offer.source:
            visit = replace(visit, in_slot=any(held and held.used == source.used for _, held in mirror.idle()))
        self.visits[ticket], stance.starting = visit, ticket
        if (restore := plan.restore) and (file := self.catalogue.files.get(restore.file.name)):
            self.catalogue.put(replace(file, entry=replace(file.entry, used=now)))
        self.catalogue.lease(ticket, plan)
        stance.age(now)
        stance.spend(sum(save.file.size for save in plan.saves), self.rules.writes, now)
        for step in plan.steps:
            if isinstance(step, Scrub):
                mirror.load(step.slot, None)
        if restore:
            mirror.load(restore.slot, replace(restore.file.entry, used=now))
        if visit.ask and continues:
            displaced = restore is not None or visit.offer.reuse < visit.ask.prompt.tokens // 2
            self.need = max(self.need * NEED_MEMORY + displaced * (1 - NEED_MEMORY), LEAST_NEED)

    def prepared(self, ticket: int, progress: Progress, mirror: Slotted, now: float) -> None:
        visit = self.visits.get(ticket)
        if visit is None or visit.progress is not None:
            return
        self.visits[ticket], stance, plan = replace(visit, progress=progress), self.stances[visit.backend], visit.plan
        self.catalogue.settle(ticket, progress)
        for written in progress.written.values():
            stance.measure(written.size, written.seconds, now)
        if progress.begun:
            stance.failed_saves = 0 if progress.written else stance.failed_saves + 1
            if stance.failed_saves >= STRIKES:
                self._back_off(visit.backend, "its saves keep failing; is the folder full or read-only?", now)
        if plan.restore and progress.restored:
            stance.measure_restore(plan.restore.file.size, progress.restore_seconds)
        elif plan.restore and progress.restored is False:
            self.catalogue.drop([plan.restore.file.name])
        if progress.intruded:
            self._intruded(visit.backend, mirror)
        self._tell_kind(stance, mirror)

    def started(self, ticket: int, mirror_of: Callable[[str], Slotted]) -> None:
        """A plan is several tasks, and the last also finds the slots that have fallen idle since the first."""
        if (visit := self.visits.get(ticket)) and self.stances[visit.backend].starting == ticket:
            self.stances[visit.backend].starting = None
            if visit.ask or any(isinstance(step, Scrub) for step in visit.plan.steps):
                mirror_of(visit.backend).task_started()

    def finish(self, ticket: int, mirror: Slotted, served: bool, cached: int | None, now: float) -> None:
        """Follows `started`. `cached` is the engine's count for the request itself, after any priming."""
        if (visit := self.visits.get(ticket)) and visit.progress is None:
            # Nobody knows how far the plan got, so every file that it might have written is spoilt.
            self.prepared(ticket, Progress(begun=[save.file.name for save in visit.plan.saves]), mirror, now)
        visit = self.visits.pop(ticket, None)
        if visit is None or visit.progress is None:
            return
        stance, progress = self.stances[visit.backend], visit.progress
        scrubbed = {step.slot for step in visit.plan.steps if isinstance(step, Scrub)}
        used = {slot for slot in (visit.offer.slot if progress.slot is None else progress.slot,) if slot is not None}
        if progress.complete and (served or visit.ask is None):
            stance.unknown -= scrubbed | used
        else:
            stance.unknown |= scrubbed | used
        if (restore := visit.plan.restore) and progress.restored is False and not served:
            mirror.load(restore.slot, None)
        if visit.ask and visit.ask.use_cache:
            self._judge(visit, visit.ask, progress, mirror, cached, now)

    def follow(self, ask: Ask, outline: Collection[int], now: float) -> None:
        """A conversation's last file stays its own while turns go by unsaved."""
        for vault in self.catalogue.vaults:
            for file in self.catalogue.chain(vault, ask.prompt)[-1:]:
                if file.entry.tip != ask.tip and file.entry.tip in outline:
                    self.catalogue.put(replace(file, entry=replace(file.entry, tip=ask.tip, used=now)))

    def _judge(
        self, visit: Visit, ask: Ask, progress: Progress, mirror: Slotted, cached: int | None, now: float
    ) -> None:
        stance, offer = self.stances[visit.backend], visit.offer
        if progress.primed and cached is not None and progress.complete:
            reread = cached < progress.primed - ask.tolerance
            stance.rereads[ask.route] = (stance.rereads.get(ask.route, 0) + 1) * reread
            if stance.rereads[ask.route] == REREADS:
                self.notices.append((visit.backend, f"{ask.route} requests read primed tokens again; not priming them"))
        resumed = cached if progress.cached is None else progress.cached
        if resumed is None or offer.reuse <= 2 * ask.tolerance:
            return
        missed = resumed < offer.reuse // 2
        if progress.restored:
            stance.strikes = (stance.strikes + 1) * missed
            if stance.strikes >= STRIKES:
                self._back_off(visit.backend, "its restores succeed but the prompt is read again all the same", now)
        elif missed and is_deep(offer):
            stance.shallow = True
        elif missed and visit.in_slot and not visit.plan.restore and mirror.keeps_idle:
            extends = offer.source is not None and offer.reuse >= offer.source.prompt.settled
            if extends and not stance.pending:
                self._intruded(visit.backend, mirror)

    def _intruded(self, backend: str, mirror: Slotted) -> None:
        self.stances[backend].unknown |= {slot for slot, _ in mirror.idle()}
        self.notices.append((backend, INTRUDER))

    def _back_off(self, backend: str, reason: str, now: float) -> None:
        self.stances[backend].back_off(reason, now)
        self.notices.append((backend, f"saving and restoring are switched off: {reason}"))

    def _tell_kind(self, stance: Stance, mirror: Slotted) -> None:
        vault = self.catalogue.vaults.get(stance.finding.vault or "")
        if vault:
            mirror.weighs(vault.sizes.per_token)
        if vault and vault.trimmable:
            mirror.rewinds_like(ATTENTION)
        elif stance.finding.aborts or (vault and vault.sizes.partial):
            mirror.rewinds_like(HYBRID)  # a restored window cannot be trusted to rewind either

    def _retire_vaults(self) -> None:
        """A vault that no engine uses keeps its files, in case the model comes back, until they have all gone."""
        catalogue = self.catalogue
        wanted = {stance.finding.vault for stance in self.stances.values()}
        wanted |= {file.vault for file in catalogue.files.values()} | {plan.vault for plan in catalogue.plans.values()}
        for vault in [vault for vault in catalogue.vaults.values() if vault.id not in wanted]:
            if vault.marker_bytes:
                catalogue.junk[vault.marker] = Junk(vault.marker, vault.id, vault.marker_bytes)
                catalogue.vaults[vault.id] = replace(vault, marker_bytes=0)
            elif all(junk.blank for junk in catalogue.junk.values() if junk.vault == vault.id):
                catalogue.junk = {name: junk for name, junk in catalogue.junk.items() if junk.vault != vault.id}
                del catalogue.vaults[vault.id]
