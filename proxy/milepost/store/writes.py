"""The limit on what the store writes, which spares an SSD."""

from dataclasses import dataclass

HOUR = 3600.0
DAY = 24 * HOUR
DAILY_BYTES = 400 * 1000**3
BURST = 0.25  # of the daily limit; the rest accrues through the day, so that no 24 hours exceed the whole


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
