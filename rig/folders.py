"""Measures the size of a folder of slot files while it changes."""

import asyncio
import os
import stat
from contextlib import suppress
from pathlib import Path

SAMPLE_SECONDS = 0.02


class FolderGauge:
    """The largest size that a folder was seen at. It is sampled, so a shorter-lived peak can be missed."""

    def __init__(self) -> None:
        self.peak = 0

    async def watch(self, folder: Path | None, seconds: float = SAMPLE_SECONDS) -> None:
        while folder:
            self.peak = max(self.peak, folder_size(folder))
            await asyncio.sleep(seconds)


def folder_size(folder: Path) -> int:
    return sum(file_sizes(folder).values())


def file_sizes(folder: Path) -> dict[Path, int]:
    """Return the sizes of the files under a folder.

    All are listed before any is measured, so that one which takes another's room is not counted beside it.
    """
    sizes = {}
    for path in [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]:
        with suppress(FileNotFoundError):  # dropped since it was listed
            found = path.lstat()
            if stat.S_ISREG(found.st_mode):
                sizes[path] = found.st_size // max(found.st_nlink, 1)
    return sizes
