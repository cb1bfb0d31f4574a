"""The way from the proxy to the engine that `milepost run` has started."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from milepost.core.errors import Advice

SOCKET_NAME = "http"
NEW_SECONDS = 3.0


@dataclass(frozen=True, slots=True)
class PublicFace:
    """What the user's command lets clients do, which the engine cannot tell behind Milepost."""

    api_prefix: str = ""  # the path under which they call it
    has_slot_folder: bool = False  # they may save slots, since the folder is the user's own
    opens_tools: bool = False  # they may run its tools from other machines without a key


class EngineLink:
    """A gate before the engine. While it is closed, the proxy makes no connection to the engine.

    The supervisor opens the link once it has checked that the engine wants no key which Milepost
    does not demand. That holds only for the one process that it checked, since a start script may
    replace the engine without ending itself.
    """

    def __init__(self) -> None:
        self.folder: Path | None = None  # only this user can enter it; it has the engine's sockets
        self.socket: Path | None = None  # where the engine listens in place of its port
        self.slot_folder: Path | None = None  # where its slot files belong
        self.why_no_saves: Advice | None = None  # what keeps its latest start from saving
        self.public = PublicFace()
        self._still_runs: Callable[[], bool] | None = None
        self._made_at = time.monotonic()

    @property
    def is_new(self) -> bool:
        """Tell whether the engine was first started only a moment ago."""
        return time.monotonic() - self._made_at < NEW_SECONDS

    @property
    def is_open(self) -> bool:
        """Tell whether the engine has passed its check, and the checked process still runs."""
        return self._still_runs is not None and self._still_runs()

    def open(self, still_runs: Callable[[], bool]) -> None:
        """Let the proxy reach the engine for as long as `still_runs` returns True."""
        self._still_runs = still_runs

    def close(self) -> None:
        """Keep the proxy from reaching the engine."""
        self._still_runs = None
