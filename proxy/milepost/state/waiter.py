"""A request that waits in the `AdmissionQueue`, and what a line of them means for the next one.

Each waiter stands in the *line* of the backend that is best for it at present.
"""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from milepost.core.backend_state import BackendState
from milepost.core.request import Candidate, RoutingRequest, WaitReason
from milepost.scheduler.choice import NO_QUEUE, Queue, has_free_slot
from milepost.scheduler.fair_queue import Place

MAX_PRICED = 64  # waiters in one line; those behind them are assumed to be like them


class Vacancy(NamedTuple):
    """A backend that has a free slot for a waiter."""

    backend: str
    last_end: float | None  # of a request there; each end may have freed a better slot


@dataclass(slots=True, eq=False)
class Waiter(Place):
    """A waiting request, with its place in the queue and its latest choice."""

    request: RoutingRequest | None = None  # None where there is no prompt to route by
    since: float = 0.0  # when it began to wait
    best: Candidate | None = None  # its latest choice
    rethink_at: float = 0.0  # when it chooses again, even if nothing has changed
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    reason: WaitReason = "slot"  # what it last waited for
    rejected: bool = False  # by a full queue
    passing_since: float | None = None  # since when it has passed over a free place for a better
    passed: frozenset[Vacancy] = frozenset()  # those that its latest choice has passed over
    hold_ends: float = math.inf  # when it stops waiting by choice, and takes what there is

    @property
    def waits_by_choice(self) -> bool:
        """Tell whether an engine could take the request now, so that only Milepost holds it."""
        return self.hold_ends != math.inf


def summarise_line(line: Sequence[Waiter], ahead: int, backend: BackendState) -> Queue:
    """Return the work that the first `ahead` waiters in a backend's line put before the next.

    A waiter counts as taking a free slot only if it could use one. Only the first `MAX_PRICED`
    are looked at, and their sums are scaled up, so that a long line costs no more than a short.
    """
    answer_seconds = backend.output_seconds / (backend.n_slots or 1)  # its slots work side by side
    is_full = not has_free_slot(backend, NO_QUEUE)
    slot_takers = 0
    seconds = 0.0
    held_tokens = 0
    first_for_pool = None
    for waiter in line[: min(ahead, MAX_PRICED)]:
        request = waiter.request
        best = waiter.best
        if request is None or best is None:
            continue
        if waiter.reason == "admission":
            held_tokens += request.prompt.tokens - best.reuse
        elif waiter.reason == "kv_pool":
            if first_for_pool is None:
                first_for_pool = request
        elif is_full or not _passes_free_slot(request, best, backend):
            slot_takers += 1
            seconds += best.cost.prefill + answer_seconds

    scale = max(ahead / MAX_PRICED, 1.0)
    return Queue(
        count=round(slot_takers * scale),
        seconds=seconds * scale,
        first_for_pool=first_for_pool,
        held_tokens=round(held_tokens * scale),
        overloaded=line[0].reason == "admission",
    )


def _passes_free_slot(request: RoutingRequest, best: Candidate, backend: BackendState) -> bool:
    """Tell whether a waiter leaves a free slot alone, as it wants a busy one or needs several."""
    wants_busy_slot = best.after in backend.running
    if wants_busy_slot:
        return True
    slots_needed = request.slots_on(backend.n_slots)
    return not has_free_slot(backend, NO_QUEUE, slots_needed)
