"""How far two long sequences agree, at the speed of comparing memory."""

from collections.abc import Sequence
from typing import Any


def common_length(left: Sequence[Any], right: Sequence[Any]) -> int:
    low, high = 0, min(len(left), len(right)) + 1
    while high - low > 1:
        middle = (low + high) // 2
        if left[low:middle] == right[low:middle]:
            low = middle
        else:
            high = middle
    return low
