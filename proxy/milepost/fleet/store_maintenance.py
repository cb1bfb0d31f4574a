"""The checkpoint store's work between requests: probing backends, saving idle slots, and watching the folder."""

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import replace
from functools import partial

import structlog

from milepost.config import Settings
from milepost.core.plan import Plan
from milepost.core.protocols import StepFailed, Unreachable
from milepost.core.request import Candidate, Lease, Usage
from milepost.core.retention import Pressure
from milepost.core.slot_files import Capabilities, Probed
from milepost.fleet.pools import Backend, Fleet
from milepost.fleet.steering import Steering
from milepost.fleet.store_probe import OTHER_FOLDER, mounted_folder, probe_files
from milepost.store.changes import FilesProbed, PressureReported
from milepost.store.folder import make_all_private
from milepost.store.planner import Job
from milepost.store.pressure import read_gauges
from milepost.store.store import CheckpointStore

log = structlog.get_logger()

TICK = 0.5
IDLE_SECONDS = 2.0  # short, because an engine that falls asleep drops its slots unsaved
PROBE_SECONDS = 300.0  # it may prefill about 1,100 tokens, perhaps on a CPU
LEAVING_SECONDS = 10.0
RETRY_SECONDS = 30.0  # after a probe that got no answer
GATE_POLL = 0.02


class StoreMaintenance:
    def __init__(
        self, settings: Settings, fleet: Fleet, steering: Steering, executor: Executor, clock: Callable[[], float]
    ) -> None:
        state = steering.state
        assert state.ledger.store is not None
        self._fleet = fleet
        self._state = state
        self._store: CheckpointStore = state.ledger.store
        self._settings = settings
        self._steering = steering
        self._survive = partial(steering.metrics.survive, "steer")
        self._folder_of = partial(mounted_folder, settings, executor=executor)
        self._clock = clock
        self._wake = asyncio.Event()
        self._saved_at: dict[str, float | None] = {}  # each backend's `idle_since`, as of its last idle job
        self._retry: dict[str, float] = {}
        self._jobs: dict[tuple[str, Job], asyncio.Task[None]] = {}

    def notify(self) -> None:
        if self._store.notices or any(self._store.backends[each.name].pending for each in self._steered()):
            self._wake.set()

    async def probe_backends(self) -> None:
        while True:
            self._wake.clear()
            while self._store.notices:
                name, warning = self._store.notices.popleft()
                log.warning(warning, backend=name)
            with self._survive():
                # One at a time, in an order that replicas agree on, so that the second finds the first's marker.
                if backend := next((each for each in self._steered() if self._is_due(each)), None):
                    await self._probe(backend)
            with suppress(TimeoutError):
                async with asyncio.timeout(TICK):
                    await self._wake.wait()

    async def save_when_idle(self) -> None:
        if folder := self._settings.checkpoint_dir:
            with self._survive():
                await asyncio.to_thread(make_all_private, folder)
        while True:
            with self._survive():
                await self._watch_folder()
                self._saved_at = {each.name: self._saved_at.get(each.name) for each in self._steered()}
                for backend in self._steered():
                    state = self._state.ledger.backends[backend.name]
                    if backend.draining:  # requests that were running at the override have ended since
                        await self.run_job(backend, Job.LEAVING)
                    elif (
                        state.pause(self._clock()) >= IDLE_SECONDS
                        and self._saved_at.get(backend.name) != state.idle_since
                    ):
                        await self.run_job(backend, Job.IDLE)
                        self._saved_at[backend.name] = state.idle_since
            await asyncio.sleep(TICK)

    async def relieve(self, pressure: Pressure, backend: str | None = None) -> int:
        """Drop saved conversations, free their bytes, and return how many they were."""
        dropped = self._state.record(PressureReported(pressure, backend))
        if dropped:
            log.warning("memory pressure", pressure=pressure, dropped=dropped, backend=backend)
        await self.everywhere(Job.PURGE)
        return dropped

    async def retire(self) -> None:
        """Save what the slots hold, since Milepost is stopping and will not remember it."""
        with self._survive(), suppress(TimeoutError):
            async with asyncio.timeout(LEAVING_SECONDS):
                await self.everywhere(Job.LEAVING)
        for job in self._jobs.values():
            job.cancel()

    async def everywhere(self, job: Job) -> None:
        for backend in self._steered():
            await self.run_job(backend, job)

    def soon(self, backend: Backend, job: Job) -> "asyncio.Task[None]":
        """Start a job that goes on when whoever asked for it stops waiting."""
        key = (backend.name, job)
        if key not in self._jobs:
            self._jobs[key] = asyncio.create_task(self._run_job_safely(backend, job))
            self._jobs[key].add_done_callback(lambda _: self._jobs.pop(key))
        return self._jobs[key]

    async def run_job(self, backend: Backend, job: Job) -> bool:
        """Run a job once the backend is free for it, and tell whether there was anything to do."""
        while backend.usable and (plan := self._state.ledger.job(backend.name, job, self._clock())).steps:
            if lease := await self._acquire(backend, plan):
                try:
                    await self._steering.run(lease, backend.engine.driver(), self._folder_of(backend))
                finally:
                    self._state.release(lease, Usage())
                return True
            await asyncio.sleep(GATE_POLL)
        return False

    async def _run_job_safely(self, backend: Backend, job: Job) -> None:
        with self._survive():
            await self.run_job(backend, job)

    def _steered(self) -> list[Backend]:
        backends = sorted(self._fleet.backends.values(), key=lambda backend: backend.name)
        return [each for each in backends if each.usable and each.name in self._store.backends]

    def _is_due(self, backend: Backend) -> bool:
        return self._store.backends[backend.name].pending or self._clock() >= self._retry.get(backend.name, math.inf)

    async def _acquire(self, backend: Backend, plan: Plan) -> Lease | None:
        ledger = self._state.ledger
        if ledger.backends[backend.name].preparing is not None or self._store.adrift:
            return None
        return await self._state.acquire(None, Candidate(backend=backend.name, plan=plan))

    async def _probe(self, backend: Backend) -> None:
        before = self._store.backends[backend.name].capabilities
        plans = (each.candidate.plan for each in self._state.ledger.leases.values() if each.request is None)
        probing = any(plan and not plan.steps for plan in plans)
        if probing or (lease := await self._acquire(backend, Plan())) is None:
            return
        found, group = Capabilities(reason="it could not be probed"), None
        retrying = self._retry.pop(backend.name, None) is not None
        try:
            async with asyncio.timeout(PROBE_SECONDS):
                found, group = await self._find(backend, Capabilities() if retrying else before) or (found, group)
        except (Unreachable, TimeoutError):
            self._retry[backend.name] = self._clock() + RETRY_SECONDS
        except StepFailed as error:
            found = replace(found, reason=str(error))
        finally:
            self._state.record(FilesProbed(backend.name, found, group))
            self._state.release(lease, Usage())
        if found.reason and found.reason != (before.reason if retrying else None):
            log.warning(f"no checkpoints are saved for this backend: {found.reason}", backend=backend.name)
        elif group:
            sizes = {"bytes_per_token": round(group.sizes.per_token), "bytes_per_checkpoint": group.sizes.checkpoint}
            log.info("backend saves checkpoints", backend=backend.name, group=group.id, **sizes)
        if found.other_folder:
            log.warning(OTHER_FOLDER, backend=backend.name)

    async def _find(self, backend: Backend, before: Capabilities) -> Probed | None:
        engine, groups, folder = backend.engine, self._store.catalogue.groups, self._folder_of(backend)
        if (driver := engine.driver()) is None:
            return None
        instance, group = await driver.instance(), groups.get(before.group or "")
        same_process = instance and (before.instance, before.model) == (instance, engine.info.model)
        if same_process and before.resumes and group:  # a probe would wake it, and cost it a slot
            missing = folder is not None and group.marker_bytes > 0 and await folder.size(group.marker) is None
            return replace(before, other_folder=missing), group
        found, group = await probe_files(backend, [*groups.values()], folder, self._settings)
        return replace(found, instance=instance), group

    async def _watch_folder(self) -> None:
        if (folder := self._settings.checkpoint_dir) is None:
            return
        with suppress(FileNotFoundError):  # probing a backend reports that
            gauges = await asyncio.to_thread(read_gauges, folder)
            self._store.in_ram = gauges.in_ram
            if gauges.pause != self._store.paused:
                log.warning(
                    "saves are paused" if gauges.pause else "saves resume", disk=gauges.disk, memory=gauges.memory
                )
                self._store.paused = gauges.pause
            if gauges.pressure and self._store.catalogue.files:
                await self.relieve(gauges.pressure)


async def suggest_store(fleet: Fleet, probed: asyncio.Event) -> None:
    """Tell a user whose engines could save checkpoints that Milepost is not using them."""
    await probed.wait()
    able: list[str] = []
    for backend in list(fleet.backends.values()):
        driver = None if backend.parts else backend.engine.driver()
        with suppress(StepFailed):
            if driver and backend.usable and not backend.engine.info.asleep and await driver.can_save():
                able.append(backend.name)
                backend.can_save = True
    if able:
        log.info(
            "these backends can save checkpoints; --steer store would spare them most repeated prefills", backends=able
        )
