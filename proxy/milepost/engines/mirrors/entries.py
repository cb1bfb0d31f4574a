"""The mirror of a cache of a few whole prompts, which leave in least-recently-used order.

The rules are SwiftLM's. They are pure functions over a tuple of entries, so that the mirror can
try a request out without changing anything.
"""

from dataclasses import replace

from milepost.core.entry import ATTENTION, Entry, MemoryType
from milepost.core.prompt import Prompt
from milepost.core.protocols import SnapshotEntry
from milepost.core.request import Loss, RoutingRequest
from milepost.core.retention import Pressure
from milepost.engines.mirrors.base import BaseMirror
from milepost.engines.mirrors.memory_type import MemoryTypeEstimator

Entries = tuple[Entry, ...]  # least recently used first

MAX_TRAILING_TOKENS = 16  # an entry that differs from a new one in no more is replaced by it


class EntryMirror(BaseMirror):
    """A mirror of at most `capacity` prompts. It keeps no output, since the engine keeps none."""

    def __init__(self, memory_type: MemoryTypeEstimator, capacity: int) -> None:
        super().__init__(memory_type)
        self._capacity = capacity
        self._entries: Entries = ()

    def entries(self) -> Entries:
        """List the entries, least recently used first."""
        return self._entries

    def relieve(self, pressure: Pressure) -> int:
        """Drop what memory pressure would, and return how many entries that was."""
        count_before = len(self._entries)
        if pressure == "warning":
            self._entries = self._entries[-1:]
        else:
            self._entries = ()
        return count_before - len(self._entries)

    def _result(
        self,
        request: RoutingRequest,
        source: Entry | None,
        reuse: int,
        now: float,
    ) -> Entry:
        """Return the entry that the engine caches for a request."""
        prompt = request.prompt
        if self.memory_type.current != ATTENTION and prompt.last_message_end:
            # A model that cannot rewind is saved before the output's header, where the next turn
            # still agrees with it.
            prompt = prompt.cut(prompt.last_message_end)
        return Entry(prompt, now, request.last_message_hash)

    def _losses(
        self,
        request: RoutingRequest,
        source: Entry | None,
        result: Entry,
    ) -> tuple[Loss, ...]:
        hit, _ = best_match(self._entries, result.prompt, self.memory_type.current)
        _, evicted = self._after_saving(result, hit)
        return tuple(self._loss(entry, [result]) for entry in evicted)

    def _store(
        self,
        request: RoutingRequest,
        result: Entry,
        hit: Entry | None,
        output: int,
    ) -> None:
        self._entries, _ = self._after_saving(result, hit)

    def _after_saving(self, result: Entry, hit: Entry | None) -> tuple[Entries, Entries]:
        """Return the entries that would stay after a request, and those that would be evicted."""
        entries = self._entries
        if hit:
            entries = refresh(entries, hit, result.used)
        return save(entries, result, self.memory_type.current, self._capacity)

    def _restore(self, stored: SnapshotEntry) -> None:
        entries = (*self._entries, stored.entry)
        self._entries = entries[-self._capacity :]

    def _empty(self) -> None:
        self._entries = ()


def best_match(entries: Entries, prompt: Prompt, kind: MemoryType) -> tuple[Entry | None, int]:
    """Return the entry with the longest usable match, the more recent on a tie, and that length."""
    best = None
    longest = 0
    for entry in entries:
        usable = entry.resume(entry.common(prompt), kind)
        if usable and usable >= longest:
            best = entry
            longest = usable
    return best, longest


def refresh(entries: Entries, hit: Entry, now: float) -> Entries:
    """Return the entries with `hit` as the most recently used, if it is still among them."""
    if hit not in entries:
        return entries
    others = [entry for entry in entries if entry is not hit]
    return (*others, replace(hit, used=now))


def save(entries: Entries, new: Entry, kind: MemoryType, capacity: int) -> tuple[Entries, Entries]:
    """Return the entries that stay once `new` is saved, and those evicted for lack of room.

    An entry that `new` supersedes is in neither, since nothing is lost with it.
    """
    others = [entry for entry in entries if not _supersedes(new, entry, kind)]
    held = (*others, new)
    room = max(capacity, 1)
    return held[-room:], held[:-room]


def _supersedes(new: Entry, old: Entry, kind: MemoryType) -> bool:
    """Tell whether `new` has all of `old`, or all but a short tail on a model that can rewind."""
    shared = old.common(new.prompt)
    tail = old.prompt.tokens - shared
    if not tail:
        return True
    tail_is_short = tail <= MAX_TRAILING_TOKENS and tail < shared
    return tail_is_short and kind.rewinds_fully(max(old.length, new.length))
