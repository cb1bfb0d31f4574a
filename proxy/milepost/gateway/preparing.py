"""The prepare phase: carry out a plan's steps on a backend. A step that fails costs a cache miss at worst."""

import asyncio
import secrets
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import structlog

from milepost.engines import slot_files
from milepost.engines.backend import Backend
from milepost.engines.link import NETWORK_ERRORS
from milepost.engines.slot_files import Priming, Saving, StepRefused
from milepost.metrics import Metrics
from milepost.steering.saved import Saved
from milepost.steering.scene import SHORTEST_GAIN
from milepost.steering.steps import Discard, Fork, Plan, Prime, Progress, Restore, Save, Scrub, Step

log = structlog.get_logger()

FILE_SECONDS = 600.0  # a save waits for the engine's current batch, and may be many gigabytes
FIRST_POLL = 0.005
MOST_POLLS = 11  # each twice as far off as the last


@dataclass(frozen=True, slots=True)
class Preparer:
    folder: Path | None  # the engines' own, where it is mounted
    executor: Executor
    metrics: Metrics

    async def run(
        self,
        backend: Backend,
        instance: str,
        plan: Plan,
        ids: Sequence[int],
        progress: Progress,
        holds: Callable[[], bool],
    ) -> bool:
        """False, with nothing done, if the engine is not the one planned for. `progress` is right however this ends."""
        engine = backend.engine
        if not isinstance(engine, Saving):
            return True
        errand = _Errand(self, backend, engine, ids, progress)
        try:
            # Probes are seconds apart, and new weights must never be given an old file.
            if instance and await engine.instance(backend.link) not in (instance, ""):
                return False
            for step in plan.steps:
                if not isinstance(step, Fork) and not holds():
                    await errand.abandon(plan)
                    return True
                await errand.take(step)
                if progress.restored is False:  # the rest was worked out from that file
                    return True
            progress.complete = True
        except (StepRefused, *NETWORK_ERRORS) as error:
            errand.failed("plan", error)
        return True

    async def until_taken(
        self, backend: Backend, slot: int | None, others: int, answered: Callable[[], object]
    ) -> None:
        """Return once the engine runs a request that has just been sent, beside `others`."""
        engine = backend.engine
        if not isinstance(engine, Priming):
            return
        with suppress(*NETWORK_ERRORS):
            for poll in range(MOST_POLLS):
                await asyncio.sleep(FIRST_POLL * 2**poll)
                busy = None if answered() else await engine.busy_slots(backend.link)
                if answered() or (busy is not None and (len(busy) > others if slot is None else slot in busy)):
                    return


@dataclass(slots=True)
class _Errand:
    preparer: Preparer
    backend: Backend
    engine: Saving
    ids: Sequence[int]
    progress: Progress
    mark: int = field(default_factory=lambda: secrets.randbelow(2**31))
    room: bool = True  # every file that had to make way has gone

    async def take(self, step: Step) -> None:
        self.preparer.metrics.steps.labels(self.backend.name, type(step).__name__.lower()).inc()
        match step:
            case Scrub(slot):
                await self._primer.scrub(self.backend.link, slot, self.mark)
            case Fork(slot, position):
                # No earlier fork may be the same, and neither token may be the prompt's own.
                wrong = [10 + self.mark % 89 + 100 * (self.ids[position - 1] < 100), 10 + self.mark % 97]
                await self._read(slot, [*self.ids[: position - 1], *wrong])
            case Prime(slot, position):
                await self._read(slot, self.ids[:position])
                self.progress.primed = position
            case Discard():
                await _unbroken(self._discard(step))
            case Restore():
                await _unbroken(self._restore(step))
            case Save():
                await _unbroken(self._save(step))

    async def abandon(self, plan: Plan) -> None:
        """The claim is lost. Only what keeps the request from aborting the engine is still done."""
        self.failed("plan", StepRefused("the claim was lost"))
        if isinstance(self.engine, Priming) and len(self.ids) > 1:
            await self.take(Fork(plan.slot, len(self.ids)))
        elif isinstance(self.engine, Priming) and plan.slot is not None:
            await self.take(Scrub(plan.slot))

    def failed(self, step: str, error: BaseException) -> None:
        self.preparer.metrics.failures.labels("prepare").inc()
        cause = str(error) if isinstance(error, StepRefused) else type(error).__name__
        log.warning("steering step failed", backend=self.backend.name, step=step, cause=cause)

    @property
    def _primer(self) -> Priming:
        if not isinstance(self.engine, Priming):
            raise StepRefused("the engine cannot be primed")
        return self.engine

    async def _read(self, slot: int | None, ids: Sequence[int]) -> None:
        progress = self.progress
        read = await self._primer.read(self.backend.link, progress.slot if slot is None else slot, ids)
        progress.slot, progress.cached = read.slot, read.cached if progress.cached is None else progress.cached
        progress.read_tokens += read.tokens
        progress.read_seconds += read.seconds

    async def _discard(self, step: Discard) -> None:
        try:
            if step.slot is not None:
                await self._primer.erase(self.backend.link, step.slot)
                await slot_files.save(self.backend.link, step.slot, step.junk.name)
            elif folder := self.preparer.folder:
                await asyncio.get_running_loop().run_in_executor(
                    self.preparer.executor, (folder / step.junk.name).unlink, True
                )
            self.progress.discarded.append(step.junk.name)
        except (StepRefused, PermissionError, IsADirectoryError) as error:
            self.room = False
            self.failed("discard", error)

    async def _restore(self, step: Restore) -> None:
        try:
            await self._check_size(step.file)
            await self._restore_once(step)
            if not await self._undisturbed(step.slot):
                self.progress.intruded = True
                await self._primer.scrub(self.backend.link, step.slot, self.mark)
                await self._restore_once(step)
                if not await self._undisturbed(step.slot):
                    self.progress.restored = None
                    await self._primer.scrub(self.backend.link, step.slot, self.mark)
        except StepRefused as error:
            self.progress.restored = False
            self.failed("restore", error)
            if isinstance(self.engine, Priming):  # the slot may hold a file that is not the one expected
                await self.engine.scrub(self.backend.link, step.slot, self.mark)

    async def _restore_once(self, step: Restore) -> None:
        restored = await slot_files.restore(self.backend.link, step.slot, step.file.name)
        if restored.tokens != step.file.tokens:
            raise StepRefused(f"the file holds {restored.tokens} tokens, not {step.file.tokens}")
        self.progress.restored, self.progress.restore_seconds = True, restored.seconds

    async def _undisturbed(self, slot: int) -> bool:
        return not isinstance(self.engine, Priming) or await self.engine.is_marked(self.backend.link, slot, self.mark)

    async def _check_size(self, file: Saved) -> None:
        """A file that is a few bytes short aborts llama.cpp."""
        if (folder := self.preparer.folder) is None:
            return
        size = await asyncio.get_running_loop().run_in_executor(self.preparer.executor, size_of, folder / file.name)
        if size not in (file.size, None):  # the engine reports a missing file safely, and its folder may be another
            raise StepRefused(f"the file has {size} bytes, not {file.size}")

    async def _save(self, step: Save) -> None:
        file, slot = step.file, self.progress.slot if step.slot is None else step.slot
        if slot is None or not self.room:
            return
        self.progress.begun.append(file.name)
        try:
            written = await slot_files.save(self.backend.link, slot, file.name)
            self.preparer.metrics.saved_bytes.labels(self.backend.name).inc(written.size)
            if abs(written.tokens - file.tokens) > self._slack(file):
                self.progress.intruded |= written.tokens > 0
                raise StepRefused(f"the slot held {written.tokens} tokens, not {file.tokens}")
            self.progress.written[file.name] = written
        except StepRefused as error:
            self.failed("save", error)

    def _slack(self, file: Saved) -> int:
        """A primed slot's length is known to the token. Others end in a reply, and may have been estimated."""
        if not isinstance(self.engine, Priming):
            return SHORTEST_GAIN + file.tokens // 8
        return SHORTEST_GAIN if file.trimmable else 0


def size_of(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except OSError:
        return None


async def _unbroken(work: Coroutine[Any, Any, None]) -> None:
    """An engine goes on writing when its caller leaves, so the file's name must stay reserved until it is done."""
    task = asyncio.create_task(asyncio.wait_for(work, FILE_SECONDS))
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.gather(task, return_exceptions=True)
        raise
