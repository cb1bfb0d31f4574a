"""Tell a backend that is stuck from one that is silent because it is working.

The evidence, strongest first:

1. A byte of any answer is progress.
2. The engine says that it is working, or that it is not (`Engine.activity`), and its counters move
   or stand still.
3. A backend that answers no probe cannot show anything.
4. One that answers probes and says no more is believed for as long as its requests could need.

A client that leaves is no evidence. There are two verdicts:

- A *stalled* backend is passed over where there is another, which costs little if that is wrong.
- A *frozen* one has its requests ended, and may be killed, so that verdict takes far longer.

Times are on the `LoopClock`, which leaves out Milepost's own lag and the time for which its
machine slept.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Protocol

from milepost.core.request import RoutingRequest
from milepost.engines.base import Activity

STALL_SECONDS = 15.0  # with a round of probes that time out, this stays under 30 s
ASK_SECONDS = 5.0  # of silence, after which the engine is asked what it is doing
MUTE_FROZEN_SECONDS = 45.0  # without any answer, from an engine that serves HTTP while it computes
FROZEN_SECONDS = 120.0  # the shortest time to count as frozen on any other evidence
MAX_BATCH_SECONDS = 1800.0  # for one batch at an unknown speed, or one save
MAX_STEP_SECONDS = 120.0  # of silence that a save or a restore adds to its request's
MIN_UNANSWERED_PROBES = 2  # in a row, for a stall; one failure counts for nothing
BATCH_TOKENS = 2048  # that an engine is assumed to prefill before its counters move
BATCH_SLOWDOWN = 20.0  # of a larger batch, deep in a long prompt, against the measured rate
SLOWEST_PREFILL = 10.0  # tokens a second, unless the backend has been measured to be near that
SLOWEST_OUTPUT = 1.0  # tokens a second
SLOWDOWN = 4.0  # of a long prefill, against the measured rate


class Probe(Enum):
    """How a probe ended."""

    ANSWERED = auto()
    SLOW = auto()  # the process answered, but a later call timed out, as one behind a batch does
    REFUSED = auto()  # the process answered that it cannot serve, or broke off
    MUTE = auto()  # nothing came


class Unanswered(Enum):
    """Why an engine's work loop gave no answer. It stands in for the engine's counters."""

    UNEXPLAINED = auto()
    DURING_STEP = auto()  # a save or a restore was holding it


@dataclass(frozen=True, slots=True)
class Stall:
    """The verdict that a backend is stuck."""

    reason: str
    certain: bool = False  # no prefill can explain it
    frozen: bool = False  # its requests are ended, even those that have nowhere else to go


@dataclass(frozen=True, slots=True)
class Wait:
    """A request to which the backend owes its next byte."""

    since: float
    allowance: float  # the seconds of silence that it can explain
    plain: bool = True  # it is text for a loaded model, so the measured rate applies to it


class Watched(Protocol):
    """A request that a backend is working on."""

    heard: float | None  # when the latest bytes of its answer came

    def wait(self, prefill_rate: float | None) -> Wait | None:
        """Return what the backend owes the request, or None while that waits for its client."""

    def escape(self, stall: Stall) -> None:
        """Leave the stalled backend, if that is better than staying."""


@dataclass(slots=True)
class Liveness:
    """What one backend has lately shown."""

    probe: Probe = Probe.ANSWERED  # how the latest probe ended
    failing_since: float = math.inf  # when the first of the probes that it has failed was sent
    mute_since: float = math.inf  # when the first of those to which nothing came was sent
    unanswered: int = 0  # probes in a row that were refused or mute
    failures: int = 0  # probes in a row that failed in any way, but not while it was busy
    longest_pause: float = 0.0  # for which it was mute and then went on
    heard: float = -math.inf  # when it last sent a byte of an answer
    counters_moved: float = 0.0  # when its counters were first seen at their present values
    activity: Activity = field(default_factory=Activity)
    requests: set[Watched] = field(default_factory=set)

    def waits(self, prefill_rate: float | None) -> list[Wait]:
        """Note the progress of the backend's requests, and list those that wait for it."""
        for request in self.requests:
            if request.heard is not None:
                self.note_progress(request.heard)
        waits = [request.wait(prefill_rate) for request in self.requests]
        return [wait for wait in waits if wait]

    def free_requests(self, stall: Stall) -> None:
        """Tell each of the backend's requests of a stall, so that it can leave."""
        for request in list(self.requests):
            request.escape(stall)

    def note_progress(self, when: float) -> None:
        """Note that the backend has sent a byte of an answer."""
        self.heard = max(self.heard, when)

    def note_probe(self, asked: float, probe: Probe) -> None:
        """Note how the probe that was sent at the time `asked` has ended."""
        self.probe = probe
        if probe is Probe.MUTE:
            self.mute_since = min(self.mute_since, asked)
        else:
            self.longest_pause = max(self.longest_pause, asked - self.mute_since)
            self.mute_since = math.inf
        if probe in (Probe.MUTE, Probe.REFUSED):
            self.failing_since = min(self.failing_since, asked)
            self.unanswered += 1
        else:
            self.failing_since = math.inf
            self.unanswered = 0

    def note_activity(self, activity: Activity, now: float) -> None:
        """Note what the engine says that it is doing, and whether its counters have moved."""
        if activity.counters != self.activity.counters:
            self.counters_moved = now
        self.activity = activity

    def note_exit(self) -> None:
        """Forget what the backend's process showed, now that it has ended."""
        self.failing_since = math.inf
        self.mute_since = math.inf
        self.unanswered = 0
        self.activity = Activity()

    @property
    def has_open_question(self) -> bool:
        """Tell whether the engine's last report may be the start of a freeze.

        The engine is then asked again, whether or not it still has a request.
        """
        activity = self.activity
        if activity.counters is None or self.heard > self.counters_moved:
            return False
        return activity.working is not None or activity.counters is Unanswered.DURING_STEP


def silence(evidence: Liveness, waits: list[Wait], now: float) -> float:
    """Return the seconds for which the backend has owed a byte and sent none."""
    since = min((wait.since for wait in waits), default=now)
    return now - max(since, evidence.heard)


def find_stall(
    evidence: Liveness,
    waits: list[Wait],
    now: float,
    *,
    always_answers: bool,
    prefill_rate: float | None,
) -> Stall | None:
    """Return why the backend must be passed over, or None.

    `always_answers` says that its engine serves HTTP even while it computes.
    """
    if stall := _judge_counters(evidence, waits, now, prefill_rate):
        return stall
    if evidence.activity.working:
        return None
    if evidence.unanswered:
        return _judge_unanswered_probes(evidence, waits, now, always_answers)
    silent_seconds = silence(evidence, waits, now)
    if silent_seconds < STALL_SECONDS:
        return None
    if evidence.activity.working is False:
        return Stall("it has requests and shows no work on them")
    if silent_seconds < _total_allowance(waits):
        return None
    return Stall("it has been silent for longer than its requests can need")


def allowance(
    fields: Mapping[str, Any],
    request: RoutingRequest,
    prefill_rate: float | None,
) -> float:
    """Return the longest silence that a request for text can explain, on a very slow machine."""
    slowest_rate = SLOWEST_PREFILL
    if prefill_rate:
        slowest_rate = min(slowest_rate, prefill_rate / SLOWDOWN)
    prefill_seconds = request.prompt.tokens / slowest_rate
    # Some engines hold back a tool call until it is whole.
    streams_each_token = fields.get("stream") is True and not fields.get("tools")
    if streams_each_token:
        return prefill_seconds
    max_output = request.max_output or math.inf
    return prefill_seconds + max_output / SLOWEST_OUTPUT


def _total_allowance(waits: list[Wait]) -> float:
    """Return the silence that these requests can explain, if they are served one by one."""
    return sum(wait.allowance for wait in waits)


def _judge_counters(
    evidence: Liveness,
    waits: list[Wait],
    now: float,
    prefill_rate: float | None,
) -> Stall | None:
    """Return a stall if an engine's counters have stood still for longer than they can."""
    if evidence.activity.counters is None:
        return None
    still_seconds = now - max(evidence.counters_moved, evidence.heard)
    explained_seconds = _seconds_between_counts(evidence.activity, waits, prefill_rate)
    if still_seconds < max(explained_seconds, STALL_SECONDS):
        return None
    frozen = still_seconds >= FROZEN_SECONDS
    reason = "its work has stood still, although it answers probes"
    return Stall(reason, certain=True, frozen=frozen)


def _seconds_between_counts(
    activity: Activity,
    waits: list[Wait],
    prefill_rate: float | None,
) -> float:
    """Return the longest that a working engine can take to move its counters."""
    if activity.counters is Unanswered.UNEXPLAINED or activity.generating:
        return 0.0
    if activity.counters is Unanswered.DURING_STEP:
        return MAX_BATCH_SECONDS
    if prefill_rate and all(wait.plain for wait in waits):
        return BATCH_SLOWDOWN * BATCH_TOKENS / prefill_rate
    return MAX_BATCH_SECONDS


def _judge_unanswered_probes(
    evidence: Liveness,
    waits: list[Wait],
    now: float,
    always_answers: bool,
) -> Stall | None:
    """Return a stall if a backend has answered neither probes nor requests for too long.

    An engine that may compute on its HTTP thread is allowed twice the longest pause from which
    it has come back.
    """
    if evidence.unanswered < MIN_UNANSWERED_PROBES:
        return None
    stall_after = STALL_SECONDS
    frozen_after = MUTE_FROZEN_SECONDS
    if not always_answers:
        allowed_pause = min(2 * evidence.longest_pause, MAX_BATCH_SECONDS)
        needed_by_requests = min(_total_allowance(waits), MAX_BATCH_SECONDS)
        stall_after = max(STALL_SECONDS, allowed_pause)
        frozen_after = max(FROZEN_SECONDS, allowed_pause, needed_by_requests)

    failing_seconds = now - max(evidence.failing_since, evidence.heard)
    if failing_seconds < stall_after:
        return None
    mute_seconds = now - max(evidence.mute_since, evidence.heard)
    frozen = mute_seconds >= frozen_after
    return Stall("it answers neither requests nor probes", certain=always_answers, frozen=frozen)
