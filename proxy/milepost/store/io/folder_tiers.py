"""The disk tier for engines that save in a folder on disk, and keep their own prompt cache.

The engine's file is temporary there. It is split in the background, and stays a little longer, for
a quick return. Temporary files get the part of the budget that the catalogue has not promised to
any file; `budget.room_for_copies` sees that there is enough. What cannot be split stays a whole
file.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress

import structlog

from milepost.clock import now
from milepost.core.plan import Restore, Save, Transfer
from milepost.core.protocols import Keep, StepFailed
from milepost.core.slot_files import marker_name
from milepost.store.budget import IN_PIECES, promised_bytes, whole_bytes
from milepost.store.file_format import FileFormat
from milepost.store.io.folder import can_use_private_files
from milepost.store.io.keepers import Keeper, Kept, Staged, TieredFiles
from milepost.store.io.shared_folder import SharedFolder
from milepost.store.io.tiers import TieredFolder
from milepost.store.store import CheckpointStore

log = structlog.get_logger()

LINGER_SECONDS = 25.0  # Linux writes a file to the disk once it is 30 s old
UNLISTED_SECONDS = 2.0  # before a file that the catalogue does not list is deleted
STRANGE_SECONDS = 600.0  # the same, for one that a replica which is away may know


class FolderTiers:
    """One store's tiers in the mounted folder, which follow its catalogue."""

    def __init__(
        self,
        store: CheckpointStore,
        shared: SharedFolder,
        file_format: FileFormat,
        *,
        has_replicas: bool = False,
        clock: Callable[[], float] = now,
    ) -> None:
        self.tiers = TieredFolder(shared.engine_folder, shared.path, file_format, 0, clock, shared)
        self.files = TieredFiles(self.tiers)
        self.unlisted: dict[str, float] = {}  # since when the catalogue has not listed each name
        self._store = store
        self._shared = shared
        self._format = file_format
        self._has_replicas = has_replicas
        self._clock = clock

    def keeper(self, whole: Keeper) -> Keeper:
        """Return the keeper for one plan. `whole` takes the files that are not split."""
        return SplitOrWhole(self, whole)

    async def can_split(self, group: str) -> bool:
        """Find out whether a group's files can be split, and tell the store."""
        obstacle = await asyncio.to_thread(self._obstacle, group)
        kept_whole = self._store.kept_whole
        if obstacle is None:
            kept_whole.discard(group)
        elif group not in kept_whole:
            kept_whole.add(group)
            log.info(f"conversations are saved as whole files: {obstacle}", group=group)
        return obstacle is None

    async def apply_budgets(self) -> None:
        """Keep the pieces and the temporary files within what the catalogue leaves them."""
        store = self._store
        tiers = self.tiers
        tiers.limit_disk(store.limits.budget - whole_bytes(store.catalogue))
        unpromised = max(store.limits.budget - promised_bytes(store.catalogue), 0)
        tiers.ram_budget = unpromised // store.replicas
        if store.replicas == 1:
            tiers.linger(LINGER_SECONDS)
        else:  # another could promise their room at any moment
            tiers.linger(0.0)
        if tiers.ram_bytes > tiers.ram_budget:
            with suppress(StepFailed):
                await tiers.shrink(tiers.ram_bytes - tiers.ram_budget)

    async def follow_catalogue(self) -> None:
        """Take in what the catalogue lists, and delete what it has forgotten. Raises StepFailed."""
        store = self._store
        measured = {group.id for group in store.catalogue.groups.values() if group.marker_bytes}
        store.kept_whole &= measured
        for group in measured - store.other_folders:
            await self.can_split(group)
        on_disk = await self.tiers.refresh(store.catalogue.names)
        for name in self._forgotten(on_disk):
            await self.tiers.unlink(name)
        await self.tiers.tidy()

    def _forgotten(self, on_disk: set[str]) -> list[str]:
        """List this store's files that have gone unlisted for too long. Other stores' never are."""
        store = self._store
        time = self._clock()
        if store.disconnected or time < store.quiet_until:
            self.unlisted.clear()
            return []
        known = self.tiers.names
        of_own_groups = {name for name in on_disk if name.split("-")[1] in store.catalogue.groups}
        unlisted = (known | of_own_groups) - store.catalogue.names
        self.unlisted = {name: self.unlisted.get(name, time) for name in unlisted}

        def is_overdue(name: str) -> bool:
            if self._has_replicas and name not in known:
                return time - self.unlisted[name] >= STRANGE_SECONDS
            return time - self.unlisted[name] >= UNLISTED_SECONDS

        return [name for name in unlisted if is_overdue(name)]

    def _obstacle(self, group: str) -> str | None:
        """Say why a group's files cannot be split, going by the marker that its engine wrote."""
        marker = self._shared.engine_folder / marker_name(group)
        try:
            if not can_use_private_files(marker):
                return "the engine runs as another user"
            with marker.open("rb") as file:
                if self._format.read(file.fileno()) is None:
                    return "their layout is not known"
            if not os.access(marker.parent, os.W_OK):
                return "Milepost cannot write to the folder"
            self._shared.join()
        except OSError as error:
            return f"Milepost cannot use the folder ({error.strerror or error})"
        return None


class SplitOrWhole:
    """The `Keeper` of one plan. A file's `hash` says whether it is in pieces, or is meant to be."""

    def __init__(self, folder: FolderTiers, whole: Keeper) -> None:
        self._folder = folder
        self._whole = whole
        self._saving_with = whole

    @property
    def deletes(self) -> bool:
        """Tell whether `unlink` works."""
        return self._whole.deletes

    @asynccontextmanager
    async def saving(self, step: Save) -> AsyncIterator[None]:
        """Get ready to save a file as pieces where that is planned and possible, or else whole."""
        folder = self._folder
        await folder.apply_budgets()
        async with AsyncExitStack() as stack:
            self._saving_with = self._whole
            if step.file.hash == IN_PIECES:
                try:
                    if not await folder.can_split(step.file.group):
                        raise StepFailed("the engine's files can no longer be split")
                    await stack.enter_async_context(folder.files.saving(step))
                    self._saving_with = folder.files
                except StepFailed:
                    if step.replaces:  # otherwise the plan has reserved enough for a whole file
                        raise
            if self._saving_with is self._whole:
                await stack.enter_async_context(self._whole.saving(step))
            yield

    async def keep(self, step: Save, written: Transfer, checkpoints: Keep) -> Kept:
        """Take in the saved file, in the way that `saving` chose."""
        return await self._saving_with.keep(step, written, checkpoints)

    def staged(self, step: Restore) -> AbstractAsyncContextManager[Staged]:
        """Provide a file for a restore, from its pieces if it has any."""
        if step.file.hash == IN_PIECES:
            return self._staged_from_pieces(step)
        return self._whole.staged(step)

    async def unlink(self, name: str) -> None:
        """Delete a file, whichever way it is kept."""
        await self._whole.unlink(name)
        with suppress(StepFailed):  # `follow_catalogue` tries again
            await self._folder.tiers.unlink(name)

    @asynccontextmanager
    async def _staged_from_pieces(self, step: Restore) -> AsyncIterator[Staged]:
        await self._folder.apply_budgets()
        async with self._folder.files.staged(step) as staged:
            yield staged
