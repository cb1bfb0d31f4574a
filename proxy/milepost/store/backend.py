"""What the store knows of one backend."""

from dataclasses import dataclass, field

from milepost.core.backend_state import Rate
from milepost.core.slot_files import Capabilities
from milepost.store.limits import DAY, Spent

USUAL_DISK = 3e9  # bytes a second, until measured; hopeful, or it never would be
# What that guess counts for, since the time of a tiny file says little about a large one.
PRIOR_BYTES = 16e6
STEP_SECONDS = 0.002  # a round trip
# A measurement counts for at most this many times what was expected. One stall must not end the
# saves that would correct it.
MAX_SLOWDOWN = 4
MIN_BACK_OFF_SECONDS = 600.0  # doubled each time
MIN_SLEEP_SECONDS = 1.0  # seconds; llama.cpp's --sleep-idle-seconds can be no less


@dataclass(slots=True)
class StoreBackend:
    """One backend's capabilities, the speed of its saves and restores, and how they have gone."""

    capabilities: Capabilities = field(default_factory=Capabilities)
    pending: bool = True  # it has started or changed, and uses no file until its group is found
    saving: Rate = field(default_factory=Rate)  # thinning included
    restoring: Rate = field(default_factory=Rate)
    measured_at: float = 0.0
    stalled: bool = False  # its last save took far longer than expected
    spent: Spent = field(default_factory=Spent)  # against --prompt-cache-writes
    restores_work: bool = False  # one has been seen to spare a prefill
    failed_saves: int = 0  # in a row
    back_offs: int = 0
    off_until: float = 0.0
    off_reason: str | None = None
    longest_pause: float = MIN_SLEEP_SECONDS  # the longest that its slots are known to outlast

    def group(self, now: float) -> str | None:
        """Return the id of the compat group whose files it may use now, if there is one."""
        if self.pending or now < self.off_until:
            return None
        return self.capabilities.group

    def save_seconds(self, size: int) -> float:
        """Estimate the time that it takes to save a file of so many bytes."""
        return STEP_SECONDS + size / _speed(self.saving)

    def restore_seconds(self, size: int) -> float:
        """Estimate the time of a restore, by the speed of saves until one has been measured."""
        if self.restoring.value:
            return STEP_SECONDS + size / _speed(self.restoring)
        return STEP_SECONDS + size / _speed(self.saving)

    def measure_save(self, size: int, seconds: float, now: float) -> None:
        """Take in a save's time. One stall counts for little, but a second in a row in full."""
        max_seconds = MAX_SLOWDOWN * self.save_seconds(size)
        if self.stalled:
            self.saving.add(size, seconds)
        else:
            self.saving.add(size, min(seconds, max_seconds))
        self.measured_at = now
        self.stalled = seconds > max_seconds

    def measure_restore(self, size: int, seconds: float) -> None:
        """Take in a restore's time. A stall counts for little."""
        self.restoring.add(size, min(seconds, MAX_SLOWDOWN * self.restore_seconds(size)))

    def age(self, now: float) -> None:
        """Forget day-old speeds, so that a disk that was too slow to save on gets another try."""
        if self.saving.value and now - self.measured_at > DAY:
            self.saving = Rate()
            self.restoring = Rate()

    def back_off(self, reason: str, now: float) -> None:
        """Switch saves and restores off, for twice as long as the last time, up to a day."""
        self.off_until = now + min(MIN_BACK_OFF_SECONDS * 2 ** min(self.back_offs, 16), DAY)
        self.off_reason = reason
        self.back_offs += 1
        self.failed_saves = 0


def _speed(measured: Rate) -> float:
    """Return bytes a second, as a blend of what was measured and the usual speed."""
    return (measured.amount + PRIOR_BYTES) / (measured.seconds + PRIOR_BYTES / USUAL_DISK)
