"""llama.cpp's prompt cache (`--cache-ram`), as a value.

The engine drops its oldest entries first, so an entry is gone once it and all newer ones have
outgrown the cache together. The most that they have come to is that entry's *peak*. No route shows
the capacity, so entries stay listed past its estimate, in case a count shows that it is larger.

Each candidate tries out a change to the cache, so no common step visits every entry.
"""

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

Common = Callable[[Entry], int]  # counts the tokens that a prompt shares with an entry

UNLIMITED = sys.maxsize
MIN_LOADED_SHARE = 0.25  # an entry is loaded only if this much of it matches
MAX_ENTRIES = 256
MAX_SKIPPED = 8
_KEYS = attrgetter("prompt.keys")


@value()
class Limit:
    """The estimate of the cache's size, in tokens' worth of state."""

    capacity: int = UNLIMITED
    checkpoint_tokens: float = 0.0  # what one checkpoint takes
    proven: int = 0  # the most that it has been seen to hold

    def size(self, entry: Entry) -> int:
        """Return the room that an entry takes: its tokens, its state and its checkpoints."""
        n_states = 1 + len(entry.checkpoints)
        return entry.length + int(self.checkpoint_tokens * n_states)


class Cached(NamedTuple):
    """An entry of the prompt cache, with its peak."""

    entry: Entry
    peak: int = 0


@value(eq=False)
class PromptCache:
    """The entries of the cache. Every change returns a new one."""

    entries: tuple[Entry, ...] = ()  # oldest first
    _sizes: tuple[int, ...] = ()
    _peaks: tuple[int, ...] = ()  # as of the last removal; since then the sums have only grown
    _index: PrefixIndex[Entry] = PrefixIndex(_KEYS)
    skipped: tuple[Cached, ...] = ()  # the latest that were larger than the whole cache

    @classmethod
    def of(cls, cached: Iterable[Cached], limit: Limit) -> "PromptCache":
        """Return a cache of the latest of these entries, which come oldest first."""
        latest = list(cached)[-MAX_ENTRIES:]
        entries = tuple(entry for entry, _ in latest)
        peaks = tuple(peak for _, peak in latest)
        return cls(entries, tuple(map(limit.size, entries)), peaks, PrefixIndex(_KEYS, entries))

    def listed(self) -> list[Cached]:
        """List every entry, whether or not the engine is believed to have it still."""
        return list(map(Cached, self.entries, self._all_peaks()))

    def surviving(self, limit: Limit) -> tuple[Entry, ...]:
        """Return the entries that the engine still has, if its cache is of this size."""

        def survives(place: int) -> bool:
            return self._peak(place) <= limit.capacity

        if not self.entries or survives(0):
            return self.entries
        oldest = bisect_left(range(len(self.entries)), True, key=survives)
        return self.entries[oldest:]

    def better(
        self,
        held: Entry | None,
        prompt: Prompt,
        common: Common,
        limit: Limit,
    ) -> Cached | None:
        """Find what the engine would load in place of `held`.

        That entry must share more tokens with the prompt, and keep a larger share of itself.
        """
        best_tokens = 0
        best_share = -1.0
        if held:
            best_tokens = common(held)
            best_share = best_tokens / max(held.length, 1)
        max_tokens = max(map(common, self._index.near(prompt.keys)), default=0)
        if max_tokens <= best_tokens:
            return None
        if max_tokens < MIN_LOADED_SHARE * min(entry.length for entry in self.entries):
            return None

        best = None
        for entry in self.surviving(limit):
            tokens = common(entry)
            if tokens <= best_tokens:
                continue
            share = tokens / max(entry.length, 1)
            if share >= MIN_LOADED_SHARE and share > best_share:
                best = entry
                best_tokens = tokens
                best_share = share
                if tokens >= max_tokens:
                    break
        if best is None:
            return None
        return Cached(best, self._peak_of(best))

    def save(self, new: Entry, limit: Limit, output_reused: bool) -> "PromptCache":
        """Copy a slot in, unless it is there already. It replaces the entries that it contains."""
        for longer in self._index.extending(new.prompt.keys):
            if _contains(longer, new, output_reused) and self._peak_of(longer) <= limit.capacity:
                return self
        size = limit.size(new)
        if size > limit.capacity:
            others = [cached for cached in self.skipped if cached.entry is not new]
            return replace(self, skipped=(*others, Cached(new, size))[-MAX_SKIPPED:])
        shorter = self._index.along(new.prompt.keys)
        replaced = [entry for entry in shorter if _contains(new, entry, output_reused)]
        return self.without(replaced)._with(new, size)

    def without(self, gone: Sequence[Entry]) -> "PromptCache":
        """Return the cache without these entries."""
        if not gone:
            return self
        entries = list(self.entries)
        sizes = list(self._sizes)
        peaks = list(self._all_peaks())
        index = self._index.copy()
        for entry in gone:
            if entry in entries:
                place = entries.index(entry)
                del entries[place], sizes[place], peaks[place]
                index.remove(entry)
        return PromptCache(tuple(entries), tuple(sizes), tuple(peaks), index, self.skipped)

    def _with(self, entry: Entry, size: int) -> "PromptCache":
        index = self._index.copy()
        oldest = 0
        if len(self.entries) >= MAX_ENTRIES:
            index.remove(self.entries[0])
            oldest = 1
        index.add(entry)
        entries = (*self.entries[oldest:], entry)
        sizes = (*self._sizes[oldest:], size)
        peaks = (*self._peaks[oldest:], 0)
        return PromptCache(entries, sizes, peaks, index, self.skipped)

    def _peak(self, place: int) -> int:
        return max(self._peaks[place], sum(self._sizes[place:]))

    def _peak_of(self, entry: Entry) -> int:
        return self._peak(self.entries.index(entry))

    def _all_peaks(self) -> Iterator[int]:
        sums_from_newest = list(accumulate(reversed(self._sizes)))
        return map(max, self._peaks, reversed(sums_from_newest))


def _contains(longer: Entry, shorter: Entry, output_reused: bool) -> bool:
    """Tell whether one entry holds all of another, whose keys it starts with."""
    if len(longer.prompt.keys) == len(shorter.prompt.keys):
        return longer.length >= shorter.length
    return output_reused or not shorter.output
