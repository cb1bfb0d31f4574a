"""How long a prefill takes, and how that is learnt from a backend's own timings.

Each token attends to all those before it, so an engine slows as it goes. At depth n it prefills

    rate / (1 + n / D)

tokens a second. D, the depth of half speed, is about 13,000 on a Mac and 100,000 on the fastest
cards.

D is learnt from the latest long prefills, by a fit that outliers do not move. Some timings always
are outliers: the request queued inside the engine, or shared its batches. The rate then follows
from the backend's mean rate, and the mean depth at which that was measured.
"""

import math
from collections import deque
from collections.abc import Sequence
from statistics import fmean, median
from typing import NamedTuple

DEFAULT_RATE = 1000.0  # tokens a second, until some backend has been measured
DEFAULT_HALF_SPEED_DEPTH = 50_000
HALF_SPEED_DEPTHS = (13_000, 18_000, 25_000, 35_000, 50_000, 70_000, 100_000)  # the choices for D
RATE_MEMORY = 0.9  # what a timing still weighs after the next

MIN_FITTED_TOKENS = 512  # a shorter prefill shows the engine's overhead, and not its depth
MAX_FITTED_WEIGHT = 8192  # a prefill weighs its tokens up to here, so that no single one decides
MIN_FITTED_TIMINGS = 5
MAX_FITTED_TIMINGS = 32
MIN_DEPTH_RANGE = 10_000  # timings that lie closer together cannot tell one D from another


class PrefillSpeed(NamedTuple):
    """A prefill speed is one curve of the form above."""

    rate: float = DEFAULT_RATE  # tokens a second, at the start of a prompt
    half_speed_depth: float = DEFAULT_HALF_SPEED_DEPTH

    def rate_at(self, depth: float) -> float:
        """Return the tokens prefilled a second at this position of a prompt."""
        return self.rate / (1 + depth / self.half_speed_depth)

    def seconds(self, start: float, end: float) -> float:
        """Return the time to prefill from position `start` to `end`.

        A token's time grows linearly with its depth, so the middle token's is the exact mean.
        """
        return max(end - start, 0) / self.rate_at((start + end) / 2)


DEFAULT_SPEED = PrefillSpeed()


class TimedPrefill(NamedTuple):
    """One prefill that a backend has timed."""

    tokens: int
    depth: float  # of its middle token
    seconds: float


class PrefillDepths:
    """What one backend's timings show about depth: where its mean rate was measured, and its D."""

    def __init__(self) -> None:
        self.fitted: int | None = None  # D, once the timings have shown it
        self._latest: deque[TimedPrefill] = deque(maxlen=MAX_FITTED_TIMINGS)
        self._mean_depth = 0.0
        self._tokens = 0.0  # that the mean is over. They fade as those of the mean rate do.

    def add(self, start: int, end: int, seconds: float) -> None:
        """Learn from a prefill of at least one token that took some time."""
        timed = TimedPrefill(end - start, (start + end) / 2, seconds)
        self._tokens = self._tokens * RATE_MEMORY + timed.tokens
        self._mean_depth += (timed.depth - self._mean_depth) * timed.tokens / self._tokens
        if timed.tokens >= MIN_FITTED_TOKENS:
            self._latest.append(timed)
            self.fitted = fitted_half_speed_depth(self._latest) or self.fitted

    def speed(self, mean_rate: float) -> PrefillSpeed:
        """Return the curve on which the timed prefills would have had this mean rate."""
        half_speed_depth = self.fitted or DEFAULT_HALF_SPEED_DEPTH
        slowdown = 1 + self._mean_depth / half_speed_depth
        return PrefillSpeed(mean_rate * slowdown, half_speed_depth)


def usual_speed(speeds: Sequence[PrefillSpeed]) -> PrefillSpeed:
    """Return the speed to expect of a backend that has not been measured, given the others'."""
    if not speeds:
        return DEFAULT_SPEED
    rate = fmean([speed.rate for speed in speeds])
    half_speed_depth = fmean([speed.half_speed_depth for speed in speeds])
    return PrefillSpeed(rate, half_speed_depth)


def fitted_half_speed_depth(timings: Sequence[TimedPrefill]) -> int | None:
    """Return the D under which the timings agree best on one rate, or None if they cannot tell."""
    if len(timings) < MIN_FITTED_TIMINGS:
        return None
    depths = [timed.depth for timed in timings]
    if max(depths) - min(depths) < MIN_DEPTH_RANGE:
        return None
    return min(HALF_SPEED_DEPTHS, key=lambda candidate: _disagreement(timings, candidate))


def _disagreement(timings: Sequence[TimedPrefill], half_speed_depth: int) -> float:
    """Return how far the starting rates that the timings imply lie from their median, as ratios."""
    log_rates = []
    for timed in timings:
        slowdown = 1 + timed.depth / half_speed_depth
        log_rates.append(math.log(timed.tokens * slowdown / timed.seconds))
    middle = median(log_rates)
    weights = [min(timed.tokens, MAX_FITTED_WEIGHT) for timed in timings]
    distances = [abs(log_rate - middle) for log_rate in log_rates]
    return sum(weight * distance for weight, distance in zip(weights, distances, strict=True))
