"""The shared log in Redis: a snapshot of the ledger, and the changes since.

Each call runs the script in `log.lua` once, and so is one atomic step.
"""

import asyncio
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha1
from importlib.resources import files
from typing import Any, NamedTuple

from redis.exceptions import NoScriptError

from milepost.state.codec import Corrupt, NewerFormat
from milepost.state.redis.connection import Client
from milepost.state.wire import VERSION

SCRIPT = files(__package__).joinpath("log.lua").read_bytes()
DIGEST = sha1(SCRIPT, usedforsecurity=False).hexdigest()
KEYS = ("meta", "log", "replicas", "snapshot", "scopes", "bell")
KEEP_SECONDS = 30 * 86_400  # after the last replica stops
SNAPSHOT_TIMEOUT = 30.0  # seconds, for a call that carries a snapshot

RawEntry = tuple[bytes, bytes]  # an entry's kind and value
Argument = str | int | bytes


class Unjoined(Exception):
    """Redis answers, but this replica must join again."""


@dataclass(frozen=True, slots=True)
class PendingEntry:
    """An encoded change that is to be appended to the log."""

    data: bytes
    scopes: Sequence[str] = ()  # what it changes that another's lease may have relied on
    decided_at: int | None = None  # it is refused if a scope has changed since this position


@dataclass(frozen=True, slots=True)
class Receipt:
    """What an exchange returns."""

    head: int
    entries: Sequence[RawEntry]  # what others wrote first
    refused: Sequence[int]  # indexes among the pending entries
    log_bytes: int  # written since the last snapshot
    snapshot_bytes: int
    replicas: int


class Contents(NamedTuple):
    """The whole of the log."""

    head: int
    snapshot: bytes
    entries: Sequence[RawEntry]  # those after the snapshot


class Growth(NamedTuple):
    """The news that the log has grown."""

    head: int
    by_other_replica: bool  # which wrote the last entry


class RedisLog:
    """One replica's calls to the script. Each may raise Unjoined, NewerFormat or REDIS_ERRORS."""

    def __init__(
        self,
        client: Client,
        prefix: str,
        replica: int,
        timeout: float,
        period: float,
    ) -> None:
        self._client = client
        # The braces make one hash tag, which keeps all the keys on one node of a cluster.
        self._keys = [f"{{{prefix}}}:{name}" for name in KEYS]
        self._bell_key = self._keys[KEYS.index("bell")]
        self._session = ""
        self.timeout = timeout  # seconds, for an ordinary call
        self.replica = replica
        self.period = period  # seconds for which a replica is believed after its last call
        self.epoch = ""  # changes whenever the log is started afresh

    async def join(self) -> int | None:
        """Start a session. Return the head, or None if there is no sound log."""
        self._session = secrets.token_hex(8)
        period_ms = _milliseconds(self.period)
        verdict, epoch, *results = await self._call("join", self.replica, self._session, period_ms)
        self.epoch = epoch.decode(errors="replace")
        if verdict != b"ok":
            return None
        (head,) = results
        return int(head)

    async def seed(self, snapshot: bytes) -> None:
        """Start a new log from a snapshot, in place of whatever `join` found."""
        new_epoch = secrets.token_hex(8)
        await self._call("seed", new_epoch, snapshot, carries_snapshot=True)

    async def load(self) -> Contents:
        """Return the snapshot and the entries after it. Raises Corrupt if some are missing."""
        _, head, snapshot, flat_entries = await self._call("load", carries_snapshot=True)
        return Contents(head, snapshot, _paired(flat_entries))

    async def compact(self, position: int, snapshot: bytes) -> None:
        """Store a snapshot of the ledger at a position, so that older entries can be dropped."""
        await self._call("compact", position, snapshot, carries_snapshot=True)

    async def exchange(
        self,
        position: int,
        pending_entries: Sequence[PendingEntry],
        leaving: bool = False,
    ) -> Receipt:
        """Renew the replica's period, read what follows `position`, and append the entries.

        A replica that is `leaving` ends its period instead, and with it its leases.
        """
        period_ms = _milliseconds(self.period)
        if leaving:
            period_ms = 0
        arguments: list[Argument] = [self.replica, self._session, period_ms, position]
        for pending in pending_entries:
            decided_at: Argument = ""
            if pending.decided_at is not None:
                decided_at = pending.decided_at
            arguments += ["\n".join(pending.scopes), decided_at, pending.data]
        reply = await self._call("exchange", *arguments)
        _, head, flat_entries, refused, log_bytes, snapshot_bytes, replicas = reply
        return Receipt(head, _paired(flat_entries), refused, log_bytes, snapshot_bytes, replicas)

    async def wait_for_append(self, position: int, seconds: float) -> Growth:
        """Wait up to `seconds` for the log to grow past `position`. If it does not, `head` is 0."""
        async with asyncio.timeout(seconds + self.timeout):
            streams: Any = await self._client.xread(
                {self._bell_key: f"{position}-0"},
                block=_milliseconds(seconds),
            )
        if not streams:
            return Growth(head=0, by_other_replica=False)
        _, rings = streams[0]
        stream_id, fields = rings[-1]
        head, _, _ = stream_id.partition(b"-")
        return Growth(int(head), by_other_replica=fields.get(b"by") != b"%d" % self.replica)

    async def _call(
        self,
        operation: str,
        *arguments: Argument,
        carries_snapshot: bool = False,
    ) -> list[Any]:
        """Run one operation of the script. Return its reply, unless the verdict is an error."""
        client: Any = self._client
        common_arguments = (operation, VERSION, KEEP_SECONDS, self.epoch)
        call = (len(KEYS), *self._keys, *common_arguments, *arguments)
        timeout = self.timeout
        if carries_snapshot:
            timeout = SNAPSHOT_TIMEOUT
        async with asyncio.timeout(timeout):
            try:
                reply: list[Any] = await client.evalsha(DIGEST, *call)
            except NoScriptError:
                reply = await client.eval(SCRIPT, *call)

        verdict = reply[0]
        if verdict == b"newer":
            raise NewerFormat("a later release keeps its state under this prefix")
        if verdict == b"damaged":
            raise Corrupt("entries are missing from the log")
        if verdict not in (b"ok", b"empty"):
            raise Unjoined(verdict.decode())
        return reply


def _milliseconds(seconds: float) -> int:
    return round(seconds * 1000)


def _paired(flat: Sequence[bytes]) -> list[RawEntry]:
    """Return the entries of a list in which kinds and values alternate."""
    return list(zip(flat[::2], flat[1::2], strict=True))
