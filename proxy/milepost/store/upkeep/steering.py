"""Run a lease's plan on its backend, and record what came of it."""

from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import structlog

from milepost.core.plan import Progress
from milepost.core.protocols import SlotDriver, SlotFolder
from milepost.core.request import Lease
from milepost.core.slot_files import Capabilities
from milepost.engines.slots.weights import ModelFiles
from milepost.metrics import Metrics
from milepost.state.changes import CacheLost, PlanEnded
from milepost.state.local import State
from milepost.store.io.busy_slots import other_requests
from milepost.store.io.executor import PlanExecutor
from milepost.store.io.keepers import Keeper, TieredFiles, WholeFiles

if TYPE_CHECKING:
    from milepost.store.io.folder_tiers import FolderTiers

log = structlog.get_logger()


class Sighting(NamedTuple):
    """What this replica can see of an engine on its own machine."""

    files: ModelFiles | None = None
    folder: SlotFolder | None = None


@dataclass(frozen=True, slots=True)
class Steering:
    """Runs plans, and knows how each backend's files are kept."""

    state: State
    metrics: Metrics
    tiered: TieredFiles | None = None  # where Milepost owns its engine's memory
    folder_tiers: "FolderTiers | None" = None  # where it does not, and has the folder mounted
    sightings: dict[str, Sighting] = field(default_factory=dict)  # by backend

    async def run(
        self, lease: Lease, driver: SlotDriver | None, folder: SlotFolder | None
    ) -> Progress:
        """Take the steps. The lease's `progress` is right, and is recorded, however this ends."""
        name = lease.candidate.backend
        plan = lease.candidate.plan
        progress = Progress()
        try:
            with self.metrics.survive("prepare"):
                if plan and driver:
                    executor = self._executor(lease, driver, folder, progress)
                    try:
                        await executor.run(plan, partial(self.state.holds, lease))
                    finally:
                        self._count(name, executor)
        finally:
            self.state.record(PlanEnded(lease.ticket, progress))
            lease.progress = progress  # with Redis the ledger has only a copy of it
        if progress.emptied:
            self.state.record(CacheLost(name))
        return progress

    def _executor(
        self, lease: Lease, driver: SlotDriver, folder: SlotFolder | None, progress: Progress
    ) -> PlanExecutor:
        """Make the executor for a lease's plan, with all that the store knows of its backend."""
        name = lease.candidate.backend
        store = self.state.ledger.store
        executor = PlanExecutor(driver, progress=progress)
        executor.other_requests = partial(self._other_requests, lease)
        if store and name in store.backends:
            executor.capabilities = store.backends[name].capabilities
            executor.limits = store.limits
            executor.keeper = self.keeper(name, folder)
            if model_files := self.sightings.get(name, Sighting()).files:
                executor.model_has_changed = model_files.have_changed
        return executor

    def keeper(self, backend: str, folder: SlotFolder | None = None) -> Keeper:
        """Return what keeps a backend's files. `folder` is the mounted one, if there is one."""
        store = self.state.ledger.store
        if store is None or backend not in store.backends:
            return WholeFiles(Capabilities())
        capabilities = store.backends[backend].capabilities
        if capabilities.other_folder:
            folder = None
        readable = self.sightings.get(backend, Sighting()).folder or folder
        whole = WholeFiles(capabilities, folder, readable)
        if self.folder_tiers and folder:
            return self.folder_tiers.keeper(whole)
        return self.tiered or whole

    def _other_requests(self, lease: Lease) -> list[int | None]:
        return other_requests(self.state.ledger.backends[lease.candidate.backend], lease.ticket)

    def _count(self, backend: str, executor: PlanExecutor) -> None:
        """Count what a plan did in the metrics, and log its failures."""
        metrics = self.metrics
        progress = executor.progress
        for step in executor.begun:
            metrics.steps.labels(backend, step).inc()
        for written in progress.written.values():
            metrics.saved_bytes.labels(backend).inc(written.size)
            metrics.step_seconds.labels(backend, "save").inc(written.seconds)
        for thinned in progress.thinned.values():
            metrics.thinned_bytes.labels(backend).inc(thinned.written)
            metrics.step_seconds.labels(backend, "thin").inc(thinned.seconds)
        if progress.restored:
            metrics.step_seconds.labels(backend, "restore").inc(progress.restore_seconds)
        for step, cause in executor.failures:
            metrics.failures.labels("prepare").inc()
            log.warning("steering step failed", backend=backend, step=step, cause=cause)
