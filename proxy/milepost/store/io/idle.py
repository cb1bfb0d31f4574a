"""Measure and trim models' folders from outside. The functions block, and may raise OSError."""

import shutil
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from milepost.store.io import manifests, pieces


def folder_bytes(folder: Path) -> int:
    """Return what a folder's saved conversations take up. It changes nothing, so the folder may be in use."""
    size = sum(pieces.sizes(folder).values())
    size += sum(file.size for file in manifests.whole_files(folder).values())
    for path in (*(folder / manifests.FOLDER).glob("*"), *(folder / manifests.OVERFLOW).glob("*")):
        with suppress(FileNotFoundError):
            size += path.stat().st_size
    return size


def remove_tiers(folder: Path) -> None:
    """Delete what only the tiers can read, the manifests first."""
    for name in (manifests.FOLDER, pieces.FOLDER, manifests.OVERFLOW):
        shutil.rmtree(folder / name, ignore_errors=True)


def trim(folders: Iterable[Path], limit: int, pinned: Collection[Path] = ()) -> int:
    """Delete conversations from folders that nobody runs, down to a limit for all, and return the size that is left.

    The least recently saved go first, and the `pinned`, each given as its folder and name, last. A marker is needed for
    as long as its folder has other files. A piece goes with the last conversation that lists it.
    """
    surveys = {folder: manifests.recover(folder) for folder in folders}
    files = {folder / name: file for folder, survey in surveys.items() for name, file in survey.files.items()}
    listed = {path: file.manifest.pieces for path, file in files.items() if file.manifest}
    users = Counter((path.parent, piece) for path, names in listed.items() for piece in names)
    size = sum(file.size for file in files.values())
    size += sum(sum(survey.pieces.values()) for survey in surveys.values())
    for path in sorted(files, key=lambda path: (manifests.is_marker(path.name), path in pinned, files[path].saved_at)):
        if size <= limit:
            break
        folder = path.parent
        manifests.delete(folder, path.name)  # its catalogue takes that for a miss
        users.subtract((folder, piece) for piece in listed.get(path, ()))
        unused = [piece for piece in listed.get(path, ()) if not users[folder, piece]]
        pieces.delete(folder, unused)
        size -= files[path].size + sum(surveys[folder].pieces[piece] for piece in unused)
    return size
