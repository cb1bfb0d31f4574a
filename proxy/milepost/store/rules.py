"""The limits that the user sets on the store."""

from dataclasses import dataclass

from milepost.core.retention import Retention

SPANS = 16  # in a full context, unless the spacing is given
WIDEST = 8192


@dataclass(frozen=True, slots=True)
class Rules:
    policy: str = "log"
    capacity: int = 6  # checkpoints in a chain
    every: int | None = None
    tail: bool = False
    entries: int = 64  # conversations
    budget: int = 20 * 1024**3  # bytes
    writes: int | None = None  # bytes an hour, for each backend; None leaves the daily limit for each disk
    mounted: bool = False  # Milepost can reach the folder itself

    def retention(self, context: int | None, widest_gap: int = WIDEST) -> Retention:
        """Give the policy for a chain. Where its checkpoints all lie closer than usual, they set the spacing."""
        usual = min((context or SPANS * WIDEST) // SPANS, widest_gap, WIDEST)
        return Retention(self.policy, self.capacity, usual if self.every is None else self.every)
