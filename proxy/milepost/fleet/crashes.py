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

At 3 the request is refused for a while. An answer clears its blame. After a fault the suspects are sent again one at a
time, so the next crash names the culprit. A request is known by its exact bytes, since one changed field may be what
saves the engine. Times are on the `LoopClock`.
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
MEMORY_SECONDS = 600.0
EXIT_LAG_SECONDS = 10.0  # between the loss of a request and the news of the exit, for the two to be one event
SHELL_SIGNAL_BASE = 128  # a start script reports its child's death by a signal as this plus the signal's number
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
        return any(self.status in (-number, SHELL_SIGNAL_BASE + number) for number in signals)

    @property
    def was_stopped(self) -> bool:
        return self.status == 0 or self.has_status(*STOP_SIGNALS)

    @property
    def has_faulted(self) -> bool:
        """Tell whether it is known to have ended by itself. SIGKILL may be a person's, or the kernel's for memory."""
        return self.status is not None and not self.was_stopped and not self.has_status(signal.SIGKILL)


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
    if process.ended_at is None or process.ended_at - loss.when > EXIT_LAG_SECONDS:
        return 0
    if process.status is None or process.was_stopped:
        return 0
    if process.has_faulted:
        return loss.part
    return SHARED_KILL_BLAME if loss.part is Part.AMONG_OTHERS else KILL_BLAME


class Turn(NamedTuple):
    """A lost request's place in the line."""

    request: int
    rank: float  # the highest goes first


class Crashes:
    """The requests that were running when an engine ended."""

    def __init__(self) -> None:
        self._losses: TTLCache[int, dict[Process, Loss]] = TTLCache(MAX_SUSPECTS, MEMORY_SECONDS)
        self.line: dict[object, Turn] = {}  # the lost requests that are still in progress

    def note_loss(self, request: int, process: Process, loss: Loss) -> None:
        earlier = self._losses.get(request, {})
        self._losses[request] = {ended: lost for ended, lost in earlier.items() if blame(ended, lost)} | {process: loss}

    def note_served(self, request: int) -> None:
        self._losses.pop(request, None)

    def blame(self, request: int) -> Fraction | int:
        return sum(blame(process, loss) for process, loss in self._losses.get(request, {}).items())

    def is_culprit(self, request: int) -> bool:
        return self.blame(request) >= MAX_BLAME

    def is_suspect(self, request: int) -> bool:
        """Tell whether a request should run alone. A kill may be a person's, so only the deciding one is kept apart."""
        losses = self._losses.get(request, {})
        if any(process.has_faulted and blame(process, loss) for process, loss in losses.items()):
            return True
        return self.blame(request) + KILL_BLAME >= MAX_BLAME

    def has_suspect_ahead(self, rank: float, backend: str) -> bool:
        """Tell whether the line has a suspect of a crash of this backend, with a higher rank."""
        for turn in self.line.values():
            lost_here = any(loss.backend == backend for loss in self._losses.get(turn.request, {}).values())
            if turn.rank > rank and lost_here and self.is_suspect(turn.request):
                return True
        return False

    def culprits(self) -> list[str]:
        """Name, for each request that is being refused, the backend that it last killed."""
        refused = [losses for request, losses in self._losses.items() if self.is_culprit(request)]
        return [[*losses.values()][-1].backend for losses in refused]
