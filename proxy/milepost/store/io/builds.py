"""Provide the file for a restore: the one that is at hand, or one that is built for it.

A *whole* build serves any next turn, so it stays with its conversation, and those who want it
share one task. A *cut* build has only the start that one request needs, and goes after its restore.
A build goes on when its caller is cancelled, since threads are writing the file.
"""

import asyncio
from collections.abc import Mapping
from contextlib import ExitStack
from typing import NamedTuple

from milepost.core.protocols import Postponed
from milepost.store.io.builder import Builder
from milepost.store.io.contents import Contents, RamFile, Selection, select
from milepost.store.io.ram import RamTier
from milepost.store.io.reserve import Reserve
from milepost.store.io.room import Room
from milepost.store.io.saved_file import SavedFile
from milepost.store.io.threads import Threads


class Provided(NamedTuple):
    """A file that is ready for the engine to restore."""

    file: RamFile
    built: bool  # the caller had to wait for a build


class Builds:
    """Starts builds, finds room for them, and keeps their files pinned while they are needed."""

    def __init__(
        self,
        builder: Builder,
        present: Mapping[str, int],
        ram: RamTier,
        room: Room,
        reserve: Reserve,
        threads: Threads,
    ) -> None:
        self.running = 0
        self.temporary_bytes = 0  # of all the files that were built on disk
        self._builder = builder
        self._present = present  # the pieces on disk
        self._ram = ram
        self._room = room
        self._reserve = reserve
        self._threads = threads

    async def provide(self, file: SavedFile, tokens: int | None, pins: ExitStack) -> Provided:
        """Return a file for a prompt that shares `tokens`, which stays until `pins` is closed."""
        contents = file.contents
        selection = select(contents, tokens, self._present)
        if selection is None:
            raise Postponed("the file has no checkpoint that early")  # later turns still can use it
        wants_whole = selection.count == contents.count
        built = False
        if contents.file is None and (wants_whole or file.building):
            await asyncio.shield(self.start_whole(file))
            built = True
        if contents.file and wants_whole:
            pins.enter_context(self._ram.pinned([contents.file]))
            pins.enter_context(file.restoring())
            contents.file.awaited = False
            return Provided(contents.file, built)

        # These outlast both the restore and the build, which a cancelled caller leaves running.
        cut_pins = ExitStack()
        task = self._threads.spawn(self._build(contents, selection, cut_pins))
        pins.callback(task.add_done_callback, lambda _: cut_pins.close())
        return Provided(await asyncio.shield(task), built=True)

    def start_whole(self, file: SavedFile) -> asyncio.Task[None]:
        """Start to build a conversation's whole file, or return the build that is under way."""
        if file.building is None:
            file.building = self._threads.spawn(self._build_whole(file))
        return file.building

    async def _build_whole(self, file: SavedFile) -> None:
        try:
            with ExitStack() as pins:
                selection = select(file.contents, None, self._present)
                assert selection, "the whole needs no checkpoint"
                whole = await self._build(file.contents, selection, pins)
                file.contents.file = whole
                self._ram.hold_for_restore(whole)
        finally:
            file.building = None

    async def _build(self, contents: Contents, selection: Selection, pins: ExitStack) -> RamFile:
        """Build a file, in RAM if room can be made there, and otherwise on disk."""
        self.running += 1
        try:
            target, blueprint = await self._builder.lay_out(contents, selection)
            async with self._room.lock:
                self._reserve.release()
                if self._ram.has_ram:
                    target.overflow = not await self._room.free_for(target.size)
                else:
                    await self._room.wait_for(target.size)
                    target.overflow = True
                pins.enter_context(self._ram.pinned([target]))
            if target.overflow:
                self.temporary_bytes += target.size
            await self._builder.fill(target, blueprint, contents, selection)
            return target
        finally:
            self.running -= 1
