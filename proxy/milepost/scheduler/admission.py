"""Decide when a request must wait, because its prefill would push live sessions out of a backend's cache.

When the live sessions outgrow a cache, each evicts the next before its turn comes, wherever they are placed. The one
eviction control that every engine obeys is to let fewer of them run at a time.

A session is *live* while it has a request running, and afterwards until it is overdue by its own last pause. So a
session needs no header, one that has ended or turned slow soon gives up its place, and a slow chat holds none.
Only a large prefill waits, and only while the backend has other work. A session that waits is no longer live.

Sessions take turns. One that has been live for `turn_seconds` has had its turn, and its room no longer keeps a newcomer
out. It is then the one that waits, for as long as `patience` allows.

Only a paged cache of known size gets admission. llama.cpp's is a guess, and requests would wait beside idle slots.
"""

from collections import deque
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import chain
from operator import attrgetter
from statistics import median
from typing import NamedTuple

from milepost.core import tuning
from milepost.core.backend_state import BackendState
from milepost.core.prefix_index import PrefixIndex
from milepost.core.prompt import Prompt
from milepost.core.protocols import Capacity
from milepost.core.request import Candidate, RoutingRequest

IDLE_SECONDS = 0.25  # the longest that a backend is left empty while a request waits
MIN_TURN_SECONDS = 10.0
MIN_LIVE_SECONDS = 1.0
MAX_LIVE_PAUSE = 30.0  # a client that pauses for longer is not waiting on a tool
MAX_PAUSES = 16
MAX_LIVE = 4096  # on one backend; past that, those that are due to expire first do so at once


@dataclass(slots=True, eq=False)
class LiveSession:
    prompt: Prompt
    key: int  # the hash of its last message
    pause: float  # before its latest request
    turn_began: float | None  # at its first answer since it was let in


class LiveSessions:
    """The live sessions of one backend, and the tokens that they take up with each shared prefix counted once."""

    def __init__(self) -> None:
        self.tokens = 0
        self.tokens_unshared = 0  # as in a cache that keeps a whole copy of each
        self._pauses = deque[float](maxlen=MAX_PAUSES)  # the latest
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
        """Return the seconds with no request after which the backend counts as idle.

        Answers of one batch end together, so it is often empty while its sessions are just about to return.
        """
        return min(2 * self.usual_pause, IDLE_SECONDS) if self.return_at_once else 0.0

    def begin(self, ticket: int, request: RoutingRequest, pause: float, turn_began: float | None = None) -> None:
        session = self._running[ticket] = LiveSession(request.prompt, request.last_message_hash, pause, turn_began)
        if pause:
            self._pauses.append(pause)
        self._count(session, 1)
        self._index.add(session)

    def end(self, ticket: int, may_return: bool, now: float) -> None:
        if (session := self._running.pop(ticket, None)) is None:
            return
        if session.turn_began is None:
            session.turn_began = now
        self.leave(session.key)  # a twin, as after a retry
        self._idle[session.key] = session
        seconds = 2 * session.pause if session.pause <= MAX_LIVE_PAUSE else 0.0
        heappush(self._expiries, (now + may_return * max(seconds, MIN_LIVE_SECONDS), ticket, session))
        self.expire(now)

    def leave(self, key: int | None) -> None:
        """Forget an idle session, which has gone on."""
        if key in self._idle:
            session = self._idle.pop(key)
            self._index.remove(session)
            self._count(session, -1)

    def expire(self, now: float) -> None:
        """Forget the overdue sessions. That depends on the time alone, so any replica may do it whenever it looks."""
        while self._expiries and (self._expiries[0][0] <= now or len(self._expiries) > MAX_LIVE):
            _, _, session = heappop(self._expiries)
            if self._idle.get(session.key) is session:
                self.leave(session.key)

    def turn_began(self, key: int) -> float | None:
        """Return when an idle session's turn began, or None if it is not live."""
        return self._idle[key].turn_began if key in self._idle else None

    def tokens_giving_way(self, began_by: float) -> int:
        """Count the tokens of the sessions whose turn began that early, less the system prompts that others share."""
        return sum(
            session.prompt.tokens - session.prompt.system_end
            for session in chain(self._running.values(), self._idle.values())
            if session.turn_began is not None and session.turn_began <= began_by
        )

    def added_by(self, prompt: Prompt) -> int:
        """Count the tokens of a prompt that no live session has."""
        return prompt.tokens - max([prompt.common(other.prompt) for other in self._index.near(prompt.keys)], default=0)

    def share_of(self, capacity: Capacity, prompt: Prompt, parent: int | None) -> float:
        """Return the share of a cache that the live sessions would fill with this prompt."""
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


class Standing(NamedTuple):
    """How a request stands towards one backend's cache."""

    live: LiveSessions
    has_turn: bool  # it goes before the sessions that have had theirs
    overloaded: bool  # requests already wait for room there


def turn_seconds(backend: BackendState) -> float:
    """Return the length of a turn. Each change of turns costs a prefill, so a cache that fills slowly has long ones."""
    if not backend.peak_prefill_rate:
        return MIN_TURN_SECONDS
    seconds_to_fill = backend.mirror.capacity.tokens / backend.peak_prefill_rate
    return max(MIN_TURN_SECONDS, tuning.FILLS_IN_A_TURN * seconds_to_fill)


def must_wait(
    candidate: Candidate, request: RoutingRequest, backend: BackendState, standing: Standing, now: float
) -> bool:
    """Tell whether a candidate must wait for room in its backend's cache.

    In a cache that is overfull by some tokens, every session loses that many between its turns, so even a cached turn
    counts them as prefill. That is certain only where sessions return at once. With longer pauses the live ones are a
    guess, and a cached turn that waits loses more than it spares.
    """
    live = standing.live
    is_idle = not backend.busy_slots and now - (backend.idle_since or 0.0) >= live.idle_after
    if is_idle:
        return False
    room = backend.mirror.capacity.tokens
    is_entering = candidate.reuse < request.prompt.tokens / 2
    if is_entering and standing.overloaded:
        room *= 1 - tuning.GROWTH_SHARE
    excess = live.tokens + live.added_by(request.prompt) - room
    if excess > 0 and standing.has_turn:
        excess -= live.tokens_giving_way(now - turn_seconds(backend))
    if excess <= 0:
        return False
    prefill: float = request.prompt.tokens - candidate.reuse
    if live.return_at_once:
        at_risk = max(candidate.reuse - request.prompt.system_end, 0)
        prefill += min(excess, at_risk)
    return prefill > tuning.SMALL_PREFILL * live.tokens_unshared / len(live)
