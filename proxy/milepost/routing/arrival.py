"""When a request reaches the queue of an engine that picks its own slot.

llama.cpp parses requests side by side, and gives each the best slot that is idle once it is parsed. So two that are
sent together may take each other's slots, unless both name theirs. They are sent far enough apart to keep their order.
"""

from collections.abc import Iterable

from milepost.core.value import value

PARSE_SECONDS, PARSE_RATE = 0.008, 100_000  # tokens a second; measured with a 49,000-word vocabulary on one core
LONGEST_TRIP = 0.25  # nobody is held back longer than this for a giant
GAP_SECONDS = 0.02


@value()
class Arrival:
    at: float = 0.0
    hold: float = 0.0  # seconds to wait before sending
    named: bool = False  # it names its slot


def arrival(tokens: int, earlier: Iterable[Arrival], now: float, named: bool = False) -> Arrival:
    unheld = now + min(PARSE_SECONDS + tokens / PARSE_RATE, LONGEST_TRIP)
    at = max([unheld, *(other.at + GAP_SECONDS for other in earlier if not (named and other.named))])
    return Arrival(at, at - unheld, named)
