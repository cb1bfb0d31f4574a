"""Changes to the ledger other than a claim and its release. They are plain values, so that replicas can share them."""

from dataclasses import dataclass

from milepost.cache.entries import Pressure
from milepost.steering.stance import Finding
from milepost.steering.steps import Progress
from milepost.steering.vault import Vault


@dataclass(frozen=True, slots=True)
class Prepared:
    """A claim's plan has ended."""

    backend: str
    ticket: int
    progress: Progress


@dataclass(frozen=True, slots=True)
class Started:
    """The engine has taken up a claim's request, so the next may start."""

    ticket: int


@dataclass(frozen=True, slots=True)
class Tried:
    backend: str
    finding: Finding
    vault: Vault | None = None


@dataclass(frozen=True, slots=True)
class Relieved:
    """Memory pressure: on what one backend can restore, or on every saved file."""

    pressure: Pressure
    backend: str | None = None


Change = Prepared | Started | Tried | Relieved
