"""When a request reaches the queue of an engine that picks its own slot.

llama.cpp parses requests side by side, and gives each the best slot that is idle once it is parsed. So two that are
sent together may swap slots, and no answer tells. They are sent far enough apart to keep their order.
"""

from collections.abc import Iterable

from milepost.cache.slot_rules import parse_seconds
from milepost.value import value

LONGEST_TRIP = 0.25  # nobody is held back longer than this for a giant
GAP_SECONDS = 0.02


@value()
class Arrival:
    at: float = 0.0
    hold: float = 0.0  # seconds to wait before sending


def arrival(tokens: int, earlier: Iterable[Arrival], now: float) -> Arrival:
    unheld = now + min(parse_seconds(tokens), LONGEST_TRIP)
    at = max([unheld, *(other.at + GAP_SECONDS for other in earlier)])
    return Arrival(at, at - unheld)
