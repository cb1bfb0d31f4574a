"""Puts an estimated prompt's positions into the engine's own tokens, once the engine has counted it."""

from array import array
from bisect import bisect_left
from dataclasses import replace

from milepost.cache.mirror import Ask
from milepost.core.prompt import Prompt, common_blocks


def aligned(ask: Ask, counted: int, earlier: Prompt | None) -> Ask:
    """Blocks shared with `earlier` keep its positions, so that checkpoints stay on their message boundaries.

    The other blocks are stretched to end at `counted`.
    """
    prompt = ask.prompt
    ends = array("I")
    if earlier is not None:
        ends = earlier.ends[: min(common_blocks(prompt.keys, earlier.keys), len(prompt.ends) - 1)]
    if ends and (ends[-1] >= counted or prompt.ends[len(ends) - 1] == prompt.tokens):
        ends = array("I")
    was, now = (prompt.ends[len(ends) - 1], ends[-1]) if ends else (0, 0)
    stretch = (counted - now) / (prompt.tokens - was)
    ends.extend([now + round((end - was) * stretch) for end in prompt.ends[len(ends) :]])

    def moved(position: int) -> int:
        return ends[min(bisect_left(prompt.ends, position), len(ends) - 1)] if position else 0

    prompt_as_counted = replace(
        prompt,
        ends=ends,
        system_end=moved(prompt.system_end),
        first_turn_end=moved(prompt.first_turn_end),
        last_message_end=moved(prompt.last_message_end),
        boundaries=[moved(position) for position in prompt.boundaries],
    )
    user_starts = [moved(position) for position in ask.user_starts]
    return replace(ask, prompt=prompt_as_counted, pin=ask.pin and moved(ask.pin), user_starts=user_starts)
