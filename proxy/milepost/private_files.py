"""Read and write files that only their owner can read."""

import asyncio
import fcntl
import os
import re
import secrets
import stat
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import structlog

PRIVATE = 0o600
INTERVAL = 0.25  # seconds of changes that a crash can lose
SECRET = re.compile(rb"[!-~]{16,256}")
MAX_SECRET_FILE = 1024
DRAFT = ".draft"

Write = Callable[[], None]  # it blocks, and may raise OSError


def replace_private(path: Path, data: bytes) -> None:
    """Replace a file in one step, so that a crash leaves either the old contents or the new."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f"{path.name}.", suffix=DRAFT)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)


def remove_drafts(path: Path) -> None:
    """Delete what crashes have left of `replace_private`. The caller must be the only one who writes the file."""
    for draft in path.parent.glob(f"{path.name}.*{DRAFT}"):
        draft.unlink(missing_ok=True)


def append_private(path: Path, data: bytes) -> None:
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags, PRIVATE)) as file:
        if path.is_file():  # and not a pipe or a terminal
            os.fchmod(file.fileno(), PRIVATE)
        file.write(data)


def find_secret(folder: Path, name: str) -> str | None:
    """Return a stored secret. One that another user could have read or written counts as absent."""
    try:
        with os.fdopen(os.open(folder / name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            found = os.fstat(file.fileno())
            secret = (file.read(MAX_SECRET_FILE) or b"").strip()
    except OSError:
        return None
    private = not found.st_mode & (stat.S_IRWXG | stat.S_IRWXO) and found.st_uid == os.geteuid()
    return secret.decode() if private and SECRET.fullmatch(secret) else None


def ensure_secret(folder: Path | None, name: str) -> str:
    """Return a stored secret, or make one. If it cannot be stored, it holds until Milepost stops."""
    made = secrets.token_hex(24)
    if folder is None:
        return made
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)  # replicas that start together must agree on one
            if found := find_secret(folder, name):
                return found
            replace_private(folder / name, f"{made}\n".encode())
        finally:
            os.close(lock)
    except OSError as error:
        warning = f"cannot store the {name.replace('-', ' ')}; it will change at the next start"
        structlog.get_logger().warning(warning, cause=str(error))
    return made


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
