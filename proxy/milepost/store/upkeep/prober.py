"""Take one backend from a new process to full use of the store, without ever holding up its requests.

    stage       finds                                    costs the engine     afterwards it can
    identify    its group, by its files or a new one     nothing              save; and restore, if that was measured
    measure     how large files are, and where they      about 20 tokens      restore its own files
                resume
    join        that another group is the same           one tiny restore     restore that group's files
    sample      that an earlier release's group is       about 1,000 tokens   join it
    vocabulary  its `answers`, if its files are unseen   a token for each     join groups with the same answers

All but the first run in idle time, a short step at a time. The groups whose files a stage would bring are the backend's
*prospects*. A request waits for a stage only if one of those files spares it more tokens than the stage takes.
A drained backend goes on only while that could let another restore its files.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import structlog

from milepost.config import Settings
from milepost.core.plan import Plan
from milepost.core.protocols import NeverReached, SlotDriver, SlotFolder, StepFailed, Unreachable
from milepost.core.request import Usage
from milepost.core.slot_files import Capabilities, CompatGroup, Probed
from milepost.engines.slot_probe import GaveWay, SlotProbe, Survey, TooSlow, Turn
from milepost.engines.weights import has_kind
from milepost.store import recognition
from milepost.store.changes import FilesProbed
from milepost.store.io.folder import MountedFolder
from milepost.store.store import CheckpointStore
from milepost.store.upkeep.leaving import is_handing_over
from milepost.store.upkeep.probe import (
    founder_of,
    has_whole_marker,
    known_group,
    mounted_folder,
    placed,
    report,
)
from milepost.store.upkeep.steering import Sighting, Steering
from milepost.store.upkeep.survey import Subject
from milepost.store.upkeep.turns import Turns, acquire

log = structlog.get_logger()

SURVEY_TIMEOUT = 60.0
STAGE_TIMEOUT = 600.0
CONTENTS_WAIT = 0.25  # seconds in which small files are read before the engine is taken for a new one
RETRY_SECONDS = 30.0  # doubled each time
MAX_RETRY_SECONDS = 3600.0
TOKEN_STEP = 1024  # a prospect's tokens are rounded up to this, so that not every step changes the catalogue
TOO_SLOW = (
    "this backend's model files cannot be seen, and it is too slow to be told by its answers, so its saved "
    "conversations will not outlast it; run Milepost on its machine, as its user"
)
UNPROBED = "it could not be probed"


class Stage(NamedTuple):
    name: str
    run: Callable[[Turn], Awaitable[None]]
    tokens: int
    brings: list[CompatGroup]


class Prober:
    """`advance` does whatever is due for one backend. Only one call may run at a time."""

    def __init__(
        self, turns: Turns, steering: Steering, settings: Settings, executor: Executor, judge_files: Callable[[], None]
    ) -> None:
        assert steering.state.ledger.store is not None
        self.backend = turns.backend
        self._turns = turns
        self._steering = steering
        self._state = steering.state
        self._store: CheckpointStore = steering.state.ledger.store
        self._settings = settings
        self._executor = executor
        self._judge_files = judge_files
        self._subject = Subject(Survey(Capabilities()))
        self._fatal: set[str] = set()  # groups whose marker an engine did not survive
        self._announced: tuple[tuple[str, int], ...] = ()  # its prospects, as this replica last recorded them
        self._reported = Capabilities(group=self._found.group)
        self._retry_at = math.inf
        self._retry_seconds = RETRY_SECONDS

    def close(self) -> None:
        self._subject.close()

    async def advance(self) -> None:
        if self._store.adrift:
            return
        driver, cleared = self.backend.engine.driver(), self._cleared
        is_present = self._found.instance == self.backend.engine.info.instance
        retrying = self._turns.clock() >= self._retry_at
        if retrying:
            self._retry_at = math.inf
            self._subject.too_slow.clear()
        try:
            if self._pending or (retrying and self._found.reason):
                await self._identify()
            elif self._found.group and self._group is None and is_present:
                await self._resurvey()  # another replica has identified it
            while driver and await self._take_stage(driver):
                pass
        except (StepFailed, TimeoutError) as error:
            if self._cleared == cleared:  # otherwise it has restarted, and is identified afresh
                self._fail(None if isinstance(error, Unreachable | TimeoutError) else str(error))
        except Exception:
            self._fail(UNPROBED)
            raise

    @property
    def _cleared(self) -> float | None:
        """Return when the backend last lost its cache."""
        return self._state.ledger.history.cleared.get(self.backend.name)

    @property
    def _pending(self) -> bool:
        known = self._store.backends.get(self.backend.name)
        return known is not None and known.pending

    @property
    def _found(self) -> Capabilities:
        known = self._store.backends.get(self.backend.name)
        return known.capabilities if known else Capabilities()

    @property
    def _group(self) -> CompatGroup | None:
        """Return its group, or None if it has none or is no longer the process that was surveyed."""
        found, surveyed = self._found, self._subject.survey.capabilities
        if self._pending or (found.instance, found.adapters) != (surveyed.instance, surveyed.adapters):
            return None
        return self._store.catalogue.groups.get(self._found.group or "")

    @property
    def _mounted(self) -> SlotFolder | None:
        return mounted_folder(self._settings, self.backend, self._executor)

    @property
    def _own_folder(self) -> SlotFolder | None:
        """Return the engine's folder, if Milepost can read it."""
        if path := self._subject.survey.slot_folder:
            return MountedFolder(path, self._executor, self.backend.engine.thin_file)
        return None if self._found.other_folder else self._mounted

    # Identifying

    async def _identify(self) -> None:
        before, cleared, instance = self._found, self._cleared, self.backend.engine.info.instance
        async with asyncio.timeout(SURVEY_TIMEOUT):
            if not await self._is_described(instance):
                return
            found, group = await self._find(before)
            if not await self._is_described(instance):
                return
        if (lease := await acquire(self._state, self.backend, Plan())) is None:
            return
        try:
            if (self._found, self._cleared) != (before, cleared):
                return  # it has restarted meanwhile, or another replica was quicker
            self._judge_files()
            self._record(found, group)
        finally:
            self._state.release(lease, Usage())
        self._report()

    async def _is_described(self, instance: str) -> bool:
        """Tell whether the engine is the process that the last health check described. If not, the next one will."""
        driver = self.backend.engine.driver()
        if driver is None or not instance or await driver.instance() == instance:
            return True
        if self._turns.is_awaited() and not self.backend.usable:
            raise Unreachable("the engine is not ready")
        return False

    async def _find(self, before: Capabilities) -> Probed:
        catalogue, founder = self._store.catalogue, founder_of(self.backend, self._settings)
        subject = await self._resurvey()
        survey = subject.survey
        if subject.probe is None:
            found, group = await self.backend.engine.probe_capabilities([*catalogue.groups.values()], founder)
            if group is None:
                return found, None
            return await placed(self.backend, found, replace(group, resumes=found.resumes), self._mounted)
        if survey.capabilities.reason:
            return survey.capabilities, None
        fingerprints = [*survey.fingerprints]
        group = known_group(survey, before, catalogue.groups.values(), may_continue=subject.continues)
        if group and survey.slot_folder and not await has_whole_marker(group, self._own_folder):
            group = replace(group, marker_bytes=0, resumes=None)
        if group is None or (group.resumes is None and self._is_in_use(group)):  # two must not write one marker
            fingerprints += await subject.read_contents(CONTENTS_WAIT if catalogue.files else 0)
            group = recognition.found_group(survey.shape, founder, catalogue.groups.values())
        group = recognition.with_fingerprints(group, fingerprints)
        return await placed(self.backend, survey.capabilities, group, self._mounted)

    async def _resurvey(self) -> Subject:
        subject = await self._subject.resurvey(self.backend.engine, self._found)
        if subject is not self._subject:
            self._subject.close()
            self._subject, self._retry_at = subject, math.inf
        if self._steering.tiered:  # the engine's folder in RAM is new at each start, and stands for the one on disk
            subject.survey = replace(subject.survey, slot_folder=self._settings.checkpoint_dir)
        own_folder = self._own_folder if subject.survey.slot_folder else None
        self._steering.sightings[self.backend.name] = Sighting(subject.survey.files, own_folder)
        return subject

    def _is_in_use(self, group: CompatGroup) -> bool:
        others = [known for name, known in self._store.backends.items() if name != self.backend.name]
        return any(known.capabilities.group == group.id and not known.pending for known in others)

    # The later stages

    async def _take_stage(self, driver: SlotDriver) -> bool:
        """Work on the next stage for one turn, and tell whether to go on."""
        self._report()
        await self._record_fingerprints()
        if self._subject.probe is None or (group := self._group) is None:
            return False
        for other in self._same_setup(group):
            if group.resumes or other.resumes:
                self._merge(group, other)
                return True
        if (stage := self._next_stage(group)) is None:
            return False
        async with asyncio.timeout(STAGE_TIMEOUT), self._turns.taking(driver) as turn:
            if turn is None:
                return False
            try:
                await stage.run(turn)
            except GaveWay:
                return False
            except TooSlow:
                self._note_too_slow(stage)
        return True

    async def _record_fingerprints(self) -> None:
        """Add those that the group lacks: of the contents once they have been read, or unseen by another replica."""
        files, group = self._subject.survey.files, self._group
        if files is None or group is None:
            return
        own = [*self._subject.survey.fingerprints]
        if not has_kind(group.fingerprints, "contents"):
            own += await self._subject.read_contents()
        if {*own} <= {*group.fingerprints} or await files.have_changed():
            return
        if self._group is group:
            self._record(self._found, recognition.with_fingerprints(group, own))

    def _next_stage(self, group: CompatGroup) -> Stage | None:
        """Bring the prospects up to date, and choose what to do. Another replica may have come further."""
        stages, too_slow = self._stages(group), self._subject.too_slow
        has_failed = self._retry_at < math.inf and not too_slow
        is_awaited = bool(self._found.prospects) and self._turns.is_awaited()
        if is_awaited and _prospects(stages) != self._found.prospects:
            self._record(self._found, group)
        if not has_failed and _prospects(stages) != self._announced:
            self._record(self._found, group)
        if is_awaited:
            return next((stage for stage in stages if stage.brings), None)
        if has_failed or "measure" in too_slow:
            return None
        if self.backend.draining and not is_handing_over(self._store, self.backend):
            return None
        return next((stage for stage in stages if stage.name not in too_slow), None)

    def _stages(self, own: CompatGroup) -> list[Stage]:
        """List what is left to do, in order."""
        probe, catalogue = self._subject.probe, self._store.catalogue
        if probe is None:
            return []
        ruled_out = self._subject.tried | self._fatal
        untried = [group for group in catalogue.groups.values() if group.id not in ruled_out]
        alike = [group for group in recognition.same_shape(own, catalogue) if group.id not in ruled_out]
        stages = []
        if own.resumes is None:
            brings = [own, *recognition.sharing(own.fingerprints, own, untried)]
            stages.append(Stage("measure", partial(self._measure, probe), probe.tokens_to_measure(), brings))
        same = [group for group in recognition.sharing(own.fingerprints, own, untried) if group.marker_bytes]
        stages += [Stage("join", partial(self._join, probe, group), 0, [group]) for group in same]
        for group in alike:
            if group.weights.answer:
                tokens = probe.tokens_to_sample(group.weights)
                stages.append(Stage("sample", partial(self._sample, probe, group), tokens, [group]))
        told_by_files = has_kind(own.fingerprints, "files")
        if not told_by_files and not has_kind(own.fingerprints, "answers"):
            tokens = math.ceil(probe.tokens_of_vocabulary_left() / TOKEN_STEP) * TOKEN_STEP
            answered = [group for group in alike if has_kind(group.fingerprints, "answers")]
            stages.append(Stage("vocabulary", partial(self._read_vocabulary, probe), tokens, answered))
        return stages

    async def _measure(self, probe: SlotProbe, turn: Turn) -> None:
        if (before := self._group) is None:
            return
        measured = await probe.measure(turn, before)
        if self._steering.tiered:
            await self._steering.tiered.tiers.keep_marker(measured.marker)
        found, group = await placed(self.backend, self._found, measured, self._mounted)
        if await self._is_still(before):
            self._record(found, group)

    async def _join(self, probe: SlotProbe, other: CompatGroup, turn: Turn) -> None:
        own = self._group
        try:
            shared = await has_whole_marker(other, self._own_folder) and await probe.restores_marker(turn, other)
        except Unreachable as error:
            if not isinstance(error, NeverReached):
                self._fatal.add(other.id)
            raise
        self._subject.tried.add(other.id)
        if own is None or not await self._is_still(own):
            return
        if shared and other.id in self._store.catalogue.groups:
            self._merge(own, other)

    def _merge(self, own: CompatGroup, other: CompatGroup) -> None:
        kept, absorbed = recognition.merged(own, other, other_in_use=self._is_in_use(other))
        self._record(replace(self._found, group=kept.id, resumes=kept.resumes), kept, absorbs=absorbed)
        log.info("backend shares saved conversations", backend=self.backend.name, group=kept.id)

    def _same_setup(self, own: CompatGroup) -> list[CompatGroup]:
        """List the groups of engines that were started just like this one, whose files need no trial."""
        setup = self._subject.survey.fingerprints[:1]
        return recognition.sharing(setup, own, self._store.catalogue.groups.values())

    async def _sample(self, probe: SlotProbe, other: CompatGroup, turn: Turn) -> None:
        if other.weights.match(await probe.sample_answers(turn, other.weights)):
            await self._join(probe, other, turn)
        else:
            self._subject.tried.add(other.id)

    async def _read_vocabulary(self, probe: SlotProbe, turn: Turn) -> None:
        before, digest = self._group, await probe.read_vocabulary(turn)
        if digest and before and await self._is_still(before) and (group := self._group):
            self._record(self._found, recognition.with_fingerprints(group, [digest]))
            log.info("backend's weights are on record", backend=self.backend.name, group=group.id)

    async def _is_still(self, group: CompatGroup) -> bool:
        """Tell whether the process that began a stage has ended it, and is in the same group."""
        driver = self.backend.engine.driver()
        if driver is None or await driver.instance() != self._found.instance:
            raise Unreachable("the engine has restarted")
        return self._group is not None and self._group.id == group.id

    # Outcomes

    def _record(self, found: Capabilities, group: CompatGroup | None, absorbs: str | None = None) -> None:
        stages = self._stages(group) if group else []
        stages = [stage for stage in stages if [absorbs] != [other.id for other in stage.brings]]
        self._announced = _prospects(stages)
        found = replace(found, prospects=self._announced)
        self._state.record(FilesProbed(self.backend.name, found, group, absorbs))

    def _note_too_slow(self, stage: Stage) -> None:
        is_first = self._retry_seconds == RETRY_SECONDS
        if stage.name == "vocabulary" and is_first:
            log.warning(TOO_SLOW, backend=self.backend.name)
        elif stage.name == "measure" and is_first:
            log.info("backend saves checkpoints; they are measured at its first restore", backend=self.backend.name)
        self._subject.too_slow.add(stage.name)
        self._retry_later()

    def _retry_later(self) -> None:
        self._retry_at = self._turns.clock() + self._retry_seconds
        self._retry_seconds = min(2 * self._retry_seconds, MAX_RETRY_SECONDS)

    def _fail(self, reason: str | None) -> None:
        """Let go the requests that wait. Without a `reason` the engine gave no answer, and keeps its group."""
        before, group = self._found, self._group
        self._subject.too_slow.clear()
        self._retry_later()
        if reason is None and group:
            self._announced = ()
            self._state.record(FilesProbed(self.backend.name, replace(before, prospects=()), group))
        elif self.backend.name in self._store.backends:
            self._record(Capabilities(self.backend.engine.info.instance, reason=reason or UNPROBED), None)
            self._report()

    def _report(self) -> None:
        """Log what is new, whether this prober has found it or another backend's has."""
        found = replace(self._found, prospects=())
        if found != self._reported and not self._pending:
            survey = self._subject.survey if self._subject.probe else None
            report(self.backend.name, self._reported, self._found, survey, self._store.catalogue)
            self._reported = found


def _prospects(stages: list[Stage]) -> tuple[tuple[str, int], ...]:
    """List the groups whose files the stages would bring, each with the tokens of all stages up to its own."""
    tokens, prospects = 0, dict[str, int]()
    for stage in stages:
        tokens += stage.tokens
        for group in stage.brings:
            prospects.setdefault(group.id, tokens)
    return tuple(prospects.items())
