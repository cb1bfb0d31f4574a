"""The checkpoint catalogue in the state folder. Every method blocks, and so belongs in a thread."""

import fcntl
import os
from pathlib import Path
from typing import IO

import structlog

from milepost.state import catalogue_format
from milepost.state.codec import Corrupt, NewerFormat
from milepost.state.wire import StateFolder

log = structlog.get_logger()

MOST_SHARERS = 64  # processes that use one state folder at the same time


class CatalogueFile:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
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
            with draft.open("wb") as file:
                file.write(catalogue_format.dump(contents))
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
        """Each process has a file to itself, and a restarted one finds the same again."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for number in range(1, MOST_SHARERS + 1):
            path = self._folder / ("catalogue.msgpack" if number == 1 else f"catalogue-{number}.msgpack")
            lock = path.with_suffix(".lock").open("ab")
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                lock.close()
                continue
            self._lock = lock
            return path
        raise OSError(f"{MOST_SHARERS} processes are using {self._folder}")
