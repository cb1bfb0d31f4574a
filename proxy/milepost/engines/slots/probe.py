"""What the store needs from an engine to try out its slot files, and to identify its weights.

A *trial* makes the engine compute something, in short steps, on a slot that it is lent in *turns*.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from milepost.core.slot_files import Capabilities, CompatGroup, Weights
from milepost.engines.slots.weights import ModelFiles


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
        """Return the fingerprints that take no time to make, the `setup` first; see `weights`."""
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
    """A trial stopped between two steps, as the engine is wanted. It goes on in a later turn."""


class TooSlow(Exception):
    """A trial's next step would keep a request waiting, if one came."""


class SlotProbe(Protocol):
    """The trials of one process, which remember how far they have come.

    Every method may raise StepFailed. Those with a turn may also raise GaveWay or TooSlow, and
    leave the slot in any state.
    """

    async def survey(self, adapters: tuple[float, ...] | None = None) -> Survey:
        """Look at the engine. Given the scales of its `adapters`, no call is made to wake it."""

    async def measure(self, turn: Turn, group: CompatGroup) -> CompatGroup:
        """Find how large files are and where they resume, and write the group's marker."""

    async def restores_marker(self, turn: Turn, group: CompatGroup) -> bool:
        """Tell whether the engine can reach and read a group's files."""

    async def sample_answers(self, turn: Turn, like: Weights) -> Weights:
        """Answer the prompts by which earlier releases told weights apart, as far as `like` has."""

    async def read_vocabulary(self, turn: Turn) -> str | None:
        """Take a step through the vocabulary. After the last, return the `answers` fingerprint."""

    def repeat_last_trial(self) -> None:
        """Have `measure` start again, and `read_vocabulary` repeat its last step.

        If the weights have changed meanwhile, that shows in the repeated step.
        """

    def tokens_to_measure(self) -> int:
        """Return how many tokens `measure` prefills."""

    def tokens_to_sample(self, like: Weights) -> int:
        """Return the most tokens that `sample_answers` prefills."""

    def tokens_of_vocabulary_left(self) -> int:
        """Return how many tokens `read_vocabulary` has yet to prefill."""
