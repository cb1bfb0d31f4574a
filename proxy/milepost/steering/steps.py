"""A plan, and what came of it.

A step whose `slot` is None goes where the plan's earlier steps went, or, if it is the first, where the engine likes.
"""

from dataclasses import dataclass, field

from milepost.steering.saved import Junk, Saved


@dataclass(frozen=True, slots=True)
class Scrub:
    """Overwrite a slot. Its checkpoints outlive a restore and an erase, and would corrupt the next conversation."""

    slot: int


@dataclass(frozen=True, slots=True)
class Discard:
    """Unlink a file, or, given a scrubbed slot, blank it."""

    junk: Junk
    slot: int | None = None


@dataclass(frozen=True, slots=True)
class Restore:
    slot: int
    file: Saved


@dataclass(frozen=True, slots=True)
class Fork:
    """Read the prompt up to `position` with a wrong ending.

    A hybrid model aborts llama.cpp on a prompt that the slot already holds in full. After a fork it does not,
    and, unlike a scrub, a fork keeps what was read.
    """

    slot: int | None
    position: int


@dataclass(frozen=True, slots=True)
class Prime:
    slot: int | None
    position: int


@dataclass(frozen=True, slots=True)
class Save:
    slot: int | None
    file: Saved
    over: Junk | None = None  # what the name held before


Step = Scrub | Discard | Restore | Fork | Prime | Save


@dataclass(frozen=True, slots=True)
class Plan:
    steps: tuple[Step, ...] = ()
    drops: tuple[str, ...] = ()  # files that leave the catalogue
    reserved: int = 0  # the most bytes by which the folder grows on the way
    slot: int | None = None  # where the request itself must go
    vault: str | None = None

    @property
    def restore(self) -> Restore | None:
        return next((step for step in self.steps if isinstance(step, Restore)), None)

    @property
    def saves(self) -> list[Save]:
        return [step for step in self.steps if isinstance(step, Save)]

    @property
    def touches_files(self) -> bool:
        return bool(self.drops) or any(isinstance(step, Discard | Restore | Save) for step in self.steps)


@dataclass(frozen=True, slots=True)
class Written:
    tokens: int
    size: int
    seconds: float


@dataclass(slots=True)
class Progress:
    """Filled in step by step, so that it is right whenever a plan is cut short."""

    begun: list[str] = field(default_factory=list)  # files that an engine was asked to write
    written: dict[str, Written] = field(default_factory=dict)
    discarded: list[str] = field(default_factory=list)
    restored: bool | None = None  # None if it was not tried
    restore_seconds: float = 0.0
    slot: int | None = None
    cached: int | None = None  # what the first read resumed from
    primed: int = 0  # the position reached
    read_tokens: int = 0
    read_seconds: float = 0.0
    intruded: bool = False  # someone else used a slot
    complete: bool = False
