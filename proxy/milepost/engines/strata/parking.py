"""Strata's rules for parking, which copies a history to RAM when a request switches from it."""

from dataclasses import dataclass

from milepost.core.entry import Entry
from milepost.engines.strata.checkpoints import pinned_position

Parked = tuple[Entry, ...]  # oldest first


@dataclass(frozen=True, slots=True)
class Parking:
    """The engine's limits on parked histories."""

    slots: int = 0  # 0 parks none
    min_tokens: int = 0  # a shorter history is not parked


def park(parked: Parked, outgoing: Entry, parking: Parking) -> Parked:
    """Return the parked histories once the engine has tried to add `outgoing`.

    It replaces any earlier copy of its own conversation. If the pool is still full, the oldest
    history without a pin makes room. If all have pins, nothing changes.
    """
    if not parking.slots or outgoing.length < parking.min_tokens:
        return parked
    others = [entry for entry in parked if not entry.is_continued_by(outgoing.prompt)]
    if len(others) >= parking.slots:
        unpinned = (entry for entry in others if pinned_position(entry.checkpoints) is None)
        oldest = next(unpinned, None)
        if oldest is None:
            return parked
        others.remove(oldest)
    return (*others, outgoing)
