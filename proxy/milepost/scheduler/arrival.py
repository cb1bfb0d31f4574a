"""Keep requests in order on their way to an engine that picks its own slot.

llama.cpp parses requests side by side, and gives each the best slot that is idle once it is parsed. So two that are
sent together may take each other's slots, unless both name theirs. They are sent far enough apart to keep their order.
"""

from collections.abc import Iterable

from milepost.core.request import Lease

PARSE_SECONDS, PARSE_RATE = 0.008, 100_000  # tokens a second; measured with a 49,000-word vocabulary on one core
LONGEST_TRIP = 0.25  # nobody is held back longer than this for a giant
GAP_SECONDS = 0.02


def arrival(lease: Lease, tokens: int, earlier: Iterable[Lease], now: float) -> tuple[float, float]:
    """Give when a request of so many tokens should reach the engine's queue, and how long to hold it for that."""
    unheld = now + min(PARSE_SECONDS + tokens / PARSE_RATE, LONGEST_TRIP)
    named = lease.candidate.hint is not None
    rivals = [other for other in earlier if other is not lease and not (named and other.candidate.hint is not None)]
    arrives = max([unheld, *(other.arrives + GAP_SECONDS for other in rivals if other.arrives)])
    return arrives, arrives - unheld
