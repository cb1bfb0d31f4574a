"""The way from the proxy to the engine that `milepost run` has started."""

import time
from collections.abc import Callable
from pathlib import Path

SOCKET_NAME = "http"
NEW_SECONDS = 3.0


class EngineLink:
    """No connection is made to the engine while its link is closed, so nothing is served from it either.

    The supervisor opens the link once it has checked that the engine wants no key which Milepost does not demand.
    That holds for the one process that it checked: a start script may replace the engine without ending itself.
    """

    def __init__(self) -> None:
        self.folder: Path | None = None  # only this user can enter it; it has the engine's sockets
        self.socket: Path | None = None  # where the engine listens in place of its port
        self._still_runs: Callable[[], bool] | None = None
        self._made_at = time.monotonic()

    @property
    def is_new(self) -> bool:
        """Tell whether the engine was first started only a moment ago."""
        return time.monotonic() - self._made_at < NEW_SECONDS

    @property
    def is_open(self) -> bool:
        return self._still_runs is not None and self._still_runs()

    def open(self, still_runs: Callable[[], bool]) -> None:
        self._still_runs = still_runs

    def close(self) -> None:
        self._still_runs = None
