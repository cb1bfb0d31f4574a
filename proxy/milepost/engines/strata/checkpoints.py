"""Strata's rules for one history: where a prefill takes checkpoints, and which one Milepost should have it pin."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, pairwise

from milepost.core.prompt import Prompt
from milepost.core.retention import Checkpoint, Retention, thin

Chain = tuple[Checkpoint, ...]

TAIL_DISTANCE = 512  # where chunks are not known
TICK = 1e-6  # orders the checkpoints of one request in time
FEWEST_FOR_A_PIN = 3  # the engine ignores a pin in a shorter chain
LEAST_PINNED = 2048  # tokens past the root; a pin that saves less is not worth a place in the chain
OUTGROWN = 3.5  # moving the pin when the history is this many times as long saves most, if branches fall evenly


@dataclass(frozen=True, slots=True)
class Spacing:
    every: int
    tail: bool = False
    shortest_root: int = 2048  # 0 takes none
    chunk: int = 1  # tokens prefilled at a time


def stops(prompt: Prompt, start: int, spacing: Spacing, pin: int | None = None, transient: bool = False) -> Chain:
    """List the checkpoints that a prefill from `start` takes."""
    turn = prompt.last_message_end or prompt.tokens
    rooted = not start and 0 < spacing.shortest_root <= prompt.system_end
    marks = {prompt.system_end: False} if rooted else {}
    if not transient:
        marks[turn] = False
        if pin is not None and start < pin < turn:
            marks[pin] = False
        splits = sorted({start, *(mark for mark in marks if mark > start)})
        marks |= dict.fromkeys(_periodic(splits, spacing), False)
        if spacing.tail and len(splits) > 1:
            last_chunk = turn - 1 - (turn - 1 - splits[-2]) % spacing.chunk
            marks.setdefault(last_chunk if spacing.chunk > 1 else turn - TAIL_DISTANCE, True)
    return tuple(Checkpoint(at, 0.0, at == pin, marks[at]) for at in sorted(marks) if start < at <= turn)


def _periodic(splits: list[int], spacing: Spacing) -> Iterator[int]:
    """Yield the ends of the chunks at which one is due. Chunks start afresh wherever the prefill is split."""
    due = splits[0] + spacing.every
    for low, high in pairwise(splits):
        while spacing.every and due <= high:
            at = min(due + (low - due) % spacing.chunk, high)
            yield at
            due = at + spacing.every


def grow(chain: Chain, start: int, new: Chain, retention: Retention, now: float, pin: int | None = None) -> Chain:
    """Resume at `start`, which drops all that lies beyond it, then take the new checkpoints in turn."""
    times = (now + TICK * step for step in count())
    chain = tuple(replace(c, used=next(times)) if c.position == start else c for c in chain if c.position <= start)
    if pin is not None:
        chain = tuple(replace(c, pinned=c.position == pin) for c in chain)
    for checkpoint in new:
        chain = thin((*chain, replace(checkpoint, used=next(times))), retention)
    return chain


def best_pin(prompt: Prompt, start: int, kept: Chain) -> int | None:
    """Choose a message boundary to pin, so that `lru` holds something between the root and the last few turns.

    Only the part still to be prefilled can be chosen from: the engine cannot go back to take a checkpoint.
    """
    length = prompt.last_message_end - prompt.system_end
    pinned = next((checkpoint.position for checkpoint in kept if checkpoint.pinned), None)
    if pinned is not None and length < OUTGROWN * (pinned - prompt.system_end):
        return None
    # The engine renders the messages before the pin alone, and some templates refuse that without a user's message.
    lowest = max(start + 1, prompt.first_turn_end, prompt.system_end + LEAST_PINNED)
    choices = (position for position in prompt.boundaries if lowest <= position < prompt.last_message_end)
    return min(choices, key=lambda position: abs(position - prompt.system_end - length / 2), default=None)
