"""This module keeps virtual time: an event loop that jumps to its next timer instead of sleeping."""

import asyncio
from collections.abc import Coroutine
from selectors import SelectorKey, SelectSelector
from typing import Any, TypeVar

T = TypeVar("T")


class _Skipping(SelectSelector):
    now = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[SelectorKey, int]]:
        if timeout is None:
            raise RuntimeError("every simulated request waits for another")
        self.now += timeout
        return []


class _VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._skipping = _Skipping()
        super().__init__(self._skipping)
        self._clock_resolution = 1e-6  # a float that counts days cannot tell nanoseconds apart

    def time(self) -> float:
        return self._skipping.now


def in_virtual_time(work: Coroutine[Any, Any, T]) -> T:
    with asyncio.Runner(loop_factory=_VirtualLoop) as runner:
        return runner.run(work)


def now() -> float:
    return asyncio.get_running_loop().time()


class Processor:
    """An engine prefills, saves or restores one thing at a time, and all its decoding stands still meanwhile."""

    def __init__(self) -> None:
        self._busy_until = 0.0
        self._booked = 0.0

    @property
    def backlog(self) -> float:
        """Return the seconds until all the work that is booked has been done."""
        return max(self._busy_until - now(), 0.0)

    async def occupy(self, seconds: float) -> None:
        self._busy_until = now() + self.backlog + seconds
        self._booked += seconds
        await asyncio.sleep(self.backlog)

    async def share(self, seconds: float) -> None:
        """Decode for this long, in the time that other work leaves free."""
        until = self._free() + seconds
        while (left := until - self._free()) > 1e-4:  # noqa: ASYNC110 - each sleep is for exactly what is left
            await asyncio.sleep(self.backlog + left)

    def _free(self) -> float:
        return now() - self._booked + self.backlog
