"""What a plan's steps need of an engine and of its folder. The simulator implements both too."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

# Given the positions of a file's checkpoints, ascending, it gives those that stay.
Keep = Callable[[Sequence[int]], Collection[int]]


class StepFailed(Exception):
    """The engine refused a step, or could not be reached. The message never quotes a prompt."""


class Unreachable(StepFailed):
    """The engine gave no answer, so the failure says nothing about the slot or the file."""


@dataclass(frozen=True, slots=True)
class Transfer:
    """A save or a restore, as the engine reported it."""

    tokens: int
    size: int
    seconds: float


@dataclass(frozen=True, slots=True)
class Thinned:
    """A file's checkpoints before and after thinning."""

    before: tuple[int, ...]
    after: tuple[int, ...]
    size: int  # of the file that is left
    written: int  # bytes that were moved
    seconds: float


class SlotDriver(Protocol):
    """One engine's slots. Every method may raise StepFailed."""

    async def instance(self) -> str:
        """Name the engine's process at this moment, or give an empty string if it does not show that."""

    async def adapters(self) -> tuple[float, ...]:
        """Give the scale in force of each LoRA adapter that is loaded."""

    async def inspect(self) -> Sequence[int | None]:
        """Give each slot's length, with None where it is busy or not shown. Empty if the engine shows nothing."""

    async def save(self, slot: int, name: str) -> Transfer: ...

    async def restore(self, slot: int, name: str) -> Transfer: ...

    async def erase(self, slot: int) -> None:
        """Empty a slot. Needs `Capabilities.erases`."""

    async def scrub(self, slot: int, adapters: object = None) -> None:
        """Run a task of one token in a slot, with a request's `lora` field. Only llama.cpp is asked to."""


class SlotFolder(Protocol):
    """The engines' folder, where Milepost can reach it. Every method may raise StepFailed."""

    async def size(self, name: str) -> int | None:
        """Give a file's size, or None if it is missing."""

    async def hash(self, name: str, instance: str) -> str:
        """Hash a file for the engine process `instance`. Empty if Milepost may not read it."""

    async def make_private(self, name: str, like: str) -> None:
        """See that only its owner can read a file that is about to be saved. The same engine wrote `like`."""

    async def unlink(self, name: str) -> None: ...

    async def thin(self, name: str, keep: Keep) -> Thinned | None:
        """Drop checkpoints from a file. None if it is left whole, because it is read-only or of another layout."""
