"""Put an estimated prompt's positions into the engine's own tokens, once it has counted them."""

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from milepost.core.entry import Entry
from milepost.core.prompt import Prompt, common_blocks
from milepost.core.request import RoutingRequest, Usage
from milepost.core.stretching import stretched_ends


def aligned(
    request: RoutingRequest,
    usage: Usage,
    source: Entry | None,
) -> tuple[RoutingRequest, Usage]:
    """Return a request that was prefilled whole, and its usage, stretched to the engine's count.

    Blocks shared with `source` keep its positions, so that checkpoints stay on their message
    boundaries.
    """
    old = request.prompt
    counted = usage.counted or usage.reached
    inherited = array("I")
    if source is not None:
        inherited = source.prompt.ends[: common_blocks(old.keys, source.prompt.keys)]
    ends = stretched_ends(old.ends, inherited, counted)

    move = partial(moved, old.ends, ends)
    landmarks = (old.system_end, old.first_turn_end, old.last_message_end)
    system_end, first_turn_end, last_message_end = move(landmarks)
    boundaries = move(old.boundaries)
    new = Prompt(old.keys, ends, system_end, first_turn_end, last_message_end, boundaries, old.raw)
    request = replace(request, prompt=new, user_starts=move(request.user_starts), exact=False)

    scale = counted / old.tokens
    cached = usage.cached
    if cached:
        cached = round(cached * scale)
    usage = replace(usage, reached=counted, output=round(usage.output * scale), cached=cached)
    return request, usage


def moved(old_ends: Sequence[int], new_ends: Sequence[int], positions: Iterable[int]) -> list[int]:
    """Return the new end of the block that each position lay in. Position 0 stays where it is."""
    last_block = len(new_ends) - 1
    new_positions = []
    for position in positions:
        if position:
            new_positions.append(new_ends[bisect_left(old_ends, position, 0, last_block)])
        else:
            new_positions.append(0)
    return new_positions
