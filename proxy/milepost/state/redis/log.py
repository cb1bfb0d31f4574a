"""The shared log in Redis: a snapshot, and the changes since. Each call is one script, and so one atomic step."""

import asyncio
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha1
from importlib.resources import files
from typing import Any

from redis.exceptions import NoScriptError

from milepost.state.codec import Corrupt, NewerFormat
from milepost.state.redis.connection import Client
from milepost.state.wire import VERSION

SCRIPT = files(__package__).joinpath("log.lua").read_bytes()
DIGEST = sha1(SCRIPT, usedforsecurity=False).hexdigest()
KEYS = ("meta", "log", "replicas", "snapshot", "scopes", "bell")
KEEP_SECONDS = 30 * 86_400  # after the last replica stops
BULK_SECONDS = 30.0  # for a call that carries a snapshot

RawEntry = tuple[bytes, bytes]  # an entry's kind and value


class Unjoined(Exception):
    """Redis answers, but this replica must join again."""


@dataclass(frozen=True, slots=True)
class PendingEntry:
    data: bytes
    scopes: Sequence[str] = ()  # what it changes that another's lease may have relied on
    seen: int | None = None  # it is refused if one of its scopes has changed since this position


@dataclass(frozen=True, slots=True)
class Receipt:
    head: int
    lines: Sequence[RawEntry]  # what others wrote first
    refused: Sequence[int]  # indexes of parcels
    log_bytes: int
    snapshot_bytes: int
    replicas: int


class RedisLog:
    """One replica's calls to the script. Each raises Unjoined, NewerFormat or one of REDIS_ERRORS."""

    def __init__(self, client: Client, prefix: str, replica: int, timeout: float, period: float) -> None:
        self._client = client
        self._keys = [f"{{{prefix}}}:{name}" for name in KEYS]  # one hash tag, so one node of a cluster
        self._timeout = timeout
        self._session = ""
        self.replica = replica
        self.period = period  # for which a replica is believed after its last call
        self.epoch = ""  # changes whenever the log is started afresh

    async def join(self) -> int | None:
        """Start a session, and give the head, or None if there is no sound log."""
        self._session = secrets.token_hex(8)
        verdict, epoch, *head = await self._call("join", self.replica, self._session, round(self.period * 1000))
        self.epoch = epoch.decode(errors="replace")
        return int(head[0]) if verdict == b"ok" else None

    async def seed(self, snapshot: bytes) -> None:
        """Start a new log in place of whatever `join` found."""
        await self._call("seed", secrets.token_hex(8), snapshot, bulk=True)

    async def load(self) -> tuple[int, bytes, Sequence[RawEntry]]:
        """Give the head, the snapshot and the lines after it. Raises Corrupt if some are missing."""
        _, head, snapshot, flat = await self._call("load", bulk=True)
        return head, snapshot, _lines(flat)

    async def compact(self, position: int, snapshot: bytes) -> None:
        await self._call("compact", position, snapshot, bulk=True)

    async def exchange(self, position: int, pending_entries: Sequence[PendingEntry], leaving: bool = False) -> Receipt:
        """Renew the replica's period, hear what follows `position`, and append the parcels."""
        arguments: list[str | int | bytes] = [self.replica, self._session, 0 if leaving else round(self.period * 1000)]
        arguments.append(position)
        for pending in pending_entries:
            arguments += ["\n".join(pending.scopes), "" if pending.seen is None else pending.seen, pending.data]
        _, head, flat, *rest = await self._call("exchange", *arguments)
        return Receipt(head, _lines(flat), *rest)

    async def wait_for_append(self, position: int, seconds: float) -> tuple[int, bool]:
        """Wait that long for the log to grow past `position`. Give its head, and whether another wrote last."""
        async with asyncio.timeout(seconds + self._timeout):
            found: Any = await self._client.xread({self._keys[-1]: f"{position}-0"}, block=round(seconds * 1000))
        if not found:
            return 0, False
        head, fields = found[0][1][-1]
        return int(head.partition(b"-")[0]), fields.get(b"by") != b"%d" % self.replica

    async def _call(self, operation: str, *arguments: str | int | bytes, bulk: bool = False) -> list[Any]:
        client: Any = self._client
        tail = (len(KEYS), *self._keys, operation, VERSION, KEEP_SECONDS, self.epoch, *arguments)
        async with asyncio.timeout(BULK_SECONDS if bulk else self._timeout):
            try:
                reply: list[Any] = await client.evalsha(DIGEST, *tail)
            except NoScriptError:
                reply = await client.eval(SCRIPT, *tail)
        if reply[0] == b"newer":
            raise NewerFormat("a later release keeps its state under this prefix")
        if reply[0] == b"damaged":
            raise Corrupt("entries are missing from the log")
        if reply[0] not in (b"ok", b"empty"):
            raise Unjoined(reply[0].decode())
        return reply


def _lines(flat: Sequence[bytes]) -> list[RawEntry]:
    return list(zip(flat[::2], flat[1::2], strict=True))
