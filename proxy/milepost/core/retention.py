"""Decide which checkpoints of one conversation stay.

A chain is a conversation's checkpoints in ascending position, each a prefix of the next. The first
is the root, usually the end of the system prompt. The same rules predict what an engine still holds
and thin the chains that Milepost saves itself.

`victim` applies the rules that every policy shares (root, pins, tail) and leaves the rest of the
choice to a policy.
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
    """A saved state within a prompt, from which a model that cannot rewind can resume."""

    position: int  # tokens from the start of the prompt
    used: float  # when it was last created or resumed from, on any clock
    pinned: bool = False  # it leaves only when all but the root are pinned
    tail: bool = False  # an extra one near a prompt's end, which only a retry needs


@value()
class Retention:
    """The settings by which a chain is thinned."""

    policy: str = "lru"  # a key of `POLICIES`
    capacity: int = 6  # checkpoints that stay
    every: int = 16384  # tokens between periodic checkpoints; 0 is none


# A policy is given the indices that may leave, least recently used first, and returns one of them.
# That order is also its tie-break, and its first index is the fallback when the policy's own rules
# protect every candidate.
Policy = Callable[[Sequence[Checkpoint], Sequence[int], Retention], int]


def thin(chain: Sequence[Checkpoint], retention: Retention) -> tuple[Checkpoint, ...]:
    """Return the checkpoints that stay once a chain has been brought within its capacity."""
    kept = list(chain)
    while len(kept) > max(retention.capacity, 0):
        del kept[victim(kept, retention)]
    return tuple(kept)


def victim(chain: Sequence[Checkpoint], retention: Retention) -> int:
    """Return the index of the checkpoint that leaves a chain which is over its capacity."""
    if retention.capacity < 2:
        return 0  # no room for a root beside the newest
    order = _by_use(chain)
    newest = order[-1]
    beyond_root = [index for index in order if index != 0]
    candidates = [index for index in beyond_root if not chain[index].pinned]
    if not candidates:
        return beyond_root[0]
    for index in candidates:
        if chain[index].tail and index != newest:
            return index
    return POLICIES[retention.policy](chain, candidates, retention)


def lru(chain: Sequence[Checkpoint], candidates: Sequence[int], retention: Retention) -> int:
    """Evict the least recently used."""
    return candidates[0]


def log(chain: Sequence[Checkpoint], candidates: Sequence[int], retention: Retention) -> int:
    """Keep the chain dense near its end and ever sparser towards the root.

    Each checkpoint that stays has a target distance from the end. The one to leave is the one
    without which the others lie nearest to their targets.
    """
    every = retention.every
    if every == 0 or len(chain) > LOG_MAX_CHECKPOINTS:
        return candidates[0]
    end = chain[-1].position
    root_distance = end - chain[0].position
    targets = _log_targets(len(chain) - 2, root_distance, every)  # none for the root or the victim
    # Misses count relative to their target. A common denominator keeps the sums whole, so that ties
    # are real ties.
    denominator = lcm(*(target + every for target in targets))
    weights = [denominator // (target + every) for target in targets]
    deepest_first = range(len(chain) - 1, 0, -1)  # without the root

    def miss_without(leaving: int) -> int:
        distances = (end - chain[index].position for index in deepest_first if index != leaving)
        return sum(
            abs(distance - target) * weight
            for distance, target, weight in zip(distances, targets, weights, strict=True)
        )

    newest = _by_use(chain)[-1]
    older = [index for index in candidates if index != newest]
    return min(older, key=miss_without, default=candidates[0])


def spread(chain: Sequence[Checkpoint], candidates: Sequence[int], retention: Retention) -> int:
    """Keep the two most recently used checkpoints, and milestones as evenly spaced as they fit.

    A milestone is the first checkpoint in each span of `every` tokens.
    """
    every = retention.every
    if every == 0 or retention.capacity < SPREAD_MIN_CAPACITY:
        return candidates[0]
    recent = _by_use(chain)[-2:]
    others = [index for index in candidates if index not in recent]
    for index in others:
        is_milestone = chain[index].position // every != chain[index - 1].position // every
        if not is_milestone:
            return index

    def gap_without(leaving: int) -> int:
        return chain[leaving + 1].position - chain[leaving - 1].position

    between_two = [index for index in others if index < len(chain) - 1]
    return min(between_two, key=gap_without, default=candidates[0])


POLICIES: dict[str, Policy] = {"lru": lru, "log": log, "spread": spread}


def _by_use(chain: Sequence[Checkpoint]) -> list[int]:
    """List the indices, least recently used first. Of those used at once, the deepest is last."""
    return sorted(range(len(chain)), key=lambda index: chain[index].used)


def _log_targets(count: int, root_distance: int, every: int) -> list[int]:
    """List where `count` checkpoints would ideally lie, as ascending distances from the end.

    The gaps double until they reach the root. Any further targets halve the widest gap.
    """
    targets = [0]
    while len(targets) < count:
        doubled = 2 * targets[-1] + every
        if doubled >= root_distance:
            break
        targets.append(doubled)
    while len(targets) < count:
        gaps = pairwise([*targets, root_distance])
        near, far = max(gaps, key=lambda gap: gap[1] - gap[0])
        targets = sorted([*targets, (near + far) // 2])
    return targets[:count]
