"""A plan of steps on an engine's slots, and what came of it.

Each step's `name` is what logs, metrics and the admin API call it.
"""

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
    """Run a task of one token in a slot, which overwrites what the slot holds."""

    name: ClassVar[str] = "scrub"
    slot: int


@dataclass(frozen=True, slots=True)
class Erase:
    """Empty a slot, which frees its cells in a KV pool that the slots share."""

    name: ClassVar[str] = "erase"
    slot: int


@dataclass(frozen=True, slots=True)
class Discard:
    """Unlink a dropped file.

    Given a slot, erase that slot and save it over the file instead, which blanks the file.
    """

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
    over: Tombstone | None = None  # the dropped file whose name it takes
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
    group: str | None = None  # the compat group whose files it uses
    # After the steps, starts of the prompt may be prefilled, so that the engine takes checkpoints.
    primes: bool = False  # the request is first sent cut after its tools
    cuts: tuple[int, ...] = ()  # the lengths of other starts to prefill first; never stored

    @property
    def restore(self) -> Restore | None:
        """Return the step that restores a file, if there is one."""
        return next((step for step in self.steps if isinstance(step, Restore)), None)

    @property
    def saves(self) -> list[Save]:
        """List the steps that save a slot."""
        return [step for step in self.steps if isinstance(step, Save)]

    @property
    def step_names(self) -> tuple[str, ...]:
        """Return the steps' names, and a "prime" for each start that is prefilled first."""
        names = [step.name for step in self.steps]
        if self.primes:
            names.append("prime")
        names += ["prime"] * len(self.cuts)
        return tuple(names)

    @property
    def touches_files(self) -> bool:
        """Tell whether the plan reads, writes or drops any file."""
        if self.drops:
            return True
        return any(isinstance(step, Discard | Restore | Save) for step in self.steps)


@dataclass(frozen=True, slots=True)
class Transfer:
    """A save or a restore, as the engine reported it."""

    tokens: int
    size: int  # bytes
    seconds: float


@dataclass(frozen=True, slots=True)
class Thinned:
    """What thinning did to a file."""

    before: tuple[int, ...]  # the positions of its checkpoints
    after: tuple[int, ...]  # of those that stayed
    size: int  # bytes of the file that is left
    written: int  # bytes that were moved
    seconds: float


@dataclass(slots=True)
class Progress:
    """What a plan has done, with files under their names.

    It is filled in step by step, so that it is right whenever the plan is cut short.
    """

    begun: list[str] = field(default_factory=list)  # files that an engine was asked to write
    written: dict[str, Transfer] = field(default_factory=dict)
    discarded: list[str] = field(default_factory=list)
    thinned: dict[str, Thinned] = field(default_factory=dict)
    hashes: dict[str, str] = field(default_factory=dict)
    restored: bool | None = None  # whether its restore worked; None if none was tried
    restore_seconds: float = 0.0
    emptied: bool = False  # the engine has restarted or slept, so the plan's slots are gone
    foreign_client_seen: bool = False  # a client other than Milepost used a slot
    complete: bool = False  # the plan ran to its end, on the slots that it was made for

    @classmethod
    def unknown(cls, plan: Plan) -> "Progress":
        """Return the progress to assume for a plan that was never reported.

        Such a plan may have damaged every file that it was to write.
        """
        return cls(begun=[save.file.name for save in plan.saves])
