"""One live conversation with a bounded chain of checkpoints, and some parked ones, as Strata keeps them."""

from copy import deepcopy
from dataclasses import dataclass, field
from itertools import count
from typing import Literal

from milepost.sim.model import Tokens
from rig.engines.caches import thinning
from rig.engines.caches.base import Cache, Start, Task
from rig.engines.tokens import common_prefix, starts_with


@dataclass(slots=True)
class Session:
    history: Tokens = ()
    last_used: dict[int, int] = field(default_factory=dict)  # by checkpoint
    tails: set[int] = field(default_factory=set)
    pin: int | None = None
    kept: bool = True

    def resume_point(self, prompt: Tokens) -> int:
        reach = min(common_prefix(self.history, prompt), len(prompt) - 1)
        states = (0, len(self.history) if self.kept else 0, *self.last_used)
        return max(position for position in states if position <= reach)


class ChainCache(Cache):
    def __init__(
        self,
        checkpoints: int = 6,
        *,
        every: int = 16384,
        policy: Literal["lru", "log", "spread"] = "lru",
        chunk: int | None = None,
        shortest_root: int = 2048,
        tail: bool = False,
        parked: int = 0,
        shortest_parked: int = 0,
    ) -> None:
        """Without `chunk`, periodic checkpoints fall exactly `every` tokens apart."""
        self._capacity, self._every, self._policy = checkpoints, every, policy
        self._chunk, self._shortest_root, self._tail = chunk, shortest_root, tail
        self._most_parked, self._shortest_parked = parked, shortest_parked
        self.live = Session()
        self.parked: list[Session] = []  # oldest first
        self._ticks = count()
        self._busy = False

    @property
    def checkpoints(self) -> list[int]:
        return sorted(self.live.last_used)

    def can_begin(self, task: Task) -> bool:
        return not self._busy

    def begin(self, task: Task) -> Start:
        resume = self._mount(task) if self._capacity else 0
        live = self.live
        live.last_used = {position: tick for position, tick in live.last_used.items() if position <= resume}
        live.tails &= live.last_used.keys()
        pinning = task.pin is not None and task.keep and self._capacity >= 3 and task.pin < len(task.tokens) - 1
        if pinning:
            live.pin = task.pin
        if live.pin not in live.last_used and not (pinning and (live.pin or 0) > resume):
            live.pin = None
        if resume in live.last_used:
            self._take(resume)
        self._read(task, resume)
        live.history, live.kept, self._busy = task.tokens, task.keep, True
        return Start(resume)

    def end(self, task: Task, start: Start, output: Tokens) -> None:
        self.live.history, self._busy = task.tokens + output, False

    def wipe(self) -> None:
        self.live, self.parked = Session(), []

    def saved(self) -> Session:
        """What a file holds."""
        return Session(self.live.history, dict.fromkeys(self.checkpoints[-1:], -1), kept=self.live.kept)

    def restore(self, session: Session) -> None:
        self.live = deepcopy(session)

    def _mount(self, task: Task) -> int:
        outgoing, resume = self.live, self.live.resume_point(task.tokens)
        best = max(self.parked, key=lambda session: session.resume_point(task.tokens), default=None)
        if best is not None and best.resume_point(task.tokens) > resume:
            self.parked = [session for session in self.parked if session is not best]
            self.live, resume = best, best.resume_point(task.tokens)
            self._park(outgoing)
        elif resume < len(outgoing.history) and resume != task.pin:
            self._park(outgoing)
        return resume

    def _park(self, session: Session) -> None:
        if not self._most_parked or not session.kept or len(session.history) < max(self._shortest_parked, 1):
            return
        others = [
            old
            for old in self.parked
            if not starts_with(session.history, old.history[: max(old.last_used, default=None)])
        ]
        unpinned = [index for index, old in enumerate(others) if old.pin is None]
        if len(others) >= self._most_parked:
            if not unpinned:
                return
            del others[unpinned[0]]
        self.parked = [*others, deepcopy(session)]

    def _read(self, task: Task, resume: int) -> None:
        turns = task.turn_starts()
        rooted = resume == 0 and len(turns) > 1 and 0 < self._shortest_root <= turns[1]
        stops = {*(turns[1:2] if rooted else ()), *(turns[-1:] if task.keep else ()), self.live.pin or 0}
        at = periodic = resume
        while at < len(task.tokens):
            step = at + self._chunk if self._chunk else periodic + (self._every or len(task.tokens))
            at = min(step, len(task.tokens), *(stop for stop in stops if stop > at))
            due = task.keep and 0 < self._every <= at - periodic and at < len(task.tokens)
            periodic = at if due or not task.keep else periodic
            if due or at in stops:
                self._take(at)
            elif self._tail and task.keep and turns and at < turns[-1] <= at + (self._chunk or 0):
                self.live.tails.add(at)
                self._take(at)

    def _take(self, position: int) -> None:
        self.live.last_used[position] = next(self._ticks)
        if len(self.live.last_used) > self._capacity:
            del self.live.last_used[self._victim()]

    def _victim(self) -> int:
        chain, live = self.checkpoints, self.live
        by_age = sorted(chain, key=live.last_used.__getitem__)
        if self._capacity < 2:
            return by_age[0]
        movable = [position for position in by_age if position not in (chain[0], live.pin)]
        older = [position for position in movable if position != by_age[-1]]
        if tails := live.tails.intersection(older):
            return min(tails)
        if self._policy == "log" and self._every and older:
            return thinning.logarithmic(chain, older, self._every)
        if self._policy == "spread" and self._every and self._capacity >= 4:
            return thinning.milestones(chain, [position for position in older if position != by_age[-2]], self._every)
        return movable[0]
