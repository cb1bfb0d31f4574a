"""See where an engine's processes listen, and with what command they really run."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from milepost.engines.launch import LOOPBACK, Launcher

CONNECT_TIMEOUT = 0.5


@dataclass(frozen=True, slots=True)
class Listener:
    """A listening socket, and the process that has it."""

    process: psutil.Process
    host: str  # or a Unix socket's path
    port: int | None  # None for a Unix socket
    running: Launcher | None  # its command, if it is the engine itself

    def is_at(self, port: int, socket: Path | None) -> bool:
        """Tell whether this is the given port or the given Unix socket."""
        if self.port is None:
            return self.host == str(socket)
        return self.port == port

    def still_runs(self) -> bool:
        """Tell whether the process is alive. A zombie is not."""
        try:
            if not self.process.is_running():
                return False
            return bool(self.process.status() != psutil.STATUS_ZOMBIE)
        except psutil.Error:
            return False


def find_listeners(pid: int, engine: type[Launcher]) -> list[Listener]:
    """List the listening sockets of a process and its descendants, parents first. It blocks.

    Those of another user's processes cannot be seen.
    """
    try:
        root = psutil.Process(pid)
        family = [root, *root.children(recursive=True)]
    except psutil.Error:
        return []
    listeners = []
    for process in family:
        with suppress(psutil.Error, OSError):
            listeners += _listeners_of(process, engine)
    return listeners


def _listeners_of(process: psutil.Process, engine: type[Launcher]) -> list[Listener]:
    addresses: list[tuple[str, int | None]] = []
    for connection in process.net_connections("all"):
        if connection.status == psutil.CONN_LISTEN:
            addresses.append((connection.laddr.ip, connection.laddr.port))
        elif connection.laddr and isinstance(connection.laddr, str):  # a Unix socket
            addresses.append((connection.laddr, None))
    if not addresses:
        return []
    running = engine.of_process(process.cmdline(), process.environ())
    if running:
        running.working_folder = Path(process.cwd())
    return [Listener(process, host, port, running) for host, port in addresses]


async def refuses_connections(port: int, socket: Path | None) -> bool:
    """Tell whether nothing listens at an engine's private address.

    An engine that is only slow to accept does listen.
    """
    try:
        async with asyncio.timeout(CONNECT_TIMEOUT):
            if socket:
                _, writer = await asyncio.open_unix_connection(socket)
            else:
                _, writer = await asyncio.open_connection(LOOPBACK, port)
    except OSError as error:
        return isinstance(error, ConnectionRefusedError | FileNotFoundError)
    writer.close()
    return False
