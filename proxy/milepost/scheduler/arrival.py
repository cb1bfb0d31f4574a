"""Keep requests in order on their way to an engine that picks its own slot.

llama.cpp parses requests side by side, and gives each the best slot that is idle once it is parsed. So two that are
sent together may take each other's slots, unless both name theirs. They are sent far enough apart to keep their order.
"""

from collections.abc import Iterable

from milepost.core.request import Lease

PARSE_SECONDS, PARSE_RATE = 0.008, 100_000  # tokens a second; measured with a 49,000-word vocabulary on one core
MAX_HOLD = 0.25  # seconds, whether behind a giant or behind a burst
GAP_SECONDS = 0.02


def arrival(lease: Lease, tokens: int, earlier: Iterable[Lease], now: float) -> tuple[float, float]:
    """Return when a request of so many tokens should reach the engine's queue, and how long to hold it for that."""
    unheld = now + min(PARSE_SECONDS + tokens / PARSE_RATE, MAX_HOLD)
    named = lease.candidate.hint is not None
    rivals = [other for other in earlier if other is not lease and not (named and other.candidate.hint is not None)]
    arrives = max([unheld, *(other.arrives + GAP_SECONDS for other in rivals if other.arrives)])
    hold = min(arrives - unheld, MAX_HOLD)
    return unheld + hold, hold
