"""The rules for several conversations in one cache. A tuple of entries runs from least to most recently used."""

from dataclasses import replace
from typing import Literal

from milepost.cache.entry import ATTENTION, Entry, Rewind
from milepost.core.prompt import Prompt

Entries = tuple[Entry, ...]
Pressure = Literal["warning", "critical"]

TRAILING_TOKENS = 16


def sliding_window(length: int) -> Rewind:
    """Once it has wrapped, only the last token can be taken back."""
    return Rewind("window", reach=1, whole=length)


def best_match(entries: Entries, prompt: Prompt, rewind: Rewind) -> tuple[Entry | None, int]:
    """The entry with the longest usable match, the more recent on a tie, and the length of that match."""
    best, longest = None, 0
    for entry in entries:
        usable = entry.resume(entry.common(prompt), rewind)
        if usable and usable >= longest:
            best, longest = entry, usable
    return best, longest


def refresh(entries: Entries, hit: Entry, now: float) -> Entries:
    if hit not in entries:
        return entries
    return (*(entry for entry in entries if entry is not hit), replace(hit, used=now))


def supersedes(new: Entry, old: Entry, rewind: Rewind) -> bool:
    shared = old.common(new.prompt)
    lost = old.prompt.tokens - shared
    if not lost:
        return True
    trimmable = rewind == ATTENTION or max(old.length, new.length) <= rewind.whole
    return trimmable and lost <= TRAILING_TOKENS and shared > lost


def save(entries: Entries, new: Entry, rewind: Rewind, capacity: int) -> tuple[Entries, Entries]:
    """The entries that stay, and those pushed out for lack of room."""
    held = (*(entry for entry in entries if not supersedes(new, entry, rewind)), new)
    excess = max(len(held) - max(capacity, 1), 0)
    return held[excess:], held[:excess]


def relieve(entries: Entries, pressure: Pressure) -> tuple[Entries, int]:
    """The entries that survive memory pressure, and how many did not."""
    kept = entries[-1:] if pressure == "warning" else ()
    return kept, len(entries) - len(kept)
