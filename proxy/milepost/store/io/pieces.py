"""Pieces on disk. Every function blocks, and may raise OSError.

A piece's name is a hash of the tokens that led to it, then a hash of its bytes. It is written under
that name at once: no manifest lists it until it is synced, and what no manifest lists is deleted at
the next start.
"""

import errno
import os
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_64_hexdigest, xxh3_128

from milepost.private_files import PRIVATE

FOLDER = "pieces"
DAMAGE = (errno.ENOENT, errno.EIO, None)  # None is a file that is cut short; others may pass


class DamagedPiece(OSError):
    """A piece is missing, cut short, or no longer has the hash that it is named by."""

    def __init__(self, name: str) -> None:
        super().__init__("a saved piece is missing or damaged")
        self.piece = name


def write(
    folder: Path,
    origin: bytes | memoryview,
    parts: Sequence[memoryview],
    present: Container[str],
    drafts: Path | None,
) -> str:
    """Write and sync a piece unless it is `present`, and return its name. `origin` led to it.

    Where another process may be reading a piece of that name, it is first written in `drafts`.
    """
    name = xxh3_64_hexdigest(origin) + _digest(parts)
    if name in present:
        return name
    path = folder / FOLDER / name
    path.parent.mkdir(mode=0o700, exist_ok=True)
    draft = (drafts or path.parent) / name
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, PRIVATE)
    try:
        offset = 0
        for part in parts:
            write_at(descriptor, part, offset)
            offset += len(part)
        os.fsync(descriptor)
        _drop_from_page_cache(descriptor)
        if drafts:
            draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise
    finally:
        os.close(descriptor)
    return name


def read(folder: Path, name: str, size: int) -> memoryview:
    """Read a piece and check its hash. Raises DamagedPiece."""
    try:
        with (folder / FOLDER / name).open("rb", buffering=0) as file:
            data = read_at(file.fileno(), size, 0)
            _drop_from_page_cache(file.fileno())
    except OSError as error:
        if error.errno in DAMAGE:
            raise DamagedPiece(name) from error
        raise
    if not name.endswith(_digest([data])):
        raise DamagedPiece(name)
    return data


def sizes(folder: Path) -> dict[str, int]:
    """Return the size of every piece in a folder, by its name."""
    found = {}
    for path in (folder / FOLDER).glob("*"):
        with suppress(FileNotFoundError):
            found[path.name] = path.stat().st_size
    return found


def missing(folder: Path, names: Iterable[str]) -> list[str]:
    """List those of these pieces that are not there."""
    return [name for name in names if not (folder / FOLDER / name).exists()]


def delete(folder: Path, names: Iterable[str]) -> None:
    """Delete pieces, as far as they are there."""
    for name in names:
        (folder / FOLDER / name).unlink(missing_ok=True)


def read_at(descriptor: int, size: int, offset: int) -> memoryview:
    """Read exactly so many bytes of a file, from an offset."""
    # Imported late: `milepost run` measures folders with this module before it starts the engine.
    import numpy as np

    # A bytearray would be zeroed while the interpreter's lock is held.
    data = np.empty(size, np.uint8).data
    done = 0
    while done < size:
        count = os.preadv(descriptor, [data[done:]], offset + done)
        if not count:
            raise OSError("a file is cut short")
        done += count
    return data


def write_at(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    """Write all of some bytes to a file, at an offset."""
    left = memoryview(data)
    while left:
        count = os.pwrite(descriptor, left, offset)
        left = left[count:]
        offset += count


def _digest(parts: Iterable[memoryview]) -> str:
    hasher = xxh3_128()
    for part in parts:
        # Unlike the one-shot functions, this releases the interpreter's lock in every version.
        hasher.update(part)
    return hasher.hexdigest()


def _drop_from_page_cache(descriptor: int) -> None:
    """Keep gigabytes of pieces from pushing the model's weights out of memory."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
