"""What the store knows of one backend."""

from dataclasses import dataclass, field

from milepost.core.backend_state import Rate
from milepost.core.slot_files import Capabilities
from milepost.store.limits import DAY, Spent

USUAL_DISK = 3e9  # bytes a second, until measured; hopeful, or it never would be
PRIOR_BYTES = 16e6  # what that guess counts for: the time of a tiny file says little about a large one
STEP_SECONDS = 0.002  # a round trip
STALL = 4  # times the expected time, at most: one stall must not end the saves that would correct it
BACK_OFF = 600.0  # seconds, doubled each time
MIN_SLEEP_SECONDS = 1.0  # seconds; llama.cpp's --sleep-idle-seconds can be no less


@dataclass(slots=True)
class StoreBackend:
    capabilities: Capabilities = field(default_factory=Capabilities)
    pending: bool = True  # it has started or changed, and uses no file until its group has been found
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
    longest_pause: float = MIN_SLEEP_SECONDS  # seconds of idleness that its slots are known to outlast

    def group(self, now: float) -> str | None:
        """Give the compat group whose files it may use now."""
        return None if self.pending or now < self.off_until else self.capabilities.group

    def save_seconds(self, size: int) -> float:
        return STEP_SECONDS + size / _speed(self.saving)

    def restore_seconds(self, size: int) -> float:
        return STEP_SECONDS + size / _speed(self.restoring if self.restoring.value else self.saving)

    def measure_save(self, size: int, seconds: float, now: float) -> None:
        """Take a save's time. One stall counts for little, but a second in a row is the disk's true speed."""
        most = STALL * self.save_seconds(size)
        self.saving.add(size, seconds if self.stalled else min(seconds, most))
        self.measured_at, self.stalled = now, seconds > most

    def measure_restore(self, size: int, seconds: float) -> None:
        self.restoring.add(size, min(seconds, STALL * self.restore_seconds(size)))

    def age(self, now: float) -> None:
        """Forget a day-old measurement, so that a disk which was once too slow to save on gets another chance."""
        if self.saving.value and now - self.measured_at > DAY:
            self.saving, self.restoring = Rate(), Rate()

    def back_off(self, reason: str, now: float) -> None:
        self.off_until = now + min(BACK_OFF * 2 ** min(self.back_offs, 16), DAY)
        self.off_reason = reason
        self.back_offs += 1
        self.failed_saves = 0


def _speed(measured: Rate) -> float:
    return (measured.amount + PRIOR_BYTES) / (measured.seconds + PRIOR_BYTES / USUAL_DISK)
