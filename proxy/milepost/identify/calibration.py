"""Scales our counts to those that the backend reports."""

from array import array

from milepost.cache.prompt import Prompt

_KEPT = 0.95  # of the sums, at each observation
_LIMIT = 4.0  # no two tokenizers differ by more
_STEP = 0.01  # positions in successive turns are compared, so the scale holds still until it is this far out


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

    def apply(self, prompt: Prompt) -> Prompt:
        scale = self._scale
        if scale == 1:
            return prompt
        ends = array("I", [int(end * scale + 0.5) for end in prompt.ends])
        marks = (prompt.root, prompt.opening, prompt.settled, *prompt.boundaries)
        root, opening, settled, *boundaries = (int(mark * scale + 0.5) for mark in marks)
        ends[-1] = max(ends[-1], settled + 1)
        return Prompt(prompt.keys, ends, root, opening, settled, boundaries, prompt.raw)
