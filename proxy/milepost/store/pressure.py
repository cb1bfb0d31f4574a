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
    disk, memory, real = psutil.disk_usage(str(folder)), psutil.virtual_memory(), folder.resolve()
    mounts = [each for each in psutil.disk_partitions(all=True) if real.is_relative_to(each.mountpoint)]
    mount = max(reversed(mounts), key=lambda each: len(each.mountpoint), default=None)
    in_ram = mount is not None and mount.fstype in IN_RAM
    return Gauges(level(disk.free, disk.total), level(memory.available, memory.total), in_ram)
