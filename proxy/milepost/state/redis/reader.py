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

MOST_REPLICAS = 1024  # whose last entry is remembered
SLICE_SECONDS = 0.005  # that a long refill holds the event loop for


class Reader:
    def __init__(self, ledger: Ledger, clock: Callable[[], float]) -> None:
        self._ledger = ledger
        self._clock = clock
        self._warned: set[str] = set()
        self._unshared: set[Override] = set()
        self.heard: dict[int, int] = {}
        self.saw_newer = False  # so the log must not be replaced by a snapshot that lacks it

    def hear(self, lines: Iterable[RawEntry]) -> None:
        for entry in map(self._open, lines):
            self._take(entry)

    async def refill(self, snapshot: bytes, lines: Sequence[RawEntry]) -> None:
        """Replace the ledger's contents. Raises Corrupt or NewerFormat, and leaves them, for a bad snapshot."""
        opened, entries = await asyncio.to_thread(lambda: (decode(snapshot), [*map(self._open, lines)]))
        if not isinstance(opened, Snapshot):
            raise Corrupt("not a snapshot")
        self._ledger.empty()
        self.heard, self._unshared = dict(opened.heard), set(self._ledger.overrides)
        due = time.monotonic() + SLICE_SECONDS
        for entry in (*(LogEntry(0, 0, opened.at, change) for change in opened.changes), *entries):
            self._take(entry)
            if time.monotonic() > due:
                await asyncio.sleep(0)
                due = time.monotonic() + SLICE_SECONDS

    def unshared_overrides(self) -> list[Override]:
        """List those that still stand from before the last refill, and that Redis did not have."""
        return [override for override in self._ledger.overrides if override in self._unshared]

    def apply(self, change: Change, now: float) -> None:
        try:
            if isinstance(change, Override):
                self._unshared.discard(change)
            self._ledger.apply(change, now)
        except Exception as error:
            self.skip("a change that does not fit", type(error).__name__)

    def skip(self, what: str, cause: str) -> None:
        if what not in self._warned:
            self._warned.add(what)
            log.warning(f"skipping {what} in Redis", cause=cause)

    def _open(self, line: RawEntry) -> LogEntry | None:
        kind, value = line
        try:
            entry = LogEntry(0, 0, self._clock(), ReplicaLost(int(value))) if kind == b"gone" else decode(value)
        except NewerFormat as error:
            self.saw_newer = True
            self.skip("values from a later release", str(error))
        except (Corrupt, ValueError) as error:
            self.skip("damaged values", str(error) if isinstance(error, Corrupt) else "not a replica")
        else:
            return entry if isinstance(entry, LogEntry) else None
        return None

    def _take(self, entry: LogEntry | None) -> None:
        if entry is None:
            return
        if entry.replica:
            if entry.number <= self.heard.get(entry.replica, 0):
                return
            self.heard.pop(entry.replica, None)
            self.heard[entry.replica] = entry.number
            if len(self.heard) > MOST_REPLICAS:
                del self.heard[next(iter(self.heard))]
        self.apply(entry.change, entry.at)
