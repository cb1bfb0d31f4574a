"""Find the request that kills an engine, with as few crashes as will show it.

Each end of an engine's process adds to the blame of every request that was running there:

| The process ended | The request | Blame |
|---|---|---|
| because it was told to stop, or Milepost did not start it and cannot know why | | none |
| by SIGKILL | ran beside others | 2/3 |
| by SIGKILL | ran alone | 1 |
| by a fault of its own | ran beside others | 1 |
| by a fault of its own | ran alone, but had begun its answer or followed a restore | 2 |
| by a fault of its own | ran alone | 3 |

At 3 the request is a *culprit*, and is refused for a while. An answer clears its blame. After a
fault the *suspects* are sent again one at a time, so the next crash names the culprit.

A request is known by a hash of its exact bytes, since one changed field may be what saves the
engine. Times are on the `LoopClock`.
"""

import math
import signal
from dataclasses import dataclass
from enum import IntEnum
from fractions import Fraction
from typing import NamedTuple

from cachetools import TTLCache

MAX_BLAME = 3
KILL_BLAME = Fraction(1)
SHARED_KILL_BLAME = Fraction(2, 3)
MAX_SUSPECTS = 4096
MEMORY_SECONDS = 600.0  # for which a request's blame is kept
# The loss of a request and the news of an exit are one event if they are at most this far apart.
MAX_EXIT_LAG_SECONDS = 10.0
# A start script reports its child's death by a signal as this plus the signal's number.
SHELL_SIGNAL_BASE = 128
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


@dataclass(slots=True, eq=False)
class Process:
    """One run of an engine, from its first answer to its end."""

    answered_at: float = -math.inf
    started: int = 0  # requests so far
    dropped_calls: int = 0  # for a prompt's tokens, which it took and did not answer
    ended_at: float | None = None
    status: int | None = None  # negative for a signal; known only where Milepost started it

    def has_status(self, *signals: int) -> bool:
        """Tell whether the process is known to have been ended by one of these signals."""
        return any(self.status in (-number, SHELL_SIGNAL_BASE + number) for number in signals)

    @property
    def was_stopped(self) -> bool:
        """Tell whether the process is known to have ended cleanly, or because it was told to."""
        return self.status == 0 or self.has_status(*STOP_SIGNALS)

    @property
    def has_faulted(self) -> bool:
        """Tell whether the process is known to have crashed by itself.

        SIGKILL does not count, since it may be a person's, or the kernel's for want of memory.
        """
        if self.status is None or self.was_stopped:
            return False
        return not self.has_status(signal.SIGKILL)


class Part(IntEnum):
    """A request's part in a crash. The value is its blame if the crash was a fault."""

    AMONG_OTHERS = 1
    ALONE_AFTER_WORK = 2
    ALONE = MAX_BLAME


@dataclass(frozen=True, slots=True)
class Loss:
    """A request that a process did not see through."""

    when: float
    part: Part
    backend: str


def blame(process: Process, loss: Loss) -> Fraction | int:
    """Return a lost request's blame for the end of a process, by this module's table."""
    if process.ended_at is None or process.ended_at - loss.when > MAX_EXIT_LAG_SECONDS:
        return 0
    if process.status is None or process.was_stopped:
        return 0
    if process.has_faulted:
        return loss.part
    if loss.part is Part.AMONG_OTHERS:
        return SHARED_KILL_BLAME
    return KILL_BLAME


class Turn(NamedTuple):
    """A lost request's place in the line of those that are to be sent again."""

    request: int
    rank: float  # the highest goes first


class Crashes:
    """The requests that were running when an engine ended."""

    def __init__(self) -> None:
        self._losses: TTLCache[int, dict[Process, Loss]] = TTLCache(MAX_SUSPECTS, MEMORY_SECONDS)
        self.line: dict[object, Turn] = {}  # the lost requests that are still in progress

    def note_loss(self, request: int, process: Process, loss: Loss) -> None:
        """Note that a process has dropped a request. Earlier losses without blame are forgotten."""
        earlier = self._losses_of(request)
        blamed = {ended: lost for ended, lost in earlier.items() if blame(ended, lost)}
        self._losses[request] = blamed | {process: loss}

    def note_served(self, request: int) -> None:
        """Clear the blame of a request that has been answered."""
        self._losses.pop(request, None)

    def blame(self, request: int) -> Fraction | int:
        """Return a request's blame for all the crashes that it was in."""
        return sum(blame(process, loss) for process, loss in self._losses_of(request).items())

    def is_culprit(self, request: int) -> bool:
        """Tell whether a request has so much blame that it is refused."""
        return self.blame(request) >= MAX_BLAME

    def is_suspect(self, request: int) -> bool:
        """Tell whether a request should run alone, so that another crash would show its guilt.

        One fault is enough for that. A kill may be a person's, so kills count only when the next
        would make the request a culprit.
        """
        for process, loss in self._losses_of(request).items():
            if process.has_faulted and blame(process, loss):
                return True
        return self.blame(request) + KILL_BLAME >= MAX_BLAME

    def has_suspect_ahead(self, rank: float, backend: str) -> bool:
        """Tell whether the line has a suspect of a crash of this backend, with a higher rank."""
        for turn in self.line.values():
            if turn.rank <= rank:
                continue
            losses = self._losses_of(turn.request).values()
            was_lost_here = any(loss.backend == backend for loss in losses)
            if was_lost_here and self.is_suspect(turn.request):
                return True
        return False

    def culprits(self) -> list[str]:
        """Name, for each request that is being refused, the backend that it last killed."""
        backends = []
        for request, losses in self._losses.items():
            if self.is_culprit(request):
                *_, last_loss = losses.values()
                backends.append(last_loss.backend)
        return backends

    def _losses_of(self, request: int) -> dict[Process, Loss]:
        return self._losses.get(request, {})
