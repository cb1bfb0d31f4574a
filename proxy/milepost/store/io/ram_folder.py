"""A private folder in RAM for the engine's slot files, which goes however Milepost ends."""

import fcntl
import os
import secrets
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

from milepost.config import GIB
from milepost.store.io.pressure import is_in_ram

PREFIX = "milepost-slots-"
SHARED_MEMORY = "/dev/shm"
MIN_FREE = 2 * GIB  # less holds no real conversation, as in a container's default 64 MB
# The pipe closes however Milepost ends. The second pass is for a save that the engine began just
# before it was killed.
GUARD = 'trap \'\' INT TERM HUP; read _; rm -rf -- "$0"; sleep 1; rm -rf -- "$0"'


class RamFolder:
    """A folder that is locked while Milepost runs, and removed by a shell after. Methods block."""

    def __init__(self, parent: Path) -> None:
        self.path = parent / f"{PREFIX}{secrets.token_hex(8)}"
        self._guard = subprocess.Popen(  # first, so that the folder is never without it
            ["/bin/sh", "-c", GUARD, self.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.defpath},
            start_new_session=True,
        )
        try:
            self.path.mkdir(mode=0o700)
            self._lock = os.open(self.path, os.O_RDONLY)
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            (self.path / "locked").touch()
        except OSError:
            self._guard.kill()
            self._guard.communicate()
            raise

    @classmethod
    def make(cls, environ: Mapping[str, str]) -> Self | None:
        """Return a new folder, or None if the machine has no RAM file system of a useful size."""
        remove_abandoned(environ)
        for parent in _places(environ):
            with suppress(OSError):
                if is_in_ram(parent) and shutil.disk_usage(parent).free >= MIN_FREE:
                    return cls(parent)
        return None

    def close(self) -> None:
        """Remove the folder, and end its guard."""
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._lock)
        self._guard.kill()
        self._guard.communicate()


def _places(environ: Mapping[str, str]) -> list[Path]:
    """List the folders that may be in RAM. macOS has neither."""
    return [Path(place) for place in (SHARED_MEMORY, environ.get("XDG_RUNTIME_DIR")) if place]


def remove_abandoned(environ: Mapping[str, str]) -> None:
    """Remove this user's folders whose guard was killed too, as when systemd ends a service."""
    folders: list[Path] = []
    for parent in _places(environ):
        with suppress(OSError):
            folders += parent.glob(f"{PREFIX}*")
    for folder in folders:
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                if os.fstat(descriptor).st_uid == os.geteuid() and (folder / "locked").exists():
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
            finally:
                os.close(descriptor)
