"""Which checkpoint Strata drops. Each rule takes the chain's positions and those that may go, oldest first."""

from fractions import Fraction
from itertools import pairwise


def logarithmic(chain: list[int], movable: list[int], every: int) -> int:
    root, end = chain[0], chain[-1]
    wanted = len(chain) - 2
    grid = [every * (2**k - 1) for k in range(wanted) if k == 0 or every * (2**k - 1) < end - root]
    while len(grid) < wanted:
        gaps = list(pairwise([*grid, end - root]))
        widest = max(far - near for near, far in gaps)
        grid = sorted([*grid, next((near + far) // 2 for near, far in gaps if far - near == widest)])

    def error(dropped: int) -> Fraction:
        behind = sorted(end - position for position in chain[1:] if position != dropped)
        return sum((Fraction(abs(b - g), g + every) for b, g in zip(behind, grid, strict=True)), Fraction())

    return min(movable, key=error)


def milestones(chain: list[int], movable: list[int], every: int) -> int:
    before = {later: earlier for earlier, later in pairwise(chain)}
    after = dict(pairwise([*chain, chain[-1]]))
    for position in movable:
        if before[position] // every == position // every:  # not the first in its span
            return position
    return min(sorted(movable), key=lambda position: after[position] - before[position])
