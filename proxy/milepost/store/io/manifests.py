"""Manifests, each of which lists one file's pieces, and their folder. The functions block.

A manifest is "MPMF", a little-endian u32 version, the 16-byte xxh3_128 of the rest, and a
`Manifest` in MessagePack. One that is damaged or of another version counts as absent.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from xxhash import xxh3_128_digest

from milepost.core.slot_files import FILE_NAME
from milepost.private_files import replace_private
from milepost.store.io import pieces

FOLDER = "manifests"
OVERFLOW = "overflow"  # temporary whole files, for which there was no RAM
HEAD = b"MPMF\1\0\0\0"
DIGEST_BYTES = 16
HEAD_BYTES = len(HEAD) + DIGEST_BYTES
DRAFT = ".draft"


class StoredState(msgspec.Struct, frozen=True):
    """A state, as a manifest lists it. See `file_format.State`."""

    position: int
    size: int
    note: int
    piece: str


class Manifest(msgspec.Struct, frozen=True, eq=False):
    """One saved file: its tokens, and the pieces that hold its blocks of rows and its states."""

    shape: bytes  # empty for a file that is kept whole, whose rows are its bytes
    tokens: bytes
    count: int  # of rows
    bands: list[tuple[int, int]]  # width and lanes
    block_rows: int
    blocks: list[str]
    live: StoredState | None
    checkpoints: list[StoredState]
    rewind: int

    @property
    def pieces(self) -> set[str]:
        """Return the names of all its pieces."""
        return {*self.blocks, *(state.piece for state in (self.live, *self.checkpoints) if state)}

    @property
    def piece_sizes(self) -> dict[str, int]:
        """Return the size of each of its pieces, by name."""
        row_bytes = sum(width * lanes for width, lanes in self.bands)
        sizes = {state.piece: state.size for state in (self.live, *self.checkpoints) if state}
        for block, piece in enumerate(self.blocks):
            sizes[piece] = row_bytes * min(self.block_rows, self.count - block * self.block_rows)
        return sizes


class Stored(NamedTuple):
    """A file that is on disk."""

    manifest: Manifest | None  # None for a marker, or a whole file that an earlier release left
    size: int  # without its pieces
    saved_at: float  # Unix time
    digest: bytes = b""  # a manifest's first bytes, which tell it from any other


class Survey(NamedTuple):
    """What a folder holds."""

    files: dict[str, Stored]
    pieces: dict[str, int]  # their sizes


def is_marker(name: str) -> bool:
    """Tell whether a file name is that of a compat group's marker."""
    return name.endswith("-marker.bin")


def encode(manifest: Manifest) -> bytes:
    """Return a manifest as it is stored."""
    body = msgspec.msgpack.encode(manifest)
    return HEAD + xxh3_128_digest(body) + body


def decode(data: bytes) -> Manifest | None:
    """Read a stored manifest, or return None if it is damaged or of another version."""
    body = data[HEAD_BYTES:]
    if data.startswith(HEAD + xxh3_128_digest(body)):
        with suppress(msgspec.DecodeError):
            return msgspec.msgpack.decode(body, type=Manifest)
    return None


def write_draft(folder: Path, data: bytes) -> None:
    """Sync the pieces' names and a manifest, which `publish` then only has to rename."""
    _sync_folder(folder / pieces.FOLDER)
    replace_private(folder / FOLDER / DRAFT, data)


def publish(folder: Path, name: str) -> None:
    """Put the draft in place as a name's manifest, atomically."""
    (folder / FOLDER / DRAFT).replace(folder / FOLDER / name)


def sync(folder: Path) -> None:
    """Make the manifests' names outlast a power cut."""
    _sync_folder(folder / FOLDER)


def link(folder: Path, existing: str, name: str) -> None:
    """Let a name that has no manifest resolve to another's, without writing it again."""
    os.link(folder / FOLDER / existing, folder / FOLDER / name)


def delete(folder: Path, name: str, whole_folder: Path | None = None) -> None:
    """Delete a name's manifest, or the whole file that an earlier release left under it."""
    (folder / FOLDER / name).unlink(missing_ok=True)
    ((whole_folder or folder) / name).unlink(missing_ok=True)


def whole_files(folder: Path) -> dict[str, Stored]:
    """Return the whole files and markers that lie in a folder itself, by name."""
    files = {}
    for path in folder.glob("milepost-*.bin"):
        with suppress(FileNotFoundError):
            if FILE_NAME.fullmatch(path.name) and not path.is_symlink():
                found = path.stat()
                files[path.name] = Stored(None, found.st_size, found.st_mtime)
    return files


def remove_dead_links(engine_folder: Path, folder: Path) -> None:
    """Delete the links to the temporary files of processes whose own folders have gone."""
    for path in engine_folder.glob("*.bin"):
        with suppress(OSError):  # most are no links
            home = (engine_folder / path.readlink()).parent
            if home.parent == folder / OVERFLOW and not home.exists():
                path.unlink()


def recover(folder: Path, whole_folder: Path | None = None) -> Survey:
    """Read a folder that nobody is writing to, and delete what a crash or damage left useless.

    `whole_folder` has the markers and whole files, if they do not lie beside the pieces.
    """
    whole_folder = whole_folder or folder
    shutil.rmtree(folder / OVERFLOW, ignore_errors=True)
    remove_dead_links(whole_folder, folder)
    for draft in whole_folder.glob(f"milepost-*-marker.bin.*{DRAFT}"):
        draft.unlink()
    present = pieces.sizes(folder)
    files = whole_files(whole_folder)
    listed: set[str] = set()
    for path in (folder / FOLDER).glob("*"):
        data = b""
        if FILE_NAME.fullmatch(path.name) and path.name not in files:
            with suppress(OSError):
                data = path.read_bytes()
        manifest = decode(data)
        if manifest and manifest.pieces <= present.keys():
            files[path.name] = Stored(manifest, len(data), path.stat().st_mtime)
            listed |= manifest.pieces
        else:
            path.unlink()
    pieces.delete(folder, present.keys() - listed)
    return Survey(files, {name: present[name] for name in listed})


def _sync_folder(path: Path) -> None:
    path.mkdir(mode=0o700, exist_ok=True)
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
