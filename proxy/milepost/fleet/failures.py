"""Leave out a backend that fails requests which other backends serve, and try it again later.

An error alone does not say whose fault it is: llama.cpp answers 500 to many bad requests. So a
failure counts against a backend, as a *strike*, only once another backend has served the same
request. An answer that fails after it has begun cannot be sent elsewhere, and counts only while
another backend is serving without a failure.

After `MAX_STRIKES` the backend is left out for a *rest*. Then one request is sent to it as a
*trial*, and it is taken back if it serves that. Times are on the `LoopClock`.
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
    """How one backend's requests have lately ended, and whether it is left out for that."""

    reason: str | None = None  # why it is left out, if it is
    failed_at: float = -math.inf  # when it last failed a request
    broke_at: float = -math.inf  # when it last failed one whose answer had begun
    _served_at: float = -math.inf
    _strikes: dict[int, Failure] = field(default_factory=dict)  # by the request's hash
    _rest_seconds: float = 0.0
    _trial_at: float = math.inf

    @property
    def ended_at(self) -> float:
        """Return when the backend last served or failed a request."""
        return max(self._served_at, self.failed_at)

    def is_due(self, now: float) -> bool:
        """Tell whether the backend has had its rest, so a request that can move may try it."""
        return now >= self._trial_at

    def does_better_than(self, other: "Standing") -> bool:
        """Tell whether this backend has served, and never failed, since the other last served."""
        has_served_since = self._served_at > other._served_at
        has_failed_since = self.failed_at > other._served_at
        return has_served_since and not has_failed_since

    def has_just_broken(self, now: float) -> bool:
        """Tell whether the backend broke off an answer a moment ago, and has served none since."""
        is_recent = now - self.broke_at < FIRST_REST_SECONDS
        return is_recent and self.broke_at >= self._served_at

    def note_served(self, path: str, generated: bool, now: float) -> None:
        """Take back a backend that has served a request.

        Counting tokens needs no accelerator, so a route that has not `generated` anything clears
        only the failures on that route.
        """
        if generated or any(failure.path == path for failure in self._strikes.values()):
            self.clear(now)

    def note_strike(self, request: int, failure: Failure, now: float) -> None:
        """Count a failure of a request that another backend has served, or would have."""
        has_served_since = failure.when < self._served_at
        if self.reason or has_served_since:
            return
        self._strikes[request] = failure
        if len(self._strikes) >= MAX_STRIKES:
            reason = f"it fails requests that other backends serve ({failure.reason})"
            self.leave_out(reason, FIRST_REST_SECONDS, now)

    def leave_out(self, reason: str, rest_seconds: float, now: float) -> None:
        """Leave the backend out, with its first trial after this rest."""
        self.reason = reason
        self._rest_seconds = rest_seconds
        self._trial_at = now + rest_seconds

    def begin_trial(self, now: float) -> None:
        """Put off the next trial however this one ends, so one request at a time takes the risk."""
        self._rest_seconds = min(2 * self._rest_seconds, MAX_REST_SECONDS)
        self._trial_at = now + self._rest_seconds

    def clear(self, now: float) -> None:
        """Take the backend back, and forget its strikes."""
        self.reason = None
        self._served_at = now
        self._strikes.clear()
        self._trial_at = math.inf
