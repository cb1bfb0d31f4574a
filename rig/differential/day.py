"""A day as plain values. Times are in seconds."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from rig.paced import Pace

Json = dict[str, Any]
Mode = Literal["run", "serve", "serve --steer store"]

KEY = "day-key"  # which every client sends, whether or not the engine wants it
MARK = re.compile(r"\(ask (\d+)\)")


def mark(number: int) -> str:
    """Return the words by which an ask's new messages are known in the prompt that the engine gets."""
    return f"(ask {number})"


def marked_ask(prompt: str) -> int | None:
    """Return the ask that a prompt belongs to. A conversation's numbers grow, so it is the highest one marked."""
    return max(map(int, MARK.findall(prompt)), default=None)


@dataclass(frozen=True, slots=True)
class Setup:
    """The engine of both arms, and how Milepost stands before it in one."""

    mode: Mode
    model: str
    template: str | None  # one of llama.cpp's, or the model's own
    parallel: int | None  # -np
    context: int  # of one slot
    pace: Pace
    engine_flags: tuple[str, ...] = ()

    @property
    def slots(self) -> int:
        return self.parallel or 4

    @property
    def shares_pool(self) -> bool:
        return self.parallel is None or "--kv-unified" in self.engine_flags

    @property
    def pool(self) -> int:
        """Return the tokens that all the slots hold together, which is the engine's -c."""
        if self.shares_pool:
            return self.context
        return self.context * self.slots


@dataclass(frozen=True, slots=True)
class Ask:
    """One request, and how its client behaves."""

    number: int
    path: str
    body: Json
    reply_tokens: int  # at most, in each of its choices
    choices: int = 1
    pause: float = 0  # before it is sent, since the conversation's last ask ended
    timeouts: tuple[float, ...] = ()  # after each of which the client hangs up and tries again
    cancelled_after: float | None = None  # the client hangs up for good, as on Esc


@dataclass(frozen=True, slots=True)
class Reload:
    """Milepost gets SIGHUP."""

    at: float
    edited: bool  # its backend's table, or under `run` another setting, has changed


@dataclass(frozen=True, slots=True)
class ClockJump:
    """Milepost's wall clock moves."""

    at: float
    seconds: int


@dataclass(frozen=True, slots=True)
class Restart:
    """The engine is stopped, and starts again."""

    at: float
    crash: bool


Incident = Reload | ClockJump | Restart


@dataclass(frozen=True, slots=True)
class Day:
    """All that happens in one run. The conversations start together, and each sends its asks one after another."""

    seed: int
    setup: Setup
    conversations: tuple[tuple[Ask, ...], ...]
    incidents: tuple[Incident, ...] = ()

    @property
    def asks(self) -> dict[int, Ask]:
        return {ask.number: ask for conversation in self.conversations for ask in conversation}
