"""Apply what Redis holds to the ledger, skipping whatever cannot be read."""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence

import structlog

from milepost.state.changes import Change, ReplicaLost
from milepost.state.codec import Corrupt, NewerFormat, decode
from milepost.state.ledger import Ledger
from milepost.state.overrides import Override
from milepost.state.redis.log import RawEntry
from milepost.state.wire import LogEntry, Snapshot

log = structlog.get_logger()

MAX_REPLICAS = 1024  # whose last entry is remembered
MAX_SLICE_SECONDS = 0.005  # for which a long refill holds the event loop at a time
NO_REPLICA = 0  # the writer of an entry that has no number, and is always applied


class Reader:
    """Applies the log's entries to the ledger, each only once."""

    def __init__(self, ledger: Ledger, clock: Callable[[], float]) -> None:
        self._ledger = ledger
        self._clock = clock
        self._warned_of: set[str] = set()
        self._unshared: set[Override] = set()
        # The number of each replica's last entry. The replica heard longest ago comes first.
        self.heard: dict[int, int] = {}
        # An entry of a later release was skipped, so a snapshot from here would lose it.
        self.saw_newer = False

    def hear(self, raw_entries: Iterable[RawEntry]) -> None:
        """Apply the entries that an exchange has returned."""
        for raw_entry in raw_entries:
            if entry := self._decode_entry(raw_entry):
                self._apply_once(entry)

    async def refill(self, raw_snapshot: bytes, raw_entries: Sequence[RawEntry]) -> None:
        """Replace the ledger's contents with a snapshot and the entries after it.

        For a bad snapshot, raise Corrupt or NewerFormat and leave the ledger as it is.
        """
        snapshot, entries = await asyncio.to_thread(self._decode_all, raw_snapshot, raw_entries)
        self._ledger.empty()
        self.heard = dict(snapshot.heard)
        self._unshared = set(self._ledger.overrides)  # these outlast `empty`

        slice_ends = time.monotonic() + MAX_SLICE_SECONDS
        in_snapshot = [_unnumbered(change, snapshot.at) for change in snapshot.changes]
        for entry in (*in_snapshot, *entries):
            self._apply_once(entry)
            if time.monotonic() > slice_ends:
                await asyncio.sleep(0)
                slice_ends = time.monotonic() + MAX_SLICE_SECONDS

    def unshared_overrides(self) -> list[Override]:
        """List the overrides that still stand from before the last refill, and Redis lacked."""
        return [override for override in self._ledger.overrides if override in self._unshared]

    def apply(self, change: Change, now: float) -> None:
        """Apply a change to the ledger, or skip it if that fails."""
        try:
            if isinstance(change, Override):
                self._unshared.discard(change)
            self._ledger.apply(change, now)
        except Exception as error:
            self.warn_of_skipping("a change that does not fit", type(error).__name__)

    def warn_of_skipping(self, what: str, cause: str) -> None:
        """Log that something in Redis is skipped, but only the first time for each kind."""
        if what not in self._warned_of:
            self._warned_of.add(what)
            log.warning(f"skipping {what} in Redis", cause=cause)

    def _decode_all(
        self,
        raw_snapshot: bytes,
        raw_entries: Sequence[RawEntry],
    ) -> tuple[Snapshot, list[LogEntry]]:
        """Return a snapshot and those of the entries that can be read. This takes a while."""
        snapshot = decode(raw_snapshot)
        entries = [self._decode_entry(raw_entry) for raw_entry in raw_entries]
        if not isinstance(snapshot, Snapshot):
            raise Corrupt("not a snapshot")
        return snapshot, [entry for entry in entries if entry]

    def _decode_entry(self, raw_entry: RawEntry) -> LogEntry | None:
        """Return an entry of the log, or None if it cannot be read."""
        kind, value = raw_entry
        try:
            if kind == b"gone":  # the script writes these itself
                return _unnumbered(ReplicaLost(int(value)), self._clock())
            entry = decode(value)
            if isinstance(entry, LogEntry):
                return entry
        except NewerFormat as error:
            self.saw_newer = True
            self.warn_of_skipping("values from a later release", str(error))
        except Corrupt as error:
            self.warn_of_skipping("damaged values", str(error))
        except ValueError:
            self.warn_of_skipping("damaged values", "not a replica")
        return None

    def _apply_once(self, entry: LogEntry) -> None:
        """Apply an entry, unless its number shows that it has been heard before."""
        if entry.replica != NO_REPLICA:
            if entry.number <= self.heard.get(entry.replica, 0):
                return
            self.heard.pop(entry.replica, None)  # so that it moves to the end
            self.heard[entry.replica] = entry.number
            if len(self.heard) > MAX_REPLICAS:
                heard_longest_ago = next(iter(self.heard))
                del self.heard[heard_longest_ago]
        self.apply(entry.change, entry.at)


def _unnumbered(change: Change, at: float) -> LogEntry:
    return LogEntry(NO_REPLICA, 0, at, change)
