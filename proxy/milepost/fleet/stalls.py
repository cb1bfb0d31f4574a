"""Tell a backend that is stuck from one that is silent because it is working.

The evidence, strongest first:

1. A byte of any answer is progress.
2. The engine says that it is working, or that it is not (`Engine.activity`), and its counters move or stand still.
3. A backend that answers no probe cannot show anything.
4. One that answers probes and says no more is believed for as long as its requests could need.

A client that leaves is no evidence. There are two verdicts. A *stalled* backend is passed over where there is another,
which costs little if that is wrong. A *frozen* one has its requests ended, and may be killed, so that takes far longer.

Times are on the `LoopClock`, which leaves out Milepost's own lag and the time for which its machine slept.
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
MUTE_FROZEN_SECONDS = 45.0  # without any answer, from an engine that serves HTTP apart from its computing
FROZEN_SECONDS = 120.0  # the least, on any other evidence
MAX_BATCH_SECONDS = 1800.0  # for one batch at an unknown speed, or one save
MAX_STEP_SECONDS = 120.0  # of silence that a save or a restore adds to its request's
BATCH_TOKENS = 2048
BATCH_SLOWDOWN = 20.0  # of a larger batch, deep in a long prompt, against the measured rate
SLOWEST_PREFILL = 10.0  # tokens a second, unless the backend has been measured to be near that
SLOWEST_OUTPUT = 1.0
SLOWDOWN = 4.0  # of a long prefill, against the measured rate


class Probe(Enum):
    """How a probe ended."""

    ANSWERED = auto()
    SLOW = auto()  # the process answered, and a later call timed out, as one does that waits for the batch
    REFUSED = auto()  # the process answered that it cannot serve, or broke off
    MUTE = auto()  # nothing came


class Unanswered(Enum):
    """These stand for the counters of an engine whose work loop gave no answer."""

    UNEXPLAINED = auto()
    DURING_STEP = auto()  # a save or a restore was holding it


@dataclass(frozen=True, slots=True)
class Stall:
    reason: str
    certain: bool = False  # no prefill can explain it
    frozen: bool = False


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
        """Return what the backend owes it, or None while it waits for its client instead."""

    def escape(self, stall: Stall) -> None:
        """Leave the stalled backend, if that is better than staying."""


@dataclass(slots=True)
class Evidence:
    """What one backend has lately shown."""

    probe: Probe = Probe.ANSWERED  # the latest
    failing_since: float = math.inf  # when the first of the probes that it has failed was sent
    mute_since: float = math.inf  # the same, for those to which nothing came
    unanswered: int = 0  # probes in a row
    failures: int = 0  # the same, leaving out those while it was busy
    longest_pause: float = 0.0  # for which it was mute and then went on
    heard: float = -math.inf  # when it last sent a byte of an answer
    counted: float = 0.0  # when its counters were first seen at their present values
    activity: Activity = field(default_factory=Activity)
    requests: set[Watched] = field(default_factory=set)

    def waits(self, prefill_rate: float | None) -> list[Wait]:
        """Note the progress of its requests, and list those that wait for it."""
        for request in self.requests:
            if request.heard is not None:
                self.note_progress(request.heard)
        return [wait for request in self.requests if (wait := request.wait(prefill_rate))]

    def note_progress(self, when: float) -> None:
        self.heard = max(self.heard, when)

    def note_probe(self, asked: float, probe: Probe) -> None:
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
        if activity.counters != self.activity.counters:
            self.counted = now
        self.activity = activity

    def note_exit(self) -> None:
        """Forget what a process showed that has ended."""
        self.failing_since = self.mute_since = math.inf
        self.unanswered = 0
        self.activity = Activity()

    @property
    def has_open_question(self) -> bool:
        """Tell whether its last report may be the start of a freeze. It is then asked again, with a request or none."""
        activity = self.activity
        if activity.counters is None or self.heard > self.counted:
            return False
        return activity.working is not None or activity.counters is Unanswered.DURING_STEP


def silence(evidence: Evidence, waits: list[Wait], now: float) -> float:
    """Return the seconds for which the backend has owed a byte and sent none."""
    since = min((wait.since for wait in waits), default=now)
    return now - max(since, evidence.heard)


def find_stall(
    evidence: Evidence, waits: list[Wait], now: float, *, always_answers: bool, prefill_rate: float | None
) -> Stall | None:
    """Return why the backend must be passed over, or None."""
    if stall := _standstill(evidence, waits, now, prefill_rate):
        return stall
    if evidence.activity.working:
        return None
    if evidence.unanswered:
        return _unanswered_probes(evidence, waits, now, always_answers)
    quiet = silence(evidence, waits, now)
    if quiet < STALL_SECONDS:
        return None
    if evidence.activity.working is False:
        return Stall("it has requests and shows no work on them")
    if quiet < sum(wait.allowance for wait in waits):
        return None
    return Stall("it has been silent for longer than its requests can need")


def _standstill(evidence: Evidence, waits: list[Wait], now: float, prefill_rate: float | None) -> Stall | None:
    """Judge an engine whose counters stand still for longer than one step of its work can take."""
    activity = evidence.activity
    if activity.counters is None:
        return None
    if activity.counters is Unanswered.UNEXPLAINED or activity.generating:
        step_seconds = 0.0
    elif activity.counters is Unanswered.DURING_STEP or not prefill_rate or not all(wait.plain for wait in waits):
        step_seconds = MAX_BATCH_SECONDS
    else:
        step_seconds = BATCH_SLOWDOWN * BATCH_TOKENS / prefill_rate
    still = now - max(evidence.counted, evidence.heard)
    if still < max(step_seconds, STALL_SECONDS):
        return None
    return Stall("its work has stood still, although it answers probes", certain=True, frozen=still >= FROZEN_SECONDS)


def _unanswered_probes(evidence: Evidence, waits: list[Wait], now: float, always_answers: bool) -> Stall | None:
    """Judge a backend that fails its probes. One failure counts for nothing.

    An engine that may compute on its HTTP thread is allowed twice the longest pause from which it has come back.
    """
    stall_after = STALL_SECONDS
    frozen_after = MUTE_FROZEN_SECONDS
    if not always_answers:
        pause = min(2 * evidence.longest_pause, MAX_BATCH_SECONDS)
        need = min(sum(wait.allowance for wait in waits), MAX_BATCH_SECONDS)
        stall_after = max(STALL_SECONDS, pause)
        frozen_after = max(FROZEN_SECONDS, pause, need)
    if evidence.unanswered < 2 or now - max(evidence.failing_since, evidence.heard) < stall_after:
        return None
    frozen = now - max(evidence.mute_since, evidence.heard) >= frozen_after
    return Stall("it answers neither requests nor probes", certain=always_answers, frozen=frozen)


def allowance(fields: Mapping[str, Any], request: RoutingRequest, prefill_rate: float | None) -> float:
    """Return the longest silence that a request for text can explain, on a very slow machine."""
    prefill = request.prompt.tokens / min(SLOWEST_PREFILL, (prefill_rate or math.inf) / SLOWDOWN)
    if fields.get("stream") is True and not fields.get("tools"):  # some engines hold back a call until it is whole
        return prefill
    return prefill + (request.max_output or math.inf) / SLOWEST_OUTPUT
