"""llama.cpp's host cache, as a value. Each offer tries a change to it, so no common step visits every entry."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, takewhile
from typing import NamedTuple

from milepost.cache.entry import Entry
from milepost.cache.prompt import Prompt
from milepost.value import value

Common = Callable[[Entry], int]

LOAD_FROM = 0.25  # a parked entry is loaded only if this much of it matches
MOST_PARKED = 256


class Parked(NamedTuple):
    entry: Entry
    peak: int = 0  # the most tokens that it and newer entries came to


@value(eq=False)
class HostCache:
    """The cache drops its oldest first, so an entry is gone once it and all newer ones have outgrown the cache.

    The size of the cache in tokens is a guess, so entries stay listed past it, in case the guess rises.
    """

    entries: tuple[Entry, ...] = ()  # oldest first
    _lengths: tuple[int, ...] = ()
    _peaks: tuple[int, ...] = ()  # as of the last removal; since then the sums have only grown
    _by_keys: tuple[Entry, ...] = ()  # a prompt's neighbours here share the most with it

    @classmethod
    def of(cls, parked: Iterable[Parked]) -> "HostCache":
        rows = list(parked)[-MOST_PARKED:]
        entries = tuple(row.entry for row in rows)
        lengths, peaks = tuple(entry.length for entry in entries), tuple(row.peak for row in rows)
        return cls(entries, lengths, peaks, tuple(sorted(entries, key=_keys)))

    def parked(self) -> list[Parked]:
        return [*map(Parked, self.entries, self._all_peaks())]

    def surviving(self, capacity: int) -> tuple[Entry, ...]:
        places = range(len(self.entries))
        if not places or self._peak(0) <= capacity:
            return self.entries
        return self.entries[bisect_left(places, True, key=lambda place: self._peak(place) <= capacity) :]

    def better(self, held: Entry | None, prompt: Prompt, common: Common, capacity: int) -> Parked | None:
        """What the engine would load into a slot that holds `held`."""
        place = bisect_left(self._by_keys, prompt.keys, key=_keys)
        ceiling = max(map(common, self._by_keys[max(place - 1, 0) : place + 1]), default=0)
        most, share = (common(held), common(held) / max(held.length, 1)) if held else (0, -1.0)
        if ceiling <= most or ceiling < LOAD_FROM * min(self._lengths):
            return None
        best = None
        for entry in self.surviving(capacity):
            match = common(entry)
            if match > most and (kept := match / max(entry.length, 1)) >= LOAD_FROM and kept > share:
                best, most, share = entry, match, kept
                if most >= ceiling:
                    break
        return Parked(best, self._peak(self.entries.index(best))) if best else None

    def swap(self, leaving: Entry | None, loaded: Entry | None, capacity: int) -> "HostCache":
        """An entry that is already there in full is not parked, and one that is parked replaces its own prefixes."""
        gone = [loaded] if loaded else []
        if leaving is None:
            return self.without(gone)
        keys, length, by_keys = leaving.prompt.keys, leaving.length, self._by_keys
        after = by_keys[bisect_left(by_keys, keys, key=_keys) :]
        for longer in takewhile(lambda entry: entry.prompt.keys.startswith(keys), after):
            if longer.length >= length and self._peak(self.entries.index(longer)) <= capacity:
                return self.without(gone)
        before = reversed(by_keys[: bisect_right(by_keys, keys, key=_keys)])
        shorter = takewhile(lambda entry: keys.startswith(entry.prompt.keys), before)
        gone += [entry for entry in shorter if entry.length <= length and entry is not loaded]
        return self.without(gone)._with(leaving)

    def without(self, gone: Sequence[Entry]) -> "HostCache":
        if not gone:
            return self
        entries, lengths, peaks, by_keys = [*self.entries], [*self._lengths], [*self._all_peaks()], [*self._by_keys]
        for entry in gone:
            place = entries.index(entry)
            del entries[place], lengths[place], peaks[place]
            by_keys.remove(entry)
        return HostCache(tuple(entries), tuple(lengths), tuple(peaks), tuple(by_keys))

    def _with(self, entry: Entry) -> "HostCache":
        by_keys, start = [*self._by_keys], int(len(self.entries) >= MOST_PARKED)
        if start:
            del by_keys[by_keys.index(self.entries[0], bisect_left(by_keys, _keys(self.entries[0]), key=_keys))]
        by_keys.insert(bisect_right(by_keys, entry.prompt.keys, key=_keys), entry)
        entries, lengths = (*self.entries[start:], entry), (*self._lengths[start:], entry.length)
        return HostCache(entries, lengths, (*self._peaks[start:], 0), tuple(by_keys))

    def _peak(self, place: int) -> int:
        """The newest entry stays whatever its size."""
        newest = place == len(self.entries) - 1
        return self._peaks[place] if newest else max(self._peaks[place], sum(self._lengths[place:]))

    def _all_peaks(self) -> Iterator[int]:
        sums = [*accumulate(reversed(self._lengths))]
        return map(max, self._peaks, [*reversed(sums[1:]), 0])


def _keys(entry: Entry) -> bytes:
    return entry.prompt.keys
