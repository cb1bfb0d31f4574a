"""The store's work between requests: probing backends, saving idle slots, watching the folder."""

import asyncio
from collections.abc import Callable, Container
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import replace
from functools import partial

import structlog

from milepost.config import Settings
from milepost.core.plan import Inspect, Plan
from milepost.core.protocols import StepFailed
from milepost.core.request import Usage
from milepost.core.retention import Pressure
from milepost.fleet.pools import Backend, Fleet
from milepost.state.queue import AdmissionQueue
from milepost.store.changes import PressureReported
from milepost.store.io.folder import make_all_private
from milepost.store.io.pressure import read_gauges
from milepost.store.jobs import MIN_PAUSE_SECONDS, Job, may_save_all, next_save_bytes
from milepost.store.store import CheckpointStore
from milepost.store.upkeep.probe import mounted_folder
from milepost.store.upkeep.prober import Prober
from milepost.store.upkeep.purging import unlink_dropped
from milepost.store.upkeep.steering import Steering
from milepost.store.upkeep.syncing import SyncWatch
from milepost.store.upkeep.turns import GATE_POLL, IDLE_SECONDS, Turns, acquire
from milepost.store.view import MAX_CASUAL_BYTES

log = structlog.get_logger()

TICK = 0.5
PROBE_POLL = 0.05  # seconds between looks for a request that waits for a probe
JUST_REPLIED_SECONDS = 0.3
LEAVING_TIMEOUT = 10.0
PROBE_ENDING_TIMEOUT = 1.0


class StoreMaintenance:
    """Runs the probers and the jobs of all backends."""

    def __init__(
        self,
        settings: Settings,
        fleet: Fleet,
        steering: Steering,
        queue: AdmissionQueue,
        executor: Executor,
        clock: Callable[[], float],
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
        self._replied = asyncio.Event()
        # Each backend's `idle_since` when an idle job last failed.
        self._failed_pause: dict[str, float | None] = {}
        self._queue = queue
        self._executor = executor
        self._syncs = SyncWatch(fleet, state, clock)
        self._probers: dict[Backend, Prober] = {}
        self._probing: dict[Backend, asyncio.Task[None]] = {}
        self._awaiting_lease: list[Backend] = []  # once for each job that waits there
        self._retiring = False
        self._jobs: dict[tuple[str, Job], asyncio.Task[None]] = {}

    def notify(self) -> None:
        """Wake the loops that have something to do: log, identify a backend, or save."""
        if self._store.limits.owns_memory and any(map(self._has_just_replied, self._steered())):
            self._replied.set()
        known = (self._store.backends[backend.name] for backend in self._steered())
        if self._store.notices or any(backend.pending for backend in known):
            self._wake.set()

    async def probe_backends(self) -> None:
        """Keep every backend's prober going, side by side."""
        try:
            while True:
                self._wake.clear()
                while self._store.notices:
                    name, warning = self._store.notices.popleft()
                    log.warning(warning, backend=name)
                with self._survive():
                    self._forget_probers(keeping=set(self._fleet.backends.values()))
                    self._syncs.judge()
                    # One that seems to be down may still be tried, and a request must not wait
                    # there for ever.
                    awaited = {
                        waiting.backend
                        for waiting in self._queue.waiting()
                        if waiting.reason == "probe"
                    }
                    for backend in self._fleet.backends.values():
                        may_answer = backend.usable or backend.name in awaited
                        if may_answer and backend.name in self._store.backends:
                            self._probe(backend)
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._poll_seconds()):
                        await self._wake.wait()
        finally:
            self._forget_probers(keeping=())
            # A cancelled probe still erases its slot, which it must do before the sessions close.
            ending = asyncio.gather(*self._probing.values(), return_exceptions=True)
            with suppress(TimeoutError):
                await asyncio.wait_for(ending, PROBE_ENDING_TIMEOUT)

    async def save_when_idle(self) -> None:
        """Watch the folder, and save slots in pauses and on drained backends, for ever."""
        if folder := self._settings.checkpoint_dir:
            with self._survive():
                await asyncio.to_thread(make_all_private, folder)
        while True:
            self._replied.clear()
            with self._survive():
                await self._watch_folder()
                backends = self._steered()
                self._failed_pause = {
                    backend.name: self._failed_pause.get(backend.name) for backend in backends
                }
                for backend in backends:
                    if backend.draining:  # requests that ran when it was drained have ended since
                        await self.save_slots(backend)
                    elif self._reserve_memory():
                        await self._use_pause(backend)
            with suppress(TimeoutError):
                async with asyncio.timeout(TICK):
                    await self._replied.wait()

    def _has_just_replied(self, backend: Backend) -> bool:
        """Tell whether a backend has just become idle, after a request that followed a pause."""
        state = self._state.ledger.backends.get(backend.name)
        if state is None or state.running or state.last_pause < MIN_PAUSE_SECONDS:
            return False
        return state.since_last_request(self._clock()) <= JUST_REPLIED_SECONDS

    def _reserve_memory(self) -> bool:
        """Have memory kept ready for the next save, and tell whether it is.

        The backends share one reserve, so it is as large as any of them needs.
        """
        tiered = self._steering.tiered
        if tiered is None:
            return True
        ledger = self._state.ledger
        views = [ledger.store_view(backend.name, self._clock()) for backend in self._steered()]
        size = max((next_save_bytes(view) for view in views if view), default=0)
        is_ready = tiered.reserve(size)
        self._store.is_reserving = not is_ready and size > MAX_CASUAL_BYTES
        return is_ready

    async def _use_pause(self, backend: Backend) -> None:
        """Take the idle job's next step. One that achieves nothing is not retried in that pause."""
        ledger = self._state.ledger
        state = ledger.backends.get(backend.name)
        if state is None or self._failed_pause[backend.name] == state.idle_since:
            return
        if self._has_just_replied(backend):
            job = Job.REPLIED
        elif state.pause(self._clock()) >= IDLE_SECONDS:
            job = Job.IDLE
        else:
            return
        due = ledger.job(backend.name, job, self._clock())
        if not due.steps or not await self._try_plan(backend, due):
            return
        next_due = ledger.job(backend.name, job, self._clock())
        if _outline(next_due) == _outline(due):
            self._failed_pause[backend.name] = state.idle_since

    async def relieve(self, pressure: Pressure, backend: str | None = None) -> int:
        """Drop saved conversations, free their bytes, and return how many they were."""
        dropped = self._state.record(PressureReported(pressure, backend))
        if dropped:
            log.warning("memory pressure", pressure=pressure, dropped=dropped, backend=backend)
        await self.everywhere(Job.PURGE)
        return dropped

    async def retire(self) -> None:
        """Save what the slots hold, since Milepost is stopping and will not remember it."""
        self._retiring = True
        with self._survive(), suppress(TimeoutError):
            async with asyncio.timeout(LEAVING_TIMEOUT):
                await self.everywhere(Job.LEAVING)
        for job in self._jobs.values():
            job.cancel()

    async def save_slots(self, backend: Backend) -> bool:
        """Save the idle slots that a backend is about to lose, and tell whether any needed it."""
        return await self.run_job(backend, Job.LEAVING)

    async def everywhere(self, job: Job) -> None:
        """Run a job on each usable backend in turn."""
        for backend in self._steered():
            await self.run_job(backend, job)
        if job is Job.PURGE:
            await unlink_dropped(self._steering, self._settings, self._executor)

    def soon(self, backend: Backend, job: Job) -> "asyncio.Task[None]":
        """Start a job that goes on when whoever asked for it stops waiting."""
        key = (backend.name, job)
        if key not in self._jobs:
            self._jobs[key] = asyncio.create_task(self._run_job_safely(backend, job))
            self._jobs[key].add_done_callback(lambda _: self._jobs.pop(key))
        return self._jobs[key]

    async def run_job(self, backend: Backend, job: Job) -> bool:
        """Run a job once the backend is free for it, and tell whether there was work to do."""
        while backend.usable and job is Job.LEAVING and self._is_about_to_save(backend):  # noqa: ASYNC110
            await asyncio.sleep(GATE_POLL)
        while backend.usable:
            plan = self._state.ledger.job(backend.name, job, self._clock())
            if not plan.steps:
                break
            if await self._try_plan(backend, plan):
                return True
            self._awaiting_lease.append(backend)
            try:
                await asyncio.sleep(GATE_POLL)
            finally:
                self._awaiting_lease.remove(backend)
        return False

    async def _try_plan(self, backend: Backend, plan: Plan) -> bool:
        """Run a plan unless another is running on the backend, and tell whether it ran."""
        lease = await acquire(self._state, backend, plan)
        if lease is None:
            return False
        try:
            await self._steering.run(lease, backend.engine.driver(), self._folder_of(backend))
        finally:
            self._state.release(lease, Usage())
        return True

    async def _run_job_safely(self, backend: Backend, job: Job) -> None:
        with self._survive():
            await self.run_job(backend, job)

    def _steered(self) -> list[Backend]:
        backends = sorted(self._fleet.backends.values(), key=lambda backend: backend.name)
        return [
            backend
            for backend in backends
            if backend.usable and backend.name in self._store.backends
        ]

    def _is_about_to_save(self, backend: Backend) -> bool:
        """Tell whether a backend has unsaved slots, and will have a group in a moment."""
        state = self._state.ledger.backends.get(backend.name)
        is_prober = asyncio.current_task() is self._probing.get(backend)
        if is_prober or not self._store.is_pending(backend.name):
            return False
        return state is not None and self._store.has_unsaved(state)

    def _poll_seconds(self) -> float:
        """Return the time until the next look, which is short if a request may await a probe."""
        known = [self._store.backends[backend.name] for backend in self._steered()]
        if any(backend.pending or backend.capabilities.prospects for backend in known):
            return PROBE_POLL
        return TICK

    def _probe(self, backend: Backend) -> None:
        """Let a backend's prober do what is due, unless it is at it already."""
        if backend not in self._probers:
            save_slots = partial(self.save_slots, backend)
            has_other_work = partial(self._has_other_work, backend)
            turns = Turns(
                backend, self._state, self._queue, self._clock, save_slots, has_other_work
            )
            self._probers[backend] = Prober(
                turns, self._steering, self._settings, self._executor, self._syncs.judge
            )
        if backend not in self._probing:
            self._probing[backend] = asyncio.create_task(self._advance(self._probers[backend]))
            self._probing[backend].add_done_callback(lambda _: self._probing.pop(backend))

    async def _advance(self, prober: Prober) -> None:
        with self._survive():
            await prober.advance()

    def _has_other_work(self, backend: Backend) -> bool:
        return (
            self._retiring or backend in self._awaiting_lease or self._must_put_off_probe(backend)
        )

    def _must_put_off_probe(self, backend: Backend) -> bool:
        """Tell whether the saves that come before a probe might hold up the next turn for long."""
        if self._store.limits.owns_memory or backend.draining:  # none is needed, or no turn comes
            return False
        view = self._state.ledger.store_view(backend.name, self._clock())
        return view is not None and not may_save_all(view)

    def _forget_probers(self, keeping: Container[Backend]) -> None:
        for backend in [backend for backend in self._probers if backend not in keeping]:
            self._probers.pop(backend).close()
            self._steering.sightings.pop(backend.name, None)
            if task := self._probing.get(backend):
                task.cancel()

    async def _watch_folder(self) -> None:
        if (folder := self._settings.checkpoint_dir) is None:
            return
        with suppress(OSError):  # probing a backend reports a folder that cannot be used
            gauges = await asyncio.to_thread(read_gauges, folder)
            if self._store.limits.owns_memory:
                # The tiers give their memory back, and go on by way of the disk.
                gauges = replace(gauges, memory=None)
            self._store.in_ram = gauges.in_ram
            if gauges.pause != self._store.paused:
                news = "saves resume"
                if gauges.pause:
                    news = "saves are paused"
                log.warning(news, disk=gauges.disk, memory=gauges.memory)
                self._store.paused = gauges.pause
            if gauges.pressure and self._store.catalogue.files:
                await self.relieve(gauges.pressure)


def _outline(plan: Plan) -> list[tuple[str, int | None]]:
    """Return each step's kind and slot, which stay the same when a failed step is planned again."""
    return [(step.name, step.slot) for step in plan.steps if not isinstance(step, Inspect)]


async def suggest_store(fleet: Fleet, probed: asyncio.Event) -> None:
    """Tell a user whose engines could save checkpoints that Milepost is not using them."""
    await probed.wait()
    able: list[str] = []
    for backend in list(fleet.backends.values()):
        driver = None if backend.parts else backend.engine.driver()
        with suppress(StepFailed):
            if (
                driver
                and backend.usable
                and not backend.engine.info.asleep
                and await driver.can_save()
            ):
                able.append(backend.name)
                backend.can_save = True
    if able:
        advice = (
            "these backends can save checkpoints; "
            "--steer store would spare them most repeated prefills"
        )
        log.info(advice, backends=able)
