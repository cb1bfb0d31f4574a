"""Measures the size of a folder of slot files while it changes."""

import asyncio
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
    size = 0
    for path in folder.iterdir():
        with suppress(FileNotFoundError):  # dropped since it was listed
            size += path.stat().st_size
    return size
