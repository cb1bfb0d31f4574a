"""The limits on what the store keeps, and on what it writes, which spares an SSD."""

from dataclasses import dataclass

from milepost.core.retention import Retention

SPANS = 16  # in a full context, unless the spacing is given
MAX_SPACING = 8192  # tokens between checkpoints; also llama.cpp's default --checkpoint-min-step
HOUR = 3600.0
DAY = 24 * HOUR
DAILY_BYTES = 400 * 1000**3
MAX_RAM_BYTES = 8 * 1024**3  # as for the prompt cache of llama.cpp, whose place the RAM tier takes
# The share of the daily limit that may be written at once. The rest accrues through the day, so
# that no 24 hours exceed the whole.
BURST = 0.25


@dataclass(frozen=True, slots=True)
class StoreLimits:
    """The user's `--prompt-cache` settings."""

    policy: str = "log"
    capacity: int = 6  # checkpoints in a chain
    every: int | None = None  # tokens between checkpoints; None derives that from the context
    tail: bool = False  # keep the checkpoints that only a retry would use
    entries: int = 64  # conversations
    budget: int = 20 * 1024**3  # bytes
    # Bytes an hour, for each backend. None leaves the daily limit for each disk.
    writes: int | None = None
    mounted: bool = False  # Milepost can reach the folder itself
    owns_memory: bool = False  # the engine has no prompt cache, and saves to a folder in RAM

    def retention(self, context: int | None, widest_gap: int = MAX_SPACING) -> Retention:
        """Return the retention policy for a chain, whose checkpoints are at most so far apart.

        Where they all lie closer than usual, they set the spacing, unless the user has.
        """
        every = self.every
        if every is None:
            span = (context or SPANS * MAX_SPACING) // SPANS
            every = min(span, widest_gap, MAX_SPACING)
        return Retention(self.policy, self.capacity, every)


@dataclass(frozen=True, slots=True)
class Spent:
    """The bytes that count against a limit, as of a moment."""

    size: float = 0.0
    at: float = 0.0


@dataclass(frozen=True, slots=True)
class WriteLimit:
    """A limit on the bytes written, as a token bucket."""

    capacity: float  # bytes
    per_second: float

    @classmethod
    def hourly(cls, size: int) -> "WriteLimit":
        """Return the limit of so many bytes an hour, all of which may be written at once."""
        return cls(size, size / HOUR)

    @classmethod
    def daily(cls) -> "WriteLimit":
        """Return the default limit, which holds for each disk."""
        return cls(DAILY_BYTES * BURST, DAILY_BYTES * (1 - BURST) / DAY)

    def left(self, spent: Spent, now: float) -> float:
        """Return the bytes that may be written now. It is negative if the limit is overdrawn."""
        accrued = self.per_second * max(now - spent.at, 0.0)
        return self.capacity - max(spent.size - accrued, 0.0)

    def spend(self, spent: Spent, size: int, now: float) -> Spent:
        """Return what counts against the limit once `size` more bytes have been written."""
        return Spent(self.capacity - self.left(spent, now) + size, now)

    def scarcity(self, left: float) -> float:
        """Return how many times over a save must repay its cost.

        It is 1 until half of the bucket is gone. It then rises until only as much is saved as
        accrues, so the bytes go to the saves that spare the most for their size.
        """
        return max(self.capacity / 2 / max(left, 1.0), 1.0) ** 2
