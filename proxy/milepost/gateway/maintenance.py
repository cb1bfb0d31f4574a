"""The checkpoint store's work between requests: probing backends, saving idle slots, and watching the folder."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import structlog

from milepost.cache.entries import Pressure
from milepost.config import Settings
from milepost.core.compat import Capabilities, CompatGroup
from milepost.core.drivers import StepFailed, Unreachable
from milepost.engines.backend import Backend
from milepost.engines.slot_routes import SavesSlots
from milepost.gateway.fleet import Fleet
from milepost.gateway.guard import survive
from milepost.gateway.preparing import Preparer
from milepost.gateway.pressure import read_gauges
from milepost.gateway.probing import OTHER_FOLDER, founder, probe_files
from milepost.state.changes import Probed, Relieved
from milepost.state.claims import Claim, Report
from milepost.state.interface import State
from milepost.store.jobs import Occasion
from milepost.store.plan import Plan, Progress
from milepost.store.store import Store

log = structlog.get_logger()

TICK = 0.5
IDLE_SECONDS = 2.0  # short, because an engine that falls asleep drops its slots unsaved
PROBE_SECONDS = 300.0  # it prefills about 1,100 tokens, perhaps on a CPU
LEAVING_SECONDS = 10.0
RETRY_SECONDS = 30.0  # after a probe that got no answer
GATE_POLL = 0.02


class StoreMaintenance:
    def __init__(
        self, fleet: Fleet, state: State, preparer: Preparer, settings: Settings, clock: Callable[[], float]
    ) -> None:
        assert state.ledger.store is not None
        self._fleet = fleet
        self._state = state
        self._store: Store = state.ledger.store
        self._preparer = preparer
        self._folder = settings.checkpoint_dir
        self._founder = founder(settings)
        self._clock = clock
        self._wake = asyncio.Event()
        self._tidied: dict[str, float | None] = {}  # each backend's `idle_since`, as of its last idle job
        self._retry: dict[str, float] = {}
        self._jobs: dict[tuple[str, Occasion], asyncio.Task[None]] = {}

    def notify(self) -> None:
        if self._store.notices or any(self._store.backends[each.name].pending for each in self._steered()):
            self._wake.set()

    async def probe_backends(self) -> None:
        while True:
            self._wake.clear()
            while self._store.notices:
                name, warning = self._store.notices.popleft()
                log.warning(warning, backend=name)
            with survive("steer", self._preparer.metrics):
                # One at a time, in an order that replicas agree on, so that the second finds the first's marker.
                if backend := next((each for each in self._steered() if self._is_due(each)), None):
                    await self._probe(backend)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), TICK)

    async def keep_house(self) -> None:
        if folder := self._preparer.folder:
            with survive("steer", self._preparer.metrics):
                await folder.make_all_private()
        while True:
            with survive("steer", self._preparer.metrics):
                await self._watch_folder()
                self._tidied = {each.name: self._tidied.get(each.name) for each in self._steered()}
                for backend in self._steered():
                    standing = self._state.ledger.standings[backend.name]
                    if backend.draining:  # requests that were running at the order have ended since
                        await self.run_job(backend, Occasion.LEAVING)
                    elif (
                        standing.pause(self._clock()) >= IDLE_SECONDS
                        and self._tidied.get(backend.name) != standing.idle_since
                    ):
                        await self.run_job(backend, Occasion.IDLE)
                        self._tidied[backend.name] = standing.idle_since
            await asyncio.sleep(TICK)

    async def relieve(self, pressure: Pressure, backend: str | None = None) -> int:
        """Drop saved conversations, free their bytes, and return how many they were."""
        dropped = self._state.record(Relieved(pressure, backend))
        if dropped:
            log.warning("memory pressure", pressure=pressure, dropped=dropped, backend=backend)
        await self.everywhere(Occasion.PURGE)
        return dropped

    async def retire(self) -> None:
        """Save what the slots hold, since Milepost is stopping and will not remember it."""
        with survive("steer", self._preparer.metrics), suppress(TimeoutError):
            async with asyncio.timeout(LEAVING_SECONDS):
                await self.everywhere(Occasion.LEAVING)
        for job in self._jobs.values():
            job.cancel()

    async def everywhere(self, occasion: Occasion) -> None:
        for backend in self._steered():
            await self.run_job(backend, occasion)

    def soon(self, backend: Backend, occasion: Occasion) -> "asyncio.Task[None]":
        """Start a job that goes on when whoever asked for it stops waiting."""
        key = (backend.name, occasion)
        if key not in self._jobs:
            self._jobs[key] = asyncio.create_task(self._run_job_safely(backend, occasion))
            self._jobs[key].add_done_callback(lambda _: self._jobs.pop(key))
        return self._jobs[key]

    async def run_job(self, backend: Backend, occasion: Occasion) -> None:
        while backend.usable and (plan := self._state.ledger.job(backend.name, occasion, self._clock())).steps:
            if claim := await self._claim(backend, plan):
                try:
                    await self._preparer.run(backend, claim, Progress())
                finally:
                    self._state.release(claim, Report())
                return
            await asyncio.sleep(GATE_POLL)

    async def _run_job_safely(self, backend: Backend, occasion: Occasion) -> None:
        with survive("steer", self._preparer.metrics):
            await self.run_job(backend, occasion)

    def _steered(self) -> list[Backend]:
        backends = sorted(self._fleet.backends.values(), key=lambda backend: backend.name)
        return [each for each in backends if each.usable and each.name in self._store.backends]

    def _is_due(self, backend: Backend) -> bool:
        return self._store.backends[backend.name].pending or self._clock() >= self._retry.get(
            backend.name, float("inf")
        )

    async def _claim(self, backend: Backend, plan: Plan) -> Claim | None:
        ledger = self._state.ledger
        if ledger.standings[backend.name].preparing is not None or self._store.adrift:
            return None
        return await self._state.claim(*ledger.job_bid(backend.name, plan))

    async def _probe(self, backend: Backend) -> None:
        before = self._store.backends[backend.name].capabilities
        probing = any(lease.ask is None and not lease.plan.steps for lease in self._store.leases.values())
        if probing or (claim := await self._claim(backend, Plan())) is None:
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
            self._state.record(Probed(backend.name, found, group))
            self._state.release(claim, Report())
        if found.reason and found.reason != (before.reason if retrying else None):
            log.warning(f"no checkpoints are saved for this backend: {found.reason}", backend=backend.name)
        elif group:
            sizes = {"bytes_per_token": round(group.sizes.per_token), "bytes_per_checkpoint": group.sizes.checkpoint}
            log.info("backend saves checkpoints", backend=backend.name, vault=group.id, **sizes)
        if found.other_folder:
            log.warning(OTHER_FOLDER, backend=backend.name)

    async def _find(self, backend: Backend, before: Capabilities) -> tuple[Capabilities, CompatGroup | None] | None:
        engine, groups = backend.engine, self._store.catalogue.groups
        if not isinstance(engine, SavesSlots) or backend.description is None:
            return None
        description = replace(backend.description, instance=await engine.driver(backend.link).instance())
        same = description.instance and (before.instance, before.model) == (description.instance, description.model)
        if (
            same and before.resumes and (group := groups.get(before.group or ""))
        ):  # a probe would wake it, and cost it a slot
            folder = self._preparer.folder
            missing = folder is not None and group.marker_bytes > 0 and await folder.size(group.marker) is None
            return replace(before, other_folder=missing), group
        return await probe_files(backend, engine, description, [*groups.values()], self._preparer.folder, self._founder)

    async def _watch_folder(self) -> None:
        if self._folder is None:
            return
        with suppress(FileNotFoundError):  # probing a backend reports that
            gauges = await asyncio.to_thread(read_gauges, self._folder)
            self._store.in_ram = gauges.in_ram
            if gauges.pause != self._store.paused:
                log.warning(
                    "saves are paused" if gauges.pause else "saves resume", disk=gauges.disk, memory=gauges.memory
                )
                self._store.paused = gauges.pause
            if gauges.pressure and self._store.catalogue.files:
                await self.relieve(gauges.pressure)
