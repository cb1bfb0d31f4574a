"""The limits that the user sets on the store."""

from dataclasses import dataclass

from milepost.cache.retention import Retention

SPANS = 16  # periodic checkpoints in a full context, unless their spacing is given
WIDEST = 8192


@dataclass(frozen=True, slots=True)
class Rules:
    policy: str = "log"
    capacity: int = 6  # checkpoints in a chain
    every: int | None = None
    tail: bool = False
    entries: int = 64  # conversations
    budget: int = 20 * 1024**3  # bytes
    writes: int = 256 * 1024**3  # bytes an hour, for each backend
    mounted: bool = False  # Milepost can reach the folder itself

    def retention(self, context: int | None) -> Retention:
        usual = min(context // SPANS, WIDEST) if context else WIDEST
        return Retention(self.policy, self.capacity, usual if self.every is None else self.every)
