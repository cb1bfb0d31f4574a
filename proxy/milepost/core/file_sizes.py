"""Work out how large a slot file is, from its tokens and its checkpoints."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

WINDOWS = tuple(1 << power for power in range(6, 15))  # the lengths that sliding windows come in
# Until a file has shown the model's window, estimates assume the first and bounds the second.
USUAL_WINDOW = 1024
WIDEST_WINDOW = 4096
# A bound has a margin for what the formula leaves out, such as the identity of images.
MARGIN_FACTOR = 1.01
MARGIN_BYTES = 1024

MIN_TELLING_TOKENS = 16_384  # in a file from which the bytes of a token can be told
MAX_USUAL_TOKEN_BYTES = 32 * 1024


@dataclass(frozen=True, slots=True)
class FileSizes:
    """The formula for the size of one model's slot files.

    A file holds each token's state once, and one fixed state for its end and for each checkpoint.
    On a sliding-window model the fixed state grows with the position until the window is full.
    """

    base: int  # bytes of a file without tokens or checkpoints
    per_token: float  # bytes in all layers, before any window is full
    checkpoint_base: int = 0  # bytes of a checkpoint, wherever it is
    checkpoint_per_token: float = 0.0  # bytes in the sliding-window layers
    window: int | None = None  # tokens; None until a file has outgrown it
    scale: float = 1.0  # the last file's size, over what the formula gave
    excess: float = 1.0  # the largest factor by which any file has outgrown its bound

    @property
    def full_attention_per_token(self) -> float:
        """Return the bytes that each token adds to a long prompt."""
        return self.per_token - self.checkpoint_per_token

    @property
    def checkpoint(self) -> int:
        """Return the bytes of one checkpoint in a long prompt."""
        window = self.window or USUAL_WINDOW
        return int(self.checkpoint_base + self.checkpoint_per_token * window)

    def expected(self, tokens: int, checkpoints: Sequence[int]) -> int:
        """Estimate the size of a file with checkpoints at these positions, for pricing."""
        return int(self.scale * self._formula(tokens, checkpoints, self.window or USUAL_WINDOW))

    def at_most(self, tokens: int, n_checkpoints: int) -> int:
        """Return an upper bound on the size of a file, for the budget."""
        all_at_the_end = [tokens] * n_checkpoints
        size = self._formula(tokens, all_at_the_end, self.window or WIDEST_WINDOW)
        return int(size * MARGIN_FACTOR * self.excess) + MARGIN_BYTES

    def learn(self, tokens: int, checkpoints: Sequence[int], size: int, bound: int) -> "FileSizes":
        """Return the formula as corrected by a real file, for which `bound` bytes were reserved."""
        is_mostly_states = tokens < MIN_TELLING_TOKENS and size > MAX_USUAL_TOKEN_BYTES * tokens
        if self == UNMEASURED and checkpoints and is_mostly_states:
            return self  # charged to so few tokens, they would make a long file look too large
        window = self.window
        if self.checkpoint_per_token:
            fitting = self._best_fitting_window(tokens, checkpoints, size)
            if 2 * fitting <= tokens:  # otherwise every wider window fits about as well
                window = max(fitting, window or 0)
        scale = size / self._formula(tokens, checkpoints, window or USUAL_WINDOW)
        overshoot = max(size / max(bound, 1), 1.0)
        return replace(self, window=window, scale=scale, excess=self.excess * overshoot)

    def _best_fitting_window(self, tokens: int, checkpoints: Sequence[int], size: int) -> int:
        """Return the window with which the formula comes nearest to a real file's size."""

        def error(window: int) -> float:
            return abs(math.log(self._formula(tokens, checkpoints, window) / size))

        return min(WINDOWS, key=error)

    def _formula(self, tokens: int, checkpoints: Sequence[int], window: int) -> float:
        """Return a file's bytes for a given window, before any correction."""
        tokens_in_windows = sum(min(position, window) for position in (*checkpoints, tokens))
        fixed_bytes = self.base + self.checkpoint_base * len(checkpoints)
        window_bytes = self.checkpoint_per_token * tokens_in_windows
        attention_bytes = self.full_attention_per_token * tokens
        return max(fixed_bytes + window_bytes + attention_bytes, 1.0)


# A probe corrects it, or else the first real file that is long enough.
UNMEASURED = FileSizes(base=0, per_token=1)
