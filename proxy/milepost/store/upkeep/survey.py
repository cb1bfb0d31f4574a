"""What this replica knows of one backend's process: its survey, trials and model files."""

import asyncio
from dataclasses import replace

from milepost.core.slot_files import Capabilities
from milepost.engines.base import Engine
from milepost.engines.slots.probe import SlotProbe, Survey
from milepost.store.recognition import is_same_process


class Subject:
    """One process with one set of weights. When either changes, `resurvey` gives a new subject."""

    def __init__(
        self, survey: Survey, probe: SlotProbe | None = None, *, continues: bool = False
    ) -> None:
        self.survey = survey
        self.probe = probe  # None for an engine that needs no trials
        # If the catalogue knows this process, it still holds the weights that it did then.
        self.continues = continues
        self.tried: set[str] = set()  # groups that it has been compared with
        self.too_slow: set[str] = set()  # stages
        self._contents: asyncio.Task[str | None] | None = None

    async def resurvey(self, engine: Engine, before: Capabilities) -> "Subject":
        """Look at the engine again. `before` is what the catalogue has on the backend."""
        info = engine.info
        last = self.survey
        probe = engine.slot_probe()
        if probe is None:
            return Subject(Survey(Capabilities(info.instance)))
        is_on_record = before.group is not None and before.instance == info.instance
        adapters = None
        if info.asleep and is_on_record:  # asking for them would wake it
            adapters = before.adapters
        survey = await probe.survey(adapters)
        if not is_same_process(last.capabilities, survey.capabilities):
            return Subject(survey, probe, continues=survey.files is None and not info.asleep)
        if survey.files == last.files and survey.fingerprints:
            return self
        # It has lost its cache, as by sleeping, and so may have read files that are not known to be
        # the same.
        if survey.files == last.files and self.probe:
            self.probe.repeat_last_trial()
            return Subject(survey, self.probe)
        if survey.files:
            survey = replace(survey, files=replace(survey.files, loaded=False))
        return Subject(survey, probe)

    async def read_contents(self, timeout: float = 0.0) -> list[str]:  # noqa: ASYNC109 - the reading goes on
        """Have the model's files read in the background, and return their fingerprint.

        The list is empty if the reading has not ended in time.
        """
        files = self.survey.files
        if files is None or not files.loaded:
            return []
        if self._contents is None:
            self._contents = asyncio.create_task(files.read_contents())
        if timeout:
            await asyncio.wait([self._contents], timeout=timeout)
        if not self._contents.done():
            return []
        if digest := self._contents.result():
            return [digest]
        return []

    def close(self) -> None:
        """Stop reading the model's files."""
        if self._contents:
            self._contents.cancel()
