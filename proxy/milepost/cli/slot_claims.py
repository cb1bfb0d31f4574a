"""Keep one budget in a `--slot-save-path` of the user's own, which several `milepost run`s may use.

A run's catalogue is in its cache folder, which may be cleared. So the run also leaves a *claim* beside its files, which
lists their compat groups, and which it locks while it lives. Only a file that an unlocked claim lists is ever deleted.
Whatever no claim lists, such as the files of a `milepost serve`, is neither counted nor touched.
"""

import fcntl
import os
import socket
from collections.abc import Collection
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import IO, NamedTuple

import msgspec
from xxhash import xxh3_64_hexdigest

from milepost.cli.model_folder import CATALOGUE, alone_in, fair_share, idle_limit, pinned_names
from milepost.private_files import PRIVATE
from milepost.store.io.idle import delete_saved, saved_files
from milepost.store.io.manifests import Stored, is_marker

PREFIX = ".milepost-claim-"
MAX_CLAIM_BYTES = 1024**2


class Claim(msgspec.Struct, frozen=True):
    """The file's own fields."""

    host: str = ""
    home: str = ""  # the folder that has the run's catalogue
    groups: frozenset[str] = frozenset()

    @property
    def is_abandoned(self) -> bool:
        """Tell whether its catalogue is gone, so that nothing could ever restore its files."""
        return self.host == socket.gethostname() and not Path(self.home, CATALOGUE).exists()


class Neighbour(NamedTuple):
    """Another run's claim."""

    path: Path
    claim: Claim
    is_running: bool


class SlotClaim:
    """One run's claim on its files in `folder`. The methods block, and may raise OSError."""

    def __init__(self, folder: Path, home: Path) -> None:
        self._folder = folder
        self._home = home
        self._held: tuple[Path, IO[bytes]] | None = None
        self._groups = frozenset[str]()

    def close(self) -> None:
        if self._held is None:
            return
        path, file = self._held
        with suppress(OSError), alone_in(self._folder):
            if not self._groups:
                path.unlink()
        file.close()
        self._held = None

    def extend(self, names: Collection[str]) -> dict[str, int]:
        """Claim the groups of these files. Return the sizes of all that are claimed, an earlier run's included."""
        with alone_in(self._folder):
            file = self._hold()
            own = _files_of(self._groups | set(map(group_of, names)), saved_files(self._folder))
            self._groups = frozenset(map(group_of, [*names, *own]))
            claim = Claim(socket.gethostname(), str(self._home), self._groups)
            if _read(file) != claim:
                os.pwrite(file.fileno(), data := msgspec.json.encode(claim), 0)
                file.truncate(len(data))
        return {name: stored.size for name, stored in own.items()}

    def share_of(self, budget: int, *, trim: bool) -> int:
        """Return what this run may hold once the idle ones are trimmed, by the rule for the models' own folders."""
        with alone_in(self._folder):
            self._hold()
            files, neighbours = saved_files(self._folder), self._neighbours()
            running = [neighbour.claim.groups for neighbour in neighbours if neighbour.is_running]
            in_use = self._groups.union(*running)
            unused = {name: stored for name, stored in files.items() if group_of(name) not in in_use}
            idle = [neighbour for neighbour in neighbours if not neighbour.is_running]
            idle_files = _files_of({group for neighbour in idle for group in neighbour.claim.groups}, unused)
            if trim:
                idle_files = self._trim(idle, idle_files, idle_limit(budget))
        return fair_share(budget, _size(idle_files), [_size(_files_of(groups, files)) for groups in running])

    def _trim(self, idle: Collection[Neighbour], files: dict[str, Stored], limit: int) -> dict[str, Stored]:
        """Delete the abandoned files, and then those saved longest ago. Return what is left."""
        wanted = {group for neighbour in idle if not neighbour.claim.is_abandoned for group in neighbour.claim.groups}
        left = _files_of(wanted, files)
        if _size(left) > limit:
            pinned = {name for neighbour in idle for name in pinned_names(Path(neighbour.claim.home))}
            for name in sorted(left, key=lambda name: (is_marker(name), name in pinned, files[name].saved_at)):
                if _size(left) > limit:
                    del left[name]
        delete_saved(self._folder, {name: stored for name, stored in files.items() if name not in left})
        for neighbour in idle:
            if not _files_of(neighbour.claim.groups, left):
                neighbour.path.unlink(missing_ok=True)
        return left

    def _hold(self) -> IO[bytes]:
        """Lock the claim of the last run that had this home, or a new one, unless that has been done."""
        if self._held and os.fstat(self._held[1].fileno()).st_nlink:
            return self._held[1]
        if self._held:  # the folder has been emptied
            self._held[1].close()
            self._held = None
        numbers = count()
        while self._held is None:  # in another container, the same path may be another run's home
            path = self._folder / f"{PREFIX}{xxh3_64_hexdigest(os.fsencode(self._home), seed=next(numbers))}"
            file = _open_own(path, os.O_CREAT)
            if _try_lock(file):
                self._held = path, file
                self._groups |= _read(file).groups
            else:
                file.close()
        return self._held[1]

    def _neighbours(self) -> list[Neighbour]:
        found = []
        for path in self._folder.glob(f"{PREFIX}*"):
            if self._held and path != self._held[0]:
                with suppress(OSError), _open_own(path) as file:
                    found.append(Neighbour(path, _read(file), is_running=not _try_lock(file)))
        return found


def group_of(name: str) -> str:
    """Return the compat group that first saved a file."""
    return name.split("-")[1]


def _files_of(groups: Collection[str], files: dict[str, Stored]) -> dict[str, Stored]:
    return {name: stored for name, stored in files.items() if group_of(name) in groups}


def _size(files: dict[str, Stored]) -> int:
    return sum(stored.size for stored in files.values())


def _open_own(path: Path, flags: int = 0) -> IO[bytes]:
    """Open a claim, unless it is a link or another user's. Others may be able to write to the folder."""
    file = os.fdopen(os.open(path, flags | os.O_RDWR | os.O_NOFOLLOW, PRIVATE), "r+b", buffering=0)
    if os.fstat(file.fileno()).st_uid != os.geteuid():
        file.close()
        raise PermissionError(f"{path} is another user's")
    return file


def _try_lock(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _read(file: IO[bytes]) -> Claim:
    """Read a claim. One that is new or damaged lists nothing."""
    try:
        return msgspec.json.decode(os.pread(file.fileno(), MAX_CLAIM_BYTES, 0), type=Claim)
    except ValueError:
        return Claim()
