"""Carry out a plan's steps on one backend. A step that fails costs a cache miss at worst."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from milepost.core.plan import Discard, Erase, Inspect, Plan, Progress, Restore, Save, Scrub, Step
from milepost.core.protocols import NeverReached, SlotDriver, StepFailed, Unreachable
from milepost.core.slot_files import Capabilities, SlotFile
from milepost.store.io.keepers import Keeper, WholeFiles
from milepost.store.limits import StoreLimits
from milepost.store.thinning import kept_checkpoints
from milepost.store.view import SHORTEST_GAIN, UNSEEN_REPLY

FILE_SECONDS = 600.0  # a save waits for the engine's current batch, and may be many gigabytes
RELEASE_POLL = 0.02
MAX_RELEASE_POLLS = 100  # llama.cpp takes up to a second to notice a cancel


@dataclass(slots=True)
class PlanExecutor:
    """One run of one plan. `progress` is right however the run ends."""

    driver: SlotDriver
    keeper: Keeper = field(default_factory=lambda: WholeFiles(Capabilities()))
    model_has_changed: Callable[[], Awaitable[bool]] | None = None  # on disk, where that can be seen
    other_requests: Callable[[], Sequence[int | None]] = tuple  # the slot that each of those running there named
    capabilities: Capabilities = field(default_factory=Capabilities)
    limits: StoreLimits = field(default_factory=StoreLimits)
    progress: Progress = field(default_factory=Progress)
    begun: list[str] = field(default_factory=list)  # the names of the steps
    failures: list[tuple[str, str]] = field(default_factory=list)  # steps, and their causes
    _has_room: bool = True  # every file that had to make way has gone
    _taken: set[int] = field(default_factory=set)  # slots

    async def run(self, plan: Plan, holds: Callable[[], bool] = lambda: True) -> None:
        """Take the steps for as long as `holds` says that the lease does. After that, others may use the same names."""
        progress = self.progress
        try:
            progress.emptied = await self._has_other_weights(plan)
            for step in plan.steps:
                if progress.emptied or progress.restored is False:
                    return
                if not holds():
                    raise StepFailed("the lease was lost")
                if await self._slot_is_taken(step):
                    continue
                self.begun.append(step.name)
                await self._take(step)
            progress.complete = not progress.emptied
        except (StepFailed, TimeoutError) as error:
            self.failures.append(("plan", str(error) or type(error).__name__))

    async def _has_other_weights(self, plan: Plan) -> bool:
        """Ask now, since probes are seconds apart, and new weights must never be given an old file."""
        instance, adapters = self.capabilities.instance, self.capabilities.adapters
        if plan.touches_files:
            if instance and await self.driver.instance() not in (instance, ""):
                return True
            if self.model_has_changed and await self.model_has_changed():
                return True
        return bool(adapters) and await self.driver.adapters() != adapters

    async def _slot_is_taken(self, step: Step) -> bool:
        """Tell whether a step's slot runs a request that the engine placed itself, and not where it was expected.

        The engine would put the step off until that reply has ended, and every other request waits for the plan. A
        slot whose request has ended or been cancelled is busy for a moment longer, and is waited for.
        """
        if isinstance(step, Inspect) or step.slot is None:
            return False
        # A slot stays taken for the rest of the plan, since a restore may depend on the scrub that was left out.
        if step.slot not in self._taken and await self._may_be_busy(step.slot):
            self._taken.add(step.slot)
        return step.slot in self._taken

    async def _may_be_busy(self, slot: int) -> bool:
        for _ in range(MAX_RELEASE_POLLS):
            if not (named := self.other_requests()):
                return False
            if (busy := await self.driver.busy_slots()) is None:
                return None in named
            if slot not in busy or len(busy) <= len(named):
                return slot in busy
            await asyncio.sleep(RELEASE_POLL)
        return True

    async def _take(self, step: Step) -> None:
        match step:
            case Inspect():
                self.progress.emptied = set(await self.driver.inspect()) == {0}
            case Scrub(slot):
                await self.driver.scrub(slot)
            case Erase(slot):
                await self.driver.erase(slot)
            case Discard():
                await self._unbroken(step, self._discard(step))
            case Restore():
                await self._unbroken(step, self._restore(step))
            case Save():
                await self._unbroken(step, self._save(step))

    async def _unbroken(self, step: Step, work: Coroutine[Any, Any, None]) -> None:
        """Finish a step even if the client leaves: the engine goes on writing, so the name must stay reserved."""
        task = asyncio.create_task(asyncio.wait_for(work, FILE_SECONDS))
        try:
            await asyncio.shield(task)
        except asyncio.CancelledError:
            await asyncio.gather(task, return_exceptions=True)
            raise
        except Unreachable as error:
            if isinstance(step, Restore) and not isinstance(error, NeverReached):
                self.progress.restored = False  # the file may be what killed the engine
            raise
        except StepFailed as error:
            self.failures.append((step.name, str(error)))
            self._has_room &= not isinstance(step, Discard)
            if isinstance(step, Restore):
                self.progress.restored = False

    async def _discard(self, step: Discard) -> None:
        if step.slot is not None:
            await self.driver.erase(step.slot)
            await self.driver.save(step.slot, step.tombstone.name)
        else:
            await self.keeper.unlink(step.tombstone.name)
        self.progress.discarded.append(step.tombstone.name)

    async def _restore(self, step: Restore) -> None:
        async with self.keeper.staged(step) as staged:
            restored = await self.driver.restore(step.slot, staged.name)
        if restored.tokens != staged.tokens:
            if self.capabilities.erases:  # it may have been made with other adapters
                await self.driver.erase(step.slot)
            raise StepFailed(f"the file holds {restored.tokens} tokens, not {staged.tokens}")
        self.progress.restored, self.progress.restore_seconds = True, staged.seconds + restored.seconds

    async def _save(self, step: Save) -> None:
        file, progress = step.file, self.progress
        if not self._has_room:
            return
        lengths = await self.driver.inspect()
        length = lengths[step.slot] if step.slot < len(lengths) else None
        if length is not None and not self._is_as_expected(file, length):
            return
        progress.begun.append(file.name)
        context, tail = self.capabilities.context, self.capabilities.tail
        checkpoints = partial(kept_checkpoints, entry=file.entry, limits=self.limits, context=context, tail=tail)
        async with self.keeper.saving(step):
            written = await self.driver.save(step.slot, file.name)
            if not self._is_as_expected(file, written.tokens):
                raise StepFailed(f"the slot held {written.tokens} tokens, not {file.tokens}")
            kept = await self.keeper.keep(step, written, checkpoints)
        if kept.thinned:
            self.begun.append("thin")
            progress.thinned[file.name] = kept.thinned
        if kept.hash is not None:
            progress.hashes[file.name] = kept.hash
        progress.written[file.name] = written
        if self.keeper.deletes:
            for name in step.replaces:
                await self.keeper.unlink(name)
                progress.discarded.append(name)

    def _is_as_expected(self, file: SlotFile, tokens: int) -> bool:
        """Check a slot's length. An empty slot is no sign of another client, since the engine empties slots itself."""
        if not self.capabilities.erases:  # Strata's lengths are estimates
            expected = abs(tokens - file.tokens) <= SHORTEST_GAIN + file.tokens // 8
        elif not file.entry.output:  # the request may have been cancelled at any token
            return 0 < tokens <= file.tokens + UNSEEN_REPLY
        else:
            expected = abs(tokens - file.tokens) <= SHORTEST_GAIN
        self.progress.intruded |= tokens > 0 and not expected
        return expected
