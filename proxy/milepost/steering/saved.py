"""A saved checkpoint, and a file that waits to be overwritten."""

from dataclasses import dataclass, field

from milepost.cache.entry import Entry
from milepost.cache.prompt import Prompt
from milepost.cache.retention import Checkpoint

BLANK_BYTES = 1024  # the most that a blanked file keeps


@dataclass(frozen=True, slots=True, eq=False)
class Saved:
    name: str  # empty until a plan has found it room
    vault: str
    entry: Entry  # its `tip` is the conversation that ends here, or 0
    size: int  # bytes; an upper bound until the engine has confirmed the file
    tokens: int  # that the engine reports for the file
    trimmable: bool = False  # it serves any prefix; otherwise only prompts that extend it
    tail: bool = False
    pinned_until: float = 0.0
    stem: bytes = field(init=False)  # the keys that a later turn starts with

    def __post_init__(self) -> None:
        prompt = self.entry.prompt
        object.__setattr__(self, "stem", prompt.cut(prompt.settled).keys if self.trimmable else prompt.keys)

    @property
    def position(self) -> int:
        return self.entry.prompt.tokens

    def reuse(self, prompt: Prompt, replies_return: bool = False) -> int:
        if self.trimmable:
            return min(self.entry.common(prompt, replies_return), prompt.tokens - 1)
        # A prompt that merely equals the state would abort the engine.
        return self.position if prompt.tokens > self.position and prompt.keys.startswith(self.stem) else 0

    def checkpoint(self, now: float) -> Checkpoint:
        return Checkpoint(self.position, self.entry.used, self.pinned_until > now, self.tail)


@dataclass(frozen=True, slots=True)
class Junk:
    """Engines cannot delete, so a dropped file counts against the budget until it is unlinked or overwritten."""

    name: str
    vault: str
    size: int

    @property
    def blank(self) -> bool:
        return self.size <= BLANK_BYTES
