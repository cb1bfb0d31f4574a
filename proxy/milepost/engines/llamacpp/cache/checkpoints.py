"""Where llama.cpp takes checkpoints, and so what a slot holds once a request has ended.

A hybrid or sliding-window model cannot go back to any token, only to a *checkpoint*: a copy of its
state that the engine takes between two batches of a prefill.
"""

from bisect import bisect_left
from collections.abc import Sequence

from milepost.core.entry import Entry
from milepost.core.request import RoutingRequest, Usage
from milepost.core.retention import Checkpoint
from milepost.engines.llamacpp.cache.rules import LAST_TOKENS, SlotRules

SHARED_BATCHES = 2  # checkpoints that a prefill may add when it shares its batches with another


def entry_after(
    request: RoutingRequest,
    source: Entry | None,
    usage: Usage,
    rules: SlotRules,
    *,
    expected_reuse: int,
    now: float,
) -> Entry:
    """Return what a slot holds after a request that resumed from `source`."""
    prompt = request.prompt
    start = expected_reuse
    is_surprise = False
    if usage.cached is not None:
        is_surprise = abs(usage.cached - expected_reuse) > request.tolerance
        if request.exact or is_surprise:
            start = usage.cached

    # `max_made` bounds the size of the slot's file, so it counts what the mirror cannot place.
    kept = []
    max_made = 0
    if source and start:
        # A sliding window's checkpoint serves one token less than its position.
        kept = [checkpoint.position for checkpoint in source.checkpoints_to(start + 1)]
        max_made = source.checkpoints_made - len(source.checkpoints) + len(kept)
    if is_surprise and start:
        max_made += rules.checkpoints  # it resumed from something that the mirror did not know
        if expected_reuse < start <= prompt.system_end:
            kept.append(start)  # other conversations will use that checkpoint too

    reached = max(usage.reached, start)
    for length in request.cuts:  # each was prefilled first, as a prompt of its own with no messages
        kept, n_new = take_checkpoints(kept, RoutingRequest(prompt.cut(length)), start, rules)
        max_made += n_new
        start = max(start, length)
    positions, n_new = take_checkpoints(kept, request, start, rules)
    first_new = bisect_left(prompt.boundaries, start)
    n_messages = bisect_left(prompt.boundaries, prompt.last_message_end, first_new) - first_new
    max_made += n_new + SHARED_BATCHES + n_messages

    # The next turn should resume at the last cut, so thinning must keep its checkpoint.
    pins = [length - LAST_TOKENS for length in request.cuts[-1:]]
    return Entry(
        prompt=prompt.cut(reached),
        used=now,
        last_message_hash=request.last_message_hash,
        output=max(usage.output - 1, 0),  # the last sampled token is never fed back
        checkpoints=tuple(Checkpoint(at, now, at in pins) for at in positions if at < reached),
        checkpoints_made=max_made,
        exact=request.exact,
    )


def take_checkpoints(
    kept: Sequence[int],
    request: RoutingRequest,
    start: int,
    rules: SlotRules,
) -> tuple[list[int], int]:
    """Return a slot's checkpoints after a prefill from `start`, and how many of them are new.

    The engine prefills in batches, which it cuts short at some user messages and twice near the
    end. It may take a checkpoint before each batch.
    """
    positions = list(kept)
    if not rules.checkpoints:
        return positions, 0
    made: set[int] = set()
    total = request.prompt.tokens
    user_starts = [position for position in request.user_starts if position >= start]
    tail = min(rules.batch, LAST_TOKENS + rules.ubatch)
    primed = request.primer - tail  # the one checkpoint of the primer that the request keeps
    cuts = (primed, total - tail, total - LAST_TOKENS, total)

    def is_due(user_start: int) -> bool:
        """Tell whether a user message gets a checkpoint: as first, as last, or a step on."""
        if user_start == user_starts[-1] or not positions:
            return True
        return user_start > positions[-1] + rules.min_step

    while start < total:
        end = min(start + rules.batch, *(cut for cut in cuts if cut > start))
        end = next((at for at in user_starts if start < at < end and is_due(at)), end)
        is_near_end = total < end + rules.ubatch
        is_at_message = start in user_starts and is_due(start)
        takes_one = is_near_end or is_at_message or start == primed
        if start and takes_one:
            positions = sorted({*_make_room(positions, made, rules), start})
            made.add(start)
        start = end
    return positions, len(made)


def _make_room(positions: Sequence[int], own: set[int], rules: SlotRules) -> list[int]:
    """Return the checkpoints that stay when one more is about to be taken.

    The oldest that lie close to the one before go, unless they are this task's `own`. If the list
    is still full, the first go.
    """
    kept: list[int] = []
    excess = len(positions) + 2 - rules.checkpoints
    for position in positions:
        is_close = bool(kept) and position <= kept[-1] + rules.min_step
        if excess > 0 and is_close and position not in own:
            excess -= 1
        else:
            kept.append(position)
    overflow = max(len(kept) + 1 - rules.checkpoints, 0)
    return kept[overflow:]
