"""Keep the checkpoint catalogue in the state folder."""

import asyncio
import fcntl
import time
from collections.abc import AsyncIterator, Callable, Collection, Container, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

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

MOST_SHARERS = 64  # Mileposts that use one state folder
BOOT_SLACK = 10.0  # seconds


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
        """Lock and read the file. It never raises: without its catalogue, Milepost only starts cold."""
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
            log.warning("the catalogue is from a later release and is left alone", path=str(path), cause=str(error))
        except Corrupt as error:
            log.warning("the catalogue is damaged; starting a new one", path=str(path), cause=str(error))
        except OSError as error:
            self._path = None
            log.warning("cannot use --state-dir; checkpoints will not outlive Milepost", cause=str(error))
        return None

    def write(self, contents: StateFolder, key_names: Mapping[str, str] | None = None) -> None:
        if self._path is None:
            return
        replace_private(self._path, catalogue_format.dump(replace(contents, port=self._port), key_names))

    def close(self) -> None:
        if self._lock:
            self._lock.close()

    def _take(self) -> Path:
        """Lock the file that is most likely this Milepost's own, or else a new one."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        names = ["catalogue.msgpack", *(f"catalogue-{number}.msgpack" for number in range(2, MOST_SHARERS + 1))]
        ranks = {path: rank for name in names if (rank := self._rank(path := self._folder / name)) is not None}
        for path in sorted(ranks, key=ranks.__getitem__, reverse=True):
            lock = path.with_suffix(".lock").open("ab")
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                lock.close()
                continue
            self._lock = lock
            return path
        raise OSError(f"{MOST_SHARERS} other Mileposts use {self._folder}")

    def _rank(self, path: Path) -> tuple[bool, bool, bool] | None:
        """Say how well a file fits these backends and this port, either of which may change. None for another's."""
        try:
            found = catalogue_format.load(path.read_bytes())
        except FileNotFoundError:
            return False, False, False
        except (NewerFormat, Corrupt):
            return False, False, True
        parts = tuple(f"{name}/" for name in self._backends)
        same_fleet = any(f"{name}/".startswith(parts) for name in found.backends)
        same_port = found.port == self._port != 0
        unowned = found.port is None or not found.contents.groups
        return (same_fleet, same_port, True) if same_fleet or same_port or unowned else None


@asynccontextmanager
async def catalogue_kept(
    store: CheckpointStore, file: CatalogueFile, in_use: Callable[[], Container[str]]
) -> AsyncIterator[None]:
    """Fill an empty store from the file, and write it back as it changes and at the end."""
    if found := await asyncio.to_thread(file.open):
        store.catalogue.take_in(found.contents)
        if found.booted is not None and abs(found.booted - _booted()) > BOOT_SLACK:
            # The machine went down under Milepost, so a file may not have reached the disk. Only a hash would show it.
            store.catalogue.drop(each.name for each in found.contents.files if not each.hash)
        store.catalogue.spent |= found.spent
        store.catalogue.recorded = _file_names(found)
        store.catalogue.key_names = file.key_names
        store.backends |= {name: StoreBackend(capabilities) for name, capabilities in found.backends.items()}
    written = store.catalogue.revision

    def due(last: bool) -> Write | None:
        nonlocal written
        if store.catalogue.revision == written and not (last and store.catalogue.files):
            return None
        written = store.catalogue.revision
        contents = replace(_after_a_crash(store, in_use()), booted=None if last else _booted())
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
    """Copy the catalogue as a crash would leave it, with whatever is being written spoilt. Safe to hand to a thread."""
    live = store.catalogue
    copy = Catalogue(dict(live.groups), dict(live.files), dict(live.tombstones), dict(live.plans))
    for ticket, plan in live.plans.items():
        copy.settle(ticket, Progress.unknown(plan))
    backends = {name: backend.capabilities for name, backend in store.backends.items() if name in in_use}
    return StateFolder(copy.contents(), backends, dict(live.spent))
