"""Scale estimated token counts by how the backend's own counts have compared with them."""

from array import array

from milepost.core.stretching import MAX_COUNT_RATIO
from milepost_tokenizers.steps import Steps

_DECAY = 0.95  # what is left of the sums at each observation
# Positions in successive turns are compared, so the scale holds still until it is this far out.
_MAX_SCALE_ERROR = 0.01
_BLOCKS_PER_STEP = 4096


class Calibration:
    """The ratio of the backend's counts to Milepost's estimates, for one model.

    It is a ratio of two decaying sums, so recent and long prompts count most.
    """

    def __init__(self) -> None:
        self.scale = 1.0
        self._estimated_sum = 0.0
        self._reported_sum = 0.0

    def observe(self, estimated: int, reported: int) -> None:
        """Take one prompt's unscaled estimate, and the count that the backend reported for it."""
        believable = min(max(reported, estimated / MAX_COUNT_RATIO), estimated * MAX_COUNT_RATIO)
        self._estimated_sum = self._estimated_sum * _DECAY + estimated
        self._reported_sum = self._reported_sum * _DECAY + believable
        ratio = self._reported_sum / self._estimated_sum
        if abs(ratio / self.scale - 1) > _MAX_SCALE_ERROR:
            self.scale = ratio


def scaled_ends(
    estimated: "array[int]",
    scale: float,
    already_scaled: "array[int]",
) -> "Steps[array[int]]":
    """Return the ends of blocks, scaled. The first may be `already_scaled`, which is extended."""
    if scale == 1:
        return estimated
    ends = already_scaled
    for start in range(len(ends), len(estimated), _BLOCKS_PER_STEP):
        batch = estimated[start : start + _BLOCKS_PER_STEP]
        ends.fromlist([int(end * scale + 0.5) for end in batch])
        yield
    return ends


def continued_ends(
    estimated: "array[int]",
    scale: float,
    counted: "array[int]",
) -> "Steps[array[int]]":
    """Return the ends that the engine has `counted`, and then the other blocks' ends, scaled."""
    ends = counted[:]
    old_start = estimated[len(counted) - 1]
    new_start = counted[-1]
    for start in range(len(counted), len(estimated), _BLOCKS_PER_STEP):
        batch = estimated[start : start + _BLOCKS_PER_STEP]
        ends.fromlist([new_start + int((end - old_start) * scale + 0.5) for end in batch])
        yield
    return ends
