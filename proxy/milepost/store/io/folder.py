"""The engines' --slot-save-path, where it is mounted here too. Its I/O runs in threads."""

import asyncio
import hashlib
import os
import stat
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

from xxhash import xxh3_128

from milepost.core.plan import Thinned
from milepost.core.protocols import Keep, StepFailed
from milepost.core.slot_files import FILE_NAME
from milepost.private_files import PRIVATE

T = TypeVar("T")

ROOT = 0


@dataclass(frozen=True, slots=True)
class MountedFolder:
    """A `SlotFolder` on this machine."""

    path: Path
    executor: Executor
    thin_file: Callable[[Path, Keep], Thinned | None]  # the engine's, which knows the layout

    async def size(self, name: str) -> int | None:
        """Return a file's size, or None if it cannot be seen."""
        try:
            return (await self._run((self.path / name).stat)).st_size
        except StepFailed:
            return None

    async def hash(self, name: str, instance: str) -> str:
        """Return a file's hash, or "" if it cannot be read. A new `instance` has it read again."""

        def work() -> str:
            try:
                found = (self.path / name).stat()
                version = (instance, found.st_ino, found.st_size, found.st_ctime_ns)
                return _hash(self.path / name, version)
            except (PermissionError, FileNotFoundError):
                return ""

        return await self._run(work)

    async def make_private(self, name: str, like: str) -> None:
        """Make a file private, creating it if need be, if the engine that wrote `like` can use it.

        The engine keeps the mode of a file that is there.
        """

        def work() -> None:
            with suppress(PermissionError, FileNotFoundError):
                if can_use_private_files(self.path / like):
                    (self.path / name).touch(PRIVATE)
                    (self.path / name).chmod(PRIVATE)

        await self._run(work)

    async def unlink(self, name: str) -> None:
        """Delete a file, if it is there."""
        await self._run(lambda: (self.path / name).unlink(missing_ok=True))

    async def thin(self, name: str, keep: Keep) -> Thinned | None:
        """Remove the checkpoints that are not kept. Return None if that cannot be done."""

        def work() -> Thinned | None:
            try:
                return self.thin_file(self.path / name, keep)
            except (PermissionError, FileNotFoundError):
                # The engine runs as another user, or saves elsewhere.
                return None

        return await self._run(work)

    async def _run(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self.executor, work)
        except OSError as error:
            raise StepFailed(error.strerror or type(error).__name__) from error


def can_use_private_files(written: Path) -> bool:
    """Tell whether the engine that wrote a file could use Milepost's private files. It blocks."""
    engine = written.stat().st_uid
    # In a sticky folder, Linux keeps even root from others' files.
    is_sticky = written.parent.stat().st_mode & stat.S_ISVTX
    return engine == os.geteuid() or (engine == ROOT and not is_sticky)


@lru_cache(maxsize=4096)
def _hash(path: Path, version: object) -> str:
    """Hash a file, once for each `version`: after a change on disk, or a restart of either side."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_128).hexdigest()


def make_all_private(folder: Path) -> None:
    """Make private the slot files that are there already, where Milepost may. It blocks."""
    for path in folder.glob("milepost-*.bin"):
        with suppress(PermissionError, FileNotFoundError):
            if FILE_NAME.fullmatch(path.name) and path.stat().st_mode & (
                stat.S_IRGRP | stat.S_IROTH
            ):
                path.chmod(PRIVATE)
