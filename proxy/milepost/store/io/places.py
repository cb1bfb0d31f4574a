"""Record, beside a catalogue, where its Milepost answers and which folders its files lie in.

`milepost cache` has no other way to find a `--slot-save-path` of the user's own. The record is
`places-PORT.json`, with port 0 in a model's folder. The functions block, and never raise.
"""

from contextlib import suppress
from pathlib import Path

import msgspec

from milepost.private_files import remove_drafts, replace_private

VERSION = 1
MAX_FOLDERS = 64


class Places(msgspec.Struct, frozen=True):
    """What one Milepost has recorded, at its latest start with the store."""

    version: int
    url: str = ""
    tls_cert: str = ""  # a path
    folder: str = ""  # its --checkpoint-dir, if it has one
    earlier_folders: tuple[str, ...] = ()  # the latest first

    @property
    def folders(self) -> list[Path]:
        """List every folder that may hold its files."""
        return [Path(folder) for folder in (self.folder, *self.earlier_folders) if folder]


def read_places(home: Path, port: int) -> Places:
    """Return the record of the Milepost on a port, or an empty one."""
    return _read(home / f"places-{port}.json")


def all_folders(home: Path) -> list[Path]:
    """List the folders of every record. A catalogue may have been used under several ports."""
    records = [_read(path) for path in sorted(home.glob("places-*.json"))]
    return [folder for record in records for folder in record.folders]


def note_places(
    home: Path, port: int, url: str, tls_cert: Path | None, folder: Path | None
) -> None:
    """Record a start. The folders of earlier ones stay, since they may still hold prompts."""
    present = _absolute(folder)
    earlier = [str(path) for path in read_places(home, port).folders if str(path) != present]
    places = Places(VERSION, url, _absolute(tls_cert), present, tuple(earlier[:MAX_FOLDERS]))
    path = home / f"places-{port}.json"
    with suppress(OSError, UnicodeError):  # the catalogue reports a folder that cannot be written
        remove_drafts(path)
        replace_private(path, msgspec.json.encode(places))


def _absolute(path: Path | None) -> str:
    if path is None:
        return ""
    return str(path.absolute())


def _read(path: Path) -> Places:
    with suppress(OSError, ValueError):
        places = msgspec.json.decode(path.read_bytes(), type=Places)
        if places.version == VERSION:
            return places
    return Places(VERSION)
