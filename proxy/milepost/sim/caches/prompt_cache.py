"""This module models llama.cpp's prompt cache, which keeps copies of slots in the host's RAM."""

from milepost.sim.caches.history import History
from milepost.sim.tokens import Tokens, common_prefix, starts_with

LEAST_KEPT = 0.25  # the part of an entry that a prompt must share in order to take it


class PromptCache:
    """Sizes are in tokens. A hybrid model's recurrent state, and each checkpoint, counts as `state_tokens`."""

    def __init__(self, capacity: float, state_tokens: float) -> None:
        self.capacity = capacity
        self._state_tokens = state_tokens
        self.entries: list[History] = []  # oldest first

    def save(self, history: History) -> None:
        """Add a copy of a slot, in place of the entries that it extends and of the oldest if room is short.

        Nothing changes if the slot is larger than the whole cache, or if an entry already covers it.
        That entry does not even become the newest.
        """
        if not history.tokens or self._size(history) > self.capacity:
            return
        if any(starts_with(entry.tokens, history.tokens) for entry in self.entries):
            return
        self.entries = [entry for entry in self.entries if not starts_with(history.tokens, entry.tokens)]
        self.entries.append(history)
        while sum(map(self._size, self.entries)) > self.capacity:
            del self.entries[0]

    def take_better(self, current: History, prompt: Tokens) -> History:
        """Remove and return the entry that suits the prompt better than the slot does, or else return `current`.

        An entry wins only if it shares more tokens and also loses a smaller part of itself.
        """
        best, best_shared = current, common_prefix(current.tokens, prompt)
        best_kept = best_shared / len(current.tokens) if current.tokens else 0.0
        for entry in self.entries:
            shared = common_prefix(entry.tokens, prompt)
            kept = shared / len(entry.tokens)
            if kept >= LEAST_KEPT and kept > best_kept and shared > best_shared:
                best, best_shared, best_kept = entry, shared, kept
        if best is not current:
            self.entries.remove(best)
        return best

    def _size(self, history: History) -> float:
        return len(history.tokens) + (1 + len(history.checkpoints)) * self._state_tokens
