"""One cached prompt, and how much of it a new prompt can resume from."""

import sys

from milepost.core.prompt import Prompt
from milepost.core.retention import Checkpoint
from milepost.core.value import value


@value()
class MemoryType:
    """How far back a model's state can be taken: to any token, within a window, or not at all."""

    kind: str
    reach: int  # the tokens by which a state of any length can be taken back
    whole: int = 0  # a state no longer than this goes back to any token: its window has not wrapped

    def allows(self, state: int, position: int) -> bool:
        """Tell whether a live state of `state` tokens can be taken back to `position`."""
        return state - position <= self.reach or state <= self.whole

    def allows_checkpoint(self, checkpoint: int, position: int) -> bool:
        """Tell whether a checkpoint can serve a prompt that matches up to `position`.

        A checkpoint holds just one window, so it goes back by one token at most.
        """
        return checkpoint - position <= min(self.reach, 1) or checkpoint <= self.whole

    def rewinds_fully(self, state: int) -> bool:
        """Tell whether a state of `state` tokens can be taken back to any token."""
        return self == ATTENTION or state <= self.whole


ATTENTION = MemoryType("attention", sys.maxsize)
HYBRID = MemoryType("hybrid", 0)  # it has recurrent layers, so it resumes only at saved states


def sliding_window(length: int) -> MemoryType:
    """Return the type of a window that, once it has wrapped, can take back only its last token."""
    return MemoryType("window", reach=1, whole=length)


@value(eq=False)
class Entry:
    """A prompt that an engine holds, with the output that followed it and its checkpoints."""

    prompt: Prompt
    used: float  # when it was last stored or resumed from
    last_message_hash: int = 0  # names the conversation that it belongs to
    output: int = 0  # generated tokens that the engine holds after the prompt
    checkpoints: tuple[Checkpoint, ...] = ()  # in ascending position
    checkpoints_made: int = 0  # the most that the engine can have made for it, predicted or not
    exact: bool = True  # false if its inner positions were stretched to fit the engine's count

    @property
    def length(self) -> int:
        """Return the tokens that the entry holds, prompt and output together."""
        return self.prompt.tokens + self.output

    @property
    def history_end(self) -> int:
        """Return where the entry's last message ends, or its length if it has no messages."""
        return self.prompt.last_message_end or self.length

    def is_continued_by(self, prompt: Prompt) -> bool:
        """Tell whether a prompt has all of this entry's messages, as its next turn does."""
        return self.prompt.common(prompt) >= self.history_end

    def common(self, prompt: Prompt, output_reused: bool = False) -> int:
        """Count the tokens that the entry shares with a prompt.

        Output has no keys to compare. With `output_reused`, it is taken to match a prompt that
        has all of the entry's prompt, and is long enough to have the output too.
        """
        common = self.prompt.common(prompt)
        if output_reused and common == self.prompt.tokens and prompt.tokens > self.length:
            return self.length
        return common

    def resume(self, common: int, memory_type: MemoryType) -> int:
        """Return the deepest position, up to `common`, that one of its states can be brought to."""
        if memory_type.allows(self.length, common):
            return common
        for checkpoint in reversed(self.checkpoints):
            if memory_type.allows_checkpoint(checkpoint.position, common):
                return min(common, checkpoint.position)
        return 0

    def checkpoints_to(self, position: int) -> tuple[Checkpoint, ...]:
        """Return the entry's checkpoints at or before a position."""
        return tuple(kept for kept in self.checkpoints if kept.position <= position)
