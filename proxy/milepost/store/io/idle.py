"""Measure and trim models' folders from outside. The functions block, and may raise OSError."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from milepost.store.io import manifests, pieces
from milepost.store.io.manifests import Stored
from milepost.store.io.shared_folder import SharedFolder


def folder_bytes(folder: Path) -> int:
    """Return what a folder's saved conversations take up. The folder may be in use."""
    size = sum(pieces.sizes(folder).values())
    size += sum(file.size for file in manifests.whole_files(folder).values())
    for path in (*(folder / manifests.FOLDER).glob("*"), *(folder / manifests.OVERFLOW).rglob("*")):
        with suppress(FileNotFoundError):
            if path.is_file():
                size += path.stat().st_size
    return size


def saved_files(folder: Path) -> dict[str, Stored]:
    """List the files in a folder of the user's own.

    A piece counts towards the latest conversation that has it.
    """
    files = manifests.whole_files(folder)
    counted: set[str] = set()
    in_pieces = SharedFolder(folder).scan()
    for name in sorted(in_pieces, key=lambda name: -in_pieces[name].saved_at):
        stored = in_pieces[name]
        sizes: dict[str, int] = {}
        if stored.manifest:
            sizes = stored.manifest.piece_sizes
        own_bytes = sum(sizes[piece] for piece in sizes.keys() - counted)
        files[name] = stored._replace(size=stored.size + own_bytes)
        counted.update(sizes)
    return files


def delete_saved(folder: Path, files: Mapping[str, Stored]) -> None:
    """Delete some of a folder's `saved_files`, with the pieces that no others need."""
    shared = SharedFolder(folder)
    unused: set[str] = set()
    for name, stored in files.items():
        if stored.manifest:
            manifests.delete(shared.path, name)
            unused |= stored.manifest.pieces
        else:
            (folder / name).unlink(missing_ok=True)
    if unused:
        shared.collect(unused, ())


def trim(folders: Iterable[Path], limit: int, pinned: Collection[Path] = ()) -> int:
    """Trim folders that nobody runs down to a limit for all, and return the size that is left.

    The least recently saved go first, and the `pinned`, each given as its folder and name, last. A
    marker is needed for as long as its folder has other files. A piece goes with the last
    conversation that lists it.
    """
    surveys = {folder: manifests.recover(folder) for folder in folders}
    files = {
        folder / name: file
        for folder, survey in surveys.items()
        for name, file in survey.files.items()
    }
    listed = {path: file.manifest.pieces for path, file in files.items() if file.manifest}
    users = Counter((path.parent, piece) for path, names in listed.items() for piece in names)
    size = sum(file.size for file in files.values())
    size += sum(sum(survey.pieces.values()) for survey in surveys.values())

    def worth(path: Path) -> tuple[bool, bool, float]:
        return manifests.is_marker(path.name), path in pinned, files[path].saved_at

    for path in sorted(files, key=worth):
        if size <= limit:
            break
        folder = path.parent
        manifests.delete(folder, path.name)  # its catalogue takes that for a miss
        users.subtract((folder, piece) for piece in listed.get(path, ()))
        unused = [piece for piece in listed.get(path, ()) if not users[folder, piece]]
        pieces.delete(folder, unused)
        size -= files[path].size + sum(surveys[folder].pieces[piece] for piece in unused)
    return size
