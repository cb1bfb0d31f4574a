"""What an operator has asked for at run time, such as a drained backend or a pinned conversation.

For each subject, the override with the latest time stands. So replicas agree, in whatever order
they hear of the overrides.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

Kind = Literal["member", "drain", "pin", "tenant", "key"]

MAX_OVERRIDES = 4096  # of each kind


@dataclass(frozen=True, slots=True)
class Override:
    """One thing that was asked for. Its kind says what its subject and its value are.

    kind     subject                                    value
    member   a backend's name                           its settings, as JSON
    drain    a backend's name                           1
    pin      a chain's id                               when the pin ends
    tenant   a backend's address and a tenant's name    1
    key      a user's key's id                          its user and its hash, as JSON; or "revoked"
    """

    kind: Kind
    subject: str
    value: str | float | None  # None withdraws the override
    at: float


class Overrides:
    """The overrides that stand. Withdrawals are kept, so that an older override cannot return."""

    def __init__(self) -> None:
        self._by_kind: dict[str, dict[str, Override]] = {}
        self.revision = 0  # grows with every change

    def __iter__(self) -> Iterator[Override]:
        for by_subject in self._by_kind.values():
            yield from by_subject.values()

    def of(self, kind: Kind) -> dict[str, Override]:
        """Return the overrides of one kind, by their subjects."""
        return self._by_kind.get(kind, {})

    def value(self, kind: Kind, subject: str) -> str | float | None:
        """Return the value that stands for a subject, or None if there is none."""
        override = self.of(kind).get(subject)
        if override is None:
            return None
        return override.value

    def time_to_outrank(self, kind: Kind, subject: str, now: float) -> float:
        """Return the time that a new override needs, to beat the one that stands for a subject.

        That is `now`, unless the standing one came from a replica whose clock is ahead.
        """
        standing = self.of(kind).get(subject)
        if standing is None:
            return now
        return max(now, math.nextafter(standing.at, math.inf))

    def add(self, override: Override) -> bool:
        """Take in an override, unless a later one stands. Return whether it was taken in."""
        by_subject = self._by_kind.setdefault(override.kind, {})
        standing = by_subject.get(override.subject)
        if standing is not None and _rank(standing) >= _rank(override):
            return False
        by_subject[override.subject] = override
        if len(by_subject) > MAX_OVERRIDES:
            evicted = min(by_subject.values(), key=_worth_keeping)
            del by_subject[evicted.subject]
        self.revision += 1
        return True


def _rank(override: Override) -> tuple[float, str]:
    """Order one subject's overrides by time. The value breaks a tie alike on every replica."""
    return override.at, repr(override.value)


def _worth_keeping(override: Override) -> tuple[bool, float]:
    """Order overrides for eviction: withdrawals go first, and the oldest of them first."""
    return override.value is not None, override.at
