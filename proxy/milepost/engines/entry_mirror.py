"""A cache of a few whole prompts, which leave in least-recently-used order. The rules are SwiftLM's."""

from dataclasses import replace

from milepost.core.entry import ATTENTION, Entry, MemoryType
from milepost.core.prompt import Prompt
from milepost.core.protocols import SnapshotEntry
from milepost.core.request import Loss, RoutingRequest
from milepost.core.retention import Pressure
from milepost.engines.memory_type import MemoryTypeEstimator
from milepost.engines.mirror import BaseMirror

Entries = tuple[Entry, ...]  # least recently used first

TRAILING_TOKENS = 16


class EntryMirror(BaseMirror):
    def __init__(self, memory_type: MemoryTypeEstimator, capacity: int) -> None:
        super().__init__(memory_type)
        self._capacity = capacity
        self._entries: Entries = ()

    def entries(self) -> Entries:
        return self._entries

    def relieve(self, pressure: Pressure) -> int:
        """Drop what memory pressure would, and return how many entries that was."""
        before, self._entries = self._entries, self._entries[-1:] if pressure == "warning" else ()
        return len(before) - len(self._entries)

    def _result(self, request: RoutingRequest, source: Entry | None, reuse: int, now: float) -> Entry:
        prompt = request.prompt
        if self.memory_type.current != ATTENTION and prompt.last_message_end:
            prompt = prompt.cut(prompt.last_message_end)  # before the output's header, where the next turn still agrees
        return Entry(prompt, now, request.last_message_hash)

    def _losses(self, request: RoutingRequest, source: Entry | None, result: Entry) -> tuple[Loss, ...]:
        hit, _ = best_match(self._entries, result.prompt, self.memory_type.current)
        _, evicted = self._saved(result, hit)
        return tuple(self._loss(entry, [result]) for entry in evicted)

    def _store(self, request: RoutingRequest, result: Entry, hit: Entry | None, output: int) -> None:
        self._entries, _ = self._saved(result, hit)

    def _saved(self, result: Entry, hit: Entry | None) -> tuple[Entries, Entries]:
        held = refresh(self._entries, hit, result.used) if hit else self._entries
        return save(held, result, self.memory_type.current, self._capacity)

    def _restore(self, stored: SnapshotEntry) -> None:
        self._entries = (*self._entries, stored.entry)[-self._capacity :]

    def _empty(self) -> None:
        self._entries = ()


def best_match(entries: Entries, prompt: Prompt, kind: MemoryType) -> tuple[Entry | None, int]:
    """Find the entry with the longest usable match, the more recent on a tie, and the length of that match."""
    best, longest = None, 0
    for entry in entries:
        usable = entry.resume(entry.common(prompt), kind)
        if usable and usable >= longest:
            best, longest = entry, usable
    return best, longest


def refresh(entries: Entries, hit: Entry, now: float) -> Entries:
    if hit not in entries:
        return entries
    return (*(entry for entry in entries if entry is not hit), replace(hit, used=now))


def save(entries: Entries, new: Entry, kind: MemoryType, capacity: int) -> tuple[Entries, Entries]:
    """Give the entries that stay, and those pushed out for lack of room."""
    held = (*(entry for entry in entries if not _supersedes(new, entry, kind)), new)
    excess = max(len(held) - max(capacity, 1), 0)
    return held[excess:], held[:excess]


def _supersedes(new: Entry, old: Entry, kind: MemoryType) -> bool:
    shared = old.common(new.prompt)
    lost = old.prompt.tokens - shared
    trimmable = kind == ATTENTION or max(old.length, new.length) <= kind.whole
    return not lost or (trimmable and lost <= TRAILING_TOKENS and shared > lost)
