"""A clock that stands still while the event loop is behind.

Timeouts run on it, so that Milepost's own lag is never blamed on a backend.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

TICK = 0.025  # seconds


class LoopClock:
    """A clock of the seconds in which the event loop was free to hear an answer.

    It gains at most one tick in each turn of the loop, and every turn reads the sockets. So a
    timeout on it runs out only after many chances to hear from the backend, however long each
    turn takes.
    """

    def __init__(self) -> None:
        self.now = 0.0
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(TICK, self._tick)

    def stop(self) -> None:
        """Stop the clock for good, so that it leaves no timer on the loop."""
        self._timer.cancel()

    @asynccontextmanager
    async def timeout(self, seconds: float) -> AsyncIterator[None]:
        """Raise TimeoutError from the block once this clock has gained `seconds`."""
        deadline = self.now + seconds
        timer: asyncio.TimerHandle

        def expire() -> None:
            nonlocal timer
            if self.now < deadline:  # the loop was behind, so wait for the rest
                timer = self._loop.call_later(max(deadline - self.now, TICK), expire)
            else:
                limit.reschedule(0)  # a time in the past, so it expires at once

        async with asyncio.timeout(None) as limit:
            timer = self._loop.call_later(seconds, expire)
            try:
                yield
            finally:
                timer.cancel()

    def _tick(self) -> None:
        self.now += TICK
        self._timer = self._loop.call_later(TICK, self._tick)
