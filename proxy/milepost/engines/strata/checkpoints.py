"""Strata's rules for where a prefill takes checkpoints, and Milepost's for which one to pin.

A prefill takes up to five kinds:

    root      at the end of a long system prompt, if it starts from token 0
    turn      at the end of the last message
    pin       where the request says
    periodic  at the end of the first chunk that is `every` tokens past the previous periodic one
    tail      at the start of the last chunk, if the engine is set to
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, pairwise

from milepost.core.prompt import Prompt
from milepost.core.retention import Checkpoint, Retention, thin

Chain = tuple[Checkpoint, ...]  # in ascending position

TAIL_DISTANCE = 512  # tokens from the tail checkpoint to the turn, where chunks are not known
TICK = 1e-6  # seconds; it orders the checkpoints of one request in time
MIN_CAPACITY_FOR_PIN = 3  # the engine ignores a pin if its chain holds fewer checkpoints
MIN_PINNED_TOKENS = 2048  # past the root; a pin that saves less is not worth a place in the chain
# A pin is moved once the history is this many times as long as the pinned part. That saves the
# most, if branches fall evenly.
REPIN_RATIO = 3.5


@dataclass(frozen=True, slots=True)
class Spacing:
    """The engine's settings that decide where checkpoints fall."""

    every: int  # tokens between periodic checkpoints; 0 takes none
    tail: bool = False
    min_root_tokens: int = 2048  # the shortest system prompt that gets a root; 0 takes none
    chunk: int = 1  # tokens prefilled at a time; 1 if that is not known


def checkpoints_taken(
    prompt: Prompt,
    start: int,
    spacing: Spacing,
    pin: int | None = None,
    transient: bool = False,
) -> Chain:
    """List the checkpoints that a prefill from `start` takes. `grow` gives them their times."""
    turn = prompt.history_end
    positions = set()
    if start == 0 and 0 < spacing.min_root_tokens <= prompt.system_end:
        positions.add(prompt.system_end)

    tail = None
    if not transient:
        positions.add(turn)
        if pin is not None and start < pin < turn:
            positions.add(pin)
        # The engine splits the prefill at each of those, and starts its chunks afresh there.
        splits = [start, *sorted(position for position in positions if position > start)]
        positions.update(_periodic_positions(splits, spacing))
        tail = _tail_position(splits, turn, spacing)
        if tail in positions:
            tail = None  # it is an ordinary checkpoint already
        if tail is not None:
            positions.add(tail)

    return tuple(
        Checkpoint(position, 0.0, pinned=position == pin, tail=position == tail)
        for position in sorted(positions)
        if start < position <= turn
    )


def _periodic_positions(splits: list[int], spacing: Spacing) -> Iterator[int]:
    """Yield the ends of the chunks at which a periodic checkpoint is due."""
    if not spacing.every:
        return
    due = splits[0] + spacing.every
    for part_start, part_end in pairwise(splits):
        while due <= part_end:
            rest_of_chunk = (part_start - due) % spacing.chunk
            position = min(due + rest_of_chunk, part_end)
            yield position
            due = position + spacing.every


def _tail_position(splits: list[int], turn: int, spacing: Spacing) -> int | None:
    """Return where the tail checkpoint falls, or None if the prefill takes none."""
    has_prefill = len(splits) > 1
    if not spacing.tail or not has_prefill:
        return None
    if spacing.chunk <= 1:
        return turn - TAIL_DISTANCE
    last_part_start = splits[-2]
    last_token = turn - 1
    return last_token - (last_token - last_part_start) % spacing.chunk


def grow(
    chain: Chain,
    start: int,
    new: Chain,
    retention: Retention,
    now: float,
    pin: int | None = None,
) -> Chain:
    """Return a chain after a prefill that resumes at `start` and takes the `new` checkpoints.

    Resuming drops all that lies beyond `start`, and counts as a use of the checkpoint there. A new
    pin makes the previous one an ordinary checkpoint.
    """
    times = (now + TICK * step for step in count())
    kept = []
    for checkpoint in chain:
        if checkpoint.position < start:
            kept.append(checkpoint)
        elif checkpoint.position == start:
            kept.append(replace(checkpoint, used=next(times)))
    if pin is not None:
        kept = [replace(checkpoint, pinned=checkpoint.position == pin) for checkpoint in kept]

    grown = tuple(kept)
    for checkpoint in new:
        grown = thin((*grown, replace(checkpoint, used=next(times))), retention)
    return grown


def pinned_position(chain: Chain) -> int | None:
    """Return the position of a chain's pinned checkpoint, or None if it has none."""
    return next((checkpoint.position for checkpoint in chain if checkpoint.pinned), None)


def best_pin(prompt: Prompt, start: int, kept: Chain) -> int | None:
    """Return the message boundary to pin, or None to leave the `kept` checkpoints as they are.

    Left alone, `lru` holds nothing between the root and the last few turns, so the pin goes as
    near to the middle of the history as it can. Only the part after `start` can be chosen from,
    since the engine cannot go back to take a checkpoint.
    """
    root = prompt.system_end
    history = prompt.last_message_end - root
    pinned = pinned_position(kept)
    if pinned is not None and history < REPIN_RATIO * (pinned - root):
        return None
    # The engine renders the messages before the pin alone, and some templates refuse that without
    # a user's message. So the pin is never inside the first turn.
    lowest = max(start + 1, prompt.first_turn_end, root + MIN_PINNED_TOKENS)
    end = prompt.last_message_end
    choices = (position for position in prompt.boundaries if lowest <= position < end)
    middle = root + history / 2
    return min(choices, key=lambda position: abs(position - middle), default=None)
