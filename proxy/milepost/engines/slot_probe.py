"""What the store needs from an engine whose slot files must be tried out, and whose weights must be told apart."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from milepost.core.slot_files import Capabilities, CompatGroup, Weights
from milepost.engines.weights import ModelFiles


@dataclass(frozen=True, slots=True)
class Survey:
    """What can be found out about one process without making it compute anything."""

    capabilities: Capabilities  # with no group yet
    shape: str = ""
    files: ModelFiles | None = None  # None if they cannot be seen
    slot_folder: Path | None = None  # its own, if that is on this machine
    build: str = ""

    @property
    def fingerprints(self) -> tuple[str, ...]:
        """Return those that take no time, the `setup` first."""
        if self.files is None:
            return ()
        return self.files.fingerprints((self.build, str(self.slot_folder)))


@dataclass(frozen=True, slots=True)
class Turn:
    """The use of one slot, whose contents may be overwritten."""

    slot: int
    urgent: bool = True  # someone waits for the outcome, so a step may take as long as it needs
    is_wanted: Callable[[], bool] = lambda: False  # the engine is wanted for something else


class GaveWay(Exception):
    """A trial stopped between two steps, because the engine is wanted. It goes on in a later turn."""


class TooSlow(Exception):
    """A trial's next step would keep a request waiting, if one came."""


class SlotProbe(Protocol):
    """The trials of one process, which remember how far they have come.

    Every method may raise StepFailed, and those with a turn GaveWay or TooSlow. They leave the slot in any state.
    """

    async def survey(self, adapters: tuple[float, ...] | None = None) -> Survey:
        """Look at the engine. Given the scales of its `adapters`, it makes no call that would wake it."""

    async def measure(self, turn: Turn, group: CompatGroup) -> CompatGroup:
        """Find how large files are and where they resume, and write the group's marker."""

    async def restores_marker(self, turn: Turn, group: CompatGroup) -> bool:
        """Tell whether the engine can reach and read a group's files."""

    async def sample_answers(self, turn: Turn, like: Weights) -> Weights:
        """Answer the prompts by which earlier releases told weights apart, as far as `like` has answers to them."""

    async def read_vocabulary(self, turn: Turn) -> str | None:
        """Go one step further through the vocabulary, and after the last return the `answers` fingerprint."""

    def repeat_last_trial(self) -> None:
        """Have `measure` start again, and `read_vocabulary` repeat its last step, in which other weights show."""

    def tokens_to_measure(self) -> int: ...

    def tokens_to_sample(self, like: Weights) -> int: ...

    def tokens_of_vocabulary_left(self) -> int: ...
