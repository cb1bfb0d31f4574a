"""Decide when the first request in a line may wait in the engine's own queue instead of ours.

llama.cpp parses and tokenises a request before it looks for a slot, which takes most of a second
for an agent's prompt. On a direct connection that overlaps with the wait. If Milepost sent the
request only once a slot was free, that slot would stand empty meanwhile.

So one request is *sent ahead*, where waiting in Milepost could change nothing for it: it stays on
its backend, and needs no save, restore or scrub. The others wait here, in their fair order.
"""

from milepost.core.backend_state import BackendState
from milepost.core.request import Candidate, Lease, RoutingRequest
from milepost.scheduler.choice import Queue
from milepost.scheduler.fit import has_room_in_pool

ARRIVAL_MARGIN = 1.0  # seconds by which a request may reach its slot later than was expected


def may_send_ahead(
    request: RoutingRequest, best: Candidate, backend: BackendState, queue: Queue, now: float
) -> bool:
    """Tell whether a request may be sent to its best place although every slot there is busy."""
    needs_no_help = best.doubt.any_slot and not best.ranking.moves
    if not needs_no_help or request.origin.isolated or request.slots_on(backend.n_slots) > 1:
        return False
    engines_queue_is_empty = backend.busy_slots == backend.n_slots and not backend.others
    is_next = engines_queue_is_empty and not queue.count and queue.first_for_pool is None
    if not is_next or backend.preparing is not None:
        return False
    if any(_could_lose_its_slot(lease, now) for lease in backend.running.values()):
        return False
    # It is not known which request will have left a shared pool, so it must fit beside them all.
    return not backend.mirror.capacity.pooled or has_room_in_pool(request, backend, None, now)


def _could_lose_its_slot(lease: Lease, now: float) -> bool:
    """Tell whether a request that names its slot may still be on its way there.

    If it were overtaken, it would wait for that very slot, while any other stood idle.
    """
    if lease.candidate.hint is None:
        return False
    expected = max(lease.arrives, lease.started + lease.candidate.cost.files)
    return now < expected + ARRIVAL_MARGIN
