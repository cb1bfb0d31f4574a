"""Virtual time: an event loop that jumps to its next timer instead of sleeping."""

import asyncio
from collections.abc import Coroutine
from selectors import SelectorKey, SelectSelector
from typing import Any, TypeVar

T = TypeVar("T")

NEGLIGIBLE_SECONDS = 1e-4  # of decoding that is left to do


class _SkippingSelector(SelectSelector):
    """A selector that advances its own clock when it is asked to wait."""

    now = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[SelectorKey, int]]:
        if timeout is None:
            raise RuntimeError("every simulated request waits for another")
        self.now += timeout
        return []


class _VirtualLoop(asyncio.SelectorEventLoop):
    """An event loop that tells the time by a `_SkippingSelector`."""

    def __init__(self) -> None:
        self._skipping = _SkippingSelector()
        super().__init__(self._skipping)
        self._clock_resolution = 1e-6  # a float that counts days cannot tell nanoseconds apart

    def time(self) -> float:
        return self._skipping.now


def in_virtual_time(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on a new loop whose time starts at 0, and return its result."""
    with asyncio.Runner(loop_factory=_VirtualLoop) as runner:
        return runner.run(work)


def now() -> float:
    """Return the running loop's time, in seconds."""
    return asyncio.get_running_loop().time()


class Processor:
    """An engine's GPU, which prefills, saves or restores one thing at a time.

    All decoding stands still meanwhile.
    """

    def __init__(self) -> None:
        self._busy_until = 0.0
        self._booked_seconds = 0.0  # of all work so far but decoding

    @property
    def backlog(self) -> float:
        """Return the seconds until all the work that is booked has been done."""
        return max(self._busy_until - now(), 0.0)

    async def occupy(self, seconds: float) -> None:
        """Book the processor for this long, after what is booked already, and wait for the end."""
        self._busy_until = now() + self.backlog + seconds
        self._booked_seconds += seconds
        await asyncio.sleep(self.backlog)

    async def share(self, seconds: float) -> None:
        """Decode for this long, in the time that other work leaves free."""
        until = self._free_seconds() + seconds
        while True:
            left = until - self._free_seconds()
            if left <= NEGLIGIBLE_SECONDS:
                return
            await asyncio.sleep(self.backlog + left)

    def _free_seconds(self) -> float:
        """Return how much of the time so far has been free for decoding."""
        return now() - self._booked_seconds + self.backlog
