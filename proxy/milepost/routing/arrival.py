"""When a request reaches the queue of an engine that picks its own slot.

llama.cpp parses requests side by side, and gives each the best slot that is idle once it is parsed. So two that are
sent together may swap slots, and no answer tells. They are sent far enough apart to keep their order.
"""

from collections.abc import Iterable

from milepost.value import value

TRIP_SECONDS = 0.01  # with the way back, on which an answer says that a slot is free
TOKENISE_RATE = 500_000  # tokens a second
LONGEST_TRIP = 0.25  # nobody is held back longer than this for a giant
GAP_SECONDS = 0.02


@value()
class Arrival:
    at: float = 0.0
    hold: float = 0.0  # seconds to wait before sending


def arrival(tokens: int, earlier: Iterable[Arrival], now: float) -> Arrival:
    unheld = now + min(TRIP_SECONDS + tokens / TOKENISE_RATE, LONGEST_TRIP)
    at = max([unheld, *(other.at + GAP_SECONDS for other in earlier)])
    return Arrival(at, at - unheld)
