"""A plan, and what came of it. Each step's `name` is what logs, metrics and the admin API call it."""

from dataclasses import dataclass, field
from typing import ClassVar

from milepost.core.slot_files import SlotFile, Tombstone


@dataclass(frozen=True, slots=True)
class Inspect:
    """Check that the engine still has its slots, after a pause in which it may have slept."""

    name: ClassVar[str] = "inspect"
    pause: float  # seconds


@dataclass(frozen=True, slots=True)
class Scrub:
    """Run a task of one token in a slot."""

    name: ClassVar[str] = "scrub"
    slot: int


@dataclass(frozen=True, slots=True)
class Erase:
    """Empty a slot, which frees its cells in a KV pool that the slots share."""

    name: ClassVar[str] = "erase"
    slot: int


@dataclass(frozen=True, slots=True)
class Discard:
    """Unlink a file. Given a slot, erase that and save it over the file instead, which blanks the file."""

    name: ClassVar[str] = "discard"
    tombstone: Tombstone
    slot: int | None = None


@dataclass(frozen=True, slots=True)
class Restore:
    """Load a file into a slot."""

    name: ClassVar[str] = "restore"
    slot: int
    file: SlotFile  # as the slot will hold it
    until: int | None = None  # where it is cut, if the request needs only its start


@dataclass(frozen=True, slots=True)
class Save:
    """Save a slot, and thin its file where the folder is mounted."""

    name: ClassVar[str] = "save"
    slot: int
    file: SlotFile
    over: Tombstone | None = None  # what the name held before
    replaces: tuple[str, ...] = ()  # files that are unlinked or dropped once this one is ready
    inherits: tuple[str, ...] = ()  # files whose checkpoints it may take over


@dataclass(frozen=True, slots=True)
class Probe:
    """Run trial prompts in a slot, and leave it empty."""

    name: ClassVar[str] = "probe"
    slot: int


Step = Inspect | Scrub | Erase | Discard | Restore | Save | Probe


@dataclass(frozen=True, slots=True)
class Plan:
    """The steps that come before a request, or that make up one of the store's own jobs."""

    steps: tuple[Step, ...] = ()
    drops: tuple[str, ...] = ()  # files that leave the catalogue at once
    reserved: int = 0  # the most bytes by which the folder grows on the way
    group: str | None = None
    primes: bool = False  # after the steps, the request is first sent cut after its tools
    cuts: tuple[int, ...] = ()  # the lengths of the prompt's starts that are prefilled first; never stored

    @property
    def restore(self) -> Restore | None:
        return next((step for step in self.steps if isinstance(step, Restore)), None)

    @property
    def saves(self) -> list[Save]:
        return [step for step in self.steps if isinstance(step, Save)]

    @property
    def step_names(self) -> tuple[str, ...]:
        return (*(step.name for step in self.steps), *["prime"] * (self.primes + len(self.cuts)))

    @property
    def touches_files(self) -> bool:
        return bool(self.drops) or any(isinstance(step, Discard | Restore | Save) for step in self.steps)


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


@dataclass(slots=True)
class Progress:
    """What a plan has done. It is filled in step by step, so that it is right whenever the plan is cut short."""

    begun: list[str] = field(default_factory=list)  # files that an engine was asked to write
    written: dict[str, Transfer] = field(default_factory=dict)
    discarded: list[str] = field(default_factory=list)
    thinned: dict[str, Thinned] = field(default_factory=dict)
    hashes: dict[str, str] = field(default_factory=dict)
    restored: bool | None = None  # None if it was not tried
    restore_seconds: float = 0.0
    emptied: bool = False  # the engine has restarted or slept, so the plan was made for slots that are gone
    intruded: bool = False  # someone else used a slot
    complete: bool = False

    @classmethod
    def unknown(cls, plan: Plan) -> "Progress":
        """Stand in for a plan that was never reported, and so may have spoilt every file that it was to write."""
        return cls(begun=[save.file.name for save in plan.saves])
