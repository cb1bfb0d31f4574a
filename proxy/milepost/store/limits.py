"""The limits on what the store keeps, and on what it writes, which spares an SSD."""

from dataclasses import dataclass

from milepost.core.retention import Retention

SPANS = 16  # in a full context, unless the spacing is given
MAX_SPACING = 8192
HOUR = 3600.0
DAY = 24 * HOUR
DAILY_BYTES = 400 * 1000**3
MAX_RAM_BYTES = 8 * 1024**3  # as for the prompt cache of llama.cpp, whose place the RAM tier takes
BURST = 0.25  # of the daily limit; the rest accrues through the day, so that no 24 hours exceed the whole


@dataclass(frozen=True, slots=True)
class StoreLimits:
    """The user's `--prompt-cache` settings."""

    policy: str = "log"
    capacity: int = 6  # checkpoints in a chain
    every: int | None = None
    tail: bool = False
    entries: int = 64  # conversations
    budget: int = 20 * 1024**3  # bytes
    writes: int | None = None  # bytes an hour, for each backend; None leaves the daily limit for each disk
    mounted: bool = False  # Milepost can reach the folder itself
    owns_memory: bool = False  # the engine has no prompt cache, and saves to a folder in RAM

    def retention(self, context: int | None, widest_gap: int = MAX_SPACING) -> Retention:
        """Give the policy for a chain. Where its checkpoints all lie closer than usual, they set the spacing."""
        usual = min((context or SPANS * MAX_SPACING) // SPANS, widest_gap, MAX_SPACING)
        return Retention(self.policy, self.capacity, usual if self.every is None else self.every)


@dataclass(frozen=True, slots=True)
class Spent:
    """The bytes that count against a limit, as of a moment."""

    size: float = 0.0
    at: float = 0.0


@dataclass(frozen=True, slots=True)
class WriteLimit:
    """A token bucket."""

    capacity: float  # bytes
    per_second: float

    @classmethod
    def hourly(cls, size: int) -> "WriteLimit":
        return cls(size, size / HOUR)

    @classmethod
    def daily(cls) -> "WriteLimit":
        return cls(DAILY_BYTES * BURST, DAILY_BYTES * (1 - BURST) / DAY)

    def left(self, spent: Spent, now: float) -> float:
        return self.capacity - max(spent.size - self.per_second * max(now - spent.at, 0.0), 0.0)

    def spend(self, spent: Spent, size: int, now: float) -> Spent:
        return Spent(self.capacity - self.left(spent, now) + size, now)

    def scarcity(self, left: float) -> float:
        """Give how many times over a save must repay its cost.

        It is 1 until half of the bucket is gone. It then rises until only as much is saved as accrues, so the bytes go
        to the saves that spare the most for their size.
        """
        return max(self.capacity / 2 / max(left, 1.0), 1.0) ** 2
