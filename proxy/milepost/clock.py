"""The process's clock: Unix time that never jumps under a request.

Waits, deadlines and rates are differences between its readings, so a wall clock that is set, or a
laptop that wakes, must not move it. Its readings are also stored, shown and shared with replicas,
so they have to be near Unix time.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

POLL_SECONDS = 0.05


class SteadyClock:
    """A clock that starts at the wall clock's time, and then runs with the monotonic clock."""

    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()

    def __call__(self) -> float:
        """Return the time, in seconds since the Unix epoch."""
        return time.monotonic() + self._offset

    def catch_up(self) -> None:
        """Jump to a wall clock that is ahead, as after a sleep.

        Call this only while no request is being timed.
        """
        self._offset = max(self._offset, time.time() - time.monotonic())


now = SteadyClock()


async def wait_until(condition: Callable[[], bool], seconds: float | None = None) -> None:
    """Return once a condition that has no signal holds, or after `seconds` if those are given."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not condition():  # noqa: ASYNC110
                await asyncio.sleep(POLL_SECONDS)
