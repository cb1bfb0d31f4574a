"""Put an estimated prompt's positions into the engine's own tokens, once the engine has counted it."""

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from milepost.core.entry import Entry
from milepost.core.prompt import Prompt, common_blocks
from milepost.core.request import RoutingRequest, Usage


def aligned(request: RoutingRequest, usage: Usage, source: Entry | None) -> tuple[RoutingRequest, Usage]:
    """Stretch a request that was prefilled whole, and its usage, to the length that the engine counted.

    Blocks shared with `source` keep its positions, so that checkpoints stay on their message boundaries.
    """
    old, counted = request.prompt, usage.counted or usage.reached
    ends = array("I")
    if source is not None:
        ends = source.prompt.ends[: min(common_blocks(old.keys, source.prompt.keys), len(old.ends) - 1)]
    if ends and (ends[-1] >= counted or old.ends[len(ends) - 1] == old.tokens):
        ends = array("I")
    was, now = (old.ends[len(ends) - 1], ends[-1]) if ends else (0, 0)
    stretch = (counted - now) / (old.tokens - was)
    ends.extend([now + round((end - was) * stretch) for end in old.ends[len(ends) :]])

    move = partial(moved, old.ends, ends)
    system_end, first_turn_end, last_message_end = move((old.system_end, old.first_turn_end, old.last_message_end))
    prompt = Prompt(old.keys, ends, system_end, first_turn_end, last_message_end, move(old.boundaries), old.raw)
    scale = counted / old.tokens
    cached = usage.cached and round(usage.cached * scale)
    return (
        replace(request, prompt=prompt, user_starts=move(request.user_starts), exact=False),
        replace(usage, reached=counted, output=round(usage.output * scale), cached=cached),
    )


def moved(old_ends: Sequence[int], new_ends: Sequence[int], positions: Iterable[int]) -> list[int]:
    """Give the new end of the block that each position lay in."""
    last = len(new_ends) - 1
    return [at and new_ends[bisect_left(old_ends, at, 0, last)] for at in positions]
