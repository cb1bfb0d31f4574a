"""The identity of an engine's weights: its model's files, and the settings that change the state that it computes.

A saved state is valid only for the weights that computed it. A *fingerprint* is a digest that only engines which
compute the same state have in common. There are four kinds:

    kind        made from                                          takes
    setup       the files' versions, settings, build and folder    no time; it also shows that files can be exchanged
    files       the files' versions and the settings               no time
    contents    every byte of the files, and the settings          a read of the files, in the background
    answers     the engine's answers over its whole vocabulary     its idle time; for where the files cannot be seen

A file's *version* is its inode, size and change time, which no program can set back. So a file that is replaced or
edited has another version, whatever its size and modification time. One that was only copied is known by its contents.
"""

import asyncio
import hashlib
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from xxhash import xxh3_128

Kind = Literal["setup", "files", "contents", "answers"]

READ_BYTES = 8 * 1024**2
CLOCK_TICK = 0.02  # seconds; a process's start and a file's change time are no finer than this
MAX_LINKS = 40


def fingerprint(kind: Kind, *parts: object) -> str:
    return f"{kind}:{hashlib.sha256(repr(parts).encode()).hexdigest()[:32]}"


def has_kind(fingerprints: Iterable[str], kind: Kind) -> bool:
    return any(digest.startswith(f"{kind}:") for digest in fingerprints)


class FileVersion(NamedTuple):
    path: Path
    inode: int
    size: int
    changed: int  # nanoseconds

    @classmethod
    def of(cls, path: Path) -> "FileVersion":
        """Read the version of the file at the end of a path's links. It blocks, and may raise OSError."""
        found = path.stat()
        return cls(path, found.st_ino, found.st_size, found.st_ctime_ns)


@dataclass(frozen=True, slots=True)
class ModelFiles:
    """The files that an engine was told to load, as they are now, with the settings that change its state."""

    versions: tuple[FileVersion, ...]
    settings: tuple[object, ...]
    loaded: bool  # none has changed since the engine started, so these are the files that it holds

    def fingerprints(self, setup: object) -> tuple[str, ...]:
        """Return the `setup` and `files` fingerprints, or none if the engine may hold other files than these."""
        if not self.loaded:
            return ()
        versions = [(version.inode, version.size, version.changed) for version in self.versions]
        return fingerprint("setup", versions, self.settings, setup), fingerprint("files", versions, self.settings)

    async def have_changed(self) -> bool:
        try:
            now = await asyncio.to_thread(lambda: tuple(FileVersion.of(version.path) for version in self.versions))
        except OSError:
            return True
        return now != self.versions

    async def read_contents(self) -> str | None:
        """Return the `contents` fingerprint, or None if a file cannot be read or changes meanwhile."""
        try:
            digests = [await _digest(version) for version in self.versions]
        except OSError:
            return None
        if await self.have_changed():
            return None
        return fingerprint("contents", digests, self.settings)


def is_unchanged_since(path: Path, moment: float, links_left: int = MAX_LINKS) -> bool:
    """Tell whether a path has led to the same bytes since a moment. It blocks, and may raise OSError.

    The file may have been written, a link on the way pointed elsewhere, or a folder renamed into place.
    """
    for part in (path, *path.parents):
        found = part.lstat()
        is_new = found.st_ctime > moment + CLOCK_TICK
        only_its_list_changed = stat.S_ISDIR(found.st_mode) and found.st_ctime_ns == found.st_mtime_ns
        if is_new and not only_its_list_changed:
            return False
        if stat.S_ISLNK(found.st_mode):
            target = part.parent / part.readlink()
            if not links_left or not is_unchanged_since(target, moment, links_left - 1):
                return False
    return True


async def _digest(version: FileVersion) -> str:
    """Hash a file piece by piece, so that a cancellation need not wait for the rest."""
    digest = xxh3_128()

    def add(offset: int) -> None:
        with version.path.open("rb") as file:
            file.seek(offset)
            digest.update(file.read(READ_BYTES))

    for offset in range(0, version.size, READ_BYTES):
        await asyncio.to_thread(add, offset)
    return digest.hexdigest()
