"""Find an engine's process on this machine, by the port on which it listens. All of it blocks."""

import re
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_address
from pathlib import Path

import psutil

EVERY_ADDRESS = ("0.0.0.0", "::")
LOCALHOST = ("127.0.0.1", "::1")


@dataclass(frozen=True, slots=True)
class LocalProcess:
    """How a process was really started, whatever script or service started it."""

    arguments: tuple[str, ...] = field(repr=False)
    environ: Mapping[str, str] = field(repr=False)
    folder: Path  # its working directory
    started: float  # by the wall clock, as the times of files are


def find_process(program: re.Pattern[str], host: str, port: int) -> LocalProcess | None:
    """Return the process of this program that listens at an address.

    Return None if it is on another machine, in a container or behind a tunnel, or if Milepost may
    not look at it.
    """
    addresses = own_addresses(host)
    if not addresses:
        return None
    for process in _named(program, port):
        with suppress(psutil.Error, OSError):
            if _listens(process, addresses, port) and _sees_our_files(process.pid):
                return LocalProcess(
                    arguments=tuple(process.cmdline()),
                    environ=process.environ(),
                    folder=Path(process.cwd()),
                    started=_started(process),
                )
    return None


def _named(program: re.Pattern[str], port: int) -> list[psutil.Process]:
    """List a program's processes, and first those whose arguments mention the port.

    Listing a process's sockets is slow, so the likely ones should be tried first.
    """
    likely: list[psutil.Process] = []
    others: list[psutil.Process] = []
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if not program.fullmatch(process.name()):
                continue
            if str(port) in process.cmdline():
                likely.append(process)
            else:
                others.append(process)
    return likely + others


def own_addresses(host: str) -> tuple[str, ...]:
    """Return the addresses at which a listener answers for a host, or none for another machine."""
    if host == "localhost":
        return (*LOCALHOST, *EVERY_ADDRESS)
    try:
        address = ip_address(host)
    except ValueError:
        return ()
    own = {found.address for interface in psutil.net_if_addrs().values() for found in interface}
    if address.is_loopback or host in own:
        return (host, *EVERY_ADDRESS)
    return ()


def _listens(process: psutil.Process, addresses: tuple[str, ...], port: int) -> bool:
    sockets = process.net_connections("tcp")
    listening = [socket.laddr for socket in sockets if socket.status == psutil.CONN_LISTEN]
    return any(local.port == port and local.ip in addresses for local in listening)


def _sees_our_files(pid: int) -> bool:
    """Tell whether a path means the same file to a process as to us. In a container it does not."""
    if sys.platform != "linux":
        return True
    return Path(f"/proc/{pid}/root").samefile("/")


def _started(process: psutil.Process) -> float:
    """Return when a process started, by the wall clock.

    On Linux psutil counts from a time of boot that is rounded down to a second, so the exact time
    of boot is put in its place.
    """
    if sys.platform != "linux":
        return float(process.create_time())
    after_boot = float(process.create_time() - psutil.boot_time())
    boot_time = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return boot_time + after_boot
