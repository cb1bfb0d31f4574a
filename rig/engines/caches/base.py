"""What an engine asks of its cache."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from milepost.sim.model import Tokens
from rig.engines.tokens import TURN_START


@dataclass(frozen=True, slots=True)
class Task:
    tokens: Tokens
    slot: int | None = None  # llama.cpp's id_slot
    reuse: bool = True  # llama.cpp's cache_prompt
    user_starts: tuple[int, ...] = ()  # where user messages begin, which llama.cpp knows only on its chat routes
    pin: int | None = None  # Strata's strata_prefix
    keep: bool = True  # false for Strata's strata_checkpoint, and where SwiftLM bypasses its cache
    salt: str = ""
    priority: int = 0  # SGLang's
    session: str | None = None  # SGLang's
    user_last: bool = False
    model: str = ""

    def turn_starts(self) -> list[int]:
        return [position for position, token in enumerate(self.tokens) if token == TURN_START]


class Start(NamedTuple):
    cached: int  # always short of the prompt: one token must be read to get the next
    slot: int = 0


class Cache(ABC):
    """`begin` takes the prompt as read. A cancelled request therefore leaves all of it, unlike a real engine's."""

    holds_last_token = False  # of the output, which most engines never feed back

    def can_begin(self, task: Task) -> bool:
        return True

    @abstractmethod
    def begin(self, task: Task) -> Start: ...

    @abstractmethod
    def end(self, task: Task, start: Start, output: Tokens) -> None:
        """`output` is what was generated and fed back."""

    @abstractmethod
    def wipe(self) -> None: ...
