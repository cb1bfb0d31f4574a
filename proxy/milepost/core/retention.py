"""Which checkpoints of one conversation stay.

A chain is a conversation's checkpoints in ascending position, each a prefix of the next. The first is the root,
usually the end of the system prompt. The same rules predict what an engine still holds and thin the chains that
Milepost saves itself.

`victim` applies the rules that every policy shares (root, pins, tail) and leaves the rest of the choice to a policy.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from math import lcm
from typing import Literal

from milepost.core.value import value

Pressure = Literal["warning", "critical"]  # on memory or a disk

LOG_MAX_CHECKPOINTS = 64  # the search is quadratic
SPREAD_MIN_CAPACITY = 4  # the root, the two most recently used, and one milestone


@value()
class Checkpoint:
    position: int  # tokens from the start of the prompt
    used: float  # when it was last created or resumed from, on any clock
    pinned: bool = False
    tail: bool = False  # an extra one near a prompt's end, which only a retry needs


@value()
class Retention:
    policy: str = "lru"
    capacity: int = 6
    every: int = 16384  # tokens between periodic checkpoints; 0 is none


# A policy is given the indices that may leave, least recently used first, and returns one of them. That order is also
# its tie-break, and its first index is the fallback when the policy's own rules protect every candidate.
Policy = Callable[[Sequence[Checkpoint], Sequence[int], Retention], int]


def thin(chain: Sequence[Checkpoint], retention: Retention) -> tuple[Checkpoint, ...]:
    """Give what stays of `chain`."""
    kept = list(chain)
    while len(kept) > max(retention.capacity, 0):
        del kept[victim(kept, retention)]
    return tuple(kept)


def victim(chain: Sequence[Checkpoint], retention: Retention) -> int:
    """Give the index of the checkpoint that leaves a chain which is over its capacity."""
    if retention.capacity < 2:
        return 0  # no room for a root beside the newest
    order = _by_use(chain)
    beyond_root = [index for index in order if index != 0]
    candidates = [index for index in beyond_root if not chain[index].pinned]
    if not candidates:
        return beyond_root[0]
    for index in candidates:
        if chain[index].tail and index != order[-1]:
            return index
    return POLICIES[retention.policy](chain, candidates, retention)


def lru(chain: Sequence[Checkpoint], candidates: Sequence[int], retention: Retention) -> int:
    """Evict the least recently used."""
    return candidates[0]


def log(chain: Sequence[Checkpoint], candidates: Sequence[int], retention: Retention) -> int:
    """Keep the chain dense near its end and ever sparser towards the root."""
    every = retention.every
    if every == 0 or len(chain) > LOG_MAX_CHECKPOINTS:
        return candidates[0]
    end = chain[-1].position
    targets = _log_targets(len(chain) - 2, end - chain[0].position, every)
    # Misses count relative to their target. A common denominator keeps the sums whole, so that ties are real ties.
    denominator = lcm(*(target + every for target in targets))
    weights = [denominator // (target + every) for target in targets]

    def miss_without(leaving: int) -> int:
        distances = (end - chain[index].position for index in range(len(chain) - 1, 0, -1) if index != leaving)
        return sum(abs(d - target) * weight for d, target, weight in zip(distances, targets, weights, strict=True))

    newest = _by_use(chain)[-1]
    return min((index for index in candidates if index != newest), key=miss_without, default=candidates[0])


def spread(chain: Sequence[Checkpoint], candidates: Sequence[int], retention: Retention) -> int:
    """Keep milestones, the first checkpoint in each span of `every` tokens, as evenly spaced as they fit."""
    every = retention.every
    if every == 0 or retention.capacity < SPREAD_MIN_CAPACITY:
        return candidates[0]
    recent = _by_use(chain)[-2:]
    others = [index for index in candidates if index not in recent]
    for index in others:
        if chain[index].position // every == chain[index - 1].position // every:
            return index
    between_two = (index for index in others if index < len(chain) - 1)
    return min(between_two, key=lambda i: chain[i + 1].position - chain[i - 1].position, default=candidates[0])


POLICIES: dict[str, Policy] = {"lru": lru, "log": log, "spread": spread}


def _by_use(chain: Sequence[Checkpoint]) -> list[int]:
    """List the indices, least recently used first. Of those used at one instant, the deepest came last."""
    return sorted(range(len(chain)), key=lambda index: chain[index].used)


def _log_targets(count: int, root_distance: int, every: int) -> list[int]:
    """List where `count` checkpoints would ideally lie, as ascending distances from the chain's end."""
    targets = [0]
    while len(targets) < count and (doubled := 2 * targets[-1] + every) < root_distance:
        targets.append(doubled)
    while len(targets) < count:
        near, far = max(pairwise([*targets, root_distance]), key=lambda gap: gap[1] - gap[0])
        targets = sorted([*targets, (near + far) // 2])
    return targets[:count]
