"""Write files that only their owner can read."""

import asyncio
import os
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import structlog

PRIVATE = 0o600
INTERVAL = 0.25  # seconds of changes that a crash can lose

Write = Callable[[], None]  # it blocks, and may raise OSError


def replace_private(path: Path, data: bytes) -> None:
    """Replace a file in one step, so that a crash leaves either the old contents or the new."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f"{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)


def append_private(path: Path, data: bytes) -> None:
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags, PRIVATE)) as file:
        if path.is_file():  # and not a pipe or a terminal
            os.fchmod(file.fileno(), PRIVATE)
        file.write(data)


@asynccontextmanager
async def writing(due: Callable[[bool], Write | None], warning: str) -> AsyncIterator[None]:
    """Ask `due` for a write several times a second, and once more at the end, when it is told True.

    The writes run in turn, off the event loop. Each run of failures draws one warning.
    """
    stopping = asyncio.Event()

    async def follow() -> None:
        last = failing = False
        while not last:
            with suppress(TimeoutError):
                await asyncio.wait_for(stopping.wait(), INTERVAL)
            last = stopping.is_set()
            try:
                if write := due(last):
                    await asyncio.to_thread(write)
                    failing = False
            except OSError as error:
                if not failing:
                    structlog.get_logger().warning(warning, cause=str(error))
                failing = True

    following = asyncio.create_task(follow())
    try:
        yield
    finally:
        stopping.set()
        await following
