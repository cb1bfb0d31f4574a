"""Apply what Redis holds to the ledger, skipping whatever cannot be read."""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence

import structlog

from milepost.state.changes import Change, Gone
from milepost.state.codec import Corrupt, NewerFormat, decode
from milepost.state.ledger import Ledger
from milepost.state.orders import Order
from milepost.state.redis_log import Line
from milepost.state.wire import Letter, Snapshot

log = structlog.get_logger()

MOST_REPLICAS = 1024  # whose last letter is remembered
SLICE_SECONDS = 0.005  # that a long refill holds the event loop for


class Reader:
    def __init__(self, ledger: Ledger, clock: Callable[[], float]) -> None:
        self._ledger = ledger
        self._clock = clock
        self._warned: set[str] = set()
        self._unshared: set[Order] = set()
        self.heard: dict[int, int] = {}
        self.saw_newer = False  # so the log must not be replaced by a snapshot that lacks it

    def hear(self, lines: Iterable[Line]) -> None:
        for letter in map(self._open, lines):
            self._take(letter)

    async def refill(self, snapshot: bytes, lines: Sequence[Line]) -> None:
        """Raises Corrupt or NewerFormat, with the ledger untouched, if the snapshot cannot be read."""
        opened, letters = await asyncio.to_thread(lambda: (decode(snapshot), [*map(self._open, lines)]))
        if not isinstance(opened, Snapshot):
            raise Corrupt("not a snapshot")
        self._ledger.empty()
        self.heard, self._unshared = dict(opened.heard), set(self._ledger.orders)
        due = time.monotonic() + SLICE_SECONDS
        for letter in (*(Letter(0, 0, opened.at, change) for change in opened.changes), *letters):
            self._take(letter)
            if time.monotonic() > due:
                await asyncio.sleep(0)
                due = time.monotonic() + SLICE_SECONDS

    def unshared_orders(self) -> list[Order]:
        """Those that still stand from before the last refill, and that Redis did not have."""
        return [order for order in self._ledger.orders if order in self._unshared]

    def apply(self, change: Change, now: float) -> None:
        try:
            if isinstance(change, Order):
                self._unshared.discard(change)
            self._ledger.apply(change, now)
        except Exception as error:
            self.skip("a change that does not fit", type(error).__name__)

    def skip(self, what: str, cause: str) -> None:
        if what not in self._warned:
            self._warned.add(what)
            log.warning(f"skipping {what} in Redis", cause=cause)

    def _open(self, line: Line) -> Letter | None:
        kind, value = line
        try:
            letter = Letter(0, 0, self._clock(), Gone(int(value))) if kind == b"gone" else decode(value)
        except NewerFormat as error:
            self.saw_newer = True
            self.skip("values from a later release", str(error))
        except (Corrupt, ValueError) as error:
            self.skip("damaged values", str(error) if isinstance(error, Corrupt) else "not a replica")
        else:
            return letter if isinstance(letter, Letter) else None
        return None

    def _take(self, letter: Letter | None) -> None:
        if letter is None:
            return
        if letter.replica:
            if letter.number <= self.heard.get(letter.replica, 0):
                return
            self.heard.pop(letter.replica, None)
            self.heard[letter.replica] = letter.number
            if len(self.heard) > MOST_REPLICAS:
                del self.heard[next(iter(self.heard))]
        self.apply(letter.change, letter.at)
