"""Decide when saved files go to disk: a little at a time in the background, or all at once.

`saved_file` says when each file is due, and `disk` does the writing.
"""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from math import inf
from operator import attrgetter

import structlog

from milepost.core.protocols import StepFailed
from milepost.store.io.disk import DiskTier
from milepost.store.io.ram import RamTier
from milepost.store.io.saved_file import SavedFile
from milepost.store.io.threads import PARALLEL_COPIES, Threads

POLL_INTERVAL = 0.25  # seconds between looks for a file that is due


class Writer:
    """Moves saved files to disk. In the background it gives way to builds, which requests await."""

    def __init__(
        self,
        files: Mapping[str, SavedFile],
        present: Mapping[str, int],
        ram: RamTier,
        disk: DiskTier,
        threads: Threads,
        clock: Callable[[], float],
        is_building: Callable[[], bool],
    ) -> None:
        self._files = files
        self._present = present  # the pieces on disk
        self._ram = ram
        self._disk = disk
        self._threads = threads
        self._clock = clock
        self._is_building = is_building
        self._woken = asyncio.Event()

    def wake(self) -> None:
        """Look for due files now, and not at the next poll."""
        self._woken.set()

    async def keep_writing(self) -> None:
        """Write files as they fall due, for ever. A cause of failure is logged once in a row."""
        last_cause = None
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_INTERVAL):
                    await self._woken.wait()
            self._woken.clear()
            try:
                await self.write_due()
            except StepFailed as error:
                cause = str(error)
                if cause != last_cause:
                    log = structlog.get_logger()
                    log.warning("cannot write a saved conversation to disk", cause=cause)
                last_cause = cause

    async def write_due(self) -> None:
        """Write the rows that will last and flush the files that are due, until a build starts."""
        if self._ram.linger:
            await self._threads.finish(self._ram.tidy())
        while not self._is_building():
            now = self._clock()
            file = self._next_to_write(now)
            if file is None:
                return
            at_once = 1
            if file.overflows:  # the sooner its temporary file goes, the less of that reaches disk
                at_once = PARALLEL_COPIES
            saved_by = file.checkpoints_due(now)
            step = self._disk.write_some(file, at_once, saved_by, rows_only=file.due_at > now)
            await self._threads.finish(step)

    def _next_to_write(self, now: float) -> SavedFile | None:
        """Return the first file in order of `due_at` that is due, or has rows that will last."""
        unflushed = [file for file in self._files.values() if not file.flushed]
        for file in sorted(unflushed, key=attrgetter("due_at")):
            if file.retry_at > now:
                continue
            if file.due_at <= now or file.contents.lasting_blocks(self._present):
                return file
        return None

    async def flush_all(self) -> None:
        """Write everything at full speed, and raise if anything could not be written.

        The caller may run out of time. So a first pass writes what each conversation's next turn
        needs, the latest conversation's first, and a second pass writes the other checkpoints.
        """
        failure = None
        latest_first = sorted(self._files.values(), key=attrgetter("last_use"), reverse=True)
        for all_checkpoints in (False, True):
            for file in latest_first:
                try:
                    await self.flush(file, all_checkpoints)
                except StepFailed as error:
                    failure = error
        if failure:
            raise failure

    async def flush(self, file: SavedFile, all_checkpoints: bool = True) -> None:
        """Write one file at full speed: all of it, or what its conversation's next turn needs."""
        if file.flushing is not file.contents:
            file.flushing = None  # there is no time for an earlier save
        saved_by = -inf
        if all_checkpoints:
            saved_by = inf
        while not file.flushed and self._files.get(file.name) is file:
            if file.lacks_only_checkpoints and not all_checkpoints:
                return
            await self._threads.finish(self._disk.write_some(file, PARALLEL_COPIES, saved_by))
