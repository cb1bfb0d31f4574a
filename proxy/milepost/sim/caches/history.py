"""What one llama.cpp slot holds, and how build 9222 resumes from it and takes checkpoints."""

from collections.abc import Iterator
from dataclasses import dataclass

from milepost.sim.tokens import Tokens, common_prefix

BATCH = 2048
CHECKPOINTS_FROM_END = (516, 4)  # a micro-batch and four tokens; four tokens
CHECKPOINT_SPACING = 64
MOST_CHECKPOINTS = 32


@dataclass(frozen=True, slots=True)
class History:
    tokens: Tokens = ()
    checkpoints: tuple[int, ...] = ()

    def resume_point(self, prompt: Tokens, hybrid: bool) -> int:
        shared = min(common_prefix(self.tokens, prompt), len(prompt) - 1)
        if not hybrid or shared == len(self.tokens):
            return shared
        return max((position for position in self.checkpoints if position <= shared), default=0)

    def after_reading(self, prompt: Tokens, resume: int, hybrid: bool, every: int) -> "History":
        if not hybrid:
            return History(prompt)
        checkpoints = [position for position in self.checkpoints if position <= resume]
        # A checkpoint is taken before a batch: always near the prompt's end, otherwise when one is due.
        for start, end in _batches(resume, len(prompt)):
            last = checkpoints[-1] if checkpoints else 0
            wanted = len(prompt) - end < 512 or 0 < every <= start - last
            spaced = start > last + CHECKPOINT_SPACING if checkpoints else start > 0 and end >= CHECKPOINT_SPACING
            if wanted and spaced:
                checkpoints.append(start)
        return History(prompt, tuple(checkpoints[-MOST_CHECKPOINTS:]))


def _batches(start: int, length: int) -> Iterator[tuple[int, int]]:
    while start < length:
        stops = (start + BATCH, length, *(length - offset for offset in CHECKPOINTS_FROM_END))
        end = min(stop for stop in stops if stop > start)
        yield start, end
        start = end
