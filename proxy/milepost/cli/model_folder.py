"""The private folder in which `milepost run` keeps one model's files, and its share of the budget.

All such folders share one budget. A run locks its folder while it lives. Those that are not locked
are *idle*, and the running ones trim them, since nothing else ever would.
"""

import os
import re
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from xxhash import xxh3_64_hexdigest

from milepost.cli.folder_owner import Owner, read_owner, usable_folders, write_owner
from milepost.cli.locks import alone_in, try_lock
from milepost.config import GIB, MIB
from milepost.private_files import DRAFT
from milepost.store.io.idle import folder_bytes
from milepost.store.io.idle import trim as trim_folders

DISK_SHARE = 0.25  # of the space that would be free without the saved files
MAX_BUDGET = 64 * GIB
IDLE_SHARE = 0.5  # of the budget, for the models that are not running
MAX_LABEL_LENGTH = 64
NO_KEYS = Owner()
CATALOGUE = "catalogue.msgpack"
LOCK_FILE = "lock"


class ModelFolder:
    """The folder under `root` of one model and one owner, locked until it is closed.

    A model has several if it runs twice at once, or with different keys. The methods block, and
    raise OSError.
    """

    def __init__(self, root: Path, model: str, owner: Owner = NO_KEYS) -> None:
        self._root = root
        self._owner = owner
        name = _folder_name(model)
        self._make_root()
        with alone_in(self._root):
            self.path, self._lock = self._take_existing(name) or self._take_new(name)
        for draft in self.path.glob(f"*{DRAFT}"):  # of writes that a crash cut short
            draft.unlink(missing_ok=True)

    def close(self) -> None:
        """Unlock the folder, which makes it idle."""
        self._lock.close()

    def claim(self, owner: Owner) -> None:
        """Record whose the folder is, once its engine has started or a reload has changed keys."""
        self._owner = owner
        self.restore()
        if read_owner(self.path) != owner:
            write_owner(self.path, owner)

    def restore(self) -> None:
        """Make and lock the folder again if it has been deleted, as by a cleaner of caches."""
        lock_is_linked = os.fstat(self._lock.fileno()).st_nlink > 0
        if lock_is_linked and (self.path / LOCK_FILE).exists():
            return
        self._make_root()
        with alone_in(self._root):
            self.path.mkdir(mode=0o700, exist_ok=True)
            lock = _lock_folder(self.path)
            if lock is None:
                raise OSError(f"another Milepost has taken {self.path}")
            self._lock.close()
            self._lock = lock
            write_owner(self.path, self._owner)

    def suitable_budget(self) -> int:
        """Return a budget for all models together that suits the disk, in whole MiB."""
        saved = sum(map(folder_bytes, self._folders()))
        available = shutil.disk_usage(self._root).free + saved
        mebibytes = max(int(available * DISK_SHARE) // MIB, 1)
        return min(mebibytes * MIB, MAX_BUDGET)

    def share_of(self, budget: int, *, trim: bool = True) -> int:
        """Return what this folder may hold of a budget. With `trim`, trim the idle ones first."""
        idle: list[Path] = []
        running_sizes: list[int] = []  # of the other runs' folders
        with alone_in(self._root):
            for folder in self._folders():
                if lock := _lock_folder(folder):
                    lock.close()
                    idle.append(folder)
                elif folder != self.path:
                    running_sizes.append(folder_bytes(folder))
            idle_size = sum(map(folder_bytes, idle))
            if trim and idle_size > idle_limit(budget):
                pinned = {folder / name for folder in idle for name in pinned_names(folder)}
                idle_size = trim_folders(idle, idle_limit(budget), pinned)
        return fair_share(budget, idle_size, running_sizes)

    def _make_root(self) -> None:
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._root.chmod(0o700)

    def _take_existing(self, name: str) -> tuple[Path, IO[bytes]] | None:
        """Lock an idle folder of this model's that this owner may use. Return it with its lock."""
        pattern = re.compile(rf"{re.escape(name)}(-\d+)?")
        copies = [path for path in self._folders() if pattern.fullmatch(path.name)]
        for path in usable_folders(self._owner, {path: read_owner(path) for path in copies}):
            if lock := _lock_folder(path):
                return path, lock
        return None

    def _take_new(self, name: str) -> tuple[Path, IO[bytes]]:
        """Make and lock the first free of NAME, NAME-2, NAME-3… Return it with its lock."""
        path = self._root / name
        copy = 1
        while os.path.lexists(path):
            copy += 1
            path = self._root / f"{name}-{copy}"
        path.mkdir(mode=0o700)
        lock = _lock_folder(path)
        assert lock, "nobody else can have opened it"
        with suppress(OSError):  # the disk may be full; `claim` tries again
            write_owner(path, self._owner)
        return path, lock

    def _folders(self) -> list[Path]:
        """List the folders that this user can use, and so none that `sudo milepost run` left."""
        return [path for path in sorted(self._root.iterdir()) if _is_usable(path)]


def idle_limit(budget: int) -> int:
    """Return how much of a budget the idle models may keep."""
    return int(budget * IDLE_SHARE)


def fair_share(budget: int, idle_size: int, running_sizes: Sequence[int]) -> int:
    """Return one run's share of a budget, given the bytes of the idle models and of the other runs.

    Runs share equally what the idle models leave, but none gets room that another still fills.
    """
    left = budget - min(idle_size, idle_limit(budget))
    equal_share = left // (len(running_sizes) + 1)
    unused = left - sum(running_sizes)
    return max(min(equal_share, unused), 1)


def pinned_names(folder: Path) -> list[str]:
    """List the pinned files in the catalogue of a model's folder."""
    from milepost.state import codec  # the engine's start should not wait for these to load
    from milepost.store.upkeep import catalogue_format

    try:
        files = catalogue_format.load((folder / CATALOGUE).read_bytes()).contents.files
    except (OSError, codec.Corrupt, codec.NewerFormat):
        return []
    return [file.name for file in files if file.pinned_until > time.time()]


def _folder_name(model: str) -> str:
    """Return the name of a model's first folder: a label that people can read, and a hash."""
    file_name = Path(model).name.removesuffix(".gguf")
    label = re.sub(r"[^\w.-]+", "_", file_name, flags=re.ASCII)[:MAX_LABEL_LENGTH] or "model"
    digest = xxh3_64_hexdigest(ascii(model).encode())
    return f"{label}-{digest[:8]}"


def _is_usable(folder: Path) -> bool:
    """Tell whether a folder is this user's, and its lock file can be opened."""
    try:
        if folder.stat().st_uid != os.geteuid():
            return False
        (folder / LOCK_FILE).open("ab").close()
    except OSError:
        return False
    return True


def _lock_folder(folder: Path) -> IO[bytes] | None:
    """Return the open file that holds a folder's lock, or None if a run has the lock already."""
    lock = (folder / LOCK_FILE).open("ab")
    if try_lock(lock):
        return lock
    lock.close()
    return None
