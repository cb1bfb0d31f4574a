"""One name in the store, and when its contents are due on disk."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import inf

from milepost.store.io.contents import Contents

# States are large and soon outdated, so they wait, but for less than the minute that a crash may
# lose.
FLUSH_DELAY = 10.0
MIN_FLUSH_INTERVAL = 40.0
# For all checkpoints but the last. In a busy conversation, most are thinned out before then.
MIN_CHECKPOINT_AGE = 50.0


@dataclass(slots=True, eq=False)
class SavedFile:
    """A name in the tiers: what it holds, and how far that has come on its way to disk."""

    name: str
    contents: Contents
    saved_at: float = -inf
    last_use: int = 0  # a count, not a time
    unflushed_since: float | None = None  # of the conversation's oldest save that is not on disk
    flushed_at: float = -inf  # the conversation's
    lacks_only_checkpoints: bool = False  # its manifest is on disk, without the young checkpoints
    retry_at: float = -inf  # after a write has failed
    flushing: Contents | None = None  # its own, or an earlier save's whose flush had begun
    building: asyncio.Task[None] | None = None  # of its whole file
    inherited: set[str] = field(default_factory=set)  # the names that it followed
    restores: int = 0  # that are reading its file in RAM

    @property
    def flushed(self) -> bool:
        """Tell whether all of it is on disk."""
        return self.unflushed_since is None

    @property
    def in_ram(self) -> bool:
        """Tell whether it has a whole file in RAM."""
        return self.contents.file is not None and not self.contents.file.overflow

    @property
    def overflows(self) -> bool:
        """Tell whether it has a temporary whole file on disk."""
        return self.contents.file is not None and self.contents.file.overflow

    @property
    def is_awaited(self) -> bool:
        """Tell whether its whole file is held for the next restore."""
        return self.contents.file is not None and self.contents.file.awaited

    def checkpoints_due(self, now: float) -> float:
        """Return the time by which a checkpoint must have been saved, to be worth writing now."""
        if self.overflows or now >= self.saved_at + MIN_CHECKPOINT_AGE:
            return inf
        return now - MIN_CHECKPOINT_AGE

    @property
    def due_at(self) -> float:
        """Return when to flush it: `inf` for never, and `-inf` if a flush is under way."""
        if self.unflushed_since is None:
            return inf
        if self.flushing:
            return -inf
        if self.overflows:  # the sooner it goes, the less of it reaches the disk
            return self.retry_at
        if self.lacks_only_checkpoints:
            return max(self.saved_at + MIN_CHECKPOINT_AGE, self.retry_at)
        return max(
            self.unflushed_since + FLUSH_DELAY, self.flushed_at + MIN_FLUSH_INTERVAL, self.retry_at
        )

    @contextmanager
    def restoring(self) -> Iterator[None]:
        """Count a restore for the length of the block, so that the file stays in RAM."""
        self.restores += 1
        try:
            yield
        finally:
            self.restores -= 1

    def follow(self, earlier: "SavedFile") -> None:
        """Take over an earlier save's timing, and its flush.

        Frequent saves would otherwise never let one finish.
        """
        self.inherited.add(earlier.name)
        self.flushed_at = max(self.flushed_at, earlier.flushed_at)
        self.retry_at = max(self.retry_at, earlier.retry_at)
        self.flushing = earlier.flushing or self.flushing
        if self.unflushed_since is not None and earlier.unflushed_since is not None:
            self.unflushed_since = min(self.unflushed_since, earlier.unflushed_since)


def contents_in_use(files: Iterable[SavedFile]) -> Iterator[Contents]:
    """Yield what the files hold, and the earlier saves that they are still flushing."""
    for file in files:
        yield file.contents
        if file.flushing:
            yield file.flushing
