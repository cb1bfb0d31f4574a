"""The files in the RAM folder, and the memory that they take."""

import asyncio
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from milepost.core.protocols import StepFailed
from milepost.private_files import PRIVATE
from milepost.store.io import pieces
from milepost.store.io.contents import KeptState, RamFile
from milepost.store.io.saved_file import SavedFile, contents_in_use
from milepost.store.io.threads import Threads

STAGED_NAME = re.compile(r"staged-[0-9a-f]{16}\.bin")  # as `new_file` makes them


class RamTier:
    """The whole files in RAM. One goes once no saved name has it and nothing has pinned it.

    Each has a name of its own that is never used again, so that deleting it can never hit a later
    save. One for which there is no RAM *overflows*: it is a link to a temporary file on disk, which
    goes as soon as it has served.

    Without `has_ram`, the folder is the engine's own on disk. Every file then overflows, and counts
    against the budget.
    """

    def __init__(
        self,
        path: Path,
        overflow: Path,
        files: Mapping[str, SavedFile],
        present: Mapping[str, int],
        threads: Threads,
        clock: Callable[[], float],
        *,
        has_ram: bool,
    ) -> None:
        self.path = path
        self.has_ram = has_ram
        self.linger = 0.0  # the age to which a file that overflows is kept, even once flushed
        self._overflow = overflow
        self._clock = clock
        self.reserved: dict[str, int] = {}  # for the files that the engine is writing
        self.scratch = 0  # bytes; see `reserve`
        self.being_freed = 0  # bytes of it, which go faster than anything can be written
        self._files = files
        self._present = present  # the pieces on disk
        self._threads = threads
        self._held: set[RamFile] = set()
        self._tidying = asyncio.Lock()

    @property
    def size(self) -> int:
        """Return the bytes that count against the budget, with those reserved for saves."""
        set_aside = sum(state.size for state in self._states() if state.data is not None)
        in_files = sum(file.size for file in self._held if self.counts(file))
        return in_files + sum(self.reserved.values()) + self.scratch + set_aside

    def counts(self, file: RamFile | None) -> bool:
        """Tell whether a file takes up some of the budget."""
        return file is not None and not (self.has_ram and file.overflow)

    def new_file(self, size: int) -> RamFile:
        """Name a file, which counts from when it is first pinned."""
        return RamFile(f"staged-{secrets.token_hex(8)}.bin", size, made_at=self._clock())

    @contextmanager
    def pinned(self, files: Iterable[RamFile | None]) -> Iterator[None]:
        """Keep files for the length of the block. Raises StepFailed if one has gone already."""
        pinning = [file for file in files if file]
        if any(file.deleted for file in pinning):
            raise StepFailed("the file has been deleted")
        self._held.update(pinning)
        for file in pinning:
            file.pins += 1
        try:
            yield
        finally:
            for file in pinning:
                file.pins -= 1
            self._threads.spawn(self.tidy())

    def keep_folder(self) -> None:
        """Make the folder again if it has gone, as systemd has it at a logout. It blocks."""
        self.path.mkdir(mode=0o700, exist_ok=True)
        if self.path.lstat().st_uid != os.geteuid():  # anyone may make a folder there
            raise StepFailed("the folder in RAM is another user's")

    async def free_space(self) -> int:
        """Return the bytes that the file system has free, or is about to have."""
        being_freed = self.being_freed
        return (await self._threads.run(shutil.disk_usage, self.path)).free + being_freed

    def make_empty(self, name: str, overflow: bool) -> None:
        """Make a private file. It blocks."""
        self.make_way(name, overflow)
        (self.path / name).touch(PRIVATE)

    def make_way(self, name: str, overflow: bool) -> None:
        """Clear a name, and link it to a private folder on disk if it is to overflow. It blocks."""
        self.remove(name)
        if overflow:
            self._overflow.mkdir(mode=0o700, exist_ok=True)
            self.link(name, self._overflow / name)

    def link(self, name: str, target: Path) -> None:
        """Make a name in the engine's folder a link to a file. It blocks."""
        (self.path / name).unlink(missing_ok=True)
        if self.has_ram:
            (self.path / name).symlink_to(target.absolute())
        else:  # the engine may see the folder under another path, as in a container
            (self.path / name).symlink_to(target.relative_to(self.path))

    def take_over(self, name: str, file: RamFile) -> None:
        """Open what the engine has written, under the file's own name. It blocks."""
        file.overflow = (self.path / name).is_symlink()
        if file.overflow:
            (self._overflow / name).rename(self._overflow / file.name)
            self.link(file.name, self._overflow / file.name)
            self.remove(name)
        else:
            (self.path / name).rename(self.path / file.name)
        file.descriptor = os.open(self.path / file.name, os.O_RDONLY)
        with suppress(PermissionError):  # the engine is root, and the folder is private anyway
            os.fchmod(file.descriptor, PRIVATE)
        found = os.fstat(file.descriptor)
        file.size = found.st_size
        if file.overflow:
            file.changed_ns = found.st_ctime_ns

    def is_intact(self, file: RamFile) -> bool:
        """Tell whether a file on disk is there as it was left. It blocks.

        One that is cut short aborts the engine.
        """
        try:
            found = (self.path / file.name).stat()
        except FileNotFoundError:
            return False
        return found.st_size == file.size and file.changed_ns in (None, found.st_ctime_ns)

    def remove(self, name: str) -> None:
        """Delete a name, with its file on disk if it has overflowed. It blocks."""
        (self._overflow / name).unlink(missing_ok=True)
        (self.path / name).unlink(missing_ok=True)

    async def tidy(self, *, needs_room: bool = False) -> None:
        """Delete the files that nothing needs, once the states that others inherited are safe."""
        async with self._tidying:
            if needs_room:
                self._release_overflow(linger=0.0)
            else:
                self._release_overflow(self.linger)
            while unneeded := self._unneeded():
                file = unneeded.pop()
                if state := next((state for state in self._states() if state.file is file), None):
                    await self._set_aside(state, file)
                else:
                    file.deleted = True
                    await self._threads.run(self._delete, file)
                    self._held.discard(file)

    async def clear(self) -> None:
        """Delete every file, pinned or not."""
        async with self._tidying:
            while self._held:
                await self._threads.run(self._delete, self._held.pop())
        while self.reserved:
            await self._threads.run(self.remove, self.reserved.popitem()[0])

    def hold_for_restore(self, awaited: RamFile) -> None:
        """Mark the file that will be restored next. Only one is, since a restore may never come."""
        for file in self._held:
            file.awaited = file is awaited

    def _release_overflow(self, linger: float) -> None:
        """Let go of the temporary files on disk that are flushed, and at least so old."""
        for saved in self._files.values():
            file = saved.contents.file
            if file is None or not file.overflow or file.awaited:
                continue
            if saved.flushed and self._clock() >= file.made_at + linger:
                saved.contents.file = None

    def _unneeded(self) -> set[RamFile]:
        owned = {contents.file for contents in contents_in_use(self._files.values())}
        return {file for file in self._held if not file.pins and file not in owned}

    def _states(self) -> set[KeptState]:
        return {
            state for contents in contents_in_use(self._files.values()) for state in contents.states
        }

    async def _set_aside(self, state: KeptState, file: RamFile) -> None:
        """Free a state from its file, by copying it to memory unless it is on disk."""
        if state.piece not in self._present:
            with suppress(StepFailed, MemoryError):  # the checkpoint is then lost
                data = await self._threads.run(
                    pieces.read_at, file.descriptor, state.size, state.start
                )
                if state.piece not in self._present:
                    state.data = data
        state.file = None

    def _delete(self, file: RamFile) -> None:
        with suppress(OSError):
            self.remove(file.name)
        file.mapping = None
        if file.descriptor >= 0:
            os.close(file.descriptor)  # which frees gigabytes, and takes a while
            file.descriptor = -1
