"""Look at a folder of slot files from outside, and delete from it, for `milepost cache`.

The folder may be the user's own. So only files that have Milepost's names are ever touched, and no
link is followed. The methods block, and may raise OSError.
"""

import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from milepost.core.slot_files import FILE_NAME
from milepost.store.io import manifests
from milepost.store.io.idle import folder_bytes, saved_files
from milepost.store.io.shared_folder import FOLDER, SharedFolder


@dataclass(frozen=True, slots=True)
class SavedFolder:
    """A folder in which an engine has saved: a model's folder, or one of the user's own."""

    path: Path
    is_models: bool = False  # its pieces lie in the folder itself

    def size(self) -> int:
        """Return the bytes of Milepost's files in it, with each shared piece counted once."""
        if self.is_models:
            return folder_bytes(self.path)
        return sum(stored.size for stored in saved_files(self.path).values())

    def files(self) -> dict[str, float]:
        """Return when each file was saved, by its name, whether it is whole or in pieces."""
        found = {}
        for folder in self._folders():
            for path in folder.glob("milepost-*.bin"):
                with suppress(FileNotFoundError):
                    if FILE_NAME.fullmatch(path.name):
                        found[path.name] = path.lstat().st_mtime
        return found

    def delete(self, names: Collection[str]) -> None:
        """Delete files, with the pieces that no other needs and whatever crashes have left."""
        shared = SharedFolder(self.path, self._tiers)
        unused: set[str] = set()
        for name, stored in shared.scan().items():
            if name in names and stored.manifest:
                unused |= stored.manifest.pieces
        for name in self.files().keys() & names:
            for folder in self._folders():
                (folder / name).unlink(missing_ok=True)
        shared.collect(unused, ())

    @property
    def _tiers(self) -> Path:
        if self.is_models:
            return self.path
        return self.path / FOLDER

    def _folders(self) -> list[Path]:
        """List where a file's name may be: among the whole files, or among the manifests."""
        if is_own_folder(self._tiers):
            return [self.path, self._tiers / manifests.FOLDER]
        return [self.path]


def is_own_folder(path: Path) -> bool:
    """Tell whether a path is a folder of this user's, and no link to one."""
    return path.is_dir() and not path.is_symlink() and path.stat().st_uid == os.geteuid()
