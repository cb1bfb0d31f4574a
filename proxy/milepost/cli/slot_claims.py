"""Keep one budget in a `--slot-save-path` of the user's own, which several runs may use.

The catalogue of a `milepost run` is in its cache folder, which may be cleared. So the run also
leaves a *claim* beside its files, which lists their compat groups, and which it locks while it
lives. Only a file that an unlocked claim lists is ever deleted. Whatever no claim lists, such as
the files of a `milepost serve`, is neither counted nor touched.
"""

import os
import socket
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

import msgspec
from xxhash import xxh3_64_hexdigest

from milepost.cli.locks import alone_in, try_lock
from milepost.cli.model_folder import CATALOGUE, fair_share, idle_limit, pinned_names
from milepost.private_files import PRIVATE
from milepost.store.io.idle import delete_saved, saved_files
from milepost.store.io.manifests import Stored, is_marker

PREFIX = ".milepost-claim-"
MAX_CLAIM_BYTES = 1024**2

Files = dict[str, Stored]  # by name


class Claim(msgspec.Struct, frozen=True):
    """The contents of a claim's file."""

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


class _Held(NamedTuple):
    """The file of this run's claim, open and locked."""

    path: Path
    file: IO[bytes]


class SlotClaim:
    """One run's claim on its files in `folder`. The methods block, and may raise OSError."""

    def __init__(self, folder: Path, home: Path) -> None:
        self._folder = folder
        self._home = home
        self._held: _Held | None = None
        self._groups = frozenset[str]()

    def close(self) -> None:
        """Unlock the claim, and delete it if it covers nothing."""
        if self._held is None:
            return
        path, file = self._held
        with suppress(OSError), alone_in(self._folder):
            if not self._groups:
                path.unlink()
        file.close()
        self._held = None

    def extend(self, names: Collection[str]) -> dict[str, int]:
        """Claim the groups of these files, and give up those that have no file left.

        Return the sizes of all the files that are claimed, an earlier run's included.
        """
        with alone_in(self._folder):
            file = self._hold()
            groups = self._groups | set(map(group_of, names))
            own_files = _files_of(groups, saved_files(self._folder))
            self._groups = frozenset(map(group_of, [*names, *own_files]))
            claim = Claim(socket.gethostname(), str(self._home), self._groups)
            if _read_claim(file) != claim:
                _write_claim(file, claim)
        return {name: stored.size for name, stored in own_files.items()}

    def share_of(self, budget: int, *, trim: bool) -> int:
        """Return what this run may hold of a budget. With `trim`, trim the idle runs' files first.

        The rule is the same as for the models' own folders.
        """
        with alone_in(self._folder):
            self._hold()
            files = saved_files(self._folder)
            neighbours = self._neighbours()
            running = [neighbour for neighbour in neighbours if neighbour.is_running]
            idle = [neighbour for neighbour in neighbours if not neighbour.is_running]
            groups_in_use = self._groups | _groups_of(running)
            idle_files = _files_of(_groups_of(idle) - groups_in_use, files)
            if trim:
                idle_files = self._trim(idle, idle_files, idle_limit(budget))
        running_sizes = [_size(_files_of(neighbour.claim.groups, files)) for neighbour in running]
        return fair_share(budget, _size(idle_files), running_sizes)

    def _trim(self, idle: Collection[Neighbour], files: Files, limit: int) -> Files:
        """Delete the idle runs' abandoned files, and others down to `limit`. Return what is left.

        A claim that has no file left is deleted too.
        """
        restorable = [neighbour for neighbour in idle if not neighbour.claim.is_abandoned]
        kept = _files_of(_groups_of(restorable), files)
        if _size(kept) > limit:
            for name in _eviction_order(kept, idle):
                if _size(kept) <= limit:
                    break
                del kept[name]
        dropped = {name: stored for name, stored in files.items() if name not in kept}
        delete_saved(self._folder, dropped)
        for neighbour in idle:
            if not _files_of(neighbour.claim.groups, kept):
                neighbour.path.unlink(missing_ok=True)
        return kept

    def _hold(self) -> IO[bytes]:
        """Return this run's claim, locked. If it has none, take the last run's or a new one."""
        if self._held:
            if os.fstat(self._held.file.fileno()).st_nlink:
                return self._held.file
            self._held.file.close()  # it has been deleted, as when the folder is emptied
            self._held = None
        self._held = self._lock_free_claim()
        self._groups |= _read_claim(self._held.file).groups
        return self._held.file

    def _lock_free_claim(self) -> _Held:
        """Lock the first claim that is named for this home and that no other run holds.

        There can be several, since in another container the same path may be another run's home.
        """
        seed = 0
        while True:
            digest = xxh3_64_hexdigest(os.fsencode(self._home), seed=seed)
            path = self._folder / f"{PREFIX}{digest}"
            file = _open_claim(path, os.O_CREAT)
            if try_lock(file):
                return _Held(path, file)
            file.close()
            seed += 1

    def _neighbours(self) -> list[Neighbour]:
        """List the other claims in the folder, but for any that cannot be opened."""
        neighbours = []
        for path in self._folder.glob(f"{PREFIX}*"):
            if self._held and path != self._held.path:
                with suppress(OSError), _open_claim(path) as file:
                    claim = _read_claim(file)
                    neighbours.append(Neighbour(path, claim, is_running=not try_lock(file)))
        return neighbours


def group_of(name: str) -> str:
    """Return the compat group that first saved a file, whose name is `milepost-GROUP-…`."""
    return name.split("-")[1]


def _groups_of(neighbours: Iterable[Neighbour]) -> set[str]:
    return {group for neighbour in neighbours for group in neighbour.claim.groups}


def _files_of(groups: Collection[str], files: Files) -> Files:
    return {name: stored for name, stored in files.items() if group_of(name) in groups}


def _size(files: Files) -> int:
    return sum(stored.size for stored in files.values())


def _eviction_order(files: Files, owners: Iterable[Neighbour]) -> list[str]:
    """List files in the order in which they go: the oldest first, then the pinned, then markers."""
    pinned = {name for owner in owners for name in pinned_names(Path(owner.claim.home))}
    return sorted(files, key=lambda name: (is_marker(name), name in pinned, files[name].saved_at))


def _open_claim(path: Path, flags: int = 0) -> IO[bytes]:
    """Open a claim, unless it is a link or another user's. Others may write to the folder."""
    descriptor = os.open(path, flags | os.O_RDWR | os.O_NOFOLLOW, PRIVATE)
    file = os.fdopen(descriptor, "r+b", buffering=0)
    if os.fstat(file.fileno()).st_uid != os.geteuid():
        file.close()
        raise PermissionError(f"{path} is another user's")
    return file


def _read_claim(file: IO[bytes]) -> Claim:
    """Read a claim. One that is new or damaged lists nothing."""
    try:
        return msgspec.json.decode(os.pread(file.fileno(), MAX_CLAIM_BYTES, 0), type=Claim)
    except ValueError:
        return Claim()


def _write_claim(file: IO[bytes], claim: Claim) -> None:
    """Write a claim in place, since a new file would not have the lock."""
    data = msgspec.json.encode(claim)
    os.pwrite(file.fileno(), data, 0)
    file.truncate(len(data))
