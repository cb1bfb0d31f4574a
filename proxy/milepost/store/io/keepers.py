"""The two ways to keep what an engine saves: as the whole files that it wrote, or in the tiers.

The executor tells the engine to save and restore. A *keeper* does all that comes before and after,
with the files. `folder_tiers` has one that chooses between these two, file by file.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Protocol

from milepost.core.plan import Restore, Save, Thinned, Transfer
from milepost.core.protocols import Keep, SlotFolder, StepFailed
from milepost.core.slot_files import Capabilities, marker_name
from milepost.store.budget import IN_PIECES

if TYPE_CHECKING:
    from milepost.store.io.tiers import TieredFolder


class Kept(NamedTuple):
    """What became of a file that the engine has saved."""

    thinned: Thinned | None = None
    hash: str | None = None  # None if Milepost cannot read it


class Staged(NamedTuple):
    """A file that the engine can restore."""

    name: str
    tokens: int
    seconds: float = 0.0  # that it took to get ready


class Keeper(Protocol):
    """Looks after the files around a save or a restore. Every method may raise StepFailed."""

    @property
    def deletes(self) -> bool:
        """Tell whether `unlink` works. If not, a dropped file stays until it is overwritten."""

    def saving(self, step: Save) -> AbstractAsyncContextManager[None]:
        """Get ready for a save, which the block makes and hands to `keep`."""

    async def keep(self, step: Save, written: Transfer, checkpoints: Keep) -> Kept:
        """Take in a saved file, with those of its checkpoints that the policy keeps."""

    def staged(self, step: Restore) -> AbstractAsyncContextManager[Staged]:
        """Provide a file that has been checked, for the length of one restore."""

    async def unlink(self, name: str) -> None:
        """Delete a file, if it is there."""


@dataclass(frozen=True, slots=True)
class WholeFiles:
    """Leaves each file in the engine's folder, as far as Milepost can reach that."""

    capabilities: Capabilities
    folder: SlotFolder | None = None  # if Milepost may change it
    readable: SlotFolder | None = None  # if it can see it, where it only makes files private

    @property
    def deletes(self) -> bool:
        """Tell whether Milepost may change the folder."""
        return self.folder is not None

    @asynccontextmanager
    async def saving(self, step: Save) -> AsyncIterator[None]:
        """Make the file private before the engine writes it."""
        if self.readable:
            await self.readable.make_private(step.file.name, like=marker_name(step.file.group))
        yield

    async def keep(self, step: Save, written: Transfer, checkpoints: Keep) -> Kept:
        """Thin the file and hash it, as far as Milepost may change and read it."""
        name = step.file.name
        resumes = self.capabilities.resumes
        thinned = None
        if self.readable and resumes is None:  # no marker has shown yet whose files they are
            await self.readable.make_private(name, like=name)
        if self.folder and resumes in ("checkpoints", None):
            thinned = await self.folder.thin(name, checkpoints)
        if self.readable is None:
            return Kept(thinned)
        return Kept(thinned, await self.readable.hash(name, self.capabilities.instance))

    @asynccontextmanager
    async def staged(self, step: Restore) -> AsyncIterator[Staged]:
        """Check the file's size and hash, where it can be read."""
        file = step.file
        readable = self.readable
        if readable:
            # A file that is a few bytes short aborts llama.cpp. A missing one it reports safely.
            size = await readable.size(file.name)
            if size not in (file.size, None):
                raise StepFailed(f"the file has {size} bytes, not {file.size}")
            instance = self.capabilities.instance
            if file.hash and await readable.hash(file.name, instance) != file.hash:
                raise StepFailed("the file has changed since it was saved")
        yield Staged(file.name, file.tokens)

    async def unlink(self, name: str) -> None:
        """Delete a file, if Milepost may change the folder."""
        if self.folder:
            await self.folder.unlink(name)


class TieredFiles:
    """Keeps files in RAM, and their pieces on disk. A restore brings only what is needed."""

    deletes = True

    def __init__(self, tiers: "TieredFolder") -> None:
        self.tiers = tiers
        self._reported_bytes = 0  # of those written to disk, what earlier saves have counted

    def reserve(self, size: int) -> bool:
        """Keep RAM ready for a save of this size, and tell whether it is."""
        return self.tiers.reserve(size)

    @asynccontextmanager
    async def saving(self, step: Save) -> AsyncIterator[None]:
        """Make room for the file, and give it back if the save fails."""
        try:
            await self.tiers.make_room(step.file.name, step.file.size)
            yield
        except (StepFailed, asyncio.CancelledError):  # the second is a save's timeout
            with suppress(StepFailed):
                await self.tiers.unlink(step.file.name)
            raise

    async def keep(self, step: Save, written: Transfer, checkpoints: Keep) -> Kept:
        """Take the file into the tiers.

        The disk is written later, so each save reports what reached it since the one before.
        """
        saved = await self.tiers.saved(step.file.name, step.inherits, checkpoints)
        thinned = saved.thinned
        if thinned is None or not thinned.before:
            # As for a whole file without a list of checkpoints, the prediction stands.
            predicted = tuple(step.file.checkpoints)
            thinned = Thinned(predicted, predicted, saved.size, written=0, seconds=0.0)
        total = sum(self.tiers.written.values()) + self.tiers.temporary_bytes
        thinned = replace(thinned, written=total - self._reported_bytes)
        self._reported_bytes = total
        return Kept(thinned, IN_PIECES)

    @asynccontextmanager
    async def staged(self, step: Restore) -> AsyncIterator[Staged]:
        """Provide the part of the file that the restore needs, building it if need be."""
        file = step.file
        started = time.perf_counter()
        staging = self.tiers.stage(file.name, step.until, size=file.size, digest=file.hash)
        async with staging as staged:
            yield Staged(staged.name, staged.tokens or file.tokens, time.perf_counter() - started)

    async def unlink(self, name: str) -> None:
        """Delete a file from both tiers."""
        await self.tiers.unlink(name)
