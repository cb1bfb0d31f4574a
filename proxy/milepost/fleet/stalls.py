"""Tell a backend that is stuck from one that is silent because it is working.

The evidence, strongest first:

1. A byte of any answer is progress.
2. The engine says that it is working, or that it is not (`Engine.activity`).
3. A backend that answers no probe cannot show anything.
4. One that answers probes and says no more is believed for as long as its requests could need.

Times are on the `LoopClock`, which leaves out Milepost's own lag.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from milepost.core.errors import ProxyError
from milepost.core.request import RoutingRequest
from milepost.engines.base import Activity

STALL_SECONDS = 15.0  # with a round of probes that time out, this stays under 30 s
ASK_SECONDS = 5.0  # of silence, after which the engine is asked what it is doing
LONGEST_BATCH = 900.0  # seconds for which a busy slot's counters may stand still
LONGEST_STEP = 120.0  # seconds that a save or a restore may explain
REST_SECONDS = 60.0  # before a backend that answered probes while it was stuck is given requests again
GIVE_UP_SECONDS = 120.0  # of no answer at all, after which the requests on a backend are ended
SLOWEST_PREFILL = 10.0  # tokens a second, unless the backend has been measured to be near that
SLOWEST_OUTPUT = 1.0
SLOWDOWN = 4.0  # of a long prefill, against the measured rate
HUNG_SECONDS = 0.4  # beyond the expected prefill; a client that leaves sooner has only changed its mind
HUNG_IN_ANSWER_SECONDS = 5.0
MOST_HUNG = 2  # requests given up in a row, after which newer ones explain no silence


class Watched(Protocol):
    """A request that a backend is working on."""

    begun: float
    heard: float | None  # when the latest bytes of its answer came

    def allowance(self, prefill_rate: float | None) -> float | None:
        """Give the seconds of silence that it can explain, or None while it waits for its client instead."""

    def abort(self, error: ProxyError) -> None: ...


@dataclass(slots=True)
class Evidence:
    """What one backend has lately shown."""

    mute_since: float = math.inf  # when the first of the probes that it has left unanswered was sent
    unanswered: int = 0  # probes in a row
    failures: int = 0  # the same, leaving out those while it was busy
    heard: float = -math.inf  # when it last sent a byte of an answer
    advanced: float = -math.inf  # when its counters were last seen to move
    counted: float = 0.0  # when they were first seen at their present values
    activity: Activity = field(default_factory=Activity)
    hung: int = 0  # requests whose clients have given up since it last made progress
    hung_since: float = math.inf  # when the first of those began
    resting_until: float = -math.inf
    requests: set[Watched] = field(default_factory=set)

    def waits(self, prefill_rate: float | None) -> list["Wait"]:
        """Note the progress of its requests, and list those that wait for it."""
        for request in self.requests:
            if request.heard is not None:
                self.note_progress(request.heard)
        allowances = ((request.begun, request.allowance(prefill_rate)) for request in self.requests)
        return [Wait(begun, seconds) for begun, seconds in allowances if seconds is not None]

    def note_given_up(self, request: Watched, prefill_seconds: float, now: float) -> bool:
        """Note that a request's client has left, and tell whether the request had hung."""
        if request.heard is not None:
            hung = self.advanced < request.heard and now - request.heard >= HUNG_IN_ANSWER_SECONDS
        else:
            hung = self.advanced < request.begun and now - request.begun >= HUNG_SECONDS + prefill_seconds
        if hung and self.heard < request.begun:
            self.hung += 1
            self.hung_since = min(self.hung_since, request.begun)
        return hung

    def note_progress(self, when: float) -> None:
        if when > self.heard:
            self.heard = when
            self.hung, self.hung_since, self.resting_until = 0, math.inf, -math.inf

    def note_probe(self, asked: float, answered: bool) -> None:
        if answered:
            self.mute_since, self.unanswered = math.inf, 0
        else:
            self.mute_since, self.unanswered = min(self.mute_since, asked), self.unanswered + 1

    def mute_for(self, now: float) -> float:
        """Give the seconds for which it has answered neither probes nor requests. One timeout counts for nothing."""
        return now - max(self.mute_since, self.heard) if self.unanswered > 1 else 0.0

    def note_activity(self, activity: Activity, now: float) -> None:
        if activity.counters != self.activity.counters:
            self.counted = now
            if activity.counters is not None and self.activity.counters is not None:
                self.advanced = now
        self.activity = activity

    def is_working(self, now: float) -> bool:
        stuck = self.activity.counters is not None and now - self.counted >= LONGEST_BATCH
        return bool(self.activity.working) and not stuck


@dataclass(frozen=True, slots=True)
class Wait:
    """A request to which the backend owes its next byte."""

    since: float
    allowance: float  # the seconds of silence that it can explain


def silence(evidence: Evidence, waits: list[Wait], now: float) -> float:
    """Give the seconds for which the backend has owed a byte and sent none."""
    since = min([evidence.hung_since if evidence.hung >= MOST_HUNG else now, *(wait.since for wait in waits)])
    return now - max(since, evidence.heard)


def stall_reason(evidence: Evidence, waits: list[Wait], now: float) -> str | None:
    """Say why the backend must be left out, or give None."""
    if evidence.is_working(now):
        return None
    if evidence.unanswered:
        return "it answers neither requests nor probes" if evidence.mute_for(now) >= STALL_SECONDS else None
    quiet = silence(evidence, waits, now)
    if quiet < STALL_SECONDS:
        return None
    if evidence.activity.working is not None:
        return "it has requests and shows no work on them"
    if evidence.hung >= MOST_HUNG:
        waits = [wait for wait in waits if wait.since < evidence.hung_since]  # the others may have queued behind one
    if quiet < sum(wait.allowance for wait in waits):
        return None
    return "it has been silent for longer than its requests can need"


def allowance(fields: Mapping[str, Any], request: RoutingRequest, prefill_rate: float | None) -> float:
    """Give the longest silence that a request for text can explain, on a very slow machine."""
    prefill = request.prompt.tokens / min(SLOWEST_PREFILL, (prefill_rate or math.inf) / SLOWDOWN)
    if fields.get("stream") is True and not fields.get("tools"):  # some engines hold back a call until it is whole
        return prefill
    return prefill + (request.max_output or math.inf) / SLOWEST_OUTPUT
