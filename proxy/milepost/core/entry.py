"""One cached prompt, and how much of it a new prompt can resume from."""

import sys

from milepost.core.prompt import Prompt
from milepost.core.retention import Checkpoint
from milepost.core.value import value


@value()
class MemoryType:
    """How far back a model's state can be taken: to any token, within a sliding window, or not at all."""

    kind: str
    reach: int  # tokens
    whole: int = 0  # a state no longer than this goes back to any token: its window has not wrapped

    def allows(self, state: int, position: int) -> bool:
        return state - position <= self.reach or state <= self.whole

    def allows_checkpoint(self, checkpoint: int, position: int) -> bool:
        """Tell whether a checkpoint serves `position`. It holds just one window, so it gives back one token at most."""
        return checkpoint - position <= min(self.reach, 1) or checkpoint <= self.whole


ATTENTION = MemoryType("attention", sys.maxsize)
HYBRID = MemoryType("hybrid", 0)


def sliding_window(length: int) -> MemoryType:
    """Describe a window that, once it has wrapped, can take back only its last token."""
    return MemoryType("window", reach=1, whole=length)


@value(eq=False)
class Entry:
    """A prompt that an engine holds, with the output that followed it and its checkpoints."""

    prompt: Prompt
    used: float
    last_message_hash: int = 0  # names the session that it belongs to
    output: int = 0  # generated tokens that the engine holds after the prompt
    checkpoints: tuple[Checkpoint, ...] = ()
    checkpoints_made: int = 0  # the most that the engine can have made for it, predicted or not
    exact: bool = True  # false if its inner positions were stretched to fit the engine's count

    @property
    def length(self) -> int:
        return self.prompt.tokens + self.output

    def common(self, prompt: Prompt, output_reused: bool = False) -> int:
        """Count the tokens shared with a prompt. Output has no keys, so `output_reused` says whether it matches."""
        common = self.prompt.common(prompt)
        if output_reused and common == self.prompt.tokens and prompt.tokens > self.length:
            return self.length
        return common

    def resume(self, common: int, memory_type: MemoryType) -> int:
        """Give the deepest position, at or before `common`, that a surviving state can be brought to."""
        if memory_type.allows(self.length, common):
            return common
        for checkpoint in reversed(self.checkpoints):
            if memory_type.allows_checkpoint(checkpoint.position, common):
                return min(common, checkpoint.position)
        return 0

    def checkpoints_to(self, position: int) -> tuple[Checkpoint, ...]:
        return tuple(checkpoint for checkpoint in self.checkpoints if checkpoint.position <= position)
