"""The process's clock: Unix time that never jumps under a request.

Waits, deadlines and rates are differences between its readings, so a wall clock that is set, or a
laptop that wakes, must not move it. Its readings are also stored, shown and shared with replicas,
so they have to be near Unix time.
"""

import time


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
