"""Track where each session last ran, and how likely it is to return. What nobody returns to is free to lose."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from milepost.core import tuning
from milepost.core.request import RoutingRequest
from milepost.core.value import value
from milepost.scheduler.admission import LiveSessions

P_SIDE = 0.02  # the client has marked it as a title, a summary or the like
P_ABANDONED = 0.01  # the client's session has gone on in another chain
PINNED_WEIGHT = 50.0  # in place of a probability: losing it is this much worse than losing any other
RECENT_SECONDS = 600.0


@value()
class Session:
    backend: str
    seen: float
    number: int  # of its last request, among all
    gap: float  # requests between its turns
    p_return: float  # straight after a request
    chain: int = 0


class Sessions:
    """Sessions by the hash of their last message. A turn changes that, which leaves older copies of it dead."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._sessions = OrderedDict[int, Session]()
        self._labels = OrderedDict[int, int]()
        self._recent: dict[str, OrderedDict[int, float]] = {}  # by backend
        self._requests = 0
        self.live = defaultdict[str, LiveSessions](LiveSessions)  # by backend
        self.pins: dict[int, float] = {}  # when each pinned chain's pin ends

    def __len__(self) -> int:
        return len(self._sessions)

    def parent(self, request: RoutingRequest) -> int | None:
        """Find the session that a request continues or repeats."""
        for key in reversed(request.message_hashes):
            if key in self._sessions:
                return key
        return None

    def backend_of(self, key: int | None) -> str | None:
        return None if key is None else self._sessions[key].backend

    def p_return(self, key: int, now: float) -> float:
        session = self._sessions.get(key)
        if session is None:
            return 0.0
        if self.pins and self.pins.get(session.chain, 0.0) > now:
            return PINNED_WEIGHT
        overdue = (self._requests - session.number) / (tuning.OVERDUE_GAPS * session.gap)
        return session.p_return / (1 + overdue**2)

    def count(self, backend: str) -> int:
        """Count the sessions whose last turn went to a backend, and not long ago."""
        return len(self._recent.get(backend, ()))

    def has_turn(self, key: int | None, arrived: float, now: float, turn_seconds: float) -> bool:
        """Tell whether a session goes before those that have had their turn: it is new, was away, or began lately."""
        if key is None:
            return True
        session = self._sessions[key]
        if arrived - session.seen >= turn_seconds:
            return True
        began = self.live[session.backend].turn_began(key)
        return began is not None and now - began < turn_seconds

    def leave(self, key: int) -> None:
        """Note that a session is no longer live."""
        if key in self._sessions:
            self.live[self._sessions[key].backend].leave(key)

    def begin(self, ticket: int, request: RoutingRequest, backend: str) -> None:
        """Note that a request has been admitted."""
        parent = self.parent(request)
        pause, turn_began = 0.0, None
        if parent is not None:
            pause = max(request.arrived - self._sessions[parent].seen, 0.0)
            turn_began = self.live[backend].turn_began(parent)
            self.leave(parent)
        self.live[backend].begin(ticket, request, pause, turn_began)

    def advance(self, request: RoutingRequest, backend: str, now: float) -> None:
        """Note that a request has been served."""
        if not request.message_hashes:
            return
        self._requests += 1
        key, parent = request.last_message_hash, self.parent(request)
        gap = float(max(sum(map(len, self._recent.values())), 2))
        if parent is not None:
            before = self._forget(parent)
            gap = max(before.gap + self._requests - before.number, gap) / 2
            self._relabel(request)
        p_return = P_SIDE if request.side else 1.0
        self._add(key, Session(backend, now, self._requests, gap, p_return, request.prompt.chain))

    def snapshot(self) -> tuple[list[tuple[int, Session]], list[tuple[int, int]]]:
        """List the sessions and the labels, oldest first."""
        return list(self._sessions.items()), list(self._labels.items())

    def restore(self, sessions: Iterable[tuple[int, Session]], labels: Iterable[tuple[int, int]]) -> None:
        self._labels.update(labels)
        for key, session in sessions:
            self._requests = max(self._requests, session.number)
            self._add(key, session)

    def newest(self) -> Iterator[tuple[int, Session]]:
        return reversed(self._sessions.items())

    def forget_chain(self, chain: int) -> None:
        for key in [key for key, session in self._sessions.items() if session.chain == chain]:
            self._forget(key)

    def clear(self) -> None:
        for collection in (self._sessions, self._labels, self._recent, self.live):
            collection.clear()
        self._requests = 0

    def _add(self, key: int, session: Session) -> None:
        self._sessions[key] = session
        if session.p_return > P_SIDE:
            self._recent.setdefault(session.backend, OrderedDict())[key] = session.seen
        self._expire(session.seen)

    def _relabel(self, request: RoutingRequest) -> None:
        """Move the client's id to a chain that has been continued, which a side request with the same id never is."""
        if request.session_label is None or request.side:
            return
        old = self._labels.pop(request.session_label, None)
        if old is not None and old in self._sessions:
            self._sessions[old] = replace(self._forget(old), p_return=P_ABANDONED)
        self._labels[request.session_label] = request.last_message_hash
        if len(self._labels) > self._capacity:
            self._labels.popitem(last=False)

    def _forget(self, key: int) -> Session:
        session = self._sessions.pop(key)
        if session.backend in self._recent:
            self._recent[session.backend].pop(key, None)
        return session

    def _expire(self, now: float) -> None:
        if len(self._sessions) > self._capacity:
            unpinned = (key for key, session in self._sessions.items() if session.chain not in self.pins)
            self._forget(next(unpinned, next(iter(self._sessions))))
        if self.pins and min(self.pins.values()) <= now:
            self.pins = {chain: until for chain, until in self.pins.items() if until > now}
        for recent in self._recent.values():
            while recent and next(iter(recent.values())) < now - RECENT_SECONDS:
                recent.popitem(last=False)
