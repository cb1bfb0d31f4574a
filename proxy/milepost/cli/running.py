"""Let other commands find each `milepost run` that this user has running.

A run keeps a private record of itself in the state folder, and holds that file's lock. A record
that nobody has locked is what a crash left behind.
"""

import os
import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

import msgspec
from yarl import URL

from milepost.cli.locks import alone_in, try_lock
from milepost.cli.settings import user_folder
from milepost.private_files import PRIVATE, PRIVATE_FOLDER

# What users call this machine. Another loopback address, such as 127.0.0.2, is another server's.
LOCAL_NAMES = ("localhost", "127.0.0.1", "::1", "0.0.0.0", "::")


class Running(msgspec.Struct, frozen=True):
    """One `milepost run`, as its record stores it."""

    url: str  # at which this machine reaches it
    model: str  # as its launcher names it
    folder: str  # its `ModelFolder`
    admin_key: str | None = None
    tls_cert: str | None = None
    version: int = 1

    def __repr__(self) -> str:
        return f"Running({self.url!r})"  # without the key


class RunRecord:
    """The record of this process's run. The methods block.

    A run serves all the same if its record cannot be written.
    """

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._folder = _records_folder(environ)
        self._path = self._folder / f"{secrets.token_hex(8)}.json"
        self._file: IO[bytes] | None = None
        self._written: Running | None = None

    def update(self, running: Running) -> None:
        """Write the record, unless it is there and up to date."""
        with suppress(OSError, UnicodeError):  # a path need not be UTF-8, and JSON must
            if running == self._written and self._path.exists():
                return
            data = msgspec.json.encode(running)
            self._folder.parent.mkdir(mode=PRIVATE_FOLDER, parents=True, exist_ok=True)
            self._folder.mkdir(mode=PRIVATE_FOLDER, exist_ok=True)
            with alone_in(self._folder):
                self.close()
                descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, PRIVATE)
                self._file = os.fdopen(descriptor, "wb", buffering=0)
                try_lock(self._file)
                self._file.write(data)
            self._written = running

    def close(self) -> None:
        """Remove the record."""
        with suppress(OSError):
            self._path.unlink()
        if self._file:
            self._file.close()


def find_running(environ: Mapping[str, str]) -> list[Running]:
    """List this user's runs, the newest first, and delete the records of dead ones. It blocks."""
    folder = _records_folder(environ)
    found: list[tuple[int, Running]] = []
    with suppress(OSError), alone_in(folder):
        for path in folder.glob("*.json"):
            with suppress(OSError, ValueError), path.open("rb") as file:
                status = os.fstat(file.fileno())
                if status.st_uid != os.geteuid():
                    continue
                if try_lock(file):
                    path.unlink()
                    continue
                found.append((status.st_mtime_ns, msgspec.json.decode(file.read(), type=Running)))
    found.sort(key=lambda record: record[0], reverse=True)
    return [running for _, running in found]


def run_at(runs: Iterable[Running], url: str) -> Running | None:
    """Return the run that has a URL's address, if any does. The scheme and path are ignored."""
    return next((run for run in runs if _address(run.url) == _address(url)), None)


def local_url(url: str) -> str:
    """Return a URL that this machine can call, with loopback in place of a wildcard address."""
    return url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")


def _address(url: str) -> tuple[str | None, int | None]:
    """Return a URL's host and port, with one name for all of `LOCAL_NAMES`."""
    parsed = URL(url)
    if parsed.host in LOCAL_NAMES:
        return "localhost", parsed.port
    return parsed.host, parsed.port


def _records_folder(environ: Mapping[str, str]) -> Path:
    return user_folder(environ, "XDG_STATE_HOME", "~/.local/state") / "milepost" / "running"
