"""Recent requests, and running sums over all of them."""

from dataclasses import dataclass, field

from milepost.core.value import value
from milepost.insight.causes import Diagnosis
from milepost.insight.wording import ADVICE

PERIOD = 10  # seconds
MOST_PERIODS = 360
RECURRING = 2


@value()
class Record:
    id: str
    at: float
    backend: str
    model: str
    route: str
    chain: int
    tokens: int
    predicted: int
    cached: int | None  # None if the engine gave no count
    diagnosis: Diagnosis
    inferred: bool = False  # `cached` comes from timing
    first_token: float | None = None  # seconds from arrival
    steps: tuple[str, ...] = ()
    tenant: str = ""


@dataclass(slots=True)
class Sums:
    requests: int = 0
    counted: int = 0  # prompt tokens of the requests whose reuse the engine reported
    cached: int = 0
    mispredicted: int = 0
    seconds_saved: float = 0.0
    first_tokens: float = 0.0  # seconds, over `timed` requests
    timed: int = 0

    def add(self, record: Record, rate: float | None) -> None:
        self.requests += 1
        if record.cached is not None:
            self.counted += record.tokens
            self.cached += record.cached
            self.mispredicted += abs(record.predicted - record.cached)
            self.seconds_saved += record.cached / rate if rate else 0.0
        if record.first_token is not None:
            self.first_tokens += record.first_token
            self.timed += 1


@value()
class Recurrence:
    count: int
    lost: int
    request: str  # the latest
    at: float


@dataclass(slots=True)
class Tally:
    total: Sums = field(default_factory=Sums)
    periods: dict[int, Sums] = field(default_factory=dict)  # by their start
    misses: dict[str, int] = field(default_factory=dict)  # by cause
    recurrences: dict[str, Recurrence] = field(default_factory=dict)  # by the keys of ADVICE

    def add(self, record: Record, rate: float | None) -> None:
        self.total.add(record, rate)
        if (start := int(record.at // PERIOD * PERIOD)) not in self.periods:
            self.periods[start] = Sums()
        self.periods[start].add(record, rate)
        if len(self.periods) > MOST_PERIODS:
            del self.periods[min(self.periods)]
        if cause := record.diagnosis.cause:
            self.misses[cause] = self.misses.get(cause, 0) + 1
            if (kind := record.diagnosis.pattern or cause) in ADVICE:
                old = self.recurrences.get(kind, Recurrence(0, 0, "", 0.0))
                self.recurrences[kind] = Recurrence(
                    old.count + 1, old.lost + record.diagnosis.lost, record.id, record.at
                )

    @property
    def findings(self) -> dict[str, Recurrence]:
        """The costliest first."""
        ranked = sorted(self.recurrences.items(), key=lambda item: -item[1].lost)
        return {kind: recurrence for kind, recurrence in ranked if recurrence.count >= RECURRING}
