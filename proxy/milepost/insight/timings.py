"""The measured times by which a gain in tokens becomes one in seconds."""

from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence

from milepost.core.backend_state import BackendState
from milepost.core.prefill_speed import (
    DEFAULT_HALF_SPEED_DEPTH,
    MAX_FITTED_TIMINGS,
    MAX_FITTED_WEIGHT,
    MIN_FITTED_TOKENS,
    PrefillSpeed,
    TimedPrefill,
    fitted_half_speed_depth,
)
from milepost.core.request import Usage

MAX_MODELS = 256  # on all backends together
MAX_PLANS = 64  # of each backend; one request waits for fewer


class LongPrefills:
    """The latest long prefills of each model on each backend.

    A backend's own running speed will not do. It starts afresh with Milepost, and the turn that
    gains most is the first after a restart, whose own prefill is too short to time.
    """

    def __init__(self) -> None:
        self._timings = OrderedDict[tuple[str, str], deque[TimedPrefill]]()  # the oldest first
        self._speeds: dict[tuple[str, str], PrefillSpeed] = {}  # worked out when first asked for

    def note(self, backend: str, model: str, usage: Usage) -> None:
        """Take in a request's prefill, if it was long enough to show the engine's speed."""
        if usage.prefilled >= MIN_FITTED_TOKENS and usage.prefill_seconds:
            depth = usage.reached - usage.prefilled / 2
            self.add(backend, model, [TimedPrefill(usage.prefilled, depth, usage.prefill_seconds)])

    def add(self, backend: str, model: str, timings: Iterable[TimedPrefill]) -> None:
        """Take in timings, the oldest first."""
        key = (backend, model)
        self._timings.setdefault(key, deque(maxlen=MAX_FITTED_TIMINGS)).extend(timings)
        self._timings.move_to_end(key)
        self._speeds.pop(key, None)
        if len(self._timings) > MAX_MODELS:
            oldest, _ = self._timings.popitem(last=False)
            self._speeds.pop(oldest, None)

    def speed(self, backend: BackendState, model: str) -> PrefillSpeed | None:
        """Return how fast a backend prefills a model, or None if no long prefill has shown it."""
        key = (backend.name, model)
        timings = self._timings.get(key)
        if timings and key not in self._speeds:
            self._speeds[key] = _typical_speed(timings, self._half_speed_depth(backend, timings))
        return self._speeds.get(key)

    def listed(self) -> list[tuple[str, str, list[TimedPrefill]]]:
        """List each backend and model with its timings, as `add` takes them."""
        return [(*key, list(timings)) for key, timings in self._timings.items()]

    def _half_speed_depth(self, backend: BackendState, timings: Sequence[TimedPrefill]) -> int:
        """Return the D that a backend has fitted, if that holds for the model of these timings.

        After a restart it has fitted none yet. With several models, its fit mixes their speeds.
        """
        fitted = backend.prefill_depths.fitted
        n_models = sum(name == backend.name for name, _ in self._timings)
        if fitted and n_models == 1:
            return fitted
        return fitted_half_speed_depth(timings) or DEFAULT_HALF_SPEED_DEPTH


class StoreWork:
    """When each backend was lately held by Milepost's own saves, restores and probes."""

    def __init__(self) -> None:
        self._spans: dict[str, deque[tuple[float, float]]] = {}  # by backend, the oldest first

    def note(self, backend: str, start: float, end: float) -> None:
        """Take in a plan that has just ended."""
        self._spans.setdefault(backend, deque(maxlen=MAX_PLANS)).append((start, end))

    def seconds_within(self, backend: str, start: float, end: float) -> float:
        """Return how much of a request's wait, from `start` to `end`, went on such work."""
        seconds = 0.0
        for work_start, work_end in reversed(self._spans.get(backend, ())):
            if work_end <= start:
                break
            seconds += max(min(work_end, end) - max(work_start, start), 0.0)
        return seconds

    def forget(self, backend: str) -> None:
        """Forget a backend that has left the fleet."""
        self._spans.pop(backend, None)


def seconds_between(speed: PrefillSpeed | None, start: int, end: int) -> float:
    """Return the time to prefill from `start` to `end`, which is negative if `end` comes first."""
    if speed is None:
        return 0.0
    return speed.seconds(start, end) - speed.seconds(end, start)


def _typical_speed(timings: Sequence[TimedPrefill], half_speed_depth: int) -> PrefillSpeed:
    """Return the curve through the median token's timing.

    A mean would claim too much, since a prefill that shares the engine is timed as a slow one.
    """
    weighted_rates = []
    for timed in timings:
        rate_at_start = timed.tokens * (1 + timed.depth / half_speed_depth) / timed.seconds
        weighted_rates.append((rate_at_start, min(timed.tokens, MAX_FITTED_WEIGHT)))
    weighted_rates.sort(reverse=True)

    weight_to_middle = sum(weight for _, weight in weighted_rates) / 2
    while weighted_rates[0][1] < weight_to_middle:
        _, weight = weighted_rates.pop(0)
        weight_to_middle -= weight
    return PrefillSpeed(weighted_rates[0][0], half_speed_depth)
