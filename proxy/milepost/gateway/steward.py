"""The checkpoint store's work between requests: trying backends, saving idle slots, and watching the folder."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import structlog

from milepost.cache.entries import Pressure
from milepost.engines.backend import Backend
from milepost.engines.engine import Description
from milepost.engines.link import NETWORK_ERRORS
from milepost.engines.slot_files import Saving, StepRefused
from milepost.gateway.fleet import Fleet
from milepost.gateway.guard import survive
from milepost.gateway.preparing import Preparer, size_of
from milepost.gateway.pressure import read_gauges
from milepost.state.changes import Cleared, Prepared, Relieved, Tried
from milepost.state.claims import Claim, Report
from milepost.state.interface import State
from milepost.steering.chores import Occasion
from milepost.steering.stance import Finding
from milepost.steering.steps import Plan, Progress
from milepost.steering.store import Store
from milepost.steering.vault import Vault

log = structlog.get_logger()

TICK = 1.0
IDLE_SECONDS = 10.0
TRIAL_SECONDS = 60.0
LEAVING_SECONDS = 10.0
RETRY_SECONDS = 30.0  # after a trial that got no answer
GATE_POLL = 0.02


class Steward:
    def __init__(
        self, fleet: Fleet, state: State, store: Store, preparer: Preparer, clock: Callable[[], float]
    ) -> None:
        self._fleet = fleet
        self._state = state
        self._store = store
        self._preparer = preparer
        self._clock = clock
        self._wake = asyncio.Event()
        self._active: dict[str, float] = {}  # when each backend last had a request; absent once it has been tidied
        self._retry: dict[str, float] = {}
        self._chores: dict[tuple[str, Occasion], asyncio.Task[None]] = {}

    def stir(self) -> None:
        now = self._clock()
        self._active |= {visit.backend: now for visit in self._store.visits.values() if visit.ask}
        if self._store.notices or any(self._store.stances[each.name].pending for each in self._steered()):
            self._wake.set()

    async def try_backends(self) -> None:
        while True:
            self._wake.clear()
            while self._store.notices:
                name, warning = self._store.notices.popleft()
                log.warning(warning, backend=name)
            with survive("steer", self._preparer.metrics):
                # One at a time, in an order that replicas agree on, so that the second finds the first's marker.
                if backend := next((each for each in self._steered() if self._is_due(each)), None):
                    await self._try(backend)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), TICK)

    async def keep_house(self) -> None:
        while True:
            await asyncio.sleep(TICK)
            with survive("steer", self._preparer.metrics):
                await self._watch_folder()
                for backend in self._steered():
                    if self._clock() - self._active.get(backend.name, float("inf")) >= IDLE_SECONDS:
                        del self._active[backend.name]
                        await self.chore(backend, Occasion.IDLE)
                    elif backend.draining:  # requests that were running at the order have ended since
                        await self.chore(backend, Occasion.LEAVING)

    async def relieve(self, pressure: Pressure, backend: str | None = None) -> int:
        """Drop saved conversations, free their bytes, and return how many they were."""
        dropped = self._state.record(Relieved(pressure, backend))
        if dropped:
            log.warning("memory pressure", pressure=pressure, dropped=dropped, backend=backend)
        await self.everywhere(Occasion.PURGE)
        return dropped

    async def retire(self) -> None:
        """Milepost is stopping, and will not remember what the slots hold."""
        with survive("steer", self._preparer.metrics), suppress(TimeoutError):
            async with asyncio.timeout(LEAVING_SECONDS):
                await self.everywhere(Occasion.LEAVING)
        for chore in self._chores.values():
            chore.cancel()

    async def everywhere(self, occasion: Occasion) -> None:
        for backend in self._steered():
            await self.chore(backend, occasion)

    def soon(self, backend: Backend, occasion: Occasion) -> "asyncio.Task[None]":
        """A chore that goes on when whoever asked for it stops waiting."""
        key = (backend.name, occasion)
        if key not in self._chores:
            self._chores[key] = asyncio.create_task(self._chore_safely(backend, occasion))
            self._chores[key].add_done_callback(lambda _: self._chores.pop(key))
        return self._chores[key]

    async def _chore_safely(self, backend: Backend, occasion: Occasion) -> None:
        with survive("steer", self._preparer.metrics):
            await self.chore(backend, occasion)

    async def chore(self, backend: Backend, occasion: Occasion) -> None:
        while backend.usable and (plan := self._state.ledger.chore(backend.name, occasion, self._clock())).steps:
            if claim := await self._claim(backend, plan):
                await self._carry_out(backend, claim, plan)
                return
            await asyncio.sleep(GATE_POLL)

    def _steered(self) -> list[Backend]:
        backends = sorted(self._fleet.backends.values(), key=lambda backend: backend.name)
        return [each for each in backends if each.usable and each.name in self._store.stances]

    def _is_due(self, backend: Backend) -> bool:
        return self._store.stances[backend.name].pending or self._clock() >= self._retry.get(backend.name, float("inf"))

    async def _claim(self, backend: Backend, plan: Plan) -> Claim | None:
        stance = self._store.stances.get(backend.name)
        if stance is None or stance.starting is not None or self._store.adrift:
            return None
        return await self._state.claim(*self._state.ledger.errand(backend.name, plan))

    async def _carry_out(self, backend: Backend, claim: Claim, plan: Plan) -> None:
        progress = Progress()
        try:
            instance, holds = self._store.instance(backend.name), partial(self._state.holds, claim)
            if not await self._preparer.run(backend, instance, plan, (), progress, holds):
                self._state.record(Cleared(backend.name))
        finally:
            self._state.record(Prepared(backend.name, claim.ticket, progress))
            self._state.release(claim, Report())

    async def _try(self, backend: Backend) -> None:
        engine, description = backend.engine, backend.description
        before = self._store.stances[backend.name].finding
        trying = any(visit.ask is None and not visit.plan.steps for visit in self._store.visits.values())
        if trying or (claim := await self._claim(backend, Plan())) is None:
            return
        finding, vault = Finding(aborts=True, reason="it could not be tried"), None
        retrying = self._retry.pop(backend.name, None) is not None
        try:
            if isinstance(engine, Saving) and description:
                async with asyncio.timeout(TRIAL_SECONDS):
                    finding, vault = await self._find(backend, engine, description, Finding() if retrying else before)
        except StepRefused as error:
            finding = replace(finding, reason=str(error))
        except NETWORK_ERRORS:
            self._retry[backend.name] = self._clock() + RETRY_SECONDS
        finally:
            self._state.record(Tried(backend.name, finding, vault))
            self._state.release(claim, Report())
        if finding.reason and finding.reason != (before.reason if retrying else None):
            log.warning(f"no checkpoints are saved for this backend: {finding.reason}", backend=backend.name)
        elif vault:
            per_token = round(vault.sizes.per_token)
            log.info("backend saves checkpoints", backend=backend.name, vault=vault.id, bytes_per_token=per_token)

    async def _find(
        self, backend: Backend, engine: Saving, description: Description, before: Finding
    ) -> tuple[Finding, Vault | None]:
        description = replace(description, instance=await engine.instance(backend.link))
        vaults = self._store.catalogue.vaults
        same = description.instance and (before.instance, before.model) == (description.instance, description.model)
        if same and before.vault in vaults:  # a trial would wake it, and cost it a slot
            return before, vaults[before.vault]
        sound = [
            vault if await self._is_sound(vault) else replace(vault, marker_bytes=0) for vault in [*vaults.values()]
        ]
        finding, vault = await engine.try_out(backend.link, backend.name, description, sound)
        if vault and vault.marker_bytes and self._preparer.folder and await self._marker_size(vault) is None:
            log.warning("--checkpoint-dir is not this backend's --slot-save-path", backend=backend.name)
        return finding, vault

    async def _is_sound(self, vault: Vault) -> bool:
        return await self._marker_size(vault) in (vault.marker_bytes, None)

    async def _marker_size(self, vault: Vault) -> int | None:
        if (folder := self._preparer.folder) is None:
            return None
        return await asyncio.get_running_loop().run_in_executor(self._preparer.executor, size_of, folder / vault.marker)

    async def _watch_folder(self) -> None:
        if (folder := self._preparer.folder) is None:
            return
        with suppress(FileNotFoundError):  # trying a backend reports that
            gauges = await asyncio.get_running_loop().run_in_executor(self._preparer.executor, read_gauges, folder)
            if gauges.pause != self._store.paused:
                log.warning(
                    "saves are paused" if gauges.pause else "saves resume", disk=gauges.disk, memory=gauges.memory
                )
                self._store.paused = gauges.pause
            if gauges.pressure and self._store.catalogue.files:
                await self.relieve(gauges.pressure)
