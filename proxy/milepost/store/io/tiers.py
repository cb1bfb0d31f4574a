"""Named slot files, kept whole in the engine's folder and as pieces on disk.

    await folder.make_room(name, most_bytes)        async with folder.stage(name, tokens) as staged:
    ... the engine saves `name` ...                     ... the engine restores `staged.name` ...
    await folder.saved(name, earlier_names, keep)

After a `make_room` or a save that fails, `unlink` gives the room back. Every failure is a StepFailed, and costs a miss.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Iterable
from contextlib import ExitStack, asynccontextmanager, suppress
from itertools import count, product
from math import inf
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import structlog

from milepost.clock import now
from milepost.core.plan import Thinned
from milepost.core.protocols import Keep, StepFailed
from milepost.core.slot_files import FILE_NAME
from milepost.store.file_format import FileFormat
from milepost.store.io.contents import Contents, RamFile, Selection, from_file, from_manifest, inherit, select
from milepost.store.io.disk import DiskTier
from milepost.store.io.manifests import OVERFLOW
from milepost.store.io.ram import RamTier
from milepost.store.io.reserve import Reserve
from milepost.store.io.room import Room
from milepost.store.io.saved_file import SavedFile
from milepost.store.io.shared_folder import SharedFolder
from milepost.store.io.staging import Builder
from milepost.store.io.threads import PARALLEL_COPIES, Threads

POLL_INTERVAL = 0.25
WRITER_POLL = 0.02
MAX_WRITER_POLLS = 500  # for another process to write the pieces of a file that is wanted here


class Saved(NamedTuple):
    size: int  # the most that the file takes up on disk
    thinned: Thinned | None  # the engine's own list, and the chain that is kept; None if they are unknown
    split: bool  # it can be cut and inherited from


class Staged(NamedTuple):
    name: str  # in the RAM folder
    tokens: int | None  # None if the file does not say
    checkpoints: tuple[int, ...] | None
    built: bool
    size: int  # of the file in RAM


class TieredFolder:
    """A RAM folder and a disk folder, which this process owns. Any method may be cancelled.

    With `shared`, the engine's folder is on disk and stands in for the one in RAM. Other processes may use both, and
    whole files and markers there are none of this class's business.
    """

    def __init__(
        self,
        ram: Path,
        disk: Path,
        file_format: FileFormat,
        ram_budget: int,
        clock: Callable[[], float] = now,
        shared: SharedFolder | None = None,
    ) -> None:
        self._clock = clock
        self._files: dict[str, SavedFile] = {}
        self._present: dict[str, int] = {}
        self._threads = Threads()
        self._shared = shared
        overflow = shared.own if shared else disk / OVERFLOW
        self._ram = RamTier(ram, overflow, self._files, self._present, self._threads, clock, has_ram=not shared)
        self._disk = DiskTier(disk, self._files, self._present, self._ram, self._threads, clock, shared)
        self._builder = Builder(file_format, self._ram, self._disk, self._threads)
        self._uses = count(1)
        self._room = Room(self._ram, self._files, ram_budget, self._flush, self._unlink, self._disk_left)
        self._reserve = Reserve(self._ram, self._room, self._threads, lambda: self._builds > 0)
        self._builds = 0
        self._is_due = asyncio.Event()  # a file should not wait for the next poll
        self.temporary_bytes = 0  # of the whole files that were built on disk, or saved there in place of RAM
        self._background: list[asyncio.Task[None]] = []

    async def open(self, *, background: bool = True) -> None:
        """Read the disk folder. Without `background`, the caller has to call `write_due`."""
        if self._shared is None:
            await self._disk.open()
        for name, stored in sorted(self._disk.stored.items(), key=lambda item: item[1].saved_at):
            if stored.manifest:
                self._files[name] = SavedFile(name, from_manifest(stored.manifest), last_use=next(self._uses))
        if background:
            self._background = [asyncio.create_task(work) for work in (self._keep_writing(), self._keep_reserve())]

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

    @property
    def names(self) -> set[str]:
        whole_files = {name for name in self._disk.stored if self._is_old_whole_file(name)}
        return {*self._files, *self._ram.reserved, *whole_files} - {*self._disk.markers}

    def has(self, name: str) -> bool:
        return name in self._files or self._is_old_whole_file(name)

    def in_ram(self, name: str) -> bool:
        return name in self._files and self._files[name].in_ram

    @property
    def ram_budget(self) -> int:
        """A lower one holds from the next save or build on. `shrink` acts at once."""
        return self._room.budget

    @ram_budget.setter
    def ram_budget(self, budget: int) -> None:
        self._room.budget = budget

    @property
    def ram_bytes(self) -> int:
        return self._ram.size

    @property
    def disk_bytes(self) -> int:
        return self._disk.size

    @property
    def written(self) -> dict[str, int]:
        """Return the bytes of "rows", "states" and "manifests" that have been written to disk since the start."""
        return dict(self._disk.written)

    def spare_recorded(self, is_recorded: Callable[[str], bool]) -> None:
        """Keep a conversation's earlier name on disk for as long as a crash would leave only that in the catalogue."""
        self._disk.is_recorded = is_recorded

    def limit_disk(self, budget: float) -> None:
        """Write nothing that would take `disk_bytes` over a budget. Manifests kept only for a crash give way first."""
        self._disk.budget = budget

    def linger(self, seconds: float) -> None:
        """Keep a temporary file on disk until it is so old, unless its room is needed."""
        self._ram.linger = seconds

    async def refresh(self, wanted: Collection[str]) -> set[str]:
        """Follow what other processes have done to these names, and return all the names on disk."""
        return await self._threads.finish(self._refresh(wanted))

    async def tidy(self) -> None:
        """Delete what nothing needs any more."""
        await self._threads.finish(self._tidy())

    def reserve(self, size: int) -> bool:
        """Keep so many bytes of RAM ready for the next save, as far as they are free, and tell whether they are."""
        self._reserve.wanted = size
        return self._reserve.is_ready

    async def make_room(self, name: str, size: int) -> None:
        """Make the empty private file that the engine is to write: in RAM, or failing that behind a link to disk."""
        if not FILE_NAME.fullmatch(name):
            raise StepFailed("that is not the name of a slot file")
        await self._threads.finish(self._make_room(name, size))

    async def saved(self, name: str, inherits: Iterable[str] = (), keep: Keep | None = None) -> Saved:
        """Take in the file that the engine has just written. Without `keep` it is kept whole."""
        return await self._threads.finish(self._take_in(name, list(inherits), keep))

    async def keep_marker(self, name: str) -> None:
        """Move a marker that the engine has just written to disk. The engine still finds it under its name."""
        await self._threads.finish(self._disk.keep_marker(name))

    @asynccontextmanager
    async def stage(
        self, name: str, tokens: int | None = None, *, size: int | None = None, digest: str = ""
    ) -> AsyncIterator[Staged]:
        """Provide a file for one restore: the whole conversation, or what serves a prompt that shares `tokens` of it.

        A sliding-window model's file may hold one token more than that, and one that is kept whole is never cut.
        `size` and `digest` are what is known of a whole file that an earlier release left.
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
                file, built = await self._provide(self._use(name), tokens, pins)
            yield Staged(file.name, file.summary.tokens, file.summary.checkpoints, built, file.size)

    def prefetch(self, name: str) -> None:
        """Start to build a conversation's whole file, unless it is in RAM or unknown."""
        if name in self._files and self._files[name].contents.file is None:
            self._start_whole_build(self._use(name))

    async def unlink(self, name: str) -> None:
        """Delete a file. What a later save has inherited stays, and so does its manifest until that one is flushed."""
        await self.refresh([name])
        await self._threads.finish(self._unlink(name))

    async def shrink(self, size: int) -> int:
        """Give back at least so many bytes of RAM, as far as no restore or save is using them. Return how many."""
        released = self._reserve.release()
        return released + await self._threads.finish(self._room.shrink(size - released))

    async def flush(self) -> None:
        """Write everything to disk at full speed, and raise if anything could not be.

        The caller may run out of time, so what each conversation's next turn needs goes first, the latest's before all.
        """
        self.reserve(0)  # topping it up would slow the writing
        failure = None
        files = sorted(self._files.values(), key=attrgetter("last_use"), reverse=True)
        for all_checkpoints, file in product((False, True), files):
            try:
                await self._flush(file, all_checkpoints)
            except StepFailed as error:
                failure = error
        if failure:
            raise failure

    async def write_due(self) -> None:
        """Write the rows that will last and flush the files that are due, a little at a time, until a build starts."""
        if self._ram.linger:
            await self._threads.finish(self._ram.tidy())
        while not self._builds:
            time = self._clock()
            waiting = [file for file in self._files.values() if not file.flushed and file.retry_at <= time]
            waiting.sort(key=attrgetter("due_at"))
            with_rows = (file for file in waiting if file.due_at <= time or file.contents.lasting_blocks(self._present))
            file = next(with_rows, None)
            if file is None:
                return
            at_once = PARALLEL_COPIES if file.overflows else 1
            step = self._disk.write_some(file, at_once, file.checkpoints_due(time), rows_only=file.due_at > time)
            await self._threads.finish(step)

    async def _keep_writing(self) -> None:
        last_cause = None
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_INTERVAL):
                    await self._is_due.wait()
            self._is_due.clear()
            try:
                await self.write_due()
            except StepFailed as error:
                if str(error) != last_cause:
                    structlog.get_logger().warning("cannot write a saved conversation to disk", cause=str(error))
                last_cause = str(error)

    async def _keep_reserve(self) -> None:
        while True:
            await asyncio.sleep(POLL_INTERVAL)
            await self._threads.finish(self._reserve.top_up())

    async def _flush(self, file: SavedFile, all_checkpoints: bool = True) -> None:
        if file.flushing is not file.contents:
            file.flushing = None  # there is no time for an earlier save
        saved_by = inf if all_checkpoints else -inf
        while not file.flushed and self._files.get(file.name) is file:
            if file.lacks_only_checkpoints and not all_checkpoints:
                return
            await self._threads.finish(self._disk.write_some(file, PARALLEL_COPIES, saved_by))

    def _disk_left(self) -> float:
        return self._disk.budget - self._disk.size

    async def _keep_folder(self) -> None:
        await self._threads.run(self._shared.join if self._shared else self._ram.keep_folder)

    async def _refresh(self, wanted: Collection[str]) -> set[str]:
        on_disk, gone = await self._disk.refresh(wanted)
        for name in gone:
            await self._unlink(name)
        return on_disk

    async def _look_up(self, name: str, shared: SharedFolder) -> None:
        """Get ready to restore a file: check its temporary one, or wait for another process's manifest of it."""
        file = self._files.get(name)
        if file and (temporary := file.contents.file):
            if await self._threads.run(self._ram.is_intact, temporary):
                return
            if file.flushed:
                file.contents.file = None
                await self._threads.finish(self._ram.tidy())  # or its states would still be read from there
            else:
                await self.unlink(name)
        for _ in range(MAX_WRITER_POLLS):
            if not await self._threads.run(shared.is_announced, name):
                break
            await asyncio.sleep(WRITER_POLL)
        await self.refresh([name])

    def _is_old_whole_file(self, name: str) -> bool:
        return name in self._disk.stored and self._disk.stored[name].manifest is None

    def _use(self, name: str) -> SavedFile:
        if name not in self._files:
            raise StepFailed("the file is missing")
        self._files[name].last_use = next(self._uses)
        return self._files[name]

    async def _make_room(self, name: str, size: int) -> None:
        self._ram.reserved.pop(name, None)
        await self._keep_folder()
        async with self._disk.naming:
            await self._forget(name)
        async with self._room.lock:
            self._reserve.release()
            if self._ram.has_ram:
                fits = await self._room.free_for(size)
                self._ram.reserved[name] = size if fits else 0
                await self._threads.run(self._ram.make_empty, name, not fits)
            else:
                await self._room.wait_for(size)
                self._ram.reserved[name] = size
                # If the file were there, ext4 would start to write it to disk as the engine closed it.
                await self._threads.run(self._ram.make_way, name, True)

    async def _forget(self, name: str) -> None:
        """Free a name for another conversation, so that no crash can make it resolve to the former one."""
        for heir in self._files.values():
            heir.inherited.discard(name)
        if self._files.pop(name, None) or name in self._disk.stored:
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
                self.temporary_bytes += ram_file.size
            async with self._disk.naming:
                await self._forget(name)
                earlier = [self._files[other] for other in inherits if other in self._files]
                earlier.sort(key=attrgetter("last_use"))
                before = after = ram_file.summary.checkpoints
                if keep and contents.shape:
                    inherit(contents, [file.contents for file in earlier], keep, self._present)
                    after = tuple(state.position for state in contents.checkpoints)
                await self._add(SavedFile(name, contents, started, next(self._uses), started), earlier)
        if ram_file.overflow:
            self._is_due.set()
        thinned = None
        if before is not None and after is not None:
            thinned = Thinned(before, after, contents.size, written=0, seconds=self._clock() - started)
        return Saved(contents.size, thinned, split=bool(contents.shape))

    async def _add(self, file: SavedFile, earlier: list[SavedFile]) -> None:
        self._files[file.name] = file
        for older in earlier:
            file.follow(older)
        if on_disk := [older.name for older in earlier if older.name in self._disk.stored]:
            with suppress(StepFailed):  # it then has no fallback
                await self._disk.link(on_disk[-1], file.name)

    async def _unlink(self, name: str) -> None:
        await self._threads.run(self._ram.remove, name)
        self._ram.reserved.pop(name, None)
        if self._shared:
            await self._threads.run(self._shared.withdraw, name)
        async with self._disk.naming:
            file = self._files.pop(name, None)
            if not self._disk.is_fallback(name):
                await self._disk.delete(name)
        if file and any(name in heir.inherited and not heir.flushed for heir in self._files.values()):
            self._threads.spawn(self._tidy())  # a request is waiting, and the prompts live on anyway
        else:
            await self._tidy()

    async def _tidy(self) -> None:
        await self._ram.tidy()
        await self._disk.tidy()
        await self._ram.tidy()  # a write may have had a file pinned

    async def _provide(self, file: SavedFile, tokens: int | None, pins: ExitStack) -> tuple[RamFile, bool]:
        """Return a pinned file that serves `tokens`, and whether it had to be built."""
        contents = file.contents
        selection = select(contents, tokens, self._present)
        if selection is None:
            raise StepFailed("the file has no checkpoint that early")
        is_whole = selection.count == contents.count
        built = False
        if contents.file is None and (is_whole or file.building):
            await asyncio.shield(self._start_whole_build(file))
            built = True
        if contents.file and is_whole:
            pins.enter_context(self._ram.pinned([contents.file]))
            pins.enter_context(file.restoring())
            contents.file.awaited = False
            return contents.file, built
        cut_pins = ExitStack()  # they outlast both the restore and the build, which a cancelled caller leaves running
        task = self._threads.spawn(self._build(contents, selection, cut_pins))
        pins.callback(task.add_done_callback, lambda _: cut_pins.close())
        return await asyncio.shield(task), True

    def _start_whole_build(self, file: SavedFile) -> asyncio.Task[None]:
        async def build() -> None:
            try:
                with ExitStack() as pins:
                    selection = select(file.contents, None, self._present)
                    assert selection, "the whole needs no checkpoint"
                    file.contents.file = await self._build(file.contents, selection, pins)
                    self._ram.give_up_waiting()
                    file.contents.file.awaited = True
            finally:
                file.building = None

        file.building = file.building or self._threads.spawn(build())
        return file.building

    async def _build(self, contents: Contents, selection: Selection, pins: ExitStack) -> RamFile:
        self._builds += 1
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
            self._builds -= 1

    async def _link_whole(self, name: str, link: RamFile, size: int | None, digest: str) -> None:
        with self._ram.pinned([link]):
            await self._threads.run(self._builder.link_whole, self._disk.path / name, link, size, digest)
