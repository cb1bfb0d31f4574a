"""One cached history, and how much of it a new prompt can resume from."""

import sys

from milepost.core.prompt import Prompt
from milepost.core.retention import Checkpoint
from milepost.core.value import value


@value()
class Rewind:
    """How far back a kept state can be taken."""

    kind: str
    reach: int  # tokens
    whole: int = 0  # a state no longer than this goes back to any token: its window has not wrapped

    def allows(self, state: int, position: int) -> bool:
        return state - position <= self.reach or state <= self.whole

    def allows_checkpoint(self, checkpoint: int, position: int) -> bool:
        """A checkpoint holds just one window, without a live state's margin, so it gives back one token at most."""
        return checkpoint - position <= min(self.reach, 1) or checkpoint <= self.whole


ATTENTION = Rewind("attention", sys.maxsize)
HYBRID = Rewind("hybrid", 0)


@value(eq=False)
class Entry:
    prompt: Prompt
    used: float
    last_message_hash: int = 0  # the conversation's last message when this was read
    reply: int = 0  # generated tokens that the engine holds after the prompt
    checkpoints: tuple[Checkpoint, ...] = ()
    checkpoints_made: int = 0  # the most that the engine can have made for it, predicted or not
    exact: bool = True  # false if its inner positions were stretched to fit the engine's count

    @property
    def length(self) -> int:
        return self.prompt.tokens + self.reply

    def common(self, prompt: Prompt, replies_return: bool = False) -> int:
        """Replies are not read, so whether one comes back unchanged is a habit of the traffic."""
        common = self.prompt.common(prompt)
        if replies_return and common == self.prompt.tokens and prompt.tokens > self.length:
            return self.length
        return common

    def resume(self, common: int, rewind: Rewind) -> int:
        """The deepest position, at or before `common`, that a surviving state can be brought to."""
        if rewind.allows(self.length, common):
            return common
        for checkpoint in reversed(self.checkpoints):
            if rewind.allows_checkpoint(checkpoint.position, common):
                return min(common, checkpoint.position)
        return 0

    def checkpoints_to(self, position: int) -> tuple[Checkpoint, ...]:
        return tuple(checkpoint for checkpoint in self.checkpoints if checkpoint.position <= position)
