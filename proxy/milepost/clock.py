"""The process's clock: Unix time that never jumps under a request.

Waits, deadlines and rates are differences between its readings, so a wall clock that is set, or a laptop that wakes,
must not move it. Its readings are also stored, shown and shared with replicas, so they have to be near Unix time.
"""

import time


class SteadyClock:
    """Call it for the time. It starts at the wall clock's, and then runs with the monotonic clock."""

    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()

    def __call__(self) -> float:
        return time.monotonic() + self._offset

    def catch_up(self) -> None:
        """Jump to a wall clock that is ahead, as after a sleep. Call it only while no request is being timed."""
        self._offset = max(self._offset, time.time() - time.monotonic())


now = SteadyClock()
