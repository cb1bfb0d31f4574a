"""Plan the store's work with no request to serve: saving in a pause or before a stop, and deleting.

A save holds the engine, so a request that arrives meanwhile waits for it. In a pause, a save
therefore starts only when the pause is likely to outlast it, or when it is brief and a crash would
lose too much. A turn is least likely to arrive just after a reply, so where the client has been
pausing, that is when a brief save starts.
"""

from collections.abc import Iterable
from enum import Enum, auto

from milepost.core.entry import Entry
from milepost.core.file_sizes import UNMEASURED
from milepost.core.plan import Erase, Plan
from milepost.core.slot_files import SlotFile
from milepost.store.planner import plan_files
from milepost.store.view import (
    MAX_CASUAL_BYTES,
    MAX_UNCOUNTED_OUTPUT,
    NEGLIGIBLE_TOKENS,
    StoreView,
)

# Of a conversation. A whole file at each such step adds up to five times its final size.
MAX_UNSAVED_SHARE = 0.25
MAX_UNSAVED_SECONDS = 45.0  # after a conversation's last save; syncing the next takes some more
BRIEF_SAVE_SECONDS = 1.5  # a longer save must not risk holding up the next turn
MIN_PAUSE_SECONDS = 2.0  # a client that has paused for this long will probably do so again
UNMEASURED_MARGIN = 4  # the speed that is assumed before the first save is RAM's, not a disk's
PAUSE_PER_SAVE = 10  # a pause that has lasted this many times a save will probably outlast it
# How far behind the latest conversation one must be, to give up its cells of a shared KV pool.
QUIET_SECONDS = 300.0


class Job(Enum):
    """Why the store acts with no request to serve."""

    REPLIED = auto()  # a reply has just ended, and the engine has nothing else to do
    IDLE = auto()  # the engine has nothing to do, and might sleep or be restarted
    LEAVING = auto()  # Milepost stops, or the backend is drained
    PURGE = auto()  # files must really go, even at the price of a warm slot


def plan_job(view: StoreView, job: Job) -> Plan:
    """Plan a job's next steps on one backend. There are none if there is nothing to do."""
    match job:
        case Job.REPLIED:
            return _plan_after_reply(view)
        case Job.IDLE:
            return _plan_pause(view)
        case Job.LEAVING:
            return _plan_leaving(view)
        case Job.PURGE:
            return plan_files(view, [], _cheapest_slot(view))


def next_save_bytes(view: StoreView) -> int:
    """Return the size of the largest file that a slot would give, now or when its request ends."""
    lengths = [
        held.length for held in _held(view).values() if _unsaved(view, held) > NEGLIGIBLE_TOKENS
    ]
    requests = [lease.request for lease in view.state.running.values() if lease.request]
    lengths += [request.prompt.tokens + MAX_UNCOUNTED_OUTPUT for request in requests]
    if not lengths:
        return 0
    return view.group.sizes.at_most(max(lengths), view.capabilities.max_checkpoints)


def _plan_after_reply(view: StoreView) -> Plan:
    """Plan the save that cannot wait for a long pause, if the start of a pause is its best time."""
    for slot, held in _held(view).items():
        if not _saves_after_reply(view, held):
            continue
        draft = view.worth_saving(held, as_a_whole=True)
        if draft and _is_overdue_and_brief(view, held, draft):
            return plan_files(view, [(slot, draft)], None)
    return Plan()


def _saves_after_reply(view: StoreView, held: Entry) -> bool:
    """Tell whether a save is large enough for its moment to matter, and a pause is expected."""
    is_pausing = view.state.last_pause >= MIN_PAUSE_SECONDS
    return view.limits.owns_memory and is_pausing and view.likely_bytes(held) > MAX_CASUAL_BYTES


def _plan_pause(view: StoreView) -> Plan:
    """Plan one step for an idle engine, so that a new request waits for one save at most."""
    for slot, held in _held(view).items():
        draft = view.worth_saving(held, as_a_whole=view.splits)
        if draft is None or not _is_due(view, held, draft):
            continue
        plan = plan_files(view, [(slot, draft)], None)
        if plan.saves:
            return plan
    if view.limits.owns_memory:
        quiet = _quiet_slot(view)
        if quiet is not None:
            return Plan((Erase(quiet),))
    return plan_files(view, [], None)


def _is_due(view: StoreView, held: Entry, draft: SlotFile) -> bool:
    """Tell whether to save a conversation in the present pause."""
    now = view.pricing.now
    is_mostly_saved = _unsaved(view, held) <= MAX_UNSAVED_SHARE * held.length
    if is_mostly_saved and not view.limits.owns_memory:
        # The engine would write all of it to a disk again.
        return view.splits and view.state.since_last_request(now) >= MAX_UNSAVED_SECONDS

    if _pause_will_outlast(view, _cautious_seconds(view, held, draft)):
        return True
    return not _saves_after_reply(view, held) and _is_overdue_and_brief(view, held, draft)


def _is_overdue_and_brief(view: StoreView, held: Entry, draft: SlotFile) -> bool:
    earlier_files = view.catalogue.chain(draft.group, held.prompt)
    last_saved = max((file.saved_at for file in earlier_files), default=0.0)
    is_overdue = view.pricing.now - last_saved >= MAX_UNSAVED_SECONDS
    return is_overdue and _cautious_seconds(view, held, draft) <= BRIEF_SAVE_SECONDS


def may_save_all(view: StoreView) -> bool:
    """Tell whether this pause is a good time to save every slot, as must come before a probe."""
    held_in = _held(view)
    drafts = _drafts(view, held_in.items())
    seconds = sum(_cautious_seconds(view, held_in[slot], draft) for slot, draft in drafts)
    return seconds <= BRIEF_SAVE_SECONDS or _pause_will_outlast(view, seconds)


def _pause_will_outlast(view: StoreView, seconds: float) -> bool:
    pause = view.state.since_last_request(view.pricing.now)
    return pause >= min(PAUSE_PER_SAVE * seconds, MAX_UNSAVED_SECONDS)


def _cautious_seconds(view: StoreView, held: Entry, draft: SlotFile) -> float:
    """Return how long a save may take, allowing for whatever has not been measured yet."""
    seconds = view.save_seconds(draft)
    if view.group.sizes == UNMEASURED:
        seconds = view.backend.save_seconds(view.likely_bytes(held))
    if not view.backend.saving.value and not view.limits.owns_memory:
        seconds *= UNMEASURED_MARGIN
    return seconds


def _quiet_slot(view: StoreView) -> int | None:
    """Find a saved conversation that has gone quiet, and slows the others in a shared KV pool."""
    if not view.mirror.capacity.pooled:
        return None
    held_in = _held(view)
    latest = max((held.used for held in held_in.values()), default=0.0)
    for slot, held in held_in.items():
        if latest - held.used >= QUIET_SECONDS and _unsaved(view, held) <= NEGLIGIBLE_TOKENS:
            return slot
    return None


def _plan_leaving(view: StoreView) -> Plan:
    """Plan to save every slot whose unsaved turns would take longer to prefill again than to save.

    Someone waits for this, and may run out of patience, so the latest conversation goes first.
    """
    latest_first = sorted(_held(view).items(), key=lambda item: item[1].used, reverse=True)
    return plan_files(view, list(_drafts(view, latest_first)), None)


def _drafts(view: StoreView, slots: Iterable[tuple[int, Entry]]) -> Iterable[tuple[int, SlotFile]]:
    for slot, held in slots:
        if draft := view.worth_saving(held):
            yield slot, draft


def _cheapest_slot(view: StoreView) -> int | None:
    """Choose the idle slot whose contents cost least to lose."""
    losses = {slot: (0, 0) for slot, _ in view.mirror.idle()}
    losses |= {slot: (_unsaved(view, held), held.length) for slot, held in _held(view).items()}
    return min(losses, key=losses.__getitem__, default=None)


def _held(view: StoreView) -> dict[int, Entry]:
    """Return what each idle slot holds, leaving out the empty ones."""
    return {slot: held for slot, held in view.mirror.idle() if held}


def _unsaved(view: StoreView, held: Entry) -> int:
    return view.catalogue.unsaved(view.group.id, held)
