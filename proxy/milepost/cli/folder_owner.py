"""Record whose a model's folder is.

Its files hold prompts, so only a run with the same keys may restore them.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Self

import msgspec
from xxhash import xxh3_64_hexdigest

from milepost.config import Settings
from milepost.private_files import replace_private

FILE_NAME = "owner.json"


class Owner(msgspec.Struct, frozen=True):
    """The run that a folder belongs to, as `owner.json` stores it.

    The command and the port only tell apart runs that have the same keys.
    """

    keys: str = ""  # a slow hash of the clients' keys; empty if they need none
    has_tenants: bool = False
    command: str = ""  # a hash
    port: int = 0

    @classmethod
    def of(cls, settings: Settings, model: str, command: Sequence[str]) -> Self:
        """Return the owner that a run with these settings and this engine's command is."""
        keys = ""
        if settings.guarded:
            tenants = sorted((tenant.name, tenant.key) for tenant in settings.tenants)
            clients: list[object] = [settings.api_key, tenants]
            if not any(clients):  # it has only users, who come and go, and whose keys go by port
                clients.append(settings.port)
            keys = _slow_hash(json.dumps(clients), salt=ascii(model))
        command_hash = xxh3_64_hexdigest(ascii(command).encode())
        return cls(keys, bool(settings.tenants), command_hash, settings.port)


UNKNOWN = Owner(keys="unknown")  # of a folder whose record is damaged, or cannot be read


def read_owner(folder: Path) -> Owner | None:
    """Return a folder's owner, or None if it has no record, as release 0.2 left them."""
    try:
        return msgspec.json.decode((folder / FILE_NAME).read_bytes(), type=Owner)
    except FileNotFoundError:
        return None
    except (OSError, ValueError):
        return UNKNOWN


def write_owner(folder: Path, owner: Owner) -> None:
    """Record a folder's owner, in a file that only this user can read."""
    replace_private(folder / FILE_NAME, msgspec.json.encode(owner))


def usable_folders(owner: Owner, folders: Mapping[Path, Owner | None]) -> list[Path]:
    """List those of one model's folders that a run may use, its likeliest own first.

    A folder with no record is taken only if it is the only such one. Two show that runs of the
    model overlapped, and then each may hold the other's files. A tenant is never given one.
    """
    likeness: dict[Path, tuple[bool, bool]] = {}
    unrecorded = []
    for path, recorded in folders.items():
        if recorded is None:
            unrecorded.append(path)
        elif recorded.keys == owner.keys:
            likeness[path] = (recorded.command == owner.command, recorded.port == owner.port)
    usable = sorted(likeness, key=lambda path: likeness[path], reverse=True)
    if len(unrecorded) == 1 and not owner.has_tenants:
        usable += unrecorded
    return usable


@lru_cache(maxsize=4)
def _slow_hash(secret: str, salt: str) -> str:
    """Return a hash from which a weak key is costly to guess."""
    return hashlib.scrypt(secret.encode(), salt=salt.encode(), n=2**14, r=8, p=1, dklen=16).hex()
