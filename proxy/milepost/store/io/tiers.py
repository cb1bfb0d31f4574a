"""Named slot files, kept whole in the engine's folder and as pieces on disk.

To save:

    await folder.make_room(name, max_bytes)
    ... the engine saves `name` ...
    await folder.saved(name, earlier_names, keep)

To restore:

    async with folder.stage(name, tokens) as staged:
        ... the engine restores `staged.name` ...

If `make_room` or the save fails, `unlink` gives the room back. Every failure is a StepFailed, and
costs a miss. This module keeps the names. `writer` moves their files to disk, and `builds` back.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Iterable
from contextlib import ExitStack, asynccontextmanager, suppress
from itertools import count
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from milepost.clock import now
from milepost.core.plan import Thinned
from milepost.core.protocols import Keep, StepFailed
from milepost.core.slot_files import FILE_NAME
from milepost.store.file_format import FileFormat
from milepost.store.io.builder import Builder
from milepost.store.io.builds import Builds
from milepost.store.io.contents import RamFile, from_file, from_manifest, inherit
from milepost.store.io.disk import DiskTier
from milepost.store.io.manifests import OVERFLOW
from milepost.store.io.ram import RamTier
from milepost.store.io.reserve import Reserve
from milepost.store.io.room import Room
from milepost.store.io.saved_file import SavedFile
from milepost.store.io.shared_folder import SharedFolder
from milepost.store.io.threads import Threads
from milepost.store.io.writer import POLL_INTERVAL, Writer

# The wait for another process to write the pieces of a file that is wanted here.
WRITER_POLL = 0.02
MAX_WRITER_POLLS = 500


class Saved(NamedTuple):
    """A file that has been taken in."""

    size: int  # the most that it takes up on disk
    thinned: Thinned | None  # the engine's checkpoints and those that are kept, if they are known
    split: bool  # it can be cut and inherited from


class Staged(NamedTuple):
    """A file that is ready for the engine to restore."""

    name: str  # in the RAM folder
    tokens: int | None  # None if the file does not say
    checkpoints: tuple[int, ...] | None
    built: bool  # the caller had to wait for a build
    size: int  # of the file in RAM


class TieredFolder:
    """A RAM folder and a disk folder, which this process owns. Any method may be cancelled.

    With `shared`, the engine's folder is on disk and stands in for the one in RAM. Other processes
    may use both, and this class leaves alone the whole files and markers there.
    Otherwise those lie in `whole_folder`, or by default beside the pieces.
    """

    def __init__(
        self,
        ram: Path,
        disk: Path,
        file_format: FileFormat,
        ram_budget: int,
        clock: Callable[[], float] = now,
        shared: SharedFolder | None = None,
        whole_folder: Path | None = None,
    ) -> None:
        files: dict[str, SavedFile] = {}
        present: dict[str, int] = {}  # the sizes of the pieces on disk
        threads = Threads()
        overflow = disk / OVERFLOW
        if shared:
            overflow = shared.own
        self._files = files
        self._present = present
        self._threads = threads
        self._clock = clock
        self._shared = shared
        self._ram = RamTier(ram, overflow, files, present, threads, clock, has_ram=not shared)
        self._disk = DiskTier(
            disk, whole_folder or disk, files, present, self._ram, threads, clock, shared
        )
        self._writer = Writer(
            files, present, self._ram, self._disk, threads, clock, self._is_building
        )
        self._room = Room(
            self._ram, files, ram_budget, self._writer.flush, self._unlink, self._disk_left
        )
        self._reserve = Reserve(self._ram, self._room, threads, self._is_building)
        self._builder = Builder(file_format, self._ram, self._disk, threads)
        self._builds = Builds(self._builder, present, self._ram, self._room, self._reserve, threads)
        self._uses = count(1)
        self._overflowed_bytes = 0  # of all the files that were saved on disk for want of RAM
        self._background: list[asyncio.Task[None]] = []

    async def open(self, *, background: bool = True) -> None:
        """Read the disk folder. Without `background`, the caller has to call `write_due`."""
        if self._shared is None:
            await self._disk.open()
        for name in sorted(self._disk.stored, key=lambda name: self._disk.stored[name].saved_at):
            if manifest := self._disk.stored[name].manifest:
                contents = from_manifest(manifest)
                self._files[name] = SavedFile(name, contents, last_use=next(self._uses))
        if background:
            self._background = [
                asyncio.create_task(self._writer.keep_writing()),
                asyncio.create_task(self._keep_reserve()),
            ]

    async def close(self) -> None:
        """Stop, and empty the RAM folder. What has not been flushed is lost."""
        for task in self._background:
            task.cancel()
            await asyncio.wait([task])
        self.reserve(0)
        self._reserve.release()
        await self._threads.settle()
        self._files.clear()
        await self._ram.clear()
        for name in self._disk.markers:
            await self._threads.run(self._ram.remove, name)
        if self._shared:
            await self._threads.run(self._shared.leave)
        await self._threads.close()

    # What it holds

    @property
    def names(self) -> set[str]:
        """Return the names of all files but markers, with those that are being saved."""
        whole_files = {name for name in self._disk.stored if self._is_old_whole_file(name)}
        return {*self._files, *self._ram.reserved, *whole_files} - set(self._disk.markers)

    def has(self, name: str) -> bool:
        """Tell whether a file has been saved under a name."""
        return name in self._files or self._is_old_whole_file(name)

    def in_ram(self, name: str) -> bool:
        """Tell whether a file is whole in RAM."""
        return name in self._files and self._files[name].in_ram

    @property
    def ram_bytes(self) -> int:
        """Return the bytes that count against `ram_budget`."""
        return self._ram.size

    @property
    def disk_bytes(self) -> int:
        """Return the bytes that count against the budget of `limit_disk`."""
        return self._disk.size

    @property
    def written(self) -> dict[str, int]:
        """Return the bytes of "rows", "states" and "manifests" written to disk since the start."""
        return dict(self._disk.written)

    @property
    def temporary_bytes(self) -> int:
        """Return the bytes of all the whole files built on disk, or saved there for want of RAM."""
        return self._overflowed_bytes + self._builds.temporary_bytes

    def _is_old_whole_file(self, name: str) -> bool:
        """Tell whether a name is a whole file on disk, as an earlier release left them."""
        return name in self._disk.stored and self._disk.stored[name].manifest is None

    def _is_building(self) -> bool:
        return self._builds.running > 0

    def _disk_left(self) -> float:
        return self._disk.budget - self._disk.size

    # Budgets

    @property
    def ram_budget(self) -> int:
        """Return the most bytes in RAM. A lower budget holds from the next save or `shrink` on."""
        return self._room.budget

    @ram_budget.setter
    def ram_budget(self, budget: int) -> None:
        self._room.budget = budget

    def limit_disk(self, budget: float) -> None:
        """Write nothing that would take `disk_bytes` over a budget.

        Manifests that are kept only in case of a crash give way first.
        """
        self._disk.budget = budget

    def spare_recorded(self, is_recorded: Callable[[str], bool]) -> None:
        """Keep a conversation's earlier name on disk while a crash would leave only that listed."""
        self._disk.is_recorded = is_recorded

    def linger(self, seconds: float) -> None:
        """Keep a temporary file on disk until it is so old, unless its room is needed."""
        self._ram.linger = seconds

    def reserve(self, size: int) -> bool:
        """Keep RAM ready for a save of this size, as far as it is free, and tell whether it is."""
        self._reserve.wanted = size
        return self._reserve.is_ready

    async def shrink(self, size: int) -> int:
        """Free at least so many bytes of RAM, as far as they are idle, and return how many."""
        released = self._reserve.release()
        return released + await self._threads.finish(self._room.shrink(size - released))

    async def _keep_reserve(self) -> None:
        while True:
            await asyncio.sleep(POLL_INTERVAL)
            await self._threads.finish(self._reserve.top_up())

    # Saving

    async def make_room(self, name: str, size: int) -> None:
        """Prepare a name for the engine to save to: in RAM, or failing that as a link to disk."""
        if not FILE_NAME.fullmatch(name):
            raise StepFailed("that is not the name of a slot file")
        await self._threads.finish(self._make_room(name, size))

    async def saved(
        self, name: str, inherits: Iterable[str] = (), keep: Keep | None = None
    ) -> Saved:
        """Take in the file that the engine has just written. Without `keep` it is kept whole."""
        return await self._threads.finish(self._take_in(name, list(inherits), keep))

    async def keep_marker(self, name: str) -> None:
        """Move a marker that the engine has just written to disk, and leave a link in its place."""
        await self._threads.finish(self._disk.keep_marker(name))

    async def flush(self) -> None:
        """Write everything to disk at full speed, and raise if anything could not be written."""
        self.reserve(0)  # topping it up would slow the writing
        await self._writer.flush_all()

    async def write_due(self) -> None:
        """Write what is due, as the background task does."""
        await self._writer.write_due()

    async def _keep_folder(self) -> None:
        """Make this process's folder, unless it is there. A cleaner may have taken it."""
        if self._shared:
            await self._threads.run(self._shared.join)
        else:
            await self._threads.run(self._ram.keep_folder)

    async def _make_room(self, name: str, size: int) -> None:
        self._ram.reserved.pop(name, None)
        await self._keep_folder()
        async with self._disk.naming:
            await self._forget(name)
        async with self._room.lock:
            self._reserve.release()
            if not self._ram.has_ram:
                await self._room.wait_for(size)
                self._ram.reserved[name] = size
                # Only a link: ext4 writes a file that was there before to disk as it is closed.
                await self._threads.run(self._ram.make_way, name, True)
            elif await self._room.free_for(size):
                self._ram.reserved[name] = size
                await self._threads.run(self._ram.make_empty, name, False)
            else:  # it overflows to disk
                self._ram.reserved[name] = 0
                await self._threads.run(self._ram.make_empty, name, True)

    async def _forget(self, name: str) -> None:
        """Free a name for another conversation, so that no crash leaves it with the former one."""
        for heir in self._files.values():
            heir.inherited.discard(name)
        former = self._files.pop(name, None)
        if former or name in self._disk.stored:
            await self._disk.delete(name)
            self._threads.spawn(self._tidy())

    async def _take_in(self, name: str, inherits: list[str], keep: Keep | None) -> Saved:
        started = self._clock()
        ram_file = self._ram.new_file(self._ram.reserved.pop(name, 0))
        with self._ram.pinned([ram_file]):
            await self._threads.run(self._ram.take_over, name, ram_file)
            await self._threads.run(self._builder.describe, ram_file, keep is not None)
            contents = from_file(ram_file, started)
            if self._shared:
                await self._threads.run(self._shared.announce, name)
                await self._refresh(inherits)
            elif ram_file.overflow:
                self._overflowed_bytes += ram_file.size
            async with self._disk.naming:
                await self._forget(name)
                earlier = [self._files[other] for other in inherits if other in self._files]
                earlier.sort(key=attrgetter("last_use"))
                before = ram_file.summary.checkpoints
                after = before
                if keep and contents.shape:
                    inherit(contents, [older.contents for older in earlier], keep, self._present)
                    after = tuple(state.position for state in contents.checkpoints)
                file = SavedFile(
                    name,
                    contents,
                    saved_at=started,
                    last_use=next(self._uses),
                    unflushed_since=started,
                )
                await self._add(file, earlier)
        if ram_file.overflow:
            self._writer.wake()
        thinned = None
        if before is not None and after is not None:
            seconds = self._clock() - started
            thinned = Thinned(before, after, contents.size, written=0, seconds=seconds)
        return Saved(contents.size, thinned, split=bool(contents.shape))

    async def _add(self, file: SavedFile, earlier: list[SavedFile]) -> None:
        """List a new file. Until it is flushed, the last earlier one on disk is its fallback."""
        self._files[file.name] = file
        for older in earlier:
            file.follow(older)
        on_disk = [older.name for older in earlier if older.name in self._disk.stored]
        if on_disk:
            with suppress(StepFailed):  # it then has no fallback
                await self._disk.link(on_disk[-1], file.name)

    # Restoring

    @asynccontextmanager
    async def stage(
        self, name: str, tokens: int | None = None, *, size: int | None = None, digest: str = ""
    ) -> AsyncIterator[Staged]:
        """Provide a file for one restore: all of it, or what serves a prompt that shares `tokens`.

        A sliding-window model's file may hold one token more than that, and one that is kept whole
        is never cut. `size` and `digest` are what is known of an earlier release's whole file.
        """
        await self._keep_folder()
        if self._shared:
            await self._look_up(name, self._shared)
        with ExitStack() as pins:
            if self._is_old_whole_file(name):
                file = self._ram.new_file(0)
                built = False
                pins.enter_context(self._ram.pinned([file]))
                await self._threads.finish(self._link_whole(name, file, size, digest))
            else:
                file, built = await self._builds.provide(self._use(name), tokens, pins)
            yield Staged(file.name, file.summary.tokens, file.summary.checkpoints, built, file.size)

    def prefetch(self, name: str) -> None:
        """Get a conversation's whole file ready for the next restore, and keep it until then."""
        if name not in self._files:
            return
        file = self._use(name)
        if file.contents.file is None:
            self._builds.start_whole(file)
        else:
            self._ram.hold_for_restore(file.contents.file)

    def _use(self, name: str) -> SavedFile:
        """Return a file, and mark it as the most recently used."""
        if name not in self._files:
            raise StepFailed("the file is missing")
        self._files[name].last_use = next(self._uses)
        return self._files[name]

    async def _look_up(self, name: str, shared: SharedFolder) -> None:
        """Find a file in a shared folder: check its temporary copy, or wait for its manifest."""
        file = self._files.get(name)
        if file and file.contents.file:
            if await self._threads.run(self._ram.is_intact, file.contents.file):
                return
            if file.flushed:
                file.contents.file = None
                # Or its states would still be read from the damaged copy.
                await self._threads.finish(self._ram.tidy())
            else:
                await self.unlink(name)
        for _ in range(MAX_WRITER_POLLS):
            if not await self._threads.run(shared.is_announced, name):
                break
            await asyncio.sleep(WRITER_POLL)
        await self.refresh([name])

    async def _link_whole(self, name: str, link: RamFile, size: int | None, digest: str) -> None:
        path = self._disk.whole_folder / name
        with self._ram.pinned([link]):
            await self._threads.run(self._builder.link_whole, path, link, size, digest)

    # Deleting

    async def refresh(self, wanted: Collection[str]) -> set[str]:
        """Follow what other processes have done to these names, and return all names on disk."""
        return await self._threads.finish(self._refresh(wanted))

    async def unlink(self, name: str) -> None:
        """Delete a file.

        What a later save has inherited stays, and so does its manifest until that one is flushed.
        """
        await self.refresh([name])
        await self._threads.finish(self._unlink(name))

    async def tidy(self) -> None:
        """Delete what nothing needs any more."""
        await self._threads.finish(self._tidy())

    async def _refresh(self, wanted: Collection[str]) -> set[str]:
        on_disk, gone = await self._disk.refresh(wanted)
        for name in gone:
            await self._unlink(name)
        return on_disk

    async def _unlink(self, name: str) -> None:
        await self._threads.run(self._ram.remove, name)
        self._ram.reserved.pop(name, None)
        if self._shared:
            await self._threads.run(self._shared.withdraw, name)
        async with self._disk.naming:
            file = self._files.pop(name, None)
            if not self._disk.is_fallback(name):
                await self._disk.delete(name)
        heirs = [heir for heir in self._files.values() if name in heir.inherited]
        if file and any(not heir.flushed for heir in heirs):
            # A request is waiting, and the prompts live on in the heir anyway.
            self._threads.spawn(self._tidy())
        else:
            await self._tidy()

    async def _tidy(self) -> None:
        await self._ram.tidy()
        await self._disk.tidy()
        await self._ram.tidy()  # a write may have had a file pinned
