"""Keep requests in order on their way to an engine that picks its own slot.

llama.cpp parses requests side by side, and gives each the best slot that is idle once it is parsed.
So two that are sent together may take each other's slots, unless both name theirs. They are sent
far enough apart to keep their order.
"""

from collections.abc import Iterable

from milepost.core.request import Lease

# How long the engine takes to parse a request, measured with a 49,000-word vocabulary on one core.
PARSE_SECONDS = 0.008
PARSE_RATE = 100_000  # tokens a second, on top of that

GAP_SECONDS = 0.02  # between two requests' arrivals
MAX_HOLD = 0.25  # seconds, whether behind a giant or behind a burst


def arrival(lease: Lease, tokens: int, earlier: Iterable[Lease], now: float) -> tuple[float, float]:
    """Return when the engine should have parsed a request, and the seconds to hold it for that.

    `tokens` is the length of the prompt to parse, and `earlier` the leases that it may not pass.
    """
    parse_seconds = min(PARSE_SECONDS + tokens / PARSE_RATE, MAX_HOLD)
    if_sent_now = now + parse_seconds
    names_slot = lease.candidate.hint is not None

    in_order = if_sent_now
    for other in earlier:
        if other is lease or not other.arrives:
            continue
        both_name_slots = names_slot and other.candidate.hint is not None
        if not both_name_slots:
            in_order = max(in_order, other.arrives + GAP_SECONDS)

    hold = min(in_order - if_sent_now, MAX_HOLD)
    return if_sent_now + hold, hold
