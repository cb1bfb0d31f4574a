"""Read a pipe once, and keep what it held under a path that can be read any number of times.

`--config <(…)` and `--api-key-file <(…)` name pipes. A second read of one finds it empty, and so
finds no key.
"""

import os
import stat
import tempfile
from pathlib import Path
from typing import IO, NamedTuple

from milepost.config.errors import ConfigError

MAX_PIPE_BYTES = 64 * 1024**2


class _Copy(NamedTuple):
    """What a pipe held."""

    file: IO[bytes]  # it stays open until the process ends, since closing would delete it
    path: Path


# By path and inode, one for each pipe that the settings or the engine's command name.
_copies: dict[tuple[Path, int], _Copy] = {}


def rereadable(path: Path) -> Path:
    """Return the path of a private copy if `path` is a pipe, and else `path`.

    It blocks, and raises ConfigError.
    """
    try:
        found = path.stat()
    except OSError:
        return path  # whoever opens it will say why not
    if not stat.S_ISFIFO(found.st_mode):
        return path
    return private_copy(path)


def private_copy(path: Path) -> Path:
    """Return the path of a copy that only this user's processes can read.

    It blocks, and raises ConfigError.
    """
    try:
        identity = path, path.stat().st_ino
        if identity not in _copies:
            with path.open("rb") as source:
                data = source.read(MAX_PIPE_BYTES + 1)
            if len(data) > MAX_PIPE_BYTES:
                raise ConfigError(f"{path} is a pipe that holds over 64 MiB; give a file instead")
            _copies[identity] = _keep(data)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    return _copies[identity].path


def _keep(data: bytes) -> _Copy:
    """Keep the bytes in memory where the system can name such a file, since they may be a key."""
    file: IO[bytes]
    if hasattr(os, "memfd_create"):
        file = os.fdopen(os.memfd_create("milepost"), "wb")
        path = Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")
    else:
        file = tempfile.NamedTemporaryFile(prefix="milepost-")  # noqa: SIM115 - it stays open
        path = Path(file.name)
    file.write(data)
    file.flush()
    return _Copy(file, path)
