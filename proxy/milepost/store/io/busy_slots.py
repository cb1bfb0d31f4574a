"""Read an engine's busy slots, allowing for requests that it has yet to drop.

llama.cpp takes up to a second to notice a closed connection. Until then a cancelled request keeps
its slot, and its room in a shared KV pool. That shows as more busy slots than requests.
"""

import asyncio
from collections.abc import Callable, Collection, Sequence

from milepost.core.backend_state import BackendState
from milepost.core.protocols import SlotDriver

DROP_TIMEOUT = 5.0  # seconds, after which the slot is taken to run another client's request
POLL_SECONDS = 0.02

# Returns the present value of `other_requests`.
Others = Callable[[], Sequence[int | None]]


def other_requests(backend: BackendState, ticket: int) -> list[int | None]:
    """List the slots that a backend's other requests take, with None for each that is not named."""
    slots: list[int | None] = []
    for lease in backend.running.values():
        if lease.ticket != ticket:
            slots += [lease.candidate.hint] * lease.slots
    return slots


async def until_dropped(driver: SlotDriver, slot: int | None, others: Others) -> None:
    """Wait until the engine no longer runs a cancelled request, whose `slot` may be a guess."""
    await _watch(driver, lambda busy: slot in busy or len(busy) > len(others()))


async def may_be_taken(driver: SlotDriver, slot: int, others: Others) -> bool:
    """Tell whether another request may be running in a slot. A cancelled one is waited for."""

    def is_taken(busy: Collection[int]) -> bool:
        return slot in busy and bool(others())

    if not others():
        return False
    busy = await _watch(driver, lambda busy: is_taken(busy) and len(busy) > len(others()))
    if busy is None:  # a request that named no slot may be here
        return None in others()
    return is_taken(busy)


async def _watch(
    driver: SlotDriver, may_hold_cancelled: Callable[[Collection[int]], bool]
) -> Collection[int] | None:
    """Return the busy slots, once they hold no cancelled request or the time is up.

    Return None if the engine does not show them. No look is cut short, since an older build
    answers only between batches.
    """
    clock = asyncio.get_running_loop().time
    deadline = clock() + DROP_TIMEOUT
    while True:
        busy = await driver.busy_slots()
        if busy is None or not may_hold_cancelled(busy) or clock() >= deadline:
            return busy
        await asyncio.sleep(POLL_SECONDS)
