"""How far two long sequences agree, at the speed of comparing memory."""

from collections.abc import Sequence
from typing import Any

_STRIDE = 1 << 15  # slices of this size stay in the processor's cache, and need no fresh pages


def common_length(left: Sequence[Any], right: Sequence[Any], left_start: int = 0, right_start: int = 0) -> int:
    most, length, stride = min(len(left) - left_start, len(right) - right_start), 0, _STRIDE
    while stride and length < most:
        stride = min(stride, most - length)
        here, there = left_start + length, right_start + length
        if left[here : here + stride] == right[there : there + stride]:
            length += stride
        else:
            stride //= 2
    return length
