"""Keep the memory that the next save will take in use, so that the engine finds it ready.

A virtual machine may hand freed pages back to its host within two seconds, after which their first
use is six times slower. A scratch file that is removed just as the engine begins to write leaves it
pages that are still there.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from milepost.core.protocols import StepFailed
from milepost.private_files import append_private
from milepost.store.io.ram import RamTier
from milepost.store.io.room import Room
from milepost.store.io.threads import Threads

SCRATCH = "scratch"
CHUNK_BYTES = 8 * 1024**2
MAX_SURPLUS = 2  # times what is wanted


class Reserve:
    """A scratch file of zeros, which takes only the room that the RAM budget has free."""

    def __init__(
        self, ram: RamTier, room: Room, threads: Threads, is_building: Callable[[], bool]
    ) -> None:
        self.wanted = 0  # bytes
        self._ram = ram
        self._room = room
        self._threads = threads
        self._is_building = is_building
        self._is_stuck = False  # it has found no room to grow
        self._changing = asyncio.Lock()

    @property
    def is_ready(self) -> bool:
        """Tell whether the file is as large as it is going to get."""
        return self._ram.scratch >= self.wanted or self._is_stuck

    async def top_up(self) -> None:
        """Grow the file until it is large enough, or the memory is needed.

        It never raises, since saves work without it.
        """
        if self._ram.scratch > MAX_SURPLUS * self.wanted:
            self.release()
        try:
            while await self._add_chunk():
                pass
        except StepFailed:
            self.release()
            self._is_stuck = True

    def release(self) -> int:
        """Start to remove the file, and return its size. Its room is free at once."""
        size, self._ram.scratch = self._ram.scratch, 0
        if size:
            self._is_stuck = False
            self._ram.being_freed += size
            self._threads.spawn(self._remove(size))
        return size

    async def _add_chunk(self) -> bool:
        async with self._changing:
            size = min(CHUNK_BYTES, self.wanted - self._ram.scratch)
            self._is_stuck = size > 0 and not await self._room.fits(size)
            if size <= 0 or self._is_stuck or self._must_wait():
                return False
            self._ram.scratch += size
            await self._threads.run(append_private, self._ram.path / SCRATCH, bytes(size))
            return True

    def _must_wait(self) -> bool:
        is_saving = bool(self._ram.reserved) or self._room.lock.locked()
        return is_saving or self._is_building() or bool(self._ram.being_freed)

    async def _remove(self, size: int) -> None:
        async with self._changing:
            with suppress(StepFailed):
                await self._threads.run(self._ram.remove, SCRATCH)
            self._ram.being_freed -= size
