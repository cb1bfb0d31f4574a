"""How large a slot file is, from its tokens and its checkpoints."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

WINDOWS = tuple(2**power for power in range(6, 15))  # the lengths that sliding windows come in
USUAL_WINDOW = 1024
WIDEST_WINDOW = 4096
MARGIN, MARGIN_BYTES = 1.01, 1024  # for what the formula leaves out, such as the identity of images

MIN_TELLING_TOKENS = 16_384  # in a file from which the bytes of a token can be told
MAX_USUAL_TOKEN_BYTES = 32 * 1024


@dataclass(frozen=True, slots=True)
class FileSizes:
    """A file holds each token's state once, and one fixed state for its end and for each checkpoint.

    On a sliding-window model the fixed state grows with the position until the window is full.
    """

    base: int  # bytes of a file without tokens or checkpoints
    per_token: float  # in all layers, before any window is full
    checkpoint_base: int = 0
    checkpoint_per_token: float = 0.0  # in the sliding-window layers
    window: int | None = None  # tokens; None until a file has outgrown it
    scale: float = 1.0  # the last file's size, over what the formula gave
    excess: float = 1.0  # the most by which any file has outgrown its bound

    @property
    def full_attention_per_token(self) -> float:
        """Give the bytes that each token adds to a long prompt."""
        return self.per_token - self.checkpoint_per_token

    @property
    def checkpoint(self) -> int:
        """Give the bytes of one checkpoint in a long prompt."""
        return int(self.checkpoint_base + self.checkpoint_per_token * (self.window or USUAL_WINDOW))

    def expected(self, tokens: int, checkpoints: Sequence[int]) -> int:
        """Estimate the size of a file with checkpoints at these positions, for pricing."""
        return int(self.scale * self._formula(tokens, checkpoints, self.window or USUAL_WINDOW))

    def at_most(self, tokens: int, n_checkpoints: int) -> int:
        """Bound the size of a file, for the budget."""
        size = self._formula(tokens, [tokens] * n_checkpoints, self.window or WIDEST_WINDOW)
        return int(size * MARGIN * self.excess) + MARGIN_BYTES

    def learn(self, tokens: int, checkpoints: Sequence[int], size: int, bound: int) -> "FileSizes":
        """Take in a real file, for which `bound` bytes had been reserved."""
        is_mostly_states = tokens < MIN_TELLING_TOKENS and size > MAX_USUAL_TOKEN_BYTES * tokens
        if self == UNMEASURED and checkpoints and is_mostly_states:
            return self  # charged to its few tokens, they would make a long conversation look too large to save
        window = self.window
        if self.checkpoint_per_token:
            fitting = min(WINDOWS, key=lambda each: abs(math.log(self._formula(tokens, checkpoints, each) / size)))
            if 2 * fitting <= tokens:  # otherwise every wider window fits about as well
                window = max(fitting, window or 0)
        scale = size / self._formula(tokens, checkpoints, window or USUAL_WINDOW)
        return replace(self, window=window, scale=scale, excess=self.excess * max(size / max(bound, 1), 1.0))

    def _formula(self, tokens: int, checkpoints: Sequence[int], window: int) -> float:
        windows = sum(min(position, window) for position in (*checkpoints, tokens))
        fixed = self.base + self.checkpoint_base * len(checkpoints) + self.checkpoint_per_token * windows
        return max(fixed + self.full_attention_per_token * tokens, 1.0)


UNMEASURED = FileSizes(base=0, per_token=1)  # a probe corrects it, or else the first real file that is long enough
