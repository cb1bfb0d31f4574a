"""Track where each session last ran, and how likely it is to return.

The chance of a return prices an eviction: a cached prompt that nobody returns to is free to lose.

A session needs no header. Its *key* is the hash of its last message, which covers all the messages
before it. The next turn still has that message, so it finds its *parent*, and the session moves to
the new key. Cached copies of older turns then belong to no session.

A *label* is a hash of the id that some clients send. It only shows that a client has abandoned one
session for another, as when it compacts its history.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from milepost.core import tuning
from milepost.core.request import RoutingRequest
from milepost.core.value import value
from milepost.scheduler.admission import LiveSessions

# The chance that a session returns, where it is not an ordinary one.
P_SIDE = 0.02  # the client has marked it as a title, a summary or the like
P_ABANDONED = 0.01  # its label has gone on to another session
PINNED_WEIGHT = 50.0  # not a probability: losing it is this much worse than losing any other

RECENT_SECONDS = 600.0  # for which a session counts towards its backend's fullness
MIN_GAP_GUESS = 2  # requests between two turns, however few sessions there are


@value()
class Session:
    """A session, as its last turn left it."""

    backend: str  # where that turn ran
    seen: float  # when it ended
    number: int  # of that turn, among the requests of all sessions
    gap: float  # the usual number of requests from one of its turns to the next
    p_return: float  # the chance that it returns, straight after a turn
    chain: int = 0  # `Prompt.chain`, which is the same for all its turns
    agent: tuple[int, ...] = ()  # a hash of its system prompt and one of its tools' names, if known


class Sessions:
    """The latest sessions of the whole fleet, by their keys."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._sessions = OrderedDict[int, Session]()  # the oldest first
        self._labels = OrderedDict[int, int]()  # the key of each label's session
        # For each backend, when each of its recent sessions was seen, the oldest first.
        self._recent: dict[str, OrderedDict[int, float]] = {}
        self._requests = 0  # served so far
        self.live = defaultdict[str, LiveSessions](LiveSessions)  # by backend
        self.pins: dict[int, float] = {}  # when each pinned chain's pin ends

    def __len__(self) -> int:
        return len(self._sessions)

    def parent(self, request: RoutingRequest) -> int | None:
        """Return the key of the session that a request continues or repeats, if there is one.

        A request with another system prompt and other tools continues nothing. Its client has
        shown the history to a second agent, such as one that takes notes, and the first goes on.
        """
        key = request.latest_hash_in(self._sessions)
        if key is None or _are_two_agents(self._sessions[key].agent, _agent_of(request)):
            return None
        return key

    def backend_of(self, key: int | None) -> str | None:
        """Return the backend on which a known session last ran, or None for no session."""
        if key is None:
            return None
        return self._sessions[key].backend

    def p_return(self, key: int, now: float) -> float:
        """Return the chance that a session sends another turn, or `PINNED_WEIGHT` if it is pinned.

        The chance fades as the requests of other sessions go by.
        """
        session = self._sessions.get(key)
        if session is None:
            return 0.0
        if self.pins and self.pins.get(session.chain, 0.0) > now:
            return PINNED_WEIGHT
        requests_since = self._requests - session.number
        overdue = requests_since / (tuning.OVERDUE_GAPS * session.gap)
        return session.p_return / (1 + overdue**2)

    def p_evicted(self, backend: str) -> float:
        """Return the chance that what goes to a backend's prompt cache is gone when it is wanted.

        It falls for as long as the sessions there return promptly, and find their history cached.
        """
        if backend not in self.live:
            return 1.0
        return 1 / (1 + self.live[backend].routine_turns)

    def count(self, backend: str) -> int:
        """Count the sessions whose last turn went to a backend, and not long ago."""
        return len(self._recent.get(backend, ()))

    def has_turn(self, key: int | None, arrived: float, now: float, turn_seconds: float) -> bool:
        """Tell whether admission lets a session go before those that have had their turn.

        It does if the session is new, is back from a break, or began its own turn only lately.
        """
        if key is None:
            return True
        session = self._sessions[key]
        was_away = arrived - session.seen >= turn_seconds
        if was_away:
            return True
        began = self.live[session.backend].turn_began(key)
        return began is not None and now - began < turn_seconds

    def leave(self, key: int) -> None:
        """Note that a session is no longer live, so that admission keeps no room for it."""
        if key in self._sessions:
            backend = self._sessions[key].backend
            self.live[backend].leave(key)

    def begin(self, ticket: int, request: RoutingRequest, backend: str) -> None:
        """Note that a request has been admitted to a backend, where its session is now live."""
        pause = 0.0
        turn_began = None
        parent = self.parent(request)
        if parent is not None:
            pause = max(request.arrived - self._sessions[parent].seen, 0.0)
            turn_began = self.live[backend].turn_began(parent)
            self.leave(parent)
        self.live[backend].begin(ticket, request, pause, turn_began)

    def advance(self, request: RoutingRequest, backend: str, now: float) -> None:
        """Note that a request has been served, and move its session to the request's key."""
        if not request.message_hashes:
            return
        self._requests += 1

        # A new session is expected to take turns with all the recent ones.
        recent_sessions = sum(map(len, self._recent.values()))
        gap = float(max(recent_sessions, MIN_GAP_GUESS))
        parent = self.parent(request)
        if parent is not None:
            before = self._forget(parent)
            # A known one gets the mean of its usual gap and its latest, but at least half of that.
            usual_and_latest = before.gap + self._requests - before.number
            gap = max(usual_and_latest, gap) / 2
            self._move_label(request)

        p_return = 1.0
        if request.origin.side:
            p_return = P_SIDE
        if request.last_message_hash in self._sessions:
            return  # another agent has this very history, and keeps its key
        chain = request.prompt.chain
        session = Session(backend, now, self._requests, gap, p_return, chain, _agent_of(request))
        self._add(request.last_message_hash, session)

    def snapshot(self) -> tuple[list[tuple[int, Session]], list[tuple[int, int]]]:
        """Return the sessions by their keys, and the keys by their labels, the oldest first."""
        return list(self._sessions.items()), list(self._labels.items())

    def restore(
        self, sessions: Iterable[tuple[int, Session]], labels: Iterable[tuple[int, int]]
    ) -> None:
        """Add part of another replica's `snapshot`."""
        self._labels.update(labels)
        for key, session in sessions:
            self._requests = max(self._requests, session.number)
            self._add(key, session)

    def newest(self) -> Iterator[tuple[int, Session]]:
        """Return the sessions with their keys, the newest first."""
        return reversed(self._sessions.items())

    def forget_chain(self, chain: int) -> None:
        """Forget every branch of one conversation."""
        keys = [key for key, session in self._sessions.items() if session.chain == chain]
        for key in keys:
            self._forget(key)

    def clear(self) -> None:
        """Forget everything but the pins."""
        self._sessions.clear()
        self._labels.clear()
        self._recent.clear()
        self.live.clear()
        self._requests = 0

    def _add(self, key: int, session: Session) -> None:
        self._sessions[key] = session
        is_likely_to_return = session.p_return > P_SIDE
        if is_likely_to_return:
            recent = self._recent.setdefault(session.backend, OrderedDict())
            recent[key] = session.seen
        if len(self._sessions) > self._capacity:
            self._forget(self._first_to_go())
        self._expire(session.seen)

    def _move_label(self, request: RoutingRequest) -> None:
        """Move a request's label to its session, and take the one that had it for abandoned.

        Only a session's later turns do this. A side request may have the same label, marked or not,
        but it is never continued.
        """
        if request.origin.session_label is None or request.origin.side:
            return
        old_key = self._labels.pop(request.origin.session_label, None)
        if old_key is not None and old_key in self._sessions:
            abandoned = self._forget(old_key)
            self._sessions[old_key] = replace(abandoned, p_return=P_ABANDONED)
        self._labels[request.origin.session_label] = request.last_message_hash
        if len(self._labels) > self._capacity:
            self._labels.popitem(last=False)

    def _forget(self, key: int) -> Session:
        session = self._sessions.pop(key)
        if session.backend in self._recent:
            self._recent[session.backend].pop(key, None)
        return session

    def _first_to_go(self) -> int:
        """Return the key of the oldest session that has no pin, or else of the oldest of all."""
        for key, session in self._sessions.items():
            if session.chain not in self.pins:
                return key
        return next(iter(self._sessions))

    def _expire(self, now: float) -> None:
        """Drop the pins that have ended, and stop counting sessions that are no longer recent."""
        if self.pins and min(self.pins.values()) <= now:
            self.pins = {chain: until for chain, until in self.pins.items() if until > now}
        recent_since = now - RECENT_SECONDS
        for recent in self._recent.values():
            while recent and next(iter(recent.values())) < recent_since:
                recent.popitem(last=False)


def _agent_of(request: RoutingRequest) -> tuple[int, ...]:
    """Return a request's `Session.agent`. The order of its tools makes no difference."""
    if request.traits is None:
        return ()
    return request.traits.system.whole, sum(name for name, _ in request.traits.tools)


def _are_two_agents(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """Tell whether two requests are known to differ both in system prompt and in tools."""
    if not one or not other:
        return False
    return one[0] != other[0] and one[1] != other[1]
