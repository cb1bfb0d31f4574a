"""Rank the guesses at a llama.cpp server's flags by how well each predicts its counts.

Each guess has a mirror. The *leader*, which has mispredicted the fewest requests, makes the
decisions. The others are its *rivals*, and one that falls far behind is dropped.

Only the leader follows each request as it happens. The rivals matter only when a count may tell
them from it, so until then their steps wait in a *backlog*. A request that is short, or has no
count, matters to them only for the slot that it takes from a later one. So of a long run of such
requests they follow just the last few.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from milepost.core.request import RoutingRequest, Usage
from milepost.engines.llamacpp.cache.mirror import LlamaMirror
from milepost.insight.gain import MAX_DEFERRED, SHORT_PROMPT

HEAD_START = 0.5  # of each guess over the next, in mispredictions
MAX_LAG = 8.0  # mispredictions behind the leader, at which a guess is dropped


class _Step(NamedTuple):
    """The start or the end of a request, which the rivals have yet to follow."""

    ticket: int
    follow: Callable[[], None]


class Contest:
    """The mirrors of one server, under the guesses that are still in the running."""

    def __init__(self, mirrors: Sequence[LlamaMirror]) -> None:
        """Take a mirror for each guess, the likeliest first."""
        self.leader = mirrors[0]
        self._errors = {mirror: rank * HEAD_START for rank, mirror in enumerate(mirrors)}
        self._backlog: list[_Step] = []
        self._skippable: deque[int] = deque()  # the tickets that have both their steps there

    @property
    def mirrors(self) -> Iterable[LlamaMirror]:
        """Return every mirror, for reading. The rivals may lack the steps in the backlog."""
        return self._errors

    def caught_up(self) -> list[LlamaMirror]:
        """Have the rivals work off the backlog, and return every mirror that is left."""
        backlog = self._backlog
        self._backlog = []
        self._skippable.clear()
        for step in backlog:
            step.follow()
        return list(self._errors)

    def begin(self, ticket: int, request: RoutingRequest, hint: int | None, now: float) -> None:
        """Follow a request that is being sent."""
        self.leader.begin(ticket, request, hint, now)
        follow = partial(self._rivals_begin, ticket, request, hint, now)
        self._backlog.append(_Step(ticket, follow))

    def finish(self, ticket: int, usage: Usage, now: float) -> None:
        """Follow a request's end, and rank the guesses if its count may tell them apart."""
        mispredicted = self.leader.finish(ticket, usage, now)
        start_is_in_backlog = any(step.ticket == ticket for step in reversed(self._backlog))
        follow = partial(self._rivals_finish, ticket, usage, now, mispredicted)
        self._backlog.append(_Step(ticket, follow))

        has_telling_count = usage.cached is not None and usage.reached > SHORT_PROMPT
        if mispredicted or has_telling_count:
            self.caught_up()
        elif start_is_in_backlog:
            self._skippable.append(ticket)
        if len(self._skippable) > MAX_DEFERRED:
            oldest = self._skippable.popleft()
            self._backlog = [step for step in self._backlog if step.ticket != oldest]

    def keep(self, mirrors: Sequence[LlamaMirror]) -> None:
        """Choose the leader among these caught-up mirrors. Drop others, and those far behind."""
        errors = self._errors
        self.leader = min(mirrors, key=errors.__getitem__)
        too_many = errors[self.leader] + MAX_LAG
        self._errors = {mirror: errors[mirror] for mirror in mirrors if errors[mirror] < too_many}

    def promote(self, mirror: LlamaMirror) -> None:
        """Put a caught-up mirror in the lead, by no more than a head start."""
        if mirror is not self.leader:
            self._errors[mirror] = self._errors[self.leader] - HEAD_START
            self.leader = mirror

    def _rivals(self) -> list[LlamaMirror]:
        return [mirror for mirror in self._errors if mirror is not self.leader]

    def _rivals_begin(
        self, ticket: int, request: RoutingRequest, hint: int | None, now: float
    ) -> None:
        for rival in self._rivals():
            rival.begin(ticket, request, hint, now)

    def _rivals_finish(
        self, ticket: int, usage: Usage, now: float, leader_mispredicted: bool | None
    ) -> None:
        """Have the rivals follow a request's end, and rank the guesses by how they predicted it."""
        mispredicted = {self.leader: leader_mispredicted}
        for rival in self._rivals():
            mispredicted[rival] = rival.finish(ticket, usage, now, teach=False)
        guesses_differ = {True, False} <= set(mispredicted.values())
        if guesses_differ:
            for mirror in self._errors:
                self._errors[mirror] += bool(mispredicted[mirror])
            self.keep(list(self._errors))
