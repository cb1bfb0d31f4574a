"""What an operator has asked for at run time. For each subject the latest override stands, whenever it is heard."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

Kind = Literal["member", "drain", "pin", "tenant"]

MOST_OVERRIDES = 4096  # of each kind


@dataclass(frozen=True, slots=True)
class Override:
    """One of four kinds. member: a backend's settings as JSON. drain, tenant: 1. pin: when it ends."""

    kind: Kind
    subject: str  # a backend's name, a chain's id, or a backend's address with a tenant's name
    value: str | float | None  # None takes it back
    at: float


class Overrides:
    def __init__(self) -> None:
        self._overrides: dict[str, dict[str, Override]] = {}
        self.revision = 0

    def __iter__(self) -> Iterator[Override]:
        return (override for overrides in self._overrides.values() for override in overrides.values())

    def of(self, kind: Kind) -> dict[str, Override]:
        return self._overrides.get(kind, {})

    def value(self, kind: Kind, subject: str) -> str | float | None:
        override = self.of(kind).get(subject)
        return override.value if override else None

    def time_to_outrank(self, kind: Kind, subject: str, now: float) -> float:
        """Return a time at which an override beats the one that stands, even if a clock that is ahead made that."""
        standing = self.of(kind).get(subject)
        return max(now, math.nextafter(standing.at, math.inf)) if standing else now

    def add(self, override: Override) -> bool:
        """Take in an override. False if a later one stands."""
        overrides = self._overrides.setdefault(override.kind, {})
        if (old := overrides.get(override.subject)) and (old.at, repr(old.value)) >= (
            override.at,
            repr(override.value),
        ):
            return False
        overrides[override.subject] = override
        if len(overrides) > MOST_OVERRIDES:
            del overrides[min(overrides.values(), key=lambda each: (each.value is not None, each.at)).subject]
        self.revision += 1
        return True
