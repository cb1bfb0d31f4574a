"""Run `milepost run` in a process that notes each change that its store makes to a file, and can die before one.

The changes are seen from outside, by an audit hook and by wrappers of the `os` functions that raise no event, so a new
one is found without being listed anywhere. A *step* is one kind of change, from one place in the source, in one folder.
Reads and syncs are no steps: SIGKILL before one leaves the same files as SIGKILL before the next change.

The process is forked from a server that has imported Milepost, which spares most of its start.
"""

import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

from milepost.cli import main
from milepost.store.io.ram_folder import PREFIX
from rig.steady import make_steady

WRITES = ("write", "pwrite")
UNAUDITED = (*WRITES, "writev", "pwritev", "posix_fallocate", "copy_file_range", "sendfile")
PRELOADED = [__name__, "milepost.app", "milepost.cli.run", "milepost.store.upkeep.tier_lifetime"]
RAM_FOLDER = "RAM folder: "  # starts the note of a folder that the process has made


class KillPoint(NamedTuple):
    step: str
    time: int = 1  # that the step comes


class Notes(NamedTuple):
    """What a process has done, up to and with the step at which it was killed."""

    steps: Counter[str]
    ram_folders: set[Path]

    @classmethod
    def read(cls, path: Path) -> "Notes":
        lines = path.read_text().splitlines()
        folders = {Path(line.removeprefix(RAM_FOLDER)) for line in lines if line.startswith(RAM_FOLDER)}
        return cls(Counter(line for line in lines if not line.startswith(RAM_FOLDER)), folders)


def start(
    arguments: Sequence[str], environ: Mapping[str, str], log: Path, notes: Path, point: KillPoint | None
) -> BaseProcess:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    process = context.Process(target=_run, args=(arguments, environ, log, notes, point))
    process.start()
    return process


def _run(arguments: Sequence[str], environ: Mapping[str, str], log: Path, notes: Path, point: KillPoint | None) -> None:
    os.chdir(log.parent)
    os.environ.clear()
    os.environ.update(environ)
    with log.open("wb") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    make_steady()
    _Watcher(Path(environ["XDG_CACHE_HOME"]), notes, point).install()
    sys.exit(main(arguments))


class _Watcher:
    def __init__(self, cache: Path, notes: Path, point: KillPoint | None) -> None:
        self._cache = cache
        self._ram_folders: set[Path] = set()
        self._notes = notes.open("wb", buffering=0)
        self._point = point
        self._seen = Counter[str]()
        self._lock = threading.Lock()

    def install(self) -> None:
        sys.addaudithook(self._audit)
        for name in UNAUDITED:
            setattr(os, name, self._wrapped(name, getattr(os, name)))

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "os.mkdir" and Path(os.fsdecode(arguments[0])).name.startswith(PREFIX):
            self._ram_folders.add(Path(arguments[0]))
            self._notes.write(f"{RAM_FOLDER}{arguments[0]}\n".encode())
        if (target := _changed_by(event, arguments)) is not None and self._is_fatal(event, target):
            _die()

    def _wrapped(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(descriptor: int, *arguments: Any) -> Any:
            if self._is_fatal(f"os.{name}", descriptor):
                if name in WRITES:  # it is cut short
                    data, *rest = arguments
                    function(descriptor, bytes(data)[: len(data) // 2], *rest)
                _die()
            return function(descriptor, *arguments)

        return call

    def _is_fatal(self, operation: str, target: Any) -> bool:
        """Note an operation if it is the store's, and tell whether it is the one to die at."""
        if not (place := self._place(target)) or not (callers := _callers_in_store()):
            return False
        step = f"{operation} in {place}, from {' < '.join(callers)}"
        with self._lock:
            self._seen[step] += 1
            self._notes.write(f"{step}\n".encode())
            return self._point == (step, self._seen[step])

    def _place(self, target: Any) -> str | None:
        """Name the folder of a path or a descriptor, unless it is none of the store's."""
        if isinstance(target, int):
            link = Path(f"/proc/self/fd/{target}")
            target = link.readlink() if link.is_symlink() else ""
        path = Path(os.fsdecode(target))
        if any(path.is_relative_to(folder) for folder in [*self._ram_folders]):
            return "RAM"
        if path.is_relative_to(self._cache):
            return f"{path.parent.name}/"
        return None


def _changed_by(event: str, arguments: tuple[Any, ...]) -> Any:
    """Return the path or descriptor that an audited operation is about to change, or None."""
    match event, arguments:
        case "open", (target, _, flags) if flags & (os.O_CREAT | os.O_TRUNC):
            return target
        case "os.mkdir", (target, *_) if not os.path.lexists(target):
            return target
        case "os.remove" | "os.rmdir", (target, *_) if os.path.lexists(target):
            return target
        case "os.rename" | "os.link" | "os.symlink", (_, target, *_):
            return target
        case "os.chmod" | "os.truncate", (target, *_):
            return target
    return None


def _callers_in_store() -> list[str]:
    """List the product's frames that led here, the innermost first, or nothing if none is the store's."""
    frames = [(Path(frame.f_code.co_filename), frame, line) for frame, line in traceback.walk_stack(None)]
    own = [(path, frame, line) for path, frame, line in frames if "milepost" in path.parts[-4:-1]]
    if not any("store" in path.parts[-3:-1] for path, _, _ in own):
        return []
    return [f"{path.stem}.{frame.f_code.co_name}:{line}" for path, frame, line in own if "rig" not in path.parts[-2:]]


def _die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)
