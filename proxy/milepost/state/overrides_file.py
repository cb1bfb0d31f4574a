"""Keep the overrides in the state folder, in `orders-PORT.json`.

The file lets them outlive a restart where there is no Redis, and a flush of Redis where there is.
The file and its log messages call an override an "order".

Those on users' keys go to `keys-PORT.json`, which has the same layout. Under `milepost run` the
orders are one model's, and the keys must outlast a change of model.
"""

import asyncio
from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Literal

import msgspec
import structlog

from milepost.config import Settings
from milepost.private_files import Write, replace_private, writing
from milepost.state.backend_keys import keyed_table, load_keyring
from milepost.state.local import State
from milepost.state.overrides import Kind, Override

log = structlog.get_logger()

VERSION = 2  # version 1 has the same layout, and no orders of the kind `tenant`

FileName = Literal["orders", "keys"]


class _Versioned(msgspec.Struct):
    """The part of the file that every version has."""

    version: int


class _StoredOrder(msgspec.Struct):
    """An override under the file's own field names, which stay if `Override`'s change."""

    kind: Kind
    subject: str
    value: str | float | None
    at: float


class _Document(_Versioned):
    """The whole file."""

    orders: list[_StoredOrder]


@asynccontextmanager
async def overrides_kept(
    state: State,
    folder: Path,
    port: int,
    settings: Settings,
    name: FileName = "orders",
) -> AsyncIterator[list[Override]]:
    """Load and yield the overrides in a file, and keep it current while the context is open.

    The file's name has the port in it, so that two proxies can share a state folder.
    """
    path = folder / f"{name}-{port}.json"
    overrides = state.ledger.overrides
    found = await asyncio.to_thread(read_overrides, path)
    may_write = found is not None

    written = found or []
    for stored in written:
        state.record(await _with_key_sealed(stored, settings))
    seen_revision = None

    def next_write(last: bool) -> Write | None:
        nonlocal seen_revision, written
        if not may_write or overrides.revision == seen_revision:
            return None
        seen_revision = overrides.revision
        current = [override for override in overrides if _file_of(override) == name]
        if current == written:
            return None
        written = current
        return partial(replace_private, path, _encode(current))

    warning = f"cannot write the {name}; they will not outlive Milepost"
    async with writing(next_write, warning, retries=True) as flush:
        state.override_files.append(flush)
        yield written


def _file_of(override: Override) -> FileName:
    if override.kind == "key":
        return "keys"
    return "orders"


def read_overrides(path: Path) -> list[Override] | None:
    """Return the overrides in a file, or None if it is a later release's and must be left alone.

    A file that is missing or damaged counts as empty. This blocks.
    """
    try:
        data = path.read_bytes()
        if msgspec.json.decode(data, type=_Versioned).version > VERSION:
            log.warning("the orders are from a later release and are left alone", path=str(path))
            return None
        orders = msgspec.json.decode(data, type=_Document).orders
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (OSError, ValueError, RecursionError) as error:
        cause = type(error).__name__
        log.warning("cannot read the orders; starting without them", path=str(path), cause=cause)
        return []
    return [Override(order.kind, order.subject, order.value, order.at) for order in orders]


def withdraw_pins(folder: Path, port: int, chains: Collection[int] | None, now: float) -> None:
    """End the pins of some chains, or with None of all, in a file that nobody is keeping.

    This blocks, and may raise OSError.
    """
    path = folder / f"orders-{port}.json"
    before = read_overrides(path) or []
    after = []
    for order in before:
        is_pin = order.kind == "pin" and order.value is not None
        if is_pin and (chains is None or int(order.subject, 16) in chains):
            order = Override("pin", order.subject, None, max(now, order.at + 1))
        after.append(order)
    if after != before:
        replace_private(path, _encode(after))


async def _with_key_sealed(override: Override, settings: Settings) -> Override:
    """Seal the backend's key that an override may hold.

    Release 0.2 stored such a key in the clear, and it must not reach Redis like that.
    """
    if not keyed_table(override):
        return override
    keyring = await asyncio.to_thread(load_keyring, settings.state_dir, settings.admin_key)
    return keyring.resealed(override)


def _encode(overrides: Iterable[Override]) -> bytes:
    orders = [
        _StoredOrder(
            kind=override.kind,
            subject=override.subject,
            value=override.value,
            at=override.at,
        )
        for override in overrides
    ]
    return msgspec.json.encode(_Document(VERSION, orders))
