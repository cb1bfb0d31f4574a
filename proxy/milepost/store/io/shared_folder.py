"""The disk tier inside an engine's own folder, which other Mileposts may use too. It all blocks.

    NAME, staged-*.bin     links, by which the engine reaches a temporary file
    milepost-tiers/
        pieces/  manifests/    shared by all
        overflow/ID/           one process's temporary files, locked for as long as it lives
        pieces.lock

Four rules keep the processes out of each other's way:

- A name is used for one save only, so nobody can take another's file for the one that it knew.
- A piece is written in its process's own folder and renamed, so it is whole whenever it is seen.
- Publishing a manifest, with the check that its pieces are there, and deleting pieces each hold
  `pieces.lock`. So no piece goes that a manifest lists, and a writer finds out about any other.
- A save that has no manifest yet is *announced*, for whoever wants to restore it to wait.

Readers take no lock. At worst they miss a conversation that has just been dropped.
"""

import errno
import fcntl
import os
import secrets
import shutil
import stat
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import IO

from milepost.core.slot_files import FILE_NAME
from milepost.store.io import manifests, pieces
from milepost.store.io.manifests import OVERFLOW, Stored

FOLDER = "milepost-tiers"
PIECES_LOCK = "pieces.lock"
LIFE_LOCK = "alive"
ANNOUNCED = ".unwritten"
UNREADABLE = (errno.ENOENT, errno.EACCES, errno.EIO)  # faults of one file, and not of the moment
LOCK_TIMEOUT = 5.0
LOCK_POLL = 0.005
MAX_UNLISTED_SECONDS = 600.0  # for a piece that a living process may yet list


class SharedFolder:
    """One process's place in the folder, made by `join`. Methods may raise OSError."""

    def __init__(self, engine_folder: Path, path: Path | None = None) -> None:
        self.engine_folder = engine_folder
        self.path = path or engine_folder / FOLDER
        self.own = self.path / OVERFLOW / secrets.token_hex(8)
        self._life: IO[bytes] | None = None
        self._by_digest: dict[bytes, Stored] = {}  # as of the last scan

    def join(self) -> None:
        """Make this process's own folder, unless it is there. A cleaner of caches may take it."""
        if self._has_joined():
            return
        self.path.mkdir(mode=0o700, exist_ok=True)
        if not self._is_usable():
            raise PermissionError(f"{self.path} is another user's")
        with self.lock():
            if self._has_joined():
                return
            self.own.parent.mkdir(mode=0o700, exist_ok=True)
            self.own.mkdir(mode=0o700, exist_ok=True)
            trial = self.own / "trial"  # not every file system has links
            trial.symlink_to(LIFE_LOCK)
            trial.unlink()
            self._let_go()
            self._life = _try_lock(self.own / LIFE_LOCK)

    def leave(self) -> None:
        """Delete this process's own folder."""
        if self._life:
            self._let_go()
            self.collect((), ())

    def lock(self) -> IO[bytes]:
        """Take the lock on the pieces, which is held until the file is closed."""
        deadline = time.monotonic() + LOCK_TIMEOUT
        while (held := _try_lock(self.path / PIECES_LOCK)) is None:
            if time.monotonic() >= deadline:
                raise OSError(errno.ETIMEDOUT, "another Milepost keeps the folder locked")
            time.sleep(LOCK_POLL)
        return held

    def scan(self) -> dict[str, Stored]:
        """Read everybody's manifests. One that is damaged is left out."""
        found = {}
        if self._is_usable():
            for name in _names_in(self.path / manifests.FOLDER):
                if not FILE_NAME.fullmatch(name):
                    continue
                try:
                    found[name] = self._read(name)
                except OSError as error:
                    if error.errno not in UNREADABLE:
                        raise
        self._by_digest = {stored.digest: stored for stored in found.values() if stored.manifest}
        return {name: stored for name, stored in found.items() if stored.manifest}

    def collect(self, unused: Collection[str], in_use: Collection[str]) -> None:
        """Delete the `unused` pieces that no manifest lists, and whatever crashes have left."""
        if not self._is_usable():
            return
        with self.lock():
            has_company = self._remove_abandoned()
            unlisted = {*_names_in(self.path / pieces.FOLDER)}.difference(in_use)
            for stored in self.scan().values():
                if stored.manifest and unlisted:
                    unlisted -= stored.manifest.pieces
            if has_company:
                unlisted = {name for name in unlisted if name in unused or self._is_stale(name)}
            pieces.delete(self.path, unlisted)

    def announce(self, name: str) -> None:
        """Tell the others that a save's manifest is on its way."""
        (self.own / f"{name}{ANNOUNCED}").touch()

    def withdraw(self, name: str) -> None:
        """Take back an announcement, if there was one."""
        (self.own / f"{name}{ANNOUNCED}").unlink(missing_ok=True)

    def is_announced(self, name: str) -> bool:
        """Tell whether another process, which is still alive, is writing a save's pieces."""
        flags = (self.path / OVERFLOW).glob(f"*/{name}{ANNOUNCED}")
        return any(flag.parent != self.own and _is_alive(flag.parent) for flag in flags)

    def _has_joined(self) -> bool:
        return self._life is not None and (self.own / LIFE_LOCK).exists()

    def _let_go(self) -> None:
        if self._life:
            self._life.close()
            self._life = None

    def _is_usable(self) -> bool:
        """Tell whether the folder is there, and this user's. Others may write beside it."""
        try:
            found = self.path.lstat()
        except FileNotFoundError:
            return False
        return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid()

    def _read(self, name: str) -> Stored:
        with (self.path / manifests.FOLDER / name).open("rb") as file:
            head = file.read(manifests.HEAD_BYTES)
            if known := self._by_digest.get(head):
                return known
            data = head + file.read()
            return Stored(manifests.decode(data), len(data), os.fstat(file.fileno()).st_mtime, head)

    def _is_stale(self, piece: str) -> bool:
        with suppress(FileNotFoundError):
            written_at = (self.path / pieces.FOLDER / piece).stat().st_mtime
            return time.time() - written_at > MAX_UNLISTED_SECONDS
        return False

    def _remove_abandoned(self) -> bool:
        """Delete what processes that have ended left behind, and tell whether another one lives."""
        has_company = False
        for name in _names_in(self.own.parent):
            folder = self.own.parent / name
            if not folder.is_dir():  # of a run with a folder in RAM
                folder.unlink(missing_ok=True)
            elif not _is_alive(folder):
                shutil.rmtree(folder, ignore_errors=True)
            elif folder != self.own:
                has_company = True
        manifests.remove_dead_links(self.engine_folder, self.path)
        for draft in (self.path / manifests.FOLDER).glob(f"{manifests.DRAFT}*"):
            draft.unlink(missing_ok=True)
        return has_company


def _names_in(folder: Path) -> list[str]:
    try:
        return [path.name for path in folder.iterdir()]
    except FileNotFoundError:
        return []


def _try_lock(path: Path) -> IO[bytes] | None:
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    except OSError:
        file.close()
        raise
    return file


def _is_alive(folder: Path) -> bool:
    """Tell whether a folder's process holds its lock.

    The test takes a shared lock, so that it does not mislead others who ask at the same time.
    """
    try:
        with (folder / LIFE_LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False
