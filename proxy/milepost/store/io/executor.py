"""Carry out a plan's steps on one backend. A step that fails costs a cache miss at worst."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from milepost.core.plan import Discard, Erase, Inspect, Plan, Progress, Restore, Save, Scrub, Step
from milepost.core.protocols import NeverReached, Postponed, SlotDriver, StepFailed, Unreachable
from milepost.core.slot_files import Capabilities, SlotFile
from milepost.store.io.busy_slots import Others, may_be_taken
from milepost.store.io.keepers import Keeper, WholeFiles
from milepost.store.limits import StoreLimits
from milepost.store.thinning import kept_checkpoints
from milepost.store.view import MAX_UNCOUNTED_OUTPUT, NEGLIGIBLE_TOKENS

FILE_TIMEOUT = 600.0  # a save waits for the engine's current batch, and may be many gigabytes


@dataclass(slots=True)
class PlanExecutor:
    """One run of one plan. `progress` is right however the run ends."""

    driver: SlotDriver
    keeper: Keeper = field(default_factory=lambda: WholeFiles(Capabilities()))
    # Tells whether the model's files have changed on disk. None where they cannot be seen.
    model_has_changed: Callable[[], Awaitable[bool]] | None = None
    other_requests: Others = tuple
    capabilities: Capabilities = field(default_factory=Capabilities)
    limits: StoreLimits = field(default_factory=StoreLimits)
    progress: Progress = field(default_factory=Progress)
    begun: list[str] = field(default_factory=list)  # the names of the steps
    failures: list[tuple[str, str]] = field(default_factory=list)  # steps, and their causes
    _has_room: bool = True  # every file that had to make way has gone
    _taken_slots: set[int] = field(default_factory=set)  # see `_slot_is_taken`

    async def run(self, plan: Plan, holds: Callable[[], bool] = lambda: True) -> None:
        """Take a plan's steps, for as long as `holds` says that its lease is still held.

        Once the lease is lost, other plans may use the same file names.
        """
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
                await self._take_step(step)
            progress.complete = not progress.emptied
        except (StepFailed, TimeoutError) as error:
            self.failures.append(("plan", str(error) or type(error).__name__))

    async def _has_other_weights(self, plan: Plan) -> bool:
        """Tell whether the engine's process, model or adapters have changed since its probe.

        Health checks are seconds apart, and new weights must never be given an old file.
        """
        instance = self.capabilities.instance
        adapters = self.capabilities.adapters
        if plan.touches_files:
            if instance and await self.driver.instance() not in (instance, ""):
                return True
            if self.model_has_changed and await self.model_has_changed():
                return True
        if not adapters:
            return False
        return await self.driver.adapters() != adapters

    async def _slot_is_taken(self, step: Step) -> bool:
        """Tell whether a step's slot runs a request that the engine placed there unexpectedly.

        The engine would put the step off until that reply has ended, and every other request waits
        for the plan. A slot stays taken for the rest of the plan, since a restore may depend on
        the scrub that was left out.
        """
        if isinstance(step, Inspect) or step.slot is None:
            return False
        if step.slot in self._taken_slots:
            return True
        is_taken = await may_be_taken(self.driver, step.slot, self.other_requests)
        if is_taken:
            self._taken_slots.add(step.slot)
        return is_taken

    async def _take_step(self, step: Step) -> None:
        match step:
            case Inspect():
                lengths = await self.driver.inspect()
                self.progress.emptied = set(lengths) == {0}
            case Scrub(slot):
                await self.driver.scrub(slot)
            case Erase(slot):
                await self.driver.erase(slot)
            case Discard():
                await self._finish_file_step(step, self._discard(step))
            case Restore():
                await self._finish_file_step(step, self._restore(step))
            case Save():
                await self._finish_file_step(step, self._save(step))

    async def _finish_file_step(self, step: Step, work: Coroutine[Any, Any, None]) -> None:
        """See a step on a file through to its end, and note a failure.

        It goes on even if the client leaves: the engine goes on writing, so the name must stay
        reserved. Only an engine that gives no answer ends the whole plan.
        """
        task = asyncio.create_task(asyncio.wait_for(work, FILE_TIMEOUT))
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
            if isinstance(step, Discard):
                self._has_room = False
            elif isinstance(step, Restore) and not isinstance(error, Postponed):
                self.progress.restored = False  # which drops the file

    async def _discard(self, step: Discard) -> None:
        """Unlink a dropped file, or blank it by saving an empty slot over it."""
        name = step.tombstone.name
        if step.slot is None:
            await self.keeper.unlink(name)
        else:
            await self.driver.erase(step.slot)
            await self.driver.save(step.slot, name)
        self.progress.discarded.append(name)

    async def _restore(self, step: Restore) -> None:
        """Load a file into a slot, and check that it held what was expected."""
        async with self.keeper.staged(step) as staged:
            restored = await self.driver.restore(step.slot, staged.name)
        if restored.tokens != staged.tokens:
            if self.capabilities.erases:  # it may have been made with other adapters
                await self.driver.erase(step.slot)
            raise StepFailed(f"the file holds {restored.tokens} tokens, not {staged.tokens}")
        self.progress.restored = True
        self.progress.restore_seconds = staged.seconds + restored.seconds

    async def _save(self, step: Save) -> None:
        """Save a slot that holds what was expected, and unlink the files that this replaces."""
        file = step.file
        progress = self.progress
        if not self._has_room or not await self._may_save(step):
            return
        progress.begun.append(file.name)
        choose_checkpoints = partial(
            kept_checkpoints,
            entry=file.entry,
            limits=self.limits,
            context=self.capabilities.context,
            tail=self.capabilities.tail,
        )
        async with self.keeper.saving(step):
            written = await self.driver.save(step.slot, file.name)
            if not self._check_length(file, written.tokens):
                raise StepFailed(f"the slot held {written.tokens} tokens, not {file.tokens}")
            kept = await self.keeper.keep(step, written, choose_checkpoints)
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

    async def _may_save(self, step: Save) -> bool:
        """Check a slot's length before its save, where the engine shows it."""
        lengths = await self.driver.inspect()
        if step.slot >= len(lengths):
            return True
        length = lengths[step.slot]
        return length is None or self._check_length(step.file, length)

    def _check_length(self, draft: SlotFile, tokens: int) -> bool:
        """Tell whether a slot is as long as its draft, and note any sign of another client."""
        tolerance = NEGLIGIBLE_TOKENS
        if not self.capabilities.erases:  # Strata's lengths are estimates
            tolerance += draft.tokens // 8
        elif not draft.entry.output:  # the request may have been cancelled at any token
            return 0 < tokens <= draft.tokens + MAX_UNCOUNTED_OUTPUT
        is_as_expected = abs(tokens - draft.tokens) <= tolerance
        # An empty slot is no such sign, since the engine empties slots itself.
        if tokens > 0 and not is_as_expected:
            self.progress.foreign_client_seen = True
        return is_as_expected
