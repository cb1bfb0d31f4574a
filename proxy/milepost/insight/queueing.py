"""Estimate how long the clients of one engine wait for each other, with and without Milepost.

An engine prefills one prompt after another. So where several agents share it, a second of work for
one is also a second of waiting for each other that is queued. How many are queued follows from mean
value analysis of a closed queue, in Schweitzer's approximation. With N clients that are each away
for Z seconds between requests, and S seconds of work for a request, the wait for a first token is

    R = S * (1 + Q),  where  Q = (N - 1) * R / (R + Z)

is the number of others that a request finds queued. That is solved for the real work and for a
direct connection's, and only the difference counts. So equal work gains exactly nothing.
"""

import math
from collections import OrderedDict, deque
from statistics import fmean, median
from typing import NamedTuple

from milepost.core.request import Lease

WINDOW = 16  # the latest requests that are averaged over
MAX_SESSIONS = 256


class _Turn(NamedTuple):
    """One request of a time in which clients worked side by side."""

    session: int  # the ticket of its first request
    real_seconds: float  # of the engine's work
    direct_seconds: float
    away_seconds: float  # from its session's last first token: that reply, and the client's pause


class Queueing:
    """The recent turns of the conversations that share one engine.

    It counts as *shared* for `WINDOW` requests after two have overlapped. Otherwise each one may
    be waiting for the one before, as a sub-agent's does, and nobody queues.
    """

    def __init__(self) -> None:
        self._turns: deque[_Turn] = deque(maxlen=WINDOW)
        self._shared_for = 0  # further requests
        self._shared_since = 0.0
        # By the hash of its last message, each session and when its latest prefill was to end.
        self._sessions = OrderedDict[int, tuple[int, float]]()

    def delay_to_others(self, lease: Lease, extra_seconds: float, *, overlaps: bool) -> float:
        """Take in a request, and return how much longer it would directly have kept others waiting.

        A direct connection works on it for `extra_seconds` more. It `overlaps` a running one.
        """
        if overlaps:
            self._shared_for = WINDOW
        elif self._shared_for:
            self._shared_for -= 1
        else:  # this may be the first of two that overlap
            self._shared_since = lease.started
            self._turns.clear()
        real_seconds = lease.candidate.cost.prefill
        direct_seconds = max(real_seconds + extra_seconds, 0.0)
        self._note_turn(lease, real_seconds, direct_seconds)

        turns = self._turns
        n_clients = len({turn.session for turn in turns})
        if n_clients < 2:
            return 0.0
        away = median(turn.away_seconds for turn in turns)
        real_queue = _others_queued(n_clients, fmean(turn.real_seconds for turn in turns), away)
        direct_queue = _others_queued(n_clients, fmean(turn.direct_seconds for turn in turns), away)
        return direct_seconds * direct_queue - real_seconds * real_queue

    def _note_turn(self, lease: Lease, real_seconds: float, direct_seconds: float) -> None:
        """Keep a request among the turns, if it continues a session and so may come again."""
        request = lease.request
        assert request is not None
        session = lease.ticket
        parent = request.latest_hash_in(self._sessions)
        if parent is not None:
            session, prefill_end = self._sessions.pop(parent)
            away_seconds = max(lease.started - max(prefill_end, self._shared_since), 0.0)
            self._turns.append(_Turn(session, real_seconds, direct_seconds, away_seconds))
        self._sessions[request.last_message_hash] = (session, lease.started + real_seconds)
        if len(self._sessions) > MAX_SESSIONS:
            self._sessions.popitem(last=False)


def _others_queued(n_clients: int, work: float, away: float) -> float:
    """Return Q, from the positive root of R * R - (N * S - Z) * R - S * Z = 0."""
    if not work:
        return 0.0
    overload = n_clients * work - away
    wait = (overload + math.sqrt(overload**2 + 4 * work * away)) / 2
    return wait / work - 1
