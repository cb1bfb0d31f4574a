"""Count the misses of each kind. A kind that recurs is a finding, until it has been mended."""

from dataclasses import dataclass

from milepost.insight.causes import Detail

RECURRING = 2  # misses of one kind that make a finding
MAX_QUIET_SECONDS = 48 * 3600.0  # long enough for a miss that comes once a day to recur
# A client counts as mended after this many hits, and after several times its longest run of them.
MIN_MENDED_HITS = 10
MENDED_RUNS = 3


@dataclass(slots=True)
class Recurrence:
    """The misses of one kind: their number, their lost tokens, and the latest of them."""

    count: int
    lost: int
    request: str
    at: float
    backend: str = ""
    client: str = ""
    detail: Detail | None = None
    hits: int = 0  # of that client, since then
    longest_run: int = 0  # of such hits between two misses

    def is_over(self, now: float) -> bool:
        """Tell whether these misses have stopped, so that there is nothing left to mend."""
        if now - self.at > MAX_QUIET_SECONDS:
            return True
        hits_needed = max(MIN_MENDED_HITS, MENDED_RUNS * self.longest_run)
        return self.count >= RECURRING and self.hits >= hits_needed

    def follow(self, earlier: "Recurrence") -> None:
        """Add to this miss the earlier ones of its kind."""
        self.count += earlier.count
        self.lost += earlier.lost
        self.longest_run = max(earlier.longest_run, earlier.hits)
