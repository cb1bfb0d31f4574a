"""The admin key that Milepost makes when clients need a key and the operator has set none for the admin API.

It is kept in the state folder, so that it outlives a restart, and so that `milepost status` and other replicas that
use the folder find it.
"""

import fcntl
import os
import re
import secrets
import stat
from pathlib import Path

import structlog

from milepost.private_files import replace_private

log = structlog.get_logger()

FILE_NAME = "admin-key"
KEY = re.compile(rb"[!-~]{16,256}")
LONGEST_FILE = 1024


def find_key(folder: Path) -> str | None:
    """Return the stored key. One that another user could have read or written counts as absent."""
    try:
        with os.fdopen(os.open(folder / FILE_NAME, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            found, key = os.fstat(file.fileno()), file.read(LONGEST_FILE) or b""
    except OSError:
        return None
    private = not found.st_mode & (stat.S_IRWXG | stat.S_IRWXO) and found.st_uid == os.geteuid()
    return key.strip().decode() if private and KEY.fullmatch(key.strip()) else None


def ensure_key(folder: Path | None) -> str:
    """Return the stored key, or make one. If it cannot be stored, it holds until Milepost stops."""
    made = secrets.token_hex(24)
    if folder is None:
        return made
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)  # replicas that start together must agree on one key
            if found := find_key(folder):
                return found
            replace_private(folder / FILE_NAME, f"{made}\n".encode())
        finally:
            os.close(lock)
    except OSError as error:
        log.warning("cannot store the admin key; it will change at the next start", cause=str(error))
    return made
