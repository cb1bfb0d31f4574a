"""Touch the memory that a save is about to take, while the engine is still free.

A virtual machine may hand freed pages back to its host within two seconds, after which their first use is six times
slower. A scratch file that is removed just before the engine writes leaves it pages that are still there.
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
CHUNK_BYTES = 16 * 1024**2  # written between two looks at `should_stop`
STOP_POLL = 0.05
SAVE_TIMEOUT = 2.0  # for the save to begin


class Warmer:
    """Keeps one scratch file at most, which counts against the RAM budget."""

    def __init__(self, ram: RamTier, room: Room, threads: Threads) -> None:
        self._ram = ram
        self._room = room
        self._threads = threads
        self._task: asyncio.Task[None] | None = None
        self._is_wanted = asyncio.Event()  # the memory is

    async def warm(self, size: int, should_stop: Callable[[], bool]) -> None:
        """Return once the file is full, or has been given up. It never raises: a save works without it."""
        await self.release()
        if self._task is None:  # otherwise another caller has been quicker
            self._is_wanted.clear()
            filled = asyncio.Event()
            self._task = self._threads.spawn(self._hold(size, should_stop, filled))
            await filled.wait()

    async def release(self) -> None:
        """Remove the file, if there is one."""
        if self._task:
            self._is_wanted.set()
            await asyncio.wait([self._task])

    async def _hold(self, size: int, should_stop: Callable[[], bool], filled: asyncio.Event) -> None:
        def is_over() -> bool:
            return self._is_wanted.is_set() or should_stop()

        try:
            with suppress(StepFailed):
                if await self._fill(size, is_over):
                    filled.set()
                    await self._wait_for_save(is_over)
            with suppress(StepFailed):
                await self._threads.run(self._ram.remove, SCRATCH)
        finally:
            self._ram.reserved.pop(SCRATCH, None)
            self._task = None
            filled.set()

    async def _fill(self, size: int, is_over: Callable[[], bool]) -> bool:
        async with self._room.lock:
            if is_over() or not await self._room.free_for(size):
                return False
            self._ram.reserved[SCRATCH] = size
        for start in range(0, size, CHUNK_BYTES):
            if is_over():
                return False
            await self._threads.run(append_private, self._ram.path / SCRATCH, bytes(min(CHUNK_BYTES, size - start)))
        return True

    async def _wait_for_save(self, is_over: Callable[[], bool]) -> None:
        for _ in range(round(SAVE_TIMEOUT / STOP_POLL)):
            if is_over():
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(self._is_wanted.wait(), STOP_POLL)
