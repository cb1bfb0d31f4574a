"""Leave out a backend that fails requests which other backends serve, and try it again later.

An error alone does not say whose fault it is: llama.cpp answers 500 to many bad requests. So a failure counts against a
backend only once another backend has served the same request. An answer that fails after it has begun cannot be sent
elsewhere, and counts only while another backend is serving without a failure. Times are on the `LoopClock`.
"""

import math
from dataclasses import dataclass, field

MAX_STRIKES = 3  # different requests, with none served between them
FIRST_REST_SECONDS = 5.0  # doubled after each trial that fails
MAX_REST_SECONDS = 60.0


@dataclass(frozen=True, slots=True)
class Failure:
    """One request that a backend has failed."""

    when: float
    reason: str  # it never quotes the request or the answer
    path: str


@dataclass(slots=True)
class Standing:
    """What one backend's requests have lately got."""

    reason: str | None = None  # why it is left out, if it is
    failed_at: float = -math.inf
    broke_at: float = -math.inf  # the same, for an answer that had begun
    _served_at: float = -math.inf
    _strikes: dict[int, Failure] = field(default_factory=dict)  # by request
    _rest: float = 0.0
    _trial_at: float = math.inf

    @property
    def ended_at(self) -> float:
        """Return when it last served or failed a request."""
        return max(self._served_at, self.failed_at)

    def is_due(self, now: float) -> bool:
        """Tell whether it is left out and has rested, so that a request which can still move may try it."""
        return now >= self._trial_at

    def does_better_than(self, other: "Standing") -> bool:
        """Tell whether it has served a request since the other last did, and has failed none since then."""
        return self._served_at > other._served_at and self.failed_at <= other._served_at

    def has_just_broken(self, now: float) -> bool:
        return self.broke_at >= self._served_at and now - self.broke_at < FIRST_REST_SECONDS

    def note_served(self, path: str, generated: bool, now: float) -> None:
        """Take it back. Counting tokens needs no accelerator, so such a route clears only its own failures."""
        if generated or any(failure.path == path for failure in self._strikes.values()):
            self.clear(now)

    def note_strike(self, request: int, failure: Failure, now: float) -> None:
        """Count a failure of a request that another backend has served, or would have."""
        if self.reason or failure.when < self._served_at:
            return
        self._strikes[request] = failure
        if len(self._strikes) >= MAX_STRIKES:
            self.leave_out(f"it fails requests that other backends serve ({failure.reason})", FIRST_REST_SECONDS, now)

    def leave_out(self, reason: str, rest: float, now: float) -> None:
        self.reason = reason
        self._rest = rest
        self._trial_at = now + rest

    def begin_trial(self, now: float) -> None:
        """Put off the next trial, so that only one request at a time takes the risk, however this one ends."""
        self._rest = min(2 * self._rest, MAX_REST_SECONDS)
        self._trial_at = now + self._rest

    def clear(self, now: float) -> None:
        self.reason = None
        self._served_at = now
        self._strikes.clear()
        self._trial_at = math.inf
