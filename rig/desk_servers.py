"""The ways to serve a desk from one paced engine, and gauges of what each costs the machine. They need Linux."""

import asyncio
import os
import resource
import signal
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from rig.make_models import model_path
from rig.paced import Pace
from rig.run_server import RunServer, llama_command
from rig.servers import Argument, LlamaServer, MilepostServer, Server

ARMS = {
    "direct": "the engine alone",
    "no-idle-slots": "the engine alone, with --no-cache-idle-slots",
    "run": "milepost run",
    "run-no-ram": "milepost run, with a container's 64 MB of /dev/shm",
    "serve": "milepost serve --steer store --checkpoint-dir",
    "earlier": "milepost run, from another source tree",
}
CLAIMING_ARMS = ("run", "run-no-ram", "serve")  # whose Milepost says how many seconds it spared each request
STOP_TIMEOUT = 300
SAMPLE_SECONDS = 0.25
BLOCK_BYTES = 512  # the unit of `ru_oublock` and `st_blocks`
SHARED_MEMORY = Path("/dev/shm")
# The mount is in a namespace of the command's own, so nothing else sees it.
WITHOUT_RAM = ("unshare", "--map-root-user", "--mount", "sh", "-c")
SMALL_MOUNT = f'mount -t tmpfs -o size=64m none {SHARED_MEMORY} && unset XDG_RUNTIME_DIR && exec "$0" "$@"'


@dataclass(frozen=True)
class Setup:
    """A setup is what the arms of one comparison have in common."""

    model: str = "thin-35b"
    pace: Pace = field(default_factory=Pace)
    engine_flags: Sequence[Argument] = ()
    milepost_flags: Sequence[Argument] = ()
    source: Path | None = None  # the tree that the arm `earlier` runs


class Arm:
    """An arm is the servers behind one URL. Their logs, and the folders that they keep, are under `folder`."""

    def __init__(self, name: str, setup: Setup, context: int, folder: Path) -> None:
        self.folder = folder
        self.servers = _servers(name, setup, context, folder)  # the engine is first
        self.url = self.servers[-1].url
        self.stop_seconds: list[float] = []
        self.peak_memory = 0

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Start the servers, and afterwards interrupt them and time how long they take to stop."""
        async with AsyncExitStack() as stack:
            gauge = asyncio.create_task(self._watch_memory())
            stack.callback(gauge.cancel)
            for server in self.servers:
                await stack.enter_async_context(server)
            yield
            await self._interrupt()

    def kept_bytes(self) -> int:
        return sum(path.stat().st_size for path in self._kept_files())

    def empty_page_cache(self) -> None:
        """Make the kept files be read from the disk again, as after a reboot."""
        for path in self._kept_files():
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def _kept_files(self) -> list[Path]:
        logs = {server.log_path for server in self.servers}
        return [path for path in self.folder.rglob("*") if path.is_file() and path not in logs]

    async def _interrupt(self) -> None:
        """Wait for each server's own exit. `Server.stop` would kill one that is still saving."""
        started = time.perf_counter()
        for server in reversed(self.servers):
            assert server.process
            server.process.send_signal(signal.SIGINT)
            await asyncio.to_thread(server.process.wait, STOP_TIMEOUT)
        self.stop_seconds.append(time.perf_counter() - started)

    async def _watch_memory(self) -> None:
        while True:
            self.peak_memory = max(self.peak_memory, sum(map(_memory, self.servers)))
            await asyncio.sleep(SAMPLE_SECONDS)


def written_by_children() -> int:
    """Return the bytes that this process's ended descendants have handed to a disk's file system.

    A file counts even if it was deleted before it reached the disk. One on a RAM file system does not.
    """
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_oublock * BLOCK_BYTES


def _memory(server: Server) -> int:
    """Return the private memory of a server and its descendants, and the size of their slot files in RAM."""
    if server.process is None:
        return 0
    size = 0
    folders = set()
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(server.process.pid)
        for process in (parent, *parent.children(recursive=True)):
            memory = process.memory_info()
            size += memory.rss - memory.shared  # mapped files would count twice
            folders |= {Path(word) for word in process.cmdline() if word.startswith(f"{SHARED_MEMORY}/")}
    for folder in folders:
        with suppress(FileNotFoundError):
            size += sum(path.lstat().st_blocks * BLOCK_BYTES for path in folder.iterdir())
    return size


def _servers(arm: str, setup: Setup, context: int, folder: Path) -> list[Server]:
    flags: list[Argument] = ["-fa", "on", "-c", context, *setup.engine_flags]

    def engine(*more: Argument) -> Server:
        return LlamaServer(setup.model, *flags, *more, folder=folder, pace=setup.pace)

    def run(**variables: str) -> Server:
        command = llama_command("-m", model_path(setup.model), "-a", "tiny", *flags)
        return RunServer(command, *setup.milepost_flags, folder=folder, env=setup.pace.environment() | variables)

    match arm:
        case "direct":
            return [engine()]
        case "no-idle-slots":
            return [engine("--no-cache-idle-slots")]
        case "run":
            return [run()]
        case "run-no-ram":
            server = run()
            server.command = [*WITHOUT_RAM, SMALL_MOUNT, *server.command]
            return [server]
        case "earlier" if setup.source:
            return [run(PYTHONPATH=f"{setup.source / 'proxy'}{os.pathsep}{setup.source / 'tokenizers'}")]
        case "serve":
            slots = folder / "slots"
            slots.mkdir()
            backend = engine("--slot-save-path", slots)
            store: list[Argument] = ["--steer", "store", "--checkpoint-dir", slots, *setup.milepost_flags]
            return [backend, MilepostServer([backend.url], *store, folder=folder)]
    raise ValueError(f"{arm} is not an arm, or it lacks its source tree")
