"""A few whole prompts, least recently used first out, with no states but their ends."""

from milepost.sim.model import Tokens
from rig.engines.caches.base import Cache, Start, Task
from rig.engines.tokens import common_prefix, starts_with

SMALL_TAIL = 16  # an entry that differs from a new one by no more than this is not worth a place


class EntryCache(Cache):
    def __init__(self, entries: int = 1, *, trimmable: bool = True) -> None:
        self._capacity, self._trimmable = entries, trimmable
        self._entries: list[Tokens] = []  # least recently used first

    def begin(self, task: Task) -> Start:
        best = max(self._entries, key=lambda entry: self._usable(entry, task.tokens), default=())
        if cached := self._usable(best, task.tokens):
            self._entries.remove(best)
            self._entries.append(best)
        # A state that cannot rewind is saved before the reply's header, which the next turn may not repeat.
        saved = task.tokens if self._trimmable else task.tokens[: max(task.turn_starts(), default=None)]
        if saved:
            kept = [entry for entry in self._entries if not self._replaces(saved, entry)]
            self._entries = [*kept, saved][-self._capacity :]
        return Start(cached)

    def end(self, task: Task, start: Start, output: Tokens) -> None:
        """Only prompts are stored."""

    def wipe(self) -> None:
        self._entries.clear()

    def _usable(self, entry: Tokens, prompt: Tokens) -> int:
        if self._trimmable:
            return min(common_prefix(entry, prompt), len(prompt) - 1)
        return len(entry) if len(entry) < len(prompt) and starts_with(prompt, entry) else 0

    def _replaces(self, new: Tokens, old: Tokens) -> bool:
        shared = common_prefix(new, old)
        lost = len(old) - shared
        return lost == 0 or (self._trimmable and lost <= SMALL_TAIL and shared > lost)
