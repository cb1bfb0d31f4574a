"""Identify a backend's new process: put it in the group on record for its set-up, or a new one.

This is the first stage of probing, and the engine computes nothing for it. Afterwards the backend
can save. It can restore too, if its group has been measured before.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace

from milepost.config import Settings
from milepost.core.plan import Plan
from milepost.core.protocols import SlotFolder, Unreachable
from milepost.core.request import Usage
from milepost.core.slot_files import Capabilities, CompatGroup, Probed
from milepost.store import recognition
from milepost.store.io.folder import MountedFolder
from milepost.store.upkeep.findings import Findings
from milepost.store.upkeep.probe import (
    founder_of,
    has_whole_marker,
    known_group,
    mounted_folder,
    placed,
)
from milepost.store.upkeep.steering import Sighting, Steering
from milepost.store.upkeep.survey import Subject
from milepost.store.upkeep.turns import Turns, acquire

SURVEY_TIMEOUT = 60.0
CONTENTS_TIMEOUT = 0.25  # in which small files are read, before the engine is taken for a new one


class Identifier:
    """Finds the group and the folder of one backend's present process."""

    def __init__(
        self,
        findings: Findings,
        turns: Turns,
        steering: Steering,
        settings: Settings,
        executor: Executor,
        judge_files: Callable[[], None],
    ) -> None:
        self._findings = findings
        self._backend = findings.backend
        self._turns = turns
        self._steering = steering
        self._settings = settings
        self._executor = executor
        self._judge_files = judge_files

    @property
    def mounted(self) -> SlotFolder | None:
        """Return the folder of `--checkpoint-dir`, which need not be the engine's."""
        return mounted_folder(self._settings, self._backend, self._executor)

    @property
    def engine_folder(self) -> SlotFolder | None:
        """Return the engine's own folder, if Milepost can read it."""
        if path := self._findings.subject.survey.slot_folder:
            return MountedFolder(path, self._executor, self._backend.engine.thin_file)
        if self._findings.capabilities.other_folder:
            return None
        return self.mounted

    async def identify(self) -> None:
        """Find the backend's group and record it. If anything changes meanwhile, record nothing."""
        findings = self._findings
        state = self._steering.state
        before = findings.capabilities
        cache_lost_at = findings.cache_lost_at
        instance = self._backend.engine.info.instance
        async with asyncio.timeout(SURVEY_TIMEOUT):
            if not await self._is_running(instance):
                return
            capabilities, group = await self._find_group(before)
            if not await self._is_running(instance):
                return
        lease = await acquire(state, self._backend, Plan())
        if lease is None:
            return
        try:
            if findings.capabilities != before or findings.cache_lost_at != cache_lost_at:
                return  # another replica was quicker, or it has restarted meanwhile
            self._judge_files()
            findings.record(capabilities, group)
        finally:
            state.release(lease, Usage())
        findings.log_news()

    async def resurvey(self) -> Subject:
        """Look at the engine again, and tell the executor which of its files can be seen."""
        findings = self._findings
        subject = await findings.subject.resurvey(self._backend.engine, findings.capabilities)
        if subject is not findings.subject:
            findings.subject.close()
            findings.subject = subject
            findings.retry.cancel()
        if self._steering.tiered:
            # The engine's folder in RAM keeps nothing for long, and stands for the one on disk.
            subject.survey = replace(subject.survey, slot_folder=self._settings.checkpoint_dir)
        folder: SlotFolder | None = None
        if subject.survey.slot_folder:
            folder = self.engine_folder
        self._steering.sightings[self._backend.name] = Sighting(subject.survey.files, folder)
        return subject

    async def _is_running(self, instance: str) -> bool:
        """Tell whether the engine is still the process that the last health check described.

        If it is not, the next check will describe the new one.
        """
        driver = self._backend.engine.driver()
        if driver is None or not instance:
            return True
        if await driver.instance() == instance:
            return True
        if self._turns.is_awaited() and not self._backend.usable:
            raise Unreachable("the engine is not ready")
        return False

    async def _find_group(self, before: Capabilities) -> Probed:
        """Survey the engine, and return its capabilities and group. `before` is its last record."""
        catalogue = self._findings.store.catalogue
        founder = founder_of(self._backend, self._settings)
        subject = await self.resurvey()
        if subject.probe is None:
            return await self._ask_engine(list(catalogue.groups.values()), founder)
        survey = subject.survey
        if survey.capabilities.reason:
            return survey.capabilities, None

        fingerprints = list(survey.fingerprints)
        group = known_group(
            survey, before, catalogue.groups.values(), may_continue=subject.continues
        )
        if group and survey.slot_folder and not await has_whole_marker(group, self.engine_folder):
            group = replace(group, marker_bytes=0, resumes=None)  # it has to be measured again
        if group is None or self._is_being_measured(group):
            timeout = 0.0
            if catalogue.files:  # the contents may show that some are this engine's
                timeout = CONTENTS_TIMEOUT
            fingerprints += await subject.read_contents(timeout)
            group = recognition.found_group(survey.shape, founder, catalogue.groups.values())
        group = recognition.with_fingerprints(group, fingerprints)
        return await placed(self._backend, survey.capabilities, group, self.mounted)

    async def _ask_engine(self, groups: list[CompatGroup], founder: str) -> Probed:
        """Return the capabilities and group of an engine that needs no trials to tell them."""
        capabilities, group = await self._backend.engine.probe_capabilities(groups, founder)
        if group is None:
            return capabilities, None
        group = replace(group, resumes=capabilities.resumes)
        return await placed(self._backend, capabilities, group, self.mounted)

    def _is_being_measured(self, group: CompatGroup) -> bool:
        """Tell whether another backend is to write a group's marker. Two must not write one."""
        return group.resumes is None and self._findings.is_used_by_another(group)
