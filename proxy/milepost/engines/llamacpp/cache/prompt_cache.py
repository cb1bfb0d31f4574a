"""llama.cpp's prompt cache (`--cache-ram`), as a value.

The engine drops its oldest entries first, so an entry is gone once it and all newer ones have
outgrown the cache together. The most that they have come to is that entry's *peak*. No route shows
the capacity, so entries stay listed past its estimate, in case a count shows that it is larger.

Each candidate tries out a change to the cache, so no common step visits every entry in Python.
Most candidates try the same change, so its result is remembered.
"""

import sys
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, filterfalse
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
# Older entries are about to leave the list for its own bound, which costs the engine nothing.
MAX_PRICED_ENTRIES = 224
MAX_SKIPPED = 8
MAX_REMEMBERED = 32  # changes, which is a few for each backend that a decision prices
_KEYS = attrgetter("prompt.keys")


@value()
class Limit:
    """The estimate of the cache's size, in tokens' worth of state."""

    capacity: int = UNLIMITED
    checkpoint_tokens: float = 0.0  # what one checkpoint takes
    proven: int = 0  # the most that it has been seen to hold
    hits: int = 0  # the loads from it that have worked, since the last that did not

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
    _lengths: tuple[int, ...] = ()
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
        lengths = tuple(entry.length for entry in entries)
        sizes = tuple(map(limit.size, entries))
        return cls(entries, lengths, sizes, peaks, PrefixIndex(_KEYS, entries))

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
        if not self.entries:
            return None
        best_tokens = 0
        best_share = -1.0
        if held:
            best_tokens = common(held)
            best_share = best_tokens / max(held.length, 1)
        min_tokens = max(best_tokens + 1, MIN_LOADED_SHARE * min(self._lengths))
        close = set(self._index.around(prompt.keys, lambda entry: common(entry) >= min_tokens))
        if not close:
            return None

        best = None
        for entry in filter(close.__contains__, self.surviving(limit)):
            tokens = common(entry)
            if tokens <= best_tokens:
                continue
            share = tokens / max(entry.length, 1)
            if share >= MIN_LOADED_SHARE and share > best_share:
                best = entry
                best_tokens = tokens
                best_share = share
        if best is None:
            return None
        return Cached(best, self._peak_of(best))

    @lru_cache(MAX_REMEMBERED)  # noqa: B019 - it is bounded, and caches are values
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
        lengths = list(self._lengths)
        sizes = list(self._sizes)
        peaks = list(self._all_peaks())
        index = self._index.copy()
        for entry in gone:
            if entry in entries:
                place = entries.index(entry)
                del entries[place], lengths[place], sizes[place], peaks[place]
                index.remove(entry)
        return PromptCache(
            tuple(entries), tuple(lengths), tuple(sizes), tuple(peaks), index, self.skipped
        )

    def _with(self, entry: Entry, size: int) -> "PromptCache":
        """Return a copy with one more entry of `size`. At `MAX_ENTRIES` the oldest is left out."""
        index = self._index.copy()
        oldest = 0
        if len(self.entries) >= MAX_ENTRIES:
            index.remove(self.entries[0])
            oldest = 1
        index.add(entry)
        entries = (*self.entries[oldest:], entry)
        lengths = (*self._lengths[oldest:], entry.length)
        sizes = (*self._sizes[oldest:], size)
        peaks = (*self._peaks[oldest:], 0)
        return PromptCache(entries, lengths, sizes, peaks, index, self.skipped)

    def _peak(self, place: int) -> int:
        return max(self._peaks[place], sum(self._sizes[place:]))

    def _peak_of(self, entry: Entry) -> int:
        return self._peak(self.entries.index(entry))

    def _all_peaks(self) -> Iterator[int]:
        sums_from_newest = list(accumulate(reversed(self._sizes)))
        return map(max, self._peaks, reversed(sums_from_newest))


class Turnover(NamedTuple):
    """The result of a change to the cache."""

    held: frozenset[Entry] = frozenset()  # what the engine has afterwards
    evicted: Sequence[Entry] = ()  # what it had before and has no longer, the oldest first


@lru_cache(MAX_REMEMBERED)
def turnover(before: PromptCache, after: PromptCache, limit: Limit) -> Turnover:
    """Compare a cache before and after a change, if it is of this size."""
    held = frozenset(after.surviving(limit))
    held_before = before.surviving(limit)[-MAX_PRICED_ENTRIES:]
    return Turnover(held, list(filterfalse(held.__contains__, held_before)))


def _contains(longer: Entry, shorter: Entry, output_reused: bool) -> bool:
    """Tell whether one entry holds all of another, whose keys it starts with."""
    if len(longer.prompt.keys) == len(shorter.prompt.keys):
        return longer.length >= shorter.length
    return output_reused or not shorter.output
