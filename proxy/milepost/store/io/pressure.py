"""Find out whether the checkpoint folder, or the memory behind it, is running out."""

from dataclasses import dataclass
from pathlib import Path

import psutil

from milepost.core.retention import Pressure

IN_RAM = ("tmpfs", "ramfs")

# Space is short only when it is so both as a share and in bytes: a tenth of a large disk is plenty.
LIMITS: tuple[tuple[Pressure, float, int], ...] = (("critical", 0.02, 256 << 20), ("warning", 0.1, 2 << 30))


@dataclass(frozen=True, slots=True)
class Gauges:
    disk: Pressure | None = None
    memory: Pressure | None = None
    in_ram: bool = False

    @property
    def pressure(self) -> Pressure | None:
        """Give the pressure that dropping files would relieve. That frees no memory unless they are in it."""
        levels = (self.disk, self.memory if self.in_ram else None)
        return "critical" if "critical" in levels else "warning" if "warning" in levels else None

    @property
    def pause(self) -> bool:
        return self.disk is not None or self.memory is not None


def level(free: int, total: int) -> Pressure | None:
    return next((name for name, share, most in LIMITS if free < min(total * share, most)), None)


def read_gauges(folder: Path) -> Gauges:
    """Read the free space and memory. It blocks, and raises OSError if the folder is gone."""
    disk, memory = psutil.disk_usage(str(folder)), psutil.virtual_memory()
    return Gauges(level(disk.free, disk.total), level(memory.available, memory.total), is_in_ram(folder))


def is_in_ram(folder: Path) -> bool:
    """Tell whether a folder is on a RAM file system. It blocks."""
    real = folder.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and nearest.fstype in IN_RAM


def spare_memory(available: int, total: int) -> int:
    """Return the bytes that can be taken before memory counts as short. It is negative if it is short already."""
    _, share, most = LIMITS[-1]
    return available - 2 * int(min(total * share, most))
