"""The private folder in which `milepost run` keeps one model's files, and the budget that all such folders share.

A Milepost locks its folder while it runs. Those that are not locked are idle, and nothing else would ever trim them.
"""

import fcntl
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import IO, NamedTuple

from xxhash import xxh3_64_hexdigest

from milepost.config import GIB, MIB

DISK_SHARE = 0.25  # of the space that would be free without the saved files
LARGEST_BUDGET = 64 * GIB
IDLE_SHARE = 0.5  # of the budget, for the models that are not running


class SavedFile(NamedTuple):
    """Sorts into the order in which files are deleted. A marker is needed for as long as its folder has other files."""

    used: float
    is_marker: bool
    size: int
    path: Path


class ModelFolder:
    """One model's folder under `root`, locked until the process ends. The methods block, and raise OSError."""

    def __init__(self, root: Path, model: str) -> None:
        self._root = root
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        root.chmod(0o700)
        label = re.sub(r"[^\w.-]+", "_", Path(model).name.removesuffix(".gguf"), flags=re.ASCII)[:64] or "model"
        name = f"{label}-{xxh3_64_hexdigest(ascii(model).encode())[:8]}"
        with self._alone():
            for copy in count(1):  # a model may run twice at once
                self.path = root / (name if copy == 1 else f"{name}-{copy}")
                self.path.mkdir(mode=0o700, exist_ok=True)
                if lock := _try_lock(self.path):
                    self._lock = lock
                    break

    def close(self) -> None:
        self._lock.close()

    def suitable_budget(self) -> int:
        """Return a budget for all models together that suits the disk."""
        saved = sum(file.size for folder in self._folders() for file in _saved_files(folder))
        share = int((shutil.disk_usage(self._root).free + saved) * DISK_SHARE)
        return min(max(share // MIB, 1) * MIB, LARGEST_BUDGET)

    def share_of(self, budget: int) -> int:
        """Trim the idle folders, and return what this one may hold. Running models share the rest equally."""
        idle: list[SavedFile] = []
        running: list[int] = []  # the other Mileposts' bytes
        with self._alone():
            for folder in self._folders():
                if lock := _try_lock(folder):
                    lock.close()
                    idle += _saved_files(folder)
                elif folder != self.path:
                    running.append(sum(file.size for file in _saved_files(folder)))
            idle_size = sum(file.size for file in idle)
            for file in sorted(idle):
                if idle_size > budget * IDLE_SHARE:
                    file.path.unlink(missing_ok=True)  # its catalogue takes that for a miss
                    idle_size -= file.size
        left = budget - idle_size
        return max(min(left // (len(running) + 1), left - sum(running)), 1)

    def _folders(self) -> list[Path]:
        return [path for path in self._root.iterdir() if path.is_dir()]

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Keep other Mileposts out, since one that tests a folder's lock holds it for a moment."""
        with (self._root / "lock").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def _try_lock(folder: Path) -> IO[bytes] | None:
    lock = (folder / "lock").open("ab")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        return None
    return lock


def _saved_files(folder: Path) -> list[SavedFile]:
    files = []
    for path in folder.glob("milepost-*.bin"):
        with suppress(FileNotFoundError):
            found = path.stat()
            files.append(SavedFile(found.st_mtime, path.name.endswith("-marker.bin"), found.st_size, path))
    latest = max((file.used for file in files), default=0.0)
    return [file._replace(used=latest) if file.is_marker else file for file in files]
