"""Decide when a request must wait, because its prefill would push live sessions out of a backend's cache.

When the live sessions outgrow a cache, each evicts the next before its turn comes, wherever they are placed. The one
eviction control that every engine obeys is to let fewer of them run at a time.

A session is *live* while it has a request running, and afterwards until it is overdue by its own last pause. So a
session needs no header, one that has ended or turned slow soon gives up its place, and a slow chat holds none.
Only a large prefill waits, and only while the backend has other work. A session that waits is no longer live.
"""

from collections import deque
from dataclasses import dataclass
from heapq import heappop, heappush
from operator import attrgetter
from statistics import median

from milepost.core import tuning
from milepost.core.backend_state import BackendState
from milepost.core.prefix_index import PrefixIndex
from milepost.core.prompt import Prompt
from milepost.core.protocols import Capacity
from milepost.core.request import Candidate, RoutingRequest

IDLE_SECONDS = 0.25  # the longest that a backend is left empty while a request waits
LEAST_LIVE_SECONDS = 1.0
LONGEST_LIVE_PAUSE = 30.0  # a client that pauses for longer is not waiting on a tool
MOST_PAUSES = 16
MOST_LIVE = 4096  # on one backend; past that, those that are due to expire first do so at once


@dataclass(slots=True, eq=False)
class LiveSession:
    prompt: Prompt
    key: int  # the hash of its last message
    pause: float  # before its latest request


class LiveSessions:
    """The live sessions of one backend, and the tokens that they take up with each shared prefix counted once."""

    def __init__(self) -> None:
        self.tokens = 0
        self.tokens_unshared = 0  # as in a cache that keeps a whole copy of each
        self._pauses = deque[float](maxlen=MOST_PAUSES)  # the latest
        self._index = PrefixIndex[LiveSession](attrgetter("prompt.keys"))
        self._running: dict[int, LiveSession] = {}  # by ticket
        self._idle: dict[int, LiveSession] = {}  # by key
        self._expiries: list[tuple[float, int, LiveSession]] = []

    def __len__(self) -> int:
        return len(self._running) + len(self._idle)

    @property
    def usual_pause(self) -> float:
        return median(self._pauses) if self._pauses else IDLE_SECONDS

    @property
    def return_at_once(self) -> bool:
        return self.usual_pause <= IDLE_SECONDS

    @property
    def idle_after(self) -> float:
        """Give the seconds with no request after which the backend counts as idle.

        Answers of one batch end together, so it is often empty while its sessions are just about to return.
        """
        return min(2 * self.usual_pause, IDLE_SECONDS) if self.return_at_once else 0.0

    def begin(self, ticket: int, request: RoutingRequest, pause: float) -> None:
        session = self._running[ticket] = LiveSession(request.prompt, request.last_message_hash, pause)
        if pause:
            self._pauses.append(pause)
        self._count(session, 1)
        self._index.add(session)

    def end(self, ticket: int, may_return: bool, now: float) -> None:
        if (session := self._running.pop(ticket, None)) is None:
            return
        self.leave(session.key)  # a twin, as after a retry
        self._idle[session.key] = session
        seconds = 2 * session.pause if session.pause <= LONGEST_LIVE_PAUSE else 0.0
        heappush(self._expiries, (now + may_return * max(seconds, LEAST_LIVE_SECONDS), ticket, session))
        self.expire(now)

    def leave(self, key: int | None) -> None:
        """Forget an idle session, which has gone on."""
        if key in self._idle:
            session = self._idle.pop(key)
            self._index.remove(session)
            self._count(session, -1)

    def expire(self, now: float) -> None:
        """Forget the overdue sessions. That depends on the time alone, so any replica may do it whenever it looks."""
        while self._expiries and (self._expiries[0][0] <= now or len(self._expiries) > MOST_LIVE):
            _, _, session = heappop(self._expiries)
            if self._idle.get(session.key) is session:
                self.leave(session.key)

    def added_by(self, prompt: Prompt) -> int:
        """Count the tokens of a prompt that no live session has."""
        return prompt.tokens - max([prompt.common(each.prompt) for each in self._index.near(prompt.keys)], default=0)

    def share_of(self, capacity: Capacity, prompt: Prompt, parent: int | None) -> float:
        """Give the share of a cache that the live sessions would fill with this prompt."""
        if capacity.shares_prefixes:
            return (self.tokens + self.added_by(prompt)) / max(capacity.tokens, 1)
        own = self._idle.get(parent) if parent is not None else None
        count, tokens = (
            len(self) + (own is None),
            self.tokens_unshared + prompt.tokens - (own.prompt.tokens if own else 0),
        )
        size = tokens / count + capacity.tokens_per_entry
        return count * size / (capacity.tokens + capacity.entries * size)

    def _count(self, session: LiveSession, sign: int) -> None:
        self.tokens_unshared += sign * session.prompt.tokens
        # Equal blocks of estimated prompts can differ in length, so the sum could drift if it were never reset.
        self.tokens = self.tokens + sign * self.added_by(session.prompt) if self.tokens_unshared else 0


def must_wait(
    candidate: Candidate, request: RoutingRequest, backend: BackendState, live: LiveSessions, share: float, now: float
) -> bool:
    """Tell whether a candidate must wait, on a backend whose cache it would fill to `share`.

    In a cache that is overfull by some tokens, every session loses that many between its turns, so even a cached turn
    counts them as prefill. That is certain only where sessions return at once. With longer pauses the live ones are a
    guess, and a cached turn that waits loses more than it spares.
    """
    if share <= 1 or candidate.backed:
        return False
    if not backend.busy_slots and now - (backend.idle_since or 0.0) >= live.idle_after:
        return False
    thrashing = backend.mirror.capacity.shares_prefixes and live.return_at_once
    excess = live.tokens * (1 - 1 / share) if thrashing else 0
    at_risk = max(candidate.reuse - request.prompt.system_end, 0)
    prefill = request.prompt.tokens - candidate.reuse + min(excess, at_risk)
    return prefill > tuning.SMALL_PREFILL * live.tokens_unshared / len(live)
