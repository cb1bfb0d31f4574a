"""The checkpoint catalogue in the state folder. Every method blocks, and so belongs in a thread."""

import fcntl
import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import IO

import structlog

from milepost.state import catalogue_format
from milepost.state.codec import Corrupt, NewerFormat
from milepost.state.wire import StateFolder

log = structlog.get_logger()

MOST_SHARERS = 64  # Mileposts that use one state folder


class CatalogueFile:
    def __init__(self, folder: Path, port: int = 0, backends: Collection[str] = ()) -> None:
        self._folder = folder
        self._port = port
        self._backends = backends
        self._path: Path | None = None  # None when nothing may be written
        self._lock: IO[bytes] | None = None
        self._failing = False

    def open(self) -> StateFolder | None:
        """Never raises: without its catalogue, Milepost only starts cold."""
        path = None
        try:
            path = self._path = self._take()
            if path.exists():
                return catalogue_format.load(path.read_bytes())
        except NewerFormat as error:
            self._path = None
            log.warning("the catalogue is from a later release and is left alone", path=str(path), cause=str(error))
        except Corrupt as error:
            log.warning("the catalogue is damaged; starting a new one", path=str(path), cause=str(error))
        except OSError as error:
            self._path = None
            log.warning("cannot use --state-dir; checkpoints will not outlive Milepost", cause=str(error))
        return None

    def write(self, contents: StateFolder) -> None:
        if self._path is None:
            return
        draft = self._path.with_suffix(".new")
        try:
            draft.touch(mode=0o600)
            with draft.open("wb") as file:
                file.write(catalogue_format.dump(replace(contents, port=self._port)))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._path)
            self._failing = False
        except OSError as error:
            if not self._failing:
                log.warning("cannot write the catalogue", cause=str(error))
            self._failing = True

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
        """A Milepost is known by its backends and its port, either of which may change. None for another's file."""
        try:
            found = catalogue_format.load(path.read_bytes())
        except FileNotFoundError:
            return False, False, False
        except (NewerFormat, Corrupt):
            return False, False, True
        same_fleet, same_port = not found.backends.keys().isdisjoint(self._backends), found.port == self._port != 0
        unowned = found.port is None or not found.holdings.groups
        return (same_fleet, same_port, True) if same_fleet or same_port or unowned else None
