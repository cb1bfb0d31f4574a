"""Correct a prompt's estimated positions by the engine's count of its tokens."""

from array import array

MAX_COUNT_RATIO = 4  # no two tokenizers' counts of one text differ by more


def is_believable(count: int, estimate: int) -> bool:
    """Tell whether an engine's count is near enough to an estimate to be of the same text."""
    return estimate <= count * MAX_COUNT_RATIO and count <= estimate * MAX_COUNT_RATIO


def stretched_ends(estimated: "array[int]", known: "array[int]", count: int) -> "array[int]":
    """Return the ends of a prompt's blocks, stretched evenly so that the last is `count`.

    The first blocks keep their `known` ends, unless that would leave no tokens to stretch, or no
    room to stretch them into. The last block always ends at `count`, whatever was known of it.
    """
    known = known[: len(estimated) - 1]
    old_start = 0
    new_start = 0
    if known and known[-1] < count and estimated[len(known) - 1] < estimated[-1]:
        old_start = estimated[len(known) - 1]
        new_start = known[-1]
    else:
        known = array("I")
    stretch = (count - new_start) / (estimated[-1] - old_start)
    others = [new_start + round((end - old_start) * stretch) for end in estimated[len(known) :]]
    return known + array("I", others)
