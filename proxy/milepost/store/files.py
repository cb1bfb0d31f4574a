"""A slot file, and what remains of one that has been dropped."""

from dataclasses import dataclass, field

from milepost.cache.entry import ATTENTION, HYBRID, Entry
from milepost.core.prompt import Prompt

BLANK_BYTES = 1024  # the most that a blanked file keeps


@dataclass(frozen=True, slots=True, eq=False)
class SlotFile:
    name: str  # empty until a plan has found it room
    group: str
    entry: Entry  # the conversation, with the checkpoints that the file holds
    size: int  # bytes; an upper bound until the engine has confirmed the file
    tokens: int  # that the engine reports for the file
    trimmable: bool = False  # it serves any prefix; otherwise it resumes at its end or at a checkpoint
    pinned_until: float = 0.0
    hash: str = ""  # of its bytes, where Milepost could read them
    stem: bytes = field(init=False)  # the keys that the conversation's next turn starts with

    def __post_init__(self) -> None:
        prompt = self.entry.prompt
        object.__setattr__(self, "stem", prompt.cut(prompt.last_message_end or prompt.tokens).keys)

    @property
    def position(self) -> int:
        return self.entry.prompt.tokens

    @property
    def checkpoints(self) -> list[int]:
        return [checkpoint.position for checkpoint in self.entry.checkpoints]

    def reuse(self, prompt: Prompt, replies_return: bool = False) -> int:
        """Give how many of a prompt's tokens a restore would spare. The engine always prefills the last."""
        common = self.entry.common(prompt, replies_return)
        if self.entry.prompt.keys.startswith(prompt.keys):
            common = min(common, prompt.tokens - 1)
        return min(self.entry.resume(common, ATTENTION if self.trimmable else HYBRID), prompt.tokens - 1)

    def covers(self, entry: Entry) -> int:
        """Give how much of what a slot holds this file has too."""
        if self.entry.prompt.keys == entry.prompt.keys:
            return min(self.entry.length, entry.length)
        return self.reuse(entry.prompt, replies_return=True)


@dataclass(frozen=True, slots=True)
class Tombstone:
    """A dropped file. Engines cannot delete, so it counts against the budget until it is unlinked or overwritten."""

    name: str
    group: str
    size: int

    @property
    def blank(self) -> bool:
        return self.size <= BLANK_BYTES
