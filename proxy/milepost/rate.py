"""A measured rate."""

from dataclasses import dataclass

MEMORY = 0.9


@dataclass(slots=True)
class Rate:
    """An amount for each second, in which long samples weigh more and old ones fade."""

    amount: float = 0.0
    seconds: float = 0.0

    def add(self, amount: float, seconds: float) -> None:
        if seconds > 0:
            self.amount = self.amount * MEMORY + amount
            self.seconds = self.seconds * MEMORY + seconds

    @property
    def value(self) -> float | None:
        return self.amount / self.seconds if self.amount else None
