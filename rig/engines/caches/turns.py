"""SwiftLM's prompt cache, for each kind of model."""

from typing import Literal, NamedTuple

from milepost.sim.model import Tokens
from rig.engines.caches.base import Cache, Start, Task
from rig.engines.tokens import common_prefix


class Saved(NamedTuple):
    tokens: Tokens
    states: tuple[int, ...] = ()  # of a hybrid model, before the end


class TurnCache(Cache):
    def __init__(
        self, entries: int = 1, *, kind: Literal["attention", "hybrid", "window"] = "attention", window: int = 1024
    ) -> None:
        self._capacity, self._kind, self._window = entries, kind, window
        self.entries: list[Saved] = []  # most recently used first

    def begin(self, task: Task) -> Start:
        if not task.keep:
            return Start(0)
        best = max(self.entries, key=lambda entry: self._usable(entry, task.tokens), default=Saved(()))
        if cached := self._usable(best, task.tokens):
            self.entries.remove(best)
            self.entries.insert(0, best)
        turns = task.turn_starts()
        tokens = task.tokens if self._kind == "attention" else task.tokens[: turns[-1]]
        states = self._states(best, cached, turns) if self._kind == "hybrid" else ()
        others = [entry for entry in self.entries if not self._replaces(tokens, entry.tokens)]
        self.entries = [Saved(tokens, states), *others][: self._capacity]
        return Start(cached)

    def end(self, task: Task, start: Start, output: Tokens) -> None:
        """Only prompts are stored."""

    def wipe(self) -> None:
        self.entries.clear()

    def _rewinds(self, tokens: Tokens) -> bool:
        return self._kind == "attention" or (self._kind == "window" and len(tokens) <= self._window)

    def _usable(self, entry: Saved, prompt: Tokens) -> int:
        shared = min(common_prefix(entry.tokens, prompt), len(prompt) - 1)
        if self._kind == "hybrid":
            return max(position for position in (0, *entry.states, len(entry.tokens)) if position <= shared)
        return shared if self._rewinds(entry.tokens) or len(entry.tokens) - shared <= 1 else 0

    def _replaces(self, new: Tokens, old: Tokens) -> bool:
        shared = common_prefix(new, old)
        stale = len(old) - shared
        return stale == 0 or (self._rewinds(new) and stale <= 16 and shared > stale)

    def _states(self, source: Saved, cached: int, turns: list[int]) -> tuple[int, ...]:
        taken = [cached or turns[1]]
        for turn in turns:
            if turn >= taken[-1] + 2048:
                taken.append(turn)
        states = sorted({*(state for state in source.states if state <= cached), *taken} - {turns[-1]})
        while len(states) > 4:
            inner = zip(states, states[1:], states[2:], strict=False)
            states.remove(min(inner, key=lambda three: min(three[1] - three[0], three[2] - three[1]))[1])
        return tuple(states)
