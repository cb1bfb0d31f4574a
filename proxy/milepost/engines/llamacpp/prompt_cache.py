"""llama.cpp's prompt cache, as a value. Each candidate tries a change to it, so no common step visits every entry."""

import sys
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

from milepost.core.entry import Entry
from milepost.core.prefix_index import PrefixIndex
from milepost.core.prompt import Prompt
from milepost.core.value import value

Common = Callable[[Entry], int]

UNLIMITED = sys.maxsize
LOAD_FROM = 0.25  # an entry is loaded only if this much of it matches
MOST_ENTRIES = 256
MOST_SKIPPED = 8
_KEYS = attrgetter("prompt.keys")


@value()
class Limit:
    """The cache's size, in tokens' worth of state. No route shows it, so it is an estimate."""

    capacity: int = UNLIMITED
    checkpoint_tokens: float = 0.0  # what one checkpoint takes
    proven: int = 0  # the most that it has been seen to hold

    def size(self, entry: Entry) -> int:
        return entry.length + int(self.checkpoint_tokens * (1 + len(entry.checkpoints)))


class Cached(NamedTuple):
    entry: Entry
    peak: int = 0  # the most that it and newer entries came to


@value(eq=False)
class PromptCache:
    """The entries of the cache. It drops its oldest first, so one is gone once it and all newer ones outgrow it.

    Entries stay listed past the estimated capacity, in case a count shows that it is larger.
    """

    entries: tuple[Entry, ...] = ()  # oldest first
    _sizes: tuple[int, ...] = ()
    _peaks: tuple[int, ...] = ()  # as of the last removal; since then the sums have only grown
    _index: PrefixIndex[Entry] = PrefixIndex(_KEYS)
    skipped: tuple[Cached, ...] = ()  # the latest that were larger than the whole cache

    @classmethod
    def of(cls, cached: Iterable[Cached], limit: Limit) -> "PromptCache":
        rows = list(cached)[-MOST_ENTRIES:]
        entries, peaks = tuple(row.entry for row in rows), tuple(row.peak for row in rows)
        return cls(entries, tuple(map(limit.size, entries)), peaks, PrefixIndex(_KEYS, entries))

    def listed(self) -> list[Cached]:
        return [*map(Cached, self.entries, self._all_peaks())]

    def surviving(self, limit: Limit) -> tuple[Entry, ...]:
        places = range(len(self.entries))
        if not places or self._peak(0) <= limit.capacity:
            return self.entries
        return self.entries[bisect_left(places, True, key=lambda place: self._peak(place) <= limit.capacity) :]

    def better(self, held: Entry | None, prompt: Prompt, common: Common, limit: Limit) -> Cached | None:
        """Find what the engine would load in place of `held`: it must share more, and lose less of itself."""
        ceiling = max(map(common, self._index.near(prompt.keys)), default=0)
        most, share = (common(held), common(held) / max(held.length, 1)) if held else (0, -1.0)
        if ceiling <= most or ceiling < LOAD_FROM * min(entry.length for entry in self.entries):
            return None
        best = None
        for entry in self.surviving(limit):
            match = common(entry)
            if match > most and (kept := match / max(entry.length, 1)) >= LOAD_FROM and kept > share:
                best, most, share = entry, match, kept
                if most >= ceiling:
                    break
        return Cached(best, self._peak(self.entries.index(best))) if best else None

    def save(self, new: Entry, limit: Limit, output_reused: bool) -> "PromptCache":
        """Copy a slot in. Nothing changes if it is there already, and it replaces the entries that it contains."""
        for longer in self._index.extending(new.prompt.keys):
            if _contains(longer, new, output_reused) and self._peak(self.entries.index(longer)) <= limit.capacity:
                return self
        if (size := limit.size(new)) > limit.capacity:
            others = [each for each in self.skipped if each.entry is not new]
            return replace(self, skipped=(*others, Cached(new, size))[-MOST_SKIPPED:])
        shorter = self._index.along(new.prompt.keys)
        return self.without([entry for entry in shorter if _contains(new, entry, output_reused)])._with(new, size)

    def without(self, gone: Sequence[Entry]) -> "PromptCache":
        if not gone:
            return self
        entries, sizes, peaks, index = [*self.entries], [*self._sizes], [*self._all_peaks()], self._index.copy()
        for entry in filter(entries.__contains__, gone):
            place = entries.index(entry)
            del entries[place], sizes[place], peaks[place]
            index.remove(entry)
        return PromptCache(tuple(entries), tuple(sizes), tuple(peaks), index, self.skipped)

    def _with(self, entry: Entry, size: int) -> "PromptCache":
        index, start = self._index.copy(), int(len(self.entries) >= MOST_ENTRIES)
        if start:
            index.remove(self.entries[0])
        index.add(entry)
        entries, sizes = (*self.entries[start:], entry), (*self._sizes[start:], size)
        return PromptCache(entries, sizes, (*self._peaks[start:], 0), index, self.skipped)

    def _peak(self, place: int) -> int:
        return max(self._peaks[place], sum(self._sizes[place:]))

    def _all_peaks(self) -> Iterator[int]:
        return map(max, self._peaks, reversed([*accumulate(reversed(self._sizes))]))


def _contains(longer: Entry, shorter: Entry, output_reused: bool) -> bool:
    """Tell whether one entry holds all of another, whose keys it starts with."""
    if len(longer.prompt.keys) == len(shorter.prompt.keys):
        return longer.length >= shorter.length
    return output_reused or not shorter.output
