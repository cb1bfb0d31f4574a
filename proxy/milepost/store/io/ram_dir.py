"""Take over the folders of `--ram-dir` and `--checkpoint-dir`, for the RAM tier of `serve`.

Unlike the folder that `milepost run` makes, this one is the user's: the engines were started on it,
and it outlives Milepost. So only files that have Milepost's names are deleted. It all blocks.
"""

import fcntl
import os
from contextlib import ExitStack
from pathlib import Path

from milepost.config.errors import ConfigError
from milepost.core.slot_files import FILE_NAME
from milepost.store.io.pressure import is_in_ram
from milepost.store.io.ram import STAGED_NAME
from milepost.store.io.reserve import SCRATCH


def take_over(ram: Path, tiers: Path) -> ExitStack:
    """Lock both folders until the result is closed, and delete what a crash has left in RAM.

    Raises ConfigError if either cannot be this process's alone.
    """
    if not is_in_ram(ram):
        raise ConfigError(f"--ram-dir: {ram} is not on a RAM file system, such as /dev/shm")
    with ExitStack() as locks:
        _lock(ram, "--ram-dir", locks)
        _lock(tiers, "--checkpoint-dir", locks)
        for path in ram.iterdir():
            if _is_mileposts(path.name):
                path.unlink()
        return locks.pop_all()


def _lock(folder: Path, flag: str, locks: ExitStack) -> None:
    """Make a folder if it is missing, and lock it."""
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        locks.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ConfigError(f"{flag}: another Milepost has its RAM tier on {folder}") from None
    except OSError as error:
        raise ConfigError(f"{flag}: cannot use {folder}: {error.strerror}") from None
    if os.fstat(descriptor).st_uid != os.geteuid():
        raise ConfigError(f"{flag}: {folder} must belong to the user that Milepost runs as")


def _is_mileposts(name: str) -> bool:
    return name == SCRATCH or bool(FILE_NAME.fullmatch(name) or STAGED_NAME.fullmatch(name))
