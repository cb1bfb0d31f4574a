"""Decide when a request must wait, because its prefill would push live sessions out of a cache.

When the live sessions outgrow a cache, each evicts the next before that one returns, wherever they
are placed. The one eviction control that every engine obeys is to let fewer of them run at a time.

A session is *live* while it has a request running, and afterwards until it is overdue by its own
last pause. So a session needs no header, one that has ended or turned slow soon gives up its place,
and a slow chat holds none. Only a large prefill waits, and only while the backend has other work.
A session that waits is no longer live.

Sessions take turns at the cache, and in this module a *turn* is such a stretch of time, with many
requests in it. A session that has been live for `turn_seconds` has had its turn, and its room no
longer keeps a newcomer out. It is then the one that waits, for as long as `patience` allows.

Only a paged cache of known size gets admission. The size of llama.cpp's is a guess, and requests
would wait beside idle slots.
"""

import math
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
OVERDUE_PAUSES = 2  # a session is overdue once it has been away for this many times its pause
MAX_GRACE_SECONDS = 1.0  # for which a session stays live after an answer, whatever its own pause
MAX_LIVE_PAUSE = 30.0  # seconds; a client that pauses for longer is not waiting on a tool
MAX_PAUSES = 16  # from which the usual pause is taken
MAX_LIVE = 4096  # on one backend; past that, those that are due to expire first do so at once


@dataclass(slots=True, eq=False)
class LiveSession:
    """A session for which a backend's cache should keep room."""

    prompt: Prompt  # of its latest request
    key: int  # the hash of its last message
    pause: float  # seconds between its latest request and the answer before
    turn_began: float | None  # when its first answer since it was let in ended; None until then


class _Expiry(NamedTuple):
    """The time at which an idle session stops being live."""

    at: float
    ticket: int  # breaks a tie, since sessions cannot be compared
    session: LiveSession


class LiveSessions:
    """The live sessions of one backend, and the tokens that they take up in its cache.

    A live session is either *running* a request, or *idle* between two.
    """

    def __init__(self) -> None:
        self.tokens = 0  # with each shared prefix counted once
        self.tokens_unshared = 0  # as in a cache that keeps a whole copy of each prompt
        self.routine_turns = 0  # in a row; see `note_prefill`
        self._pauses = deque[float](maxlen=MAX_PAUSES)  # the latest, of any session
        self._index = PrefixIndex[LiveSession](attrgetter("prompt.keys"))
        self._running: dict[int, LiveSession] = {}  # by ticket
        self._idle: dict[int, LiveSession] = {}  # by key
        self._expiries: list[_Expiry] = []  # a heap, which may name sessions that have left

    def __len__(self) -> int:
        return len(self._running) + len(self._idle)

    @property
    def usual_pause(self) -> float:
        """Return the seconds that usually pass between an answer and its session's next request."""
        if not self._pauses:
            return IDLE_SECONDS
        return median(self._pauses)

    @property
    def return_at_once(self) -> bool:
        """Tell whether the sessions usually send their next request straight after an answer."""
        return self.usual_pause <= IDLE_SECONDS

    @property
    def idle_after(self) -> float:
        """Return the seconds with no request after which the backend counts as idle.

        The answers of one batch end together, so a backend is often empty while its sessions are
        just about to return.
        """
        if not self.return_at_once:
            return 0.0
        return min(OVERDUE_PAUSES * self.usual_pause, IDLE_SECONDS)

    def begin(
        self, ticket: int, request: RoutingRequest, pause: float, turn_began: float | None = None
    ) -> None:
        """Count the session of a request that starts now. `pause` is 0 for a new session."""
        session = LiveSession(request.prompt, request.last_message_hash, pause, turn_began)
        self._running[ticket] = session
        if pause:
            self._pauses.append(pause)
        self._count_tokens(session, sign=1)
        self._index.add(session)

    def note_prefill(self, ticket: int, prefilled: int) -> None:
        """Count a running request as a routine turn, if it came promptly and was mostly cached."""
        session = self._running.get(ticket)
        if session is None or not session.pause:  # a new session could not have been cached
            return
        if session.pause <= MAX_LIVE_PAUSE and prefilled < session.prompt.tokens / 2:
            self.routine_turns += 1
        else:
            self.routine_turns = 0

    def end(self, ticket: int, may_return: bool, now: float, took: float = math.inf) -> None:
        """Note that a request has ended, which `took` so many seconds.

        If its session may return, it stays live until it is overdue.
        """
        session = self._running.pop(ticket, None)
        if session is None:
            return
        if session.turn_began is None:
            session.turn_began = now
        self.leave(session.key)  # a twin may have that key, as after a retry
        self._idle[session.key] = session

        expires = now
        if may_return:
            expires += _seconds_until_overdue(session, self.usual_pause + took)
        heappush(self._expiries, _Expiry(expires, ticket, session))
        self.expire(now)

    def leave(self, key: int | None) -> None:
        """Stop counting the idle session that has this key, if there is one."""
        if key in self._idle:
            session = self._idle.pop(key)
            self._index.remove(session)
            self._count_tokens(session, sign=-1)

    def expire(self, now: float) -> None:
        """Stop counting the overdue sessions.

        That depends on the time alone, so any replica may do it whenever it looks.
        """
        expiries = self._expiries
        while expiries and (expiries[0].at <= now or len(expiries) > MAX_LIVE):
            session = heappop(expiries).session
            is_still_idle = self._idle.get(session.key) is session
            if is_still_idle:
                self.leave(session.key)

    def turn_began(self, key: int) -> float | None:
        """Return when an idle session's turn began, or None if no such session is live."""
        if key not in self._idle:
            return None
        return self._idle[key].turn_began

    def tokens_giving_way(self, began_by: float) -> int:
        """Count the tokens that sessions whose turn began by that time would give up to a newcomer.

        Their system prompts do not count, since others share them.
        """
        return sum(
            session.prompt.tokens - session.prompt.system_end
            for session in chain(self._running.values(), self._idle.values())
            if session.turn_began is not None and session.turn_began <= began_by
        )

    def added_by(self, prompt: Prompt) -> int:
        """Count the tokens of a prompt that no live session has."""
        shared = [prompt.common(other.prompt) for other in self._index.near(prompt.keys)]
        return prompt.tokens - max(shared, default=0)

    def share_of(self, capacity: Capacity, prompt: Prompt, parent: int | None) -> float:
        """Return the share of a cache that the live sessions and a new prompt would fill together.

        It is above 1 if they do not fit. `parent` is the session that the prompt continues.
        """
        if capacity.shares_prefixes:
            return (self.tokens + self.added_by(prompt)) / max(capacity.tokens, 1)

        # This cache keeps whole entries, and the prompt takes the place of its own session's.
        entries = len(self) + 1
        tokens = self.tokens_unshared + prompt.tokens
        if parent is not None and parent in self._idle:
            entries -= 1
            tokens -= self._idle[parent].prompt.tokens
        entry_size = tokens / entries + capacity.tokens_per_entry
        room = capacity.tokens + capacity.entries * entry_size
        return entries * entry_size / room

    def _count_tokens(self, session: LiveSession, sign: int) -> None:
        """Add a session's tokens to the sums, or subtract them. It must not be in the index."""
        self.tokens_unshared += sign * session.prompt.tokens
        if self.tokens_unshared:
            self.tokens += sign * self.added_by(session.prompt)
        else:
            # Equal blocks of estimated prompts can differ in length, so the sum may have drifted.
            self.tokens = 0


def _seconds_until_overdue(session: LiveSession, usual_cycle: float) -> float:
    """Return how long a session stays live after an answer.

    Its client may first send a side request, which takes a `usual_cycle`: a pause and an answer.
    Beyond that, keeping room for an agent that has ended would only hold up its successor.
    """
    grace = min(max(OVERDUE_PAUSES * usual_cycle, IDLE_SECONDS), MAX_GRACE_SECONDS)
    if session.pause > MAX_LIVE_PAUSE:
        return grace
    return max(OVERDUE_PAUSES * session.pause, grace)


class Standing(NamedTuple):
    """What admission knows of one request and one backend's cache."""

    live: LiveSessions  # never empty
    has_turn: bool  # the request goes before the sessions that have had their turn
    overloaded: bool  # requests already wait for room there


def turn_seconds(backend: BackendState) -> float:
    """Return the length of a session's turn at a backend's cache.

    Each change of turns costs a prefill, so a cache that fills slowly has long turns.
    """
    if not backend.peak_prefill_rate:
        return MIN_TURN_SECONDS
    seconds_to_fill = backend.mirror.capacity.tokens / backend.peak_prefill_rate
    return max(MIN_TURN_SECONDS, tuning.FILLS_IN_A_TURN * seconds_to_fill)


def must_wait(
    candidate: Candidate,
    request: RoutingRequest,
    backend: BackendState,
    standing: Standing,
    now: float,
) -> bool:
    """Tell whether a candidate must wait for room in its backend's cache.

    It must if the backend has other work, the cache would be overfull, and its prefill is large.

    In a cache that is overfull by some tokens, every session loses that many between its requests,
    so even a cached request counts them as prefill. That is certain only where sessions return at
    once. With longer pauses the live ones are a guess, and a cached request that waits loses more
    than it spares.
    """
    live = standing.live
    prompt = request.prompt
    is_idle = not backend.busy_slots and now - (backend.idle_since or 0.0) >= live.idle_after
    if is_idle:
        return False

    room = backend.mirror.capacity.tokens
    is_entering = candidate.reuse < prompt.tokens / 2
    if is_entering and standing.overloaded:
        room *= 1 - tuning.GROWTH_SHARE
    excess = live.tokens + live.added_by(prompt) - room
    if excess > 0 and standing.has_turn:
        excess -= live.tokens_giving_way(began_by=now - turn_seconds(backend))
    if excess <= 0:
        return False

    prefill: float = prompt.tokens - candidate.reuse
    if live.return_at_once:
        at_risk = max(candidate.reuse - prompt.system_end, 0)
        prefill += min(excess, at_risk)
    small_prefill = tuning.SMALL_PREFILL * live.tokens_unshared / len(live)
    return prefill > small_prefill
