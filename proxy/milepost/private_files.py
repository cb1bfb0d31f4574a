"""Read and write files that only their owner can read."""

import asyncio
import fcntl
import os
import re
import secrets
import stat
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import structlog

PRIVATE = 0o600  # the mode of a file
PRIVATE_FOLDER = 0o700
INTERVAL = 0.25  # seconds between writes, and so of changes that a crash can lose
SECRET = re.compile(rb"[!-~]{16,256}")  # printable ASCII, with no space
MAX_SECRET_FILE = 1024  # bytes
DRAFT = ".draft"  # the suffix of a file that is still being written

Write = Callable[[], None]  # it blocks, and may raise OSError
Flush = Callable[[], Awaitable[None]]


def replace_private(path: Path, data: bytes) -> None:
    """Replace a file in one step, so that a crash leaves either the old contents or the new."""
    path.parent.mkdir(mode=PRIVATE_FOLDER, parents=True, exist_ok=True)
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
    """Delete the drafts of a file that crashes have left behind in `replace_private`.

    The caller must be the only one who writes the file.
    """
    for draft in path.parent.glob(f"{path.name}.*{DRAFT}"):
        draft.unlink(missing_ok=True)


def append_private(path: Path, data: bytes) -> None:
    """Append to a file, and make it private whether or not it existed."""
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags, PRIVATE)) as file:
        if path.is_file():  # and not a pipe or a terminal
            os.fchmod(file.fileno(), PRIVATE)
        file.write(data)


def find_secret(folder: Path, name: str) -> str | None:
    """Return a stored secret, or None. One that another user could read or write is ignored."""
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # follow no link, and wait for no pipe
    try:
        with os.fdopen(os.open(folder / name, flags), "rb") as file:
            status = os.fstat(file.fileno())
            secret = (file.read(MAX_SECRET_FILE) or b"").strip()
    except OSError:
        return None
    is_open_to_others = status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    if is_open_to_others or status.st_uid != os.geteuid():
        return None
    if not SECRET.fullmatch(secret):
        return None
    return secret.decode()


def ensure_secret(folder: Path | None, name: str) -> str:
    """Return a stored secret, or make one. One that cannot be stored lasts until Milepost stops."""
    made = secrets.token_hex(24)
    if folder is None:
        return made
    try:
        folder.mkdir(mode=PRIVATE_FOLDER, parents=True, exist_ok=True)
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
async def writing(
    due: Callable[[bool], Write | None], warning: str, *, retries: bool = False
) -> AsyncIterator[Flush]:
    """Keep a file up to date in the background, for as long as the context lasts.

    `due` returns the write that is needed, if any. It is called with False every `INTERVAL`, and
    with True once at the end. The writes run in turn, off the event loop. Each run of failures
    logs the `warning` once. With `retries`, a write that fails is tried again until it succeeds or
    a later one is due, so each must replace the whole file.

    It yields a function that makes any such write at once, for a change that no crash may lose.
    """
    stopping = asyncio.Event()
    turn = asyncio.Lock()
    failing = False
    write: Write | None = None

    async def write_if_due(is_last: bool) -> None:
        nonlocal failing, write
        async with turn:
            try:
                write = due(is_last) or write
                if write:
                    await asyncio.to_thread(write)
                    write = None
                    failing = False
            except OSError as error:
                if not failing:
                    structlog.get_logger().warning(warning, cause=str(error))
                failing = True
                if not retries:
                    write = None

    async def follow() -> None:
        is_last = False
        while not is_last:
            with suppress(TimeoutError):
                await asyncio.wait_for(stopping.wait(), INTERVAL)
            is_last = stopping.is_set()
            await write_if_due(is_last)

    async def flush() -> None:
        await asyncio.shield(write_if_due(is_last=False))  # a thread cannot be cancelled

    following = asyncio.create_task(follow())
    try:
        yield flush
    finally:
        stopping.set()
        await following
