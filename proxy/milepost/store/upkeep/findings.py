"""What the probes have found of one backend so far, and how more is put on record.

The ledger has what all replicas know, and another replica may change that at any `await`. So it is
read afresh each time. The rest belongs to this replica alone.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from milepost.core.slot_files import Capabilities, CompatGroup
from milepost.engines.slots.probe import Survey
from milepost.fleet.pools import Backend
from milepost.state.local import State
from milepost.store.changes import FilesProbed
from milepost.store.store import CheckpointStore
from milepost.store.upkeep.probe import report
from milepost.store.upkeep.stages import Prospects, Stage, prospects_of, stages_left
from milepost.store.upkeep.survey import Subject

MIN_RETRY_SECONDS = 30.0  # doubled each time
MAX_RETRY_SECONDS = 3600.0


class Retry:
    """When to try a probe again that has failed, or for which the engine was too slow."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._at = math.inf
        self._delay = MIN_RETRY_SECONDS

    @property
    def is_scheduled(self) -> bool:
        """Tell whether a retry is to come."""
        return self._at < math.inf

    @property
    def is_due(self) -> bool:
        """Tell whether its time has come."""
        return self._clock() >= self._at

    @property
    def was_ever_scheduled(self) -> bool:
        """Tell whether there has been any need for one."""
        return self._delay != MIN_RETRY_SECONDS

    def schedule(self) -> None:
        """Plan a retry, after twice the delay of the one before."""
        self._at = self._clock() + self._delay
        self._delay = min(2 * self._delay, MAX_RETRY_SECONDS)

    def cancel(self) -> None:
        """Forget the planned retry. The next delay stays as long as it has become."""
        self._at = math.inf


class Findings:
    """All that is known of one backend's slot files, for the probes to read and add to."""

    def __init__(self, backend: Backend, state: State, clock: Callable[[], float]) -> None:
        assert state.ledger.store is not None
        self.backend = backend
        self.store: CheckpointStore = state.ledger.store
        self.subject = Subject(Survey(Capabilities()))  # the process that was surveyed last
        self.retry = Retry(clock)
        self.fatal_groups: set[str] = set()  # whose marker an engine did not survive
        self.announced: Prospects = ()  # as this replica last recorded them
        self._state = state
        self._logged = Capabilities(group=self.capabilities.group)

    @property
    def cache_lost_at(self) -> float | None:
        """Return when the backend last lost its cache."""
        return self._state.ledger.history.cleared.get(self.backend.name)

    @property
    def is_pending(self) -> bool:
        """Tell whether the backend has started or changed, and is yet to be identified."""
        known = self.store.backends.get(self.backend.name)
        return known is not None and known.pending

    @property
    def capabilities(self) -> Capabilities:
        """Return the backend's capabilities, as they are on record."""
        known = self.store.backends.get(self.backend.name)
        if known is None:
            return Capabilities()
        return known.capabilities

    @property
    def group(self) -> CompatGroup | None:
        """Return its group, or None if it has none or is not the process that was surveyed."""
        if self.is_pending:
            return None
        recorded = self.capabilities
        surveyed = self.subject.survey.capabilities
        if recorded.instance != surveyed.instance or recorded.adapters != surveyed.adapters:
            return None
        return self.store.catalogue.groups.get(recorded.group or "")

    def is_used_by_another(self, group: CompatGroup) -> bool:
        """Tell whether another backend's engine is in a group now."""
        return any(
            known.capabilities.group == group.id and not known.pending
            for name, known in self.store.backends.items()
            if name != self.backend.name
        )

    def stages(self, group: CompatGroup) -> list[Stage]:
        """List the stages that the backend has yet to take as a member of a group."""
        probe = self.subject.probe
        if probe is None:
            return []
        ruled_out = self.subject.tried | self.fatal_groups
        return stages_left(probe, group, self.store.catalogue, ruled_out)

    def record(
        self, capabilities: Capabilities, group: CompatGroup | None, absorbs: str | None = None
    ) -> None:
        """Put a finding in the ledger, with the prospects that are left after it."""
        stages: list[Stage] = []
        if group:
            stages = [stage for stage in self.stages(group) if not stage.brings_only(absorbs)]
        self.announced = prospects_of(stages)
        capabilities = replace(capabilities, prospects=self.announced)
        self._state.record(FilesProbed(self.backend.name, capabilities, group, absorbs))

    def withdraw_prospects(self, group: CompatGroup) -> None:
        """Record that the backend has no prospects for now, so that no request waits for one."""
        self.announced = ()
        capabilities = replace(self.capabilities, prospects=())
        self._state.record(FilesProbed(self.backend.name, capabilities, group))

    def log_news(self) -> None:
        """Log what is new, whether this backend's prober has found it or another's has."""
        found = replace(self.capabilities, prospects=())
        if found == self._logged or self.is_pending:
            return
        survey: Survey | None = None
        if self.subject.probe:
            survey = self.subject.survey
        report(self.backend.name, self._logged, self.capabilities, survey, self.store.catalogue)
        self._logged = found
