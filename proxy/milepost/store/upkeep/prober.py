"""Take one backend from a new process to full use of the store, without holding up its requests.

First `identifier` finds the process a group, at once, so that it can save. The later stages, which
`stages` lists, make the engine compute. So they run in idle time, a short *turn* at a time. A
drained backend goes on with them only while that could let another restore its files.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace

import structlog

from milepost.config import Settings
from milepost.core.protocols import NeverReached, SlotDriver, StepFailed, Unreachable
from milepost.core.slot_files import Capabilities, CompatGroup
from milepost.engines.slots.probe import GaveWay, SlotProbe, TooSlow, Turn
from milepost.engines.slots.weights import has_kind
from milepost.store import recognition
from milepost.store.upkeep.findings import Findings
from milepost.store.upkeep.identifier import Identifier
from milepost.store.upkeep.leaving import is_handing_over
from milepost.store.upkeep.probe import has_whole_marker, placed
from milepost.store.upkeep.stages import Stage, prospects_of
from milepost.store.upkeep.steering import Steering
from milepost.store.upkeep.turns import Turns

log = structlog.get_logger()

STAGE_TIMEOUT = 600.0
TOO_SLOW = (
    "this backend's model files cannot be seen, and it is too slow to be told by its answers, "
    "so its saved conversations will not outlast it; run Milepost on its machine, as its user"
)
NOT_MEASURED = "backend saves checkpoints; they are measured at its first restore"
UNPROBED = "it could not be probed"


class Prober:
    """Runs the probes of one backend."""

    def __init__(
        self,
        turns: Turns,
        steering: Steering,
        settings: Settings,
        executor: Executor,
        judge_files: Callable[[], None],
    ) -> None:
        self.backend = turns.backend
        self._turns = turns
        self._steering = steering
        self._findings = Findings(turns.backend, steering.state, turns.clock)
        self._store = self._findings.store
        self._identifier = Identifier(
            self._findings, turns, steering, settings, executor, judge_files
        )

    def close(self) -> None:
        """Stop reading the model's files."""
        self._findings.subject.close()

    async def advance(self) -> None:
        """Do whatever is due, until the engine has other work. Only one call may run at a time."""
        if self._store.disconnected:
            return
        findings = self._findings
        driver = self.backend.engine.driver()
        cache_lost_at = findings.cache_lost_at
        is_retry = findings.retry.is_due
        if is_retry:
            findings.retry.cancel()
            findings.subject.too_slow.clear()
        try:
            if findings.is_pending or (is_retry and findings.capabilities.reason):
                await self._identifier.identify()
            elif self._was_identified_elsewhere():
                await self._identifier.resurvey()
            while driver and await self._take_turn(driver):
                pass
        except (StepFailed, TimeoutError) as error:
            if findings.cache_lost_at != cache_lost_at:
                return  # it has restarted, and is identified afresh
            if isinstance(error, Unreachable | TimeoutError):
                self._fail(None)
            else:
                self._fail(str(error))
        except Exception:
            self._fail(UNPROBED)
            raise

    def _was_identified_elsewhere(self) -> bool:
        """Tell whether another replica has found the present process's group, and this one not."""
        recorded = self._findings.capabilities
        is_present = recorded.instance == self.backend.engine.info.instance
        return is_present and bool(recorded.group) and self._findings.group is None

    # Choosing what to do

    async def _take_turn(self, driver: SlotDriver) -> bool:
        """Work on the next stage for one turn, and tell whether to go on."""
        self._findings.log_news()
        await self._record_fingerprints()
        probe = self._findings.subject.probe
        group = self._findings.group
        if probe is None or group is None:
            return False
        for other in self._groups_with_same_setup(group):
            if group.resumes or other.resumes:
                self._merge(group, other)
                return True
        stage = self._next_stage(group)
        if stage is None:
            return False
        async with asyncio.timeout(STAGE_TIMEOUT), self._turns.taking(driver) as turn:
            if turn is None:
                return False
            try:
                await self._run_stage(stage, probe, turn)
            except GaveWay:
                return False
            except TooSlow:
                self._note_too_slow(stage)
        return True

    async def _record_fingerprints(self) -> None:
        """Add the fingerprints that the group lacks.

        Those are that of the files' contents, once they have been read, and any that the replica
        which identified the engine could not see.
        """
        findings = self._findings
        files = findings.subject.survey.files
        group = findings.group
        if files is None or group is None:
            return
        fingerprints = list(findings.subject.survey.fingerprints)
        if not has_kind(group.fingerprints, "contents"):
            fingerprints += await findings.subject.read_contents()
        if set(fingerprints).issubset(group.fingerprints) or await files.have_changed():
            return
        if findings.group is group:  # nothing has changed it meanwhile
            group = recognition.with_fingerprints(group, fingerprints)
            findings.record(findings.capabilities, group)

    def _groups_with_same_setup(self, own: CompatGroup) -> list[CompatGroup]:
        """List the groups of engines that were started just like this one, and need no trial."""
        setup = self._findings.subject.survey.fingerprints[:1]
        return recognition.sharing(setup, own, self._store.catalogue.groups.values())

    def _next_stage(self, group: CompatGroup) -> Stage | None:
        """Bring the recorded prospects up to date, and choose the stage to work on."""
        findings = self._findings
        stages = findings.stages(group)
        prospects = prospects_of(stages)
        too_slow = findings.subject.too_slow
        has_failed = findings.retry.is_scheduled and not too_slow
        is_awaited = bool(findings.capabilities.prospects) and self._turns.is_awaited()
        # Another replica may have come further, so its record is overruled only for a request.
        if is_awaited and prospects != findings.capabilities.prospects:
            findings.record(findings.capabilities, group)
        if not has_failed and prospects != findings.announced:
            findings.record(findings.capabilities, group)

        if is_awaited:
            return next((stage for stage in stages if stage.brings), None)
        if has_failed or "measure" in too_slow:
            return None
        if self.backend.draining and not is_handing_over(self._store, self.backend):
            return None
        return next((stage for stage in stages if stage.name not in too_slow), None)

    # The stages

    async def _run_stage(self, stage: Stage, probe: SlotProbe, turn: Turn) -> None:
        match stage.name:
            case "measure":
                await self._measure(probe, turn)
            case "join":
                await self._join(probe, stage.brings[0], turn)
            case "sample":
                await self._sample(probe, stage.brings[0], turn)
            case "vocabulary":
                await self._read_vocabulary(probe, turn)

    async def _measure(self, probe: SlotProbe, turn: Turn) -> None:
        """Find how large the group's files are and where they resume, and write its marker."""
        before = self._findings.group
        if before is None:
            return
        measured = await probe.measure(turn, before)
        if self._steering.tiered:
            await self._steering.tiered.tiers.keep_marker(measured.marker)
        capabilities, group = await placed(
            self.backend, self._findings.capabilities, measured, self._identifier.mounted
        )
        if await self._is_still_in(before):
            self._findings.record(capabilities, group)

    async def _join(self, probe: SlotProbe, other: CompatGroup, turn: Turn) -> None:
        """Merge with a group that has the same weights, if the engine can restore its marker."""
        own = self._findings.group
        shares_folder = await self._restores_marker(probe, other, turn)
        self._findings.subject.tried.add(other.id)
        if own is None or not await self._is_still_in(own):
            return
        if shares_folder and other.id in self._store.catalogue.groups:
            self._merge(own, other)

    async def _restores_marker(self, probe: SlotProbe, other: CompatGroup, turn: Turn) -> bool:
        """Try a group's marker. One that may have killed the engine is never tried again."""
        try:
            if not await has_whole_marker(other, self._identifier.engine_folder):
                return False
            return await probe.restores_marker(turn, other)
        except Unreachable as error:
            if not isinstance(error, NeverReached):
                self._findings.fatal_groups.add(other.id)
            raise

    async def _sample(self, probe: SlotProbe, other: CompatGroup, turn: Turn) -> None:
        """Join an earlier release's group, if the engine gives the answers that it is known by."""
        answers = await probe.sample_answers(turn, other.weights)
        if other.weights.match(answers):
            await self._join(probe, other, turn)
        else:
            self._findings.subject.tried.add(other.id)

    async def _read_vocabulary(self, probe: SlotProbe, turn: Turn) -> None:
        """Go on through the vocabulary, and at its end record the fingerprint of the answers."""
        findings = self._findings
        before = findings.group
        digest = await probe.read_vocabulary(turn)
        if not digest or before is None or not await self._is_still_in(before):
            return
        if group := findings.group:
            findings.record(findings.capabilities, recognition.with_fingerprints(group, [digest]))
            log.info("backend's weights are on record", backend=self.backend.name, group=group.id)

    async def _is_still_in(self, group: CompatGroup) -> bool:
        """Tell whether the backend is still in a group. Raise Unreachable if it has restarted."""
        driver = self.backend.engine.driver()
        if driver is None or await driver.instance() != self._findings.capabilities.instance:
            raise Unreachable("the engine has restarted")
        present = self._findings.group
        return present is not None and present.id == group.id

    # Outcomes

    def _merge(self, own: CompatGroup, other: CompatGroup) -> None:
        """Record that two groups are one."""
        findings = self._findings
        other_in_use = findings.is_used_by_another(other)
        kept, absorbed = recognition.merged(own, other, other_in_use=other_in_use)
        capabilities = replace(findings.capabilities, group=kept.id, resumes=kept.resumes)
        findings.record(capabilities, kept, absorbs=absorbed)
        log.info("backend shares saved conversations", backend=self.backend.name, group=kept.id)

    def _note_too_slow(self, stage: Stage) -> None:
        """Put off a stage for which the engine is too slow, and say so the first time."""
        findings = self._findings
        if not findings.retry.was_ever_scheduled:
            if stage.name == "vocabulary":
                log.warning(TOO_SLOW, backend=self.backend.name)
            elif stage.name == "measure":
                log.info(NOT_MEASURED, backend=self.backend.name)
        findings.subject.too_slow.add(stage.name)
        findings.retry.schedule()

    def _fail(self, reason: str | None) -> None:
        """Give up until the next retry, and release the requests that wait for a probe.

        Without a `reason` the engine gave no answer, and it keeps its group.
        """
        findings = self._findings
        group = findings.group
        findings.subject.too_slow.clear()
        findings.retry.schedule()
        if reason is None and group:
            findings.withdraw_prospects(group)
        elif self.backend.name in self._store.backends:
            instance = self.backend.engine.info.instance
            findings.record(Capabilities(instance, reason=reason or UNPROBED), None)
            findings.log_news()
