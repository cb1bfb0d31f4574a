"""Keep the checkpoint catalogue in the state folder."""

import asyncio
import fcntl
import time
from collections.abc import AsyncIterator, Callable, Collection, Container, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import structlog

from milepost.core.plan import Progress
from milepost.private_files import Write, remove_drafts, replace_private, writing
from milepost.state.codec import Corrupt, NewerFormat
from milepost.state.wire import StateFolder
from milepost.store.backend import StoreBackend
from milepost.store.catalogue import Catalogue
from milepost.store.store import CheckpointStore
from milepost.store.upkeep import catalogue_format

log = structlog.get_logger()

MAX_SHARERS = 64  # Mileposts that use one state folder
BOOT_SLACK = 10.0  # seconds by which two readings of the time of one boot may differ


class _Fit(NamedTuple):
    """How well a file fits this Milepost. The greatest is taken."""

    same_fleet: bool = False
    same_port: bool = False
    exists: bool = True


class CatalogueFile:
    """One Milepost's file, locked while it is open. The methods block."""

    def __init__(self, folder: Path, port: int = 0, backends: Collection[str] = ()) -> None:
        self._folder = folder
        self._port = port
        self._backends = backends
        self._path: Path | None = None  # None when nothing may be written
        self._lock: IO[bytes] | None = None
        self.key_names: dict[str, str] = {}  # as it was opened with

    def open(self) -> StateFolder | None:
        """Lock and read the file. It never raises: with no catalogue, Milepost starts cold."""
        path = None
        try:
            path = self._path = self._take()
            remove_drafts(path)
            if path.exists():
                data = path.read_bytes()
                contents = catalogue_format.load(data)
                self.key_names = catalogue_format.load_key_names(data)
                return contents
        except NewerFormat as error:
            self._path = None
            log.warning(
                "the catalogue is from a later release and is left alone",
                path=str(path),
                cause=str(error),
            )
        except Corrupt as error:
            log.warning(
                "the catalogue is damaged; starting a new one", path=str(path), cause=str(error)
            )
        except OSError as error:
            self._path = None
            log.warning(
                "cannot use --state-dir; checkpoints will not outlive Milepost", cause=str(error)
            )
        return None

    def write(self, contents: StateFolder, key_names: Mapping[str, str] | None = None) -> None:
        """Replace the file atomically, unless it may not be written."""
        if self._path is None:
            return
        replace_private(
            self._path, catalogue_format.dump(replace(contents, port=self._port), key_names)
        )

    def close(self) -> None:
        """Release the lock."""
        if self._lock:
            self._lock.close()

    def _take(self) -> Path:
        """Lock the file that is most likely this Milepost's own, or else a new one."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        names = ["catalogue.msgpack"]
        names += [f"catalogue-{number}.msgpack" for number in range(2, MAX_SHARERS + 1)]
        ranks: dict[Path, _Fit] = {}
        for name in names:
            fit = self._fit(self._folder / name)
            if fit is not None:
                ranks[self._folder / name] = fit
        for path in sorted(ranks, key=ranks.__getitem__, reverse=True):
            lock = path.with_suffix(".lock").open("ab")
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                lock.close()
                continue
            self._lock = lock
            return path
        raise OSError(f"{MAX_SHARERS} other Mileposts use {self._folder}")

    def _fit(self, path: Path) -> _Fit | None:
        """Return how well a file fits these backends and this port, or None if it is another's.

        Either the backends or the port may have changed since it was written.
        """
        try:
            found = catalogue_format.load(path.read_bytes())
        except FileNotFoundError:
            return _Fit(exists=False)
        except (NewerFormat, Corrupt):
            return _Fit()
        parts = tuple(f"{name}/" for name in self._backends)
        same_fleet = any(f"{name}/".startswith(parts) for name in found.backends)
        same_port = self._port != 0 and found.port == self._port
        unowned = found.port is None or not found.contents.groups
        if same_fleet or same_port or unowned:
            return _Fit(same_fleet, same_port)
        return None


@asynccontextmanager
async def catalogue_kept(
    store: CheckpointStore, file: CatalogueFile, in_use: Callable[[], Container[str]]
) -> AsyncIterator[None]:
    """Fill an empty store from the file, and write it back as it changes and at the end."""
    if found := await asyncio.to_thread(file.open):
        store.catalogue.take_in(found.contents)
        if found.booted is not None and abs(found.booted - _booted()) > BOOT_SLACK:
            # The machine went down under Milepost, so a file may not have reached the disk. Only a
            # hash would show it.
            store.catalogue.drop(saved.name for saved in found.contents.files if not saved.hash)
        store.catalogue.spent |= found.spent
        store.catalogue.recorded = _file_names(found)
        store.catalogue.key_names = file.key_names
        store.backends |= {
            name: StoreBackend(capabilities) for name, capabilities in found.backends.items()
        }
    written = store.catalogue.revision

    def due(last: bool) -> Write | None:
        nonlocal written
        if store.catalogue.revision == written and not (last and store.catalogue.files):
            return None
        written = store.catalogue.revision
        booted = None  # after a clean end, a reboot is no sign of lost writes
        if not last:
            booted = _booted()
        contents = replace(_after_a_crash(store, in_use()), booted=booted)
        store.catalogue.recorded |= _file_names(contents)
        return partial(write, contents, dict(store.catalogue.key_names))

    def write(contents: StateFolder, key_names: Mapping[str, str]) -> None:
        file.write(contents, key_names)
        store.catalogue.recorded = _file_names(contents)

    try:
        async with writing(due, "cannot write the catalogue"):
            yield
    finally:
        file.close()


def _file_names(folder: StateFolder) -> frozenset[str]:
    return frozenset(file.name for file in folder.contents.files)


def _booted() -> float:
    return time.time() - time.monotonic()


def _after_a_crash(store: CheckpointStore, in_use: Container[str]) -> StateFolder:
    """Copy the catalogue as a crash would leave it, with every save in progress failed.

    The copy is safe to hand to a thread.
    """
    live = store.catalogue
    copy = Catalogue(dict(live.groups), dict(live.files), dict(live.tombstones), dict(live.plans))
    for ticket, plan in live.plans.items():
        copy.settle(ticket, Progress.unknown(plan))
    backends = {
        name: backend.capabilities for name, backend in store.backends.items() if name in in_use
    }
    return StateFolder(copy.contents(), backends, dict(live.spent))
