"""Scales our counts to those that the backend reports."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from milepost.core.prompt import Prompt
from milepost.prompts.common import common_length
from milepost_tokenizers.steps import Steps

_KEPT = 0.95  # of the sums, at each observation
_LIMIT = 4.0  # no two tokenizers differ by more
_STEP = 0.01  # positions in successive turns are compared, so the scale holds still until it is this far out
_BLOCKS_PER_STEP = 4096


class Scaled(NamedTuple):
    prompt: Prompt
    source: Prompt
    scale: float

    def positions(self, unscaled: Sequence[int]) -> Sequence[int]:
        """Returns where these positions of the source lie in the scaled prompt."""
        return unscaled if self.scale == 1 else [int(position * self.scale + 0.5) for position in unscaled]


class Calibration:
    """A ratio of fading sums: long prompts, in which the template's own tokens matter least, count most."""

    def __init__(self) -> None:
        self._scale = 1.0
        self._counted = self._reported = 0.0

    def observe(self, counted: int, reported: int) -> None:
        self._counted = self._counted * _KEPT + counted
        self._reported = self._reported * _KEPT + min(max(reported, counted / _LIMIT), counted * _LIMIT)
        ratio = self._reported / self._counted
        if abs(ratio / self._scale - 1) > _STEP:
            self._scale = ratio

    def apply(self, prompt: Prompt, earlier: Scaled | None = None) -> Steps[Scaled]:
        """`earlier` only saves work: it may be of any prompt."""
        scale, ends = self._scale, array("I")
        if scale == 1:
            return Scaled(prompt, prompt, scale)
        if earlier and earlier.scale == scale:  # its last end may have been raised, as below
            ends = earlier.prompt.ends[
                : min(common_length(earlier.source.ends, prompt.ends), len(earlier.source.ends) - 1)
            ]
        for start in range(len(ends), len(prompt.ends), _BLOCKS_PER_STEP):
            ends.fromlist([int(end * scale + 0.5) for end in prompt.ends[start : start + _BLOCKS_PER_STEP]])
            yield
        marks = (prompt.system_end, prompt.first_turn_end, prompt.last_message_end, *prompt.boundaries)
        root, opening, settled, *boundaries = [int(mark * scale + 0.5) for mark in marks]
        ends[-1] = max(ends[-1], settled + 1)
        return Scaled(Prompt(prompt.keys, ends, root, opening, settled, boundaries, prompt.raw), prompt, scale)
