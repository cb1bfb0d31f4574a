"""One conversation, and a bounded chain of checkpoints along it, as Strata keeps them."""

from itertools import count, pairwise
from typing import Literal

from milepost.sim.caches.base import Cache, Start, Task
from milepost.sim.tokens import Tokens, common_prefix

SHORTEST_ROOT = 2048


class ChainCache(Cache):
    def __init__(self, checkpoints: int = 6, *, every: int = 16384, policy: Literal["lru", "spread"] = "lru") -> None:
        self._capacity, self._every, self._policy = checkpoints, every, policy
        self._history: Tokens = ()
        self._last_used: dict[int, int] = {}  # by position
        self._ticks = count()
        self._busy = False

    @property
    def checkpoints(self) -> list[int]:
        return sorted(self._last_used)

    def can_begin(self, task: Task) -> bool:
        return not self._busy

    def begin(self, task: Task) -> Start:
        reach = min(common_prefix(self._history, task.tokens), len(task.tokens) - 1)
        resume = max(position for position in (0, len(self._history), *self._last_used) if position <= reach)
        self._last_used = {position: tick for position, tick in self._last_used.items() if position <= resume}
        if resume in self._last_used:
            self._use(resume)
        for position in self._new_checkpoints(task, resume):
            self._use(position)
        self._history, self._busy = task.tokens, True
        return Start(resume)

    def end(self, task: Task, start: Start, output: Tokens) -> None:
        self._history, self._busy = task.tokens + output, False

    def wipe(self) -> None:
        self._history = ()
        self._last_used.clear()

    def _new_checkpoints(self, task: Task, resume: int) -> list[int]:
        turns = task.turn_starts()
        positions = set(turns[-1:])
        if resume == 0 and len(turns) > 1 and turns[1] >= SHORTEST_ROOT:
            positions.add(turns[1])
        if self._every:
            positions.update(range(resume + self._every, len(task.tokens), self._every))
        return sorted(position for position in positions if position > resume)

    def _use(self, position: int) -> None:
        self._last_used[position] = next(self._ticks)
        if len(self._last_used) > self._capacity:
            del self._last_used[self._victim()]

    def _victim(self) -> int:
        chain = self.checkpoints
        by_age = sorted(chain, key=self._last_used.__getitem__)
        if self._capacity < 2:
            return by_age[0]
        if self._policy == "lru" or self._capacity < 4 or not self._every:
            return next(position for position in by_age if position != chain[0])

        candidates = [position for position in by_age[:-2] if position != chain[0]]
        before = {later: earlier for earlier, later in pairwise(chain)}
        after = dict(pairwise([*chain, chain[-1]]))
        for position in candidates:
            if before[position] // self._every == position // self._every:  # not the first in its span
                return position
        return min(sorted(candidates), key=lambda position: after[position] - before[position])
