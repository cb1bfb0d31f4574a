"""Keep the RAM tier within its budget, by letting go of files that are on disk."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

import structlog

from milepost.core.protocols import Postponed, StepFailed
from milepost.store.io.ram import RamTier
from milepost.store.io.saved_file import SavedFile

ROOM_POLL = 0.05
MAX_ROOM_POLLS = 200


class Room:
    """The RAM tier's budget. Where there is no RAM, it is that of the temporary files on disk."""

    def __init__(
        self,
        ram: RamTier,
        files: Mapping[str, SavedFile],
        budget: int,
        flush: Callable[[SavedFile], Awaitable[None]],
        unlink: Callable[[str], Awaitable[None]],
        disk_left: Callable[[], float],
    ) -> None:
        self.budget = budget
        self.lock = asyncio.Lock()  # held from `free_for` until the room has been taken
        self._ram = ram
        self._files = files
        self._flush = flush
        self._unlink = unlink
        self._disk_left = disk_left

    async def free_for(self, size: int) -> bool:
        """Try to get `size` more bytes within both the budget and the file system."""
        if size > self.budget:
            return False
        while not await self.fits(size):
            await self._ram.tidy()
            if await self.fits(size):
                break
            file = self._next_to_leave_ram()
            if file is None:
                return False
            await self._leave_ram(file)
        return True

    async def wait_for(self, size: int) -> None:
        """Free room for a file with nowhere else to go, even if other steps must end first."""
        for _ in range(MAX_ROOM_POLLS):
            if await self.free_for(size):
                return
            if size > self.budget or not self._ram.size:
                break
            await asyncio.sleep(ROOM_POLL)
        raise Postponed("there is no room for a temporary file")

    async def fits(self, size: int) -> bool:
        """Tell whether so many more bytes fit now, within the budgets and the file system."""
        if size > await self._ram.free_space():
            return False
        within_disk_budget = self._ram.has_ram or size <= self._disk_left()
        return within_disk_budget and self._ram.size + size <= self.budget

    async def shrink(self, size: int) -> int:
        """Free at least so many bytes, as far as files are idle, and return how many."""
        async with self.lock:
            before = self._ram.size
            await self._ram.tidy()
            while before - self._ram.size < size:
                file = self._next_to_leave_ram()
                if file is None:
                    break
                await self._leave_ram(file)
                await self._ram.tidy()
            return max(before - self._ram.size, 0)

    def _next_to_leave_ram(self) -> SavedFile | None:
        """Choose the least recently used idle file, by preference one that is on disk already.

        One that a waiting request needs goes last.
        """
        idle = [
            file
            for file in self._files.values()
            if self._ram.counts(file.contents.file) and not file.restores
        ]
        return min(
            idle, key=lambda file: (file.is_awaited, not file.flushed, file.last_use), default=None
        )

    async def _leave_ram(self, file: SavedFile) -> None:
        """Flush a file and let go of it.

        One that cannot be flushed is lost: a full disk must not stop newer saves.
        """
        try:
            await self._flush(file)
        except StepFailed as error:
            structlog.get_logger().warning(
                "dropped a conversation that could not be written to disk", cause=str(error)
            )
            if self._files.get(file.name) is file:
                await self._unlink(file.name)
        if file.flushed:
            file.contents.file = None
