"""The prepare phase: run a claim's plan on its backend, and record what came of it."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import structlog

from milepost.core.drivers import StepFailed
from milepost.dialects.priming import PATH, tools_alone
from milepost.engines.backend import Backend
from milepost.engines.engine import whole_number
from milepost.engines.folder import MountedFolder
from milepost.engines.slot_routes import SavesSlots, SlotRoutes
from milepost.gateway.guard import survive
from milepost.metrics import Metrics
from milepost.state.changes import Cleared, Prepared
from milepost.state.claims import Claim
from milepost.state.interface import State
from milepost.store.executor import Executor
from milepost.store.plan import Progress

log = structlog.get_logger()

READ_BACK_SECONDS = 1.0  # the slot stays claimed meanwhile


@dataclass(frozen=True, slots=True)
class Preparer:
    state: State
    folder: MountedFolder | None  # the engines' own, where it is mounted
    metrics: Metrics

    async def run(self, backend: Backend, claim: Claim, progress: Progress, adapters: object = None) -> None:
        """Fill in `progress`, which is right and is recorded however this ends."""
        try:
            with survive("prepare", self.metrics):
                if claim.bid.plan and isinstance(backend.engine, SavesSlots):
                    executor = Executor(backend.engine.driver(backend.link), adapters=adapters, progress=progress)
                    if (store := self.state.ledger.store) and (known := store.backends.get(backend.name)):
                        executor.capabilities, executor.rules = known.capabilities, store.rules
                        executor.folder = None if known.capabilities.other_folder else self.folder
                    try:
                        await executor.run(claim.bid.plan, partial(self.state.holds, claim))
                    finally:
                        self._count(backend.name, executor)
        finally:
            self.state.record(Prepared(backend.name, claim.ticket, progress))
        if progress.emptied:
            self.state.record(Cleared(backend.name))

    async def prime(self, backend: Backend, fields: Mapping[str, Any], slot: int | None) -> int | None:
        """Send a request cut after its tools, and return how many of its tokens were cached. None if that failed."""
        self.metrics.steps.labels(backend.name, "prime").inc()
        cut = tools_alone("messages", fields) or {}
        with suppress(StepFailed):
            answer = await SlotRoutes(backend.link).call(PATH, cut if slot is None else {**cut, "id_slot": slot})
            return whole_number(answer.fields, "usage", "cache_read_input_tokens")
        return None

    async def slot_lengths(self, backend: Backend) -> Sequence[int | None]:
        """Read back each slot's length. Empty if the engine does not say promptly."""
        if isinstance(backend.engine, SavesSlots):
            with suppress(StepFailed, TimeoutError):
                async with asyncio.timeout(READ_BACK_SECONDS):
                    return await backend.engine.driver(backend.link).inspect()
        return ()

    def _count(self, backend: str, executor: Executor) -> None:
        metrics, progress = self.metrics, executor.progress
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
