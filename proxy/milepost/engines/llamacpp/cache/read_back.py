"""Correct the mirror's slots by the lengths that `/slots` shows after a request.

Where Milepost names no slot, the engine may not pick the one that was predicted. Its answer does
not say which it took, but the lengths do.
"""

import sys
from collections.abc import Sequence
from dataclasses import replace

from milepost.core.entry import Entry
from milepost.core.request import Usage
from milepost.engines.llamacpp.cache.rules import Slot

LENGTH_SLACK = 32  # tokens by which a length may differ from the usage, as with drafts

Lengths = Sequence[int | None]  # of the slots, with None for one that is busy


def corrected_slots(
    believed: Sequence[Slot],
    usage: Usage,
    predicted: int,
    overwritten: Slot,
) -> tuple[Slot, ...]:
    """Return the slots as `usage.slot_lengths` shows them to be.

    A request has just ended. It is believed to have run in slot `predicted`, which was
    `overwritten` before it.
    """
    lengths = usage.slot_lengths
    slots = list(believed)
    ended = slots[predicted]
    before = list(believed)
    before[predicted] = overwritten
    if usage.finished:
        actual = _slot_of_finished(ended.entry, before, lengths, predicted)
    else:
        actual = _slot_of_cancelled(ended.entry, before, lengths, predicted)

    if actual != predicted:
        other = slots[actual]
        other_is_running = other.ticket is not None
        if other_is_running or _fits(other.entry, lengths[predicted] or 0):
            slots[predicted] = other  # two requests took each other's slots
        else:
            slots[predicted] = overwritten
        slots[actual] = ended

    for index, (slot, length) in enumerate(zip(slots, lengths, strict=True)):
        if slot.ticket is not None:
            continue
        if length is None:
            slots[index] = replace(slot, unknown=False)
            continue
        is_as_believed = slot is ended or _fits(slot.entry, length)
        if length == 0 or not is_as_believed:
            slots[index] = Slot(None, slot.released, unknown=length > LENGTH_SLACK)
    return tuple(slots)


def _slot_of_finished(
    entry: Entry | None,
    before: Sequence[Slot],
    lengths: Lengths,
    predicted: int,
) -> int:
    """Find a request's slot by its length. Of equal ones, a slot whose length has changed wins."""
    ranks = {}
    for index, length in enumerate(lengths):
        if length and _fits(entry, length):
            is_unchanged = _error(before[index].entry, length) == 0
            ranks[index] = (_error(entry, length), is_unchanged, index != predicted)
    return min(ranks, key=ranks.__getitem__, default=predicted)


def _slot_of_cancelled(
    entry: Entry | None,
    before: Sequence[Slot],
    lengths: Lengths,
    predicted: int,
) -> int:
    """Find the slot of a request that gave no count. It is still busy, or has a new length."""
    ranks = {}
    for index, (slot, length) in enumerate(zip(before, lengths, strict=True)):
        if slot.ticket is not None:
            continue
        if length is None:
            ranks[index] = (0, index != predicted)
        elif length > LENGTH_SLACK and not _fits(slot.entry, length):
            ranks[index] = (_error(entry, length), index != predicted)
    return min(ranks, key=ranks.__getitem__, default=predicted)


def _error(entry: Entry | None, length: int) -> int:
    if entry is None:
        return sys.maxsize
    return abs(entry.length - length)


def _fits(entry: Entry | None, length: int) -> bool:
    return _error(entry, length) <= LENGTH_SLACK
