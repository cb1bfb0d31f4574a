"""Where a prompt needs a checkpoint that the engine would not take by itself.

llama.cpp takes checkpoints at a few user messages, and near the end of every prompt. So a start of
the prompt, a *cut*, is prefilled as a prompt of its own. The request then goes on from where the
cut ended, and no token is prefilled twice.
"""

from bisect import bisect_right

from milepost.core.entry import Entry
from milepost.core.request import Candidate, RoutingRequest
from milepost.store.limits import MAX_SPACING
from milepost.store.view import StoreView

LAST_CHECKPOINT = 4  # tokens before the end of a prompt
MIN_SPACING = 16_384  # tokens between the checkpoints in one stretch
# The tokens that a cut must spare the next turn. Its two checkpoints take nearly as long on the
# fastest cards.
MIN_GAIN = 512
MAX_ACKNOWLEDGEMENT = 32  # tokens
PINNED = 3  # of a saved chain: the system prompt's checkpoint, and the last two
NEEDED_BY_TURNS = 4  # of the engine's list: the system prompt's, and the three that a turn may add


def plan_cuts(view: StoreView, request: RoutingRequest, candidate: Candidate) -> tuple[int, ...]:
    """Return the lengths of the cuts to prefill before a request, ascending."""
    if not _may_cut(view, request, candidate) or _was_interrupted(candidate.source):
        return ()
    capabilities = view.capabilities
    # The engine may have checkpoints that the mirror does not know of, and a cut would drop those
    # beyond it.
    shared = 0
    if candidate.source:
        shared = candidate.source.common(request.prompt)
    room = min(view.limits.capacity - PINNED, capabilities.max_checkpoints - NEEDED_BY_TURNS)
    lengths = in_long_stretch(request, candidate.reuse, room, capabilities.tail)
    if not lengths and capabilities.max_checkpoints > NEEDED_BY_TURNS:
        lengths = before_moving_tail(request, candidate.reuse, _last_turn(view, request, candidate))
    return tuple(length for length in lengths if length > shared)


def in_long_stretch(request: RoutingRequest, reuse: int, room: int, tail: int) -> tuple[int, ...]:
    """Return cuts that space up to `room` checkpoints evenly through a long last user message.

    A cut leaves two checkpoints, and a full list keeps the earlier, which lies `tail` tokens before
    the cut's end.
    """
    user_starts = [position for position in request.user_starts if position > reuse]
    if len(user_starts) > 1:
        return ()  # a cut has no messages, so the engine would take no checkpoint at these
    start = max(user_starts, default=reuse)
    stretch = request.prompt.tokens - start
    count = min(stretch // MIN_SPACING - 1, room)
    if count < 1:
        return ()
    at_message = [position + LAST_CHECKPOINT for position in user_starts]
    within = [start + stretch * number // (count + 1) + tail for number in range(1, count + 1)]
    return (*at_message, *within)


def before_moving_tail(
    request: RoutingRequest, reuse: int, last_turn: Entry | None
) -> tuple[int, ...]:
    """Return a cut where the next turn should part from this one, if some messages stay last.

    Aider puts the files after the history, so each turn replaces the last few messages of the one
    before.
    """
    if last_turn:
        tail_start = _tail_as_last_time(request, last_turn)
    else:
        tail_start = _tail_by_its_look(request, reuse)
    if tail_start is None or tail_start - reuse < MIN_GAIN:
        return ()
    positions = {tail_start}
    if request.user_starts[0] > reuse:  # the cut would pass over the system prompt's checkpoint
        positions.add(request.user_starts[0])
    return tuple(position + LAST_CHECKPOINT for position in sorted(positions))


def _tail_as_last_time(request: RoutingRequest, last_turn: Entry) -> int | None:
    """Return where the tail starts, if the next turn replaces as many messages as this one did."""
    prompt = request.prompt
    earlier = last_turn.prompt
    shared = last_turn.common(prompt)
    first_replaced = bisect_right(earlier.boundaries, shared) - 1
    has_grown = len(prompt.boundaries) > len(earlier.boundaries)
    if shared >= earlier.last_message_end or first_replaced < 0 or not has_grown:
        return None
    parted = earlier.boundaries[first_replaced]
    will_part = prompt.boundaries[first_replaced - len(earlier.boundaries)]
    without_checkpoint = request.user_starts[:-1]  # the engine takes one at the last
    if parted in without_checkpoint and will_part in without_checkpoint:
        return will_part
    return None


def _tail_by_its_look(request: RoutingRequest, reuse: int) -> int | None:
    """Guess where a first turn's tail starts: at a long message, then "Ok.", then the question."""
    if len(request.user_starts) < 2:
        return None
    material, question = request.user_starts[-2:]
    answers = [position for position in request.prompt.boundaries if material < position < question]
    is_acknowledged = len(answers) == 1 and question - answers[0] <= MAX_ACKNOWLEDGEMENT
    # The engine takes its own checkpoints at user messages that far apart.
    skips_checkpoints = material - reuse > MAX_SPACING
    if is_acknowledged and question - material >= MIN_GAIN and not skips_checkpoints:
        return material
    return None


def _last_turn(view: StoreView, request: RoutingRequest, candidate: Candidate) -> Entry | None:
    """Return the cached turn of the request's conversation that shares most with it."""
    cached = (candidate.source, *view.mirror.entries())
    known = [entry for entry in cached if entry and request.continues(entry)]
    return max(known, key=lambda entry: (entry.common(request.prompt), entry.used), default=None)


def _was_interrupted(source: Entry | None) -> bool:
    """Tell whether a prefill ended early.

    How far it came is then a guess, and a cut short of that would undo it.
    """
    return source is not None and source.prompt.last_message_end == source.length


def _may_cut(view: StoreView, request: RoutingRequest, candidate: Candidate) -> bool:
    """Tell whether the request needs cuts and is sure to go on from them, so none is wasted."""
    capabilities = view.capabilities
    if not view.limits.owns_memory or capabilities.resumes != "checkpoints":
        return False
    has_engines_tokens = request.exact and request.token_ids is not None
    if not has_engines_tokens or request.dialect != "chat":
        return False
    is_special = request.engine or request.origin.isolated or capabilities.adapters
    if is_special or not request.steer:
        return False
    may_go_elsewhere = candidate.hint is None and view.state.busy_slots > 0
    if candidate.slot is None or may_go_elsewhere:
        return False
    return capabilities.context is not None and request.prompt.tokens < capabilities.context
