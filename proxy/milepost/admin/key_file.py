"""The admin key that Milepost makes when clients need a key and the admin API has been given none.

It is kept in the state folder, so that it outlives a restart, and so that `milepost status` and
other replicas that use the folder find it.
"""

from pathlib import Path

from milepost.config import Settings
from milepost.private_files import ensure_secret, find_secret

FILE_NAME = "admin-key"


def find_key(folder: Path) -> str | None:
    """Return the admin key that is kept in a state folder, or None if it has none."""
    return find_secret(folder, FILE_NAME)


def find_admin_key(settings: Settings) -> str | None:
    """Return the admin key of a Milepost with these settings, whether given or made."""
    if settings.admin_key is None and settings.state_dir:
        return find_key(settings.state_dir)
    return settings.admin_key


def ensure_key(folder: Path | None) -> str:
    """Return the admin key that is kept in a state folder, making one if need be."""
    return ensure_secret(folder, FILE_NAME)
