"""The orders file, which lets overrides outlive a restart with no Redis, and a flush with one."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import msgspec
import structlog

from milepost.config import Settings
from milepost.private_files import Write, replace_private, writing
from milepost.state.backend_keys import keyed_table, load_keyring
from milepost.state.local import State
from milepost.state.overrides import Kind, Override

log = structlog.get_logger()

VERSION = 2  # version 1 has the same layout, and no orders of the kind `tenant`


class _Versioned(msgspec.Struct):
    version: int


class _StoredOrder(msgspec.Struct):
    """An override under the file's own field names, which do not follow `Override`'s."""

    kind: Kind
    subject: str
    value: str | float | None
    at: float


class _Document(_Versioned):
    orders: list[_StoredOrder]


@asynccontextmanager
async def overrides_kept(state: State, folder: Path, port: int, settings: Settings) -> AsyncIterator[None]:
    """Read the file, and keep it current. Its name has the port, so that two proxies can share a state folder."""
    path, overrides = folder / f"orders-{port}.json", state.ledger.overrides
    found = await asyncio.to_thread(read_overrides, path)
    resealed = False
    for stored in found or ():
        override = stored
        if keyed_table(stored):  # release 0.2 left the key in the clear, and Redis must not hear it so
            keyring = await asyncio.to_thread(load_keyring, settings.state_dir, settings.admin_key)
            override = keyring.resealed(stored)
            resealed |= override != stored
        state.record(override)
    written = None if resealed else overrides.revision

    def due(last: bool) -> Write | None:
        nonlocal written
        if found is None or overrides.revision == written:
            return None
        written = overrides.revision
        stored = [_StoredOrder(each.kind, each.subject, each.value, each.at) for each in overrides]
        return partial(replace_private, path, msgspec.json.encode(_Document(VERSION, stored)))

    async with writing(due, "cannot write the orders; they will not outlive Milepost"):
        yield


def read_overrides(path: Path) -> list[Override] | None:
    """Read the file. None if it must be left alone."""
    try:
        data = path.read_bytes()
        if msgspec.json.decode(data, type=_Versioned).version > VERSION:
            log.warning("the orders are from a later release and are left alone", path=str(path))
            return None
        stored = msgspec.json.decode(data, type=_Document).orders
        return [Override(each.kind, each.subject, each.value, each.at) for each in stored]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (OSError, ValueError, RecursionError) as error:
        log.warning("cannot read the orders; starting without them", path=str(path), cause=type(error).__name__)
        return []
