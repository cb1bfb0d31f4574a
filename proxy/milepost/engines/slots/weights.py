"""The identity of an engine's weights: its model's files, and the settings that change its state.

A saved state is valid only for the weights that computed it. A *fingerprint* is a digest that only
engines which compute the same state have in common. There are four kinds:

    kind       made from                                         takes
    setup      the files' versions, settings, build and folder   no time
    files      the files' versions and the settings              no time
    contents   every byte of the files, and the settings         a read, in the background
    answers    the engine's answers over its whole vocabulary    the engine's idle time

An equal `setup` also shows that slot files can be exchanged. `answers` is for where the model's
files cannot be seen.

A file's *version* is its inode, size and change time, which no program can set back. So a file that
is replaced or edited has another version, whatever its size and modification time. One that was
only copied is known by its contents.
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
    """Return a fingerprint of some values. It is stored, so their `repr` must never change."""
    digest = hashlib.sha256(repr(parts).encode()).hexdigest()
    return f"{kind}:{digest[:32]}"


def has_kind(fingerprints: Iterable[str], kind: Kind) -> bool:
    """Tell whether any of the fingerprints is of this kind."""
    return any(digest.startswith(f"{kind}:") for digest in fingerprints)


class FileVersion(NamedTuple):
    """A file as it was at one moment. Any write or replacement gives it another version."""

    path: Path
    inode: int
    size: int
    changed: int  # nanoseconds

    @classmethod
    def of(cls, path: Path) -> "FileVersion":
        """Read the version of the file to which a path leads. It blocks, and may raise OSError."""
        status = path.stat()
        return cls(path, status.st_ino, status.st_size, status.st_ctime_ns)


@dataclass(frozen=True, slots=True)
class ModelFiles:
    """The files that an engine was told to load, as they are now, and the settings that matter."""

    versions: tuple[FileVersion, ...]
    settings: tuple[object, ...]  # those that change the state that it computes
    loaded: bool  # none has changed since the engine started, so these are the files that it holds

    def fingerprints(self, setup: object) -> tuple[str, ...]:
        """Return the `setup` and `files` fingerprints, or none if the engine may hold others."""
        if not self.loaded:
            return ()
        versions = [(version.inode, version.size, version.changed) for version in self.versions]
        return (
            fingerprint("setup", versions, self.settings, setup),
            fingerprint("files", versions, self.settings),
        )

    async def have_changed(self) -> bool:
        """Tell whether any file has another version by now, or has gone."""
        try:
            current = await asyncio.to_thread(self._current_versions)
        except OSError:
            return True
        return current != self.versions

    async def read_contents(self) -> str | None:
        """Return the `contents` fingerprint, or None if a file is unreadable or changes."""
        try:
            digests = [await _digest(version) for version in self.versions]
        except OSError:
            return None
        if await self.have_changed():
            return None
        return fingerprint("contents", digests, self.settings)

    def _current_versions(self) -> tuple[FileVersion, ...]:
        return tuple(FileVersion.of(version.path) for version in self.versions)


def is_unchanged_since(path: Path, moment: float, links_left: int = MAX_LINKS) -> bool:
    """Tell whether a path has led to the same bytes since a moment.

    The file may have been written, a link on the way pointed elsewhere, or a folder renamed into
    place. It blocks, and may raise OSError.
    """
    for part in (path, *path.parents):
        status = part.lstat()
        has_changed = status.st_ctime > moment + CLOCK_TICK
        # Adding a file to a folder sets both of its times, but renaming it sets only one.
        is_folder = stat.S_ISDIR(status.st_mode)
        only_its_list_changed = is_folder and status.st_ctime_ns == status.st_mtime_ns
        if has_changed and not only_its_list_changed:
            return False
        if stat.S_ISLNK(status.st_mode):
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
