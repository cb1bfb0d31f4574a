"""The private folder in which `milepost run` keeps one model's files, and the budget that all such folders share.

A Milepost locks its folder while it runs. Those that are not locked are idle, and nothing else would ever trim them.
"""

import fcntl
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import IO

from xxhash import xxh3_64_hexdigest

from milepost.cli.folder_owner import Owner, read_owner, usable_folders, write_owner
from milepost.config import GIB, MIB
from milepost.private_files import DRAFT
from milepost.store.io.idle import folder_bytes
from milepost.store.io.idle import trim as trim_folders

DISK_SHARE = 0.25  # of the space that would be free without the saved files
MAX_BUDGET = 64 * GIB
IDLE_SHARE = 0.5  # of the budget, for the models that are not running
NO_KEYS = Owner()
CATALOGUE = "catalogue.msgpack"


class ModelFolder:
    """The folder under `root` of one model and one owner, locked until it is closed.

    A model has several if it runs twice at once, or with different keys. The methods block, and raise OSError.
    """

    def __init__(self, root: Path, model: str, owner: Owner = NO_KEYS) -> None:
        self._root = root
        self._owner = owner
        label = re.sub(r"[^\w.-]+", "_", Path(model).name.removesuffix(".gguf"), flags=re.ASCII)[:64] or "model"
        name = f"{label}-{xxh3_64_hexdigest(ascii(model).encode())[:8]}"
        self._make_root()
        with alone_in(self._root):
            self.path, self._lock = self._take_existing(name) or self._take_new(name)
        for draft in self.path.glob(f"*{DRAFT}"):  # of writes that a crash cut short
            draft.unlink(missing_ok=True)

    def close(self) -> None:
        self._lock.close()

    def claim(self, owner: Owner) -> None:
        """Record whose the folder is: once its engine has started, and again when a reload has changed the keys."""
        self._owner = owner
        self.restore()
        if read_owner(self.path) != owner:
            write_owner(self.path, owner)

    def restore(self) -> None:
        """Make and lock the folder again if it has been deleted, as by a cleaner of caches."""
        if os.fstat(self._lock.fileno()).st_nlink and (self.path / "lock").exists():
            return
        self._make_root()
        with alone_in(self._root):
            self.path.mkdir(mode=0o700, exist_ok=True)
            lock = _try_lock(self.path)
            if lock is None:
                raise OSError(f"another Milepost has taken {self.path}")
            self._lock.close()
            self._lock = lock
            write_owner(self.path, self._owner)

    def suitable_budget(self) -> int:
        """Return a budget for all models together that suits the disk."""
        saved = sum(map(folder_bytes, self._folders()))
        share = int((shutil.disk_usage(self._root).free + saved) * DISK_SHARE)
        return min(max(share // MIB, 1) * MIB, MAX_BUDGET)

    def share_of(self, budget: int, *, trim: bool = True) -> int:
        """Return what this folder may hold once the idle ones are trimmed. Running models share the rest equally."""
        idle: list[Path] = []
        running: list[int] = []  # the other Mileposts' bytes
        with alone_in(self._root):
            for folder in self._folders():
                if lock := _try_lock(folder):
                    lock.close()
                    idle.append(folder)
                elif folder != self.path:
                    running.append(folder_bytes(folder))
            idle_size = sum(map(folder_bytes, idle))
            if trim and idle_size > idle_limit(budget):
                pinned = {folder / name for folder in idle for name in pinned_names(folder)}
                idle_size = trim_folders(idle, idle_limit(budget), pinned)
        return fair_share(budget, idle_size, running)

    def _make_root(self) -> None:
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._root.chmod(0o700)

    def _take_existing(self, name: str) -> tuple[Path, IO[bytes]] | None:
        copies = [path for path in self._folders() if re.fullmatch(rf"{re.escape(name)}(-\d+)?", path.name)]
        for path in usable_folders(self._owner, {path: read_owner(path) for path in copies}):
            if lock := _try_lock(path):
                return path, lock
        return None

    def _take_new(self, name: str) -> tuple[Path, IO[bytes]]:
        names = (name if copy == 1 else f"{name}-{copy}" for copy in count(1))
        path = next(self._root / free for free in names if not os.path.lexists(self._root / free))
        path.mkdir(mode=0o700)
        lock = _try_lock(path)
        assert lock, "nobody else can have opened it"
        with suppress(OSError):  # the disk may be full; `claim` tries again
            write_owner(path, self._owner)
        return path, lock

    def _folders(self) -> list[Path]:
        """List the folders that this user can use. One that `sudo milepost run` has left is not among them."""
        return [path for path in sorted(self._root.iterdir()) if _is_usable(path)]


def idle_limit(budget: int) -> int:
    return int(budget * IDLE_SHARE)


def fair_share(budget: int, idle: int, running: Sequence[int]) -> int:
    """Return one run's share of a budget, given the bytes of the idle models and of each other one that runs."""
    left = budget - min(idle, idle_limit(budget))
    return max(min(left // (len(running) + 1), left - sum(running)), 1)


@contextmanager
def alone_in(folder: Path) -> Iterator[None]:
    """Keep other Mileposts out of a folder, since one that tests a lock there holds it for a moment."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _is_usable(folder: Path) -> bool:
    try:
        if folder.stat().st_uid != os.geteuid():
            return False
        (folder / "lock").open("ab").close()
    except OSError:
        return False
    return True


def _try_lock(folder: Path) -> IO[bytes] | None:
    lock = (folder / "lock").open("ab")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        return None
    return lock


def pinned_names(folder: Path) -> list[str]:
    """List the pinned files in the catalogue of a model's folder."""
    from milepost.state import codec  # the engine's start should not wait for these to load
    from milepost.store.upkeep import catalogue_format

    try:
        files = catalogue_format.load((folder / CATALOGUE).read_bytes()).contents.files
    except (OSError, codec.Corrupt, codec.NewerFormat):
        return []
    return [file.name for file in files if file.pinned_until > time.time()]
