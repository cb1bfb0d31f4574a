"""Orders in the state folder, so that they outlive a restart with no Redis, and a flush with one."""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

import msgspec
import structlog

from milepost.state.interface import State
from milepost.state.orders import Kind, Order

log = structlog.get_logger()

VERSION = 2  # version 1 has the same layout, and no orders of the kind `tenant`


class _Versioned(msgspec.Struct):
    version: int


class _StoredOrder(msgspec.Struct):
    """An order under the file's own field names, which do not follow `Order`'s."""

    kind: Kind
    subject: str
    value: str | float | None
    at: float


class _Document(_Versioned):
    orders: list[_StoredOrder]


@asynccontextmanager
async def orders_kept(state: State, folder: Path, port: int) -> AsyncIterator[None]:
    """The port is in the file's name, so that two proxies with one state folder keep their fleets apart."""
    path, orders = folder / f"orders-{port}.json", state.ledger.orders
    found = await asyncio.to_thread(read_orders, path)
    for order in found or ():
        state.record(order)
    written, changed = orders.revision, asyncio.Event()
    state.watch(lambda: changed.set() if orders.revision != written else None)
    stopping = False

    async def follow() -> None:
        nonlocal written
        while not stopping or orders.revision != written:
            await changed.wait()
            changed.clear()
            if orders.revision != written:
                written = orders.revision
                if found is not None:
                    await asyncio.to_thread(write_orders, path, list(orders))

    following = asyncio.create_task(follow())
    try:
        yield
    finally:
        stopping = True
        changed.set()
        await following


def read_orders(path: Path) -> list[Order] | None:
    """None if the file must be left alone."""
    try:
        data = path.read_bytes()
        if msgspec.json.decode(data, type=_Versioned).version > VERSION:
            log.warning("the orders are from a later release and are left alone", path=str(path))
            return None
        stored = msgspec.json.decode(data, type=_Document).orders
        return [Order(each.kind, each.subject, each.value, each.at) for each in stored]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (OSError, ValueError, RecursionError) as error:
        log.warning("cannot read the orders; starting without them", path=str(path), cause=type(error).__name__)
        return []


def write_orders(path: Path, orders: Sequence[Order]) -> None:
    stored = [_StoredOrder(each.kind, each.subject, each.value, each.at) for each in orders]
    draft = path.with_suffix(f".{os.getpid()}")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft.touch(mode=0o600)  # a backend's key may be in it
        with draft.open("wb") as file:
            file.write(msgspec.json.encode(_Document(VERSION, stored)))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        log.warning("cannot write the orders; they will not outlive Milepost", cause=str(error))
