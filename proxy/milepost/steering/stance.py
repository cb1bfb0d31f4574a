"""What the store knows of one backend, and what it may do there."""

import math
from dataclasses import dataclass, field, replace

from milepost.rate import Rate

USUAL_DISK = 3e9  # bytes a second, until measured; hopeful, or it never would be
STEP_SECONDS = 0.002  # a round trip
STALL = 4  # times the expected time, at most: one stall must not end the saves that would correct it
HOUR = 3600.0
DAY = 24 * HOUR
STRIKES = 3  # restores in a row that bring nothing, on a backend where they have worked before
BACK_OFF = 600.0  # seconds, doubled each time
LONGEST_BACK_OFF = 86_400.0
REREADS = 2


@dataclass(frozen=True, slots=True)
class Finding:
    """The result of trying a backend."""

    instance: str = ""  # the engine's process
    model: str = ""
    context: int | None = None
    primes: bool = False  # it reads token ids into a slot, and so can also be scrubbed
    aborts: bool = False  # on a prompt that its slot already holds
    vault: str | None = None
    reason: str | None = None  # why it has no vault


@dataclass(slots=True)
class Stance:
    finding: Finding = field(default_factory=Finding)
    pending: bool = True  # it has started or changed, and takes no request until it has been tried
    starting: int | None = None  # the ticket of a request that the engine has yet to take up
    unknown: set[int] = field(default_factory=set)  # slots that may hold more than the mirror says
    shallow: bool = False  # it keeps fewer checkpoints of its own than the mirror thinks
    saving: Rate = field(default_factory=Rate)
    restoring: Rate = field(default_factory=Rate)
    measured_at: float = 0.0
    spent: float = 0.0  # bytes of the hourly allowance, as of `spent_at`
    spent_at: float = 0.0
    strikes: int = STRIKES - 1  # so that a first restore which fails is enough
    failed_saves: int = 0
    back_offs: int = 0
    off_until: float = 0.0
    off_reason: str | None = None
    rereads: dict[str, int] = field(default_factory=dict)  # requests in a row that ignored priming, by route

    @property
    def blocked(self) -> bool:
        """Starting a task may take or empty any idle slot, so requests start one at a time."""
        return self.pending or self.starting is not None

    def vault(self, now: float) -> str | None:
        return None if self.pending or now < self.off_until else self.finding.vault

    def without_files(self, tried: bool) -> "Stance":
        """A copy to plan with. If it must pass for `tried` and has not been, the worst is assumed."""
        finding = replace(self.finding, aborts=self.finding.aborts or self.pending)
        return replace(self, finding=finding, pending=self.pending and not tried, off_until=math.inf)

    def primes(self, route: str) -> bool:
        return self.finding.primes and self.rereads.get(route, 0) < REREADS

    def save_seconds(self, size: int) -> float:
        return STEP_SECONDS + size / (self.saving.value or USUAL_DISK)

    def restore_seconds(self, size: int) -> float:
        return 2 * STEP_SECONDS + size / (self.restoring.value or self.saving.value or USUAL_DISK)

    def measure(self, size: int, seconds: float, now: float) -> None:
        self.saving.add(size, min(seconds, STALL * self.save_seconds(size)))
        self.measured_at = now

    def measure_restore(self, size: int, seconds: float) -> None:
        self.restoring.add(size, min(seconds, STALL * self.restore_seconds(size)))

    def age(self, now: float) -> None:
        """A disk that was once too slow to save on gets another chance."""
        if self.saving.value and now - self.measured_at > DAY:
            self.saving, self.restoring = Rate(), Rate()

    def allowance(self, hourly: int, now: float) -> float:
        return hourly - max(self.spent - hourly * max(now - self.spent_at, 0.0) / HOUR, 0.0)

    def spend(self, size: int, hourly: int, now: float) -> None:
        self.spent, self.spent_at = hourly - self.allowance(hourly, now) + size, now

    def back_off(self, reason: str, now: float) -> None:
        self.off_until = now + min(BACK_OFF * 2 ** min(self.back_offs, 16), LONGEST_BACK_OFF)
        self.off_reason, self.back_offs = reason, self.back_offs + 1
        self.strikes, self.failed_saves = STRIKES - 1, 0
