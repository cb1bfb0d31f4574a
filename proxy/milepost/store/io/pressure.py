"""Find out whether the checkpoint folder, or the memory behind it, is running out."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from milepost.core.retention import Pressure

IN_RAM = ("tmpfs", "ramfs")


class Threshold(NamedTuple):
    """Space is short only when it is so both as a share and in bytes.

    A tenth of a large disk is plenty.
    """

    share: float
    size: int

    def of(self, total: int) -> float:
        """Return the free bytes below which a space of this size is short."""
        return min(total * self.share, self.size)


CRITICAL = Threshold(0.02, 256 * 1024**2)
WARNING = Threshold(0.1, 2 * 1024**3)


@dataclass(frozen=True, slots=True)
class Gauges:
    """How short the folder's disk and the host's memory are, and whether the folder is in RAM."""

    disk: Pressure | None = None
    memory: Pressure | None = None
    in_ram: bool = False

    @property
    def pressure(self) -> Pressure | None:
        """Return the pressure that dropping files would relieve.

        That frees no memory unless the files are in it.
        """
        levels = [self.disk]
        if self.in_ram:
            levels.append(self.memory)
        if "critical" in levels:
            return "critical"
        if "warning" in levels:
            return "warning"
        return None

    @property
    def pause(self) -> bool:
        """Tell whether saves should pause."""
        return self.disk is not None or self.memory is not None


def level(free: int, total: int) -> Pressure | None:
    """Return how short a disk or the memory is, or None if it is not."""
    if free < CRITICAL.of(total):
        return "critical"
    if free < WARNING.of(total):
        return "warning"
    return None


def read_gauges(folder: Path) -> Gauges:
    """Read the free space and memory. It blocks, and raises OSError if the folder is gone."""
    disk = psutil.disk_usage(str(folder))
    memory = psutil.virtual_memory()
    return Gauges(
        level(disk.free, disk.total), level(memory.available, memory.total), is_in_ram(folder)
    )


def is_in_ram(folder: Path) -> bool:
    """Tell whether a folder is on a RAM file system. It blocks."""
    real = folder.resolve()
    mounts = [
        mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)
    ]
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and nearest.fstype in IN_RAM


def spare_memory(available: int, total: int) -> int:
    """Return the bytes that can be taken well before memory counts as short. It may be negative."""
    return available - 2 * int(WARNING.of(total))
