"""Plan what the store does with no request to serve: saving in a pause, saving before a stop, and deleting."""

from enum import Enum, auto

from milepost.core.entry import Entry
from milepost.core.plan import Erase, Plan
from milepost.store.planner import plan_files
from milepost.store.view import SHORTEST_GAIN, StoreView

IDLE_SHARE = 0.25  # of a session that is unsaved; saving at each such step writes five times its final size

MAX_UNSAVED_SECONDS = 45.0  # after a conversation's last save; the tiers take some seconds more to sync the next
BRIEF_SAVE_SECONDS = 1.5  # as measured; a longer save must not risk holding up the next turn
UNMEASURED_MARGIN = 4  # the speed that is assumed before the first save is a hopeful one
PAUSE_PER_SAVE = 10  # a pause that has lasted this many times a save's length will probably outlast the save
QUIET_SECONDS = 300.0  # behind the latest conversation, after which one gives up its cells of a shared KV pool


class Job(Enum):
    """Why the store acts with no request to serve."""

    IDLE = auto()  # the engine has nothing to do, and might sleep or be restarted
    LEAVING = auto()  # Milepost stops, or the backend is drained
    PURGE = auto()  # files must really go, even at the price of a warm slot


def plan_job(view: StoreView, job: Job) -> Plan:
    if view.limits.owns_memory and job is Job.IDLE:
        return _plan_pause(view)
    idle = view.mirror.idle()
    drafts = []
    for slot, held in idle if job is not Job.PURGE else ():
        due = held and (job is Job.LEAVING or _unsaved(view, held) > IDLE_SHARE * held.length)
        if held and due and (draft := view.worth_saving(held, as_a_whole=view.splits)):
            drafts.append((slot, draft))
    spare_slot = None
    if idle and job is Job.PURGE:
        spare_slot, _ = min(idle, key=lambda each: (_unsaved(view, each[1]), each[1].length if each[1] else 0))
    return plan_files(view, drafts, spare_slot)


def _plan_pause(view: StoreView) -> Plan:
    """Plan one step for an idle engine with tiers, so that a request which arrives waits for one save at most."""
    now, held_in = view.outlook.now, {slot: held for slot, held in view.mirror.idle() if held}
    for slot, held in held_in.items():
        if (draft := view.worth_saving(held, as_a_whole=True)) is None:
            continue
        last_saved = max((file.saved_at for file in view.catalogue.chain(draft.group, held.prompt)), default=0.0)
        is_measured = bool(view.backend.saving.value)
        seconds = view.save_seconds(draft) * (1 if is_measured else UNMEASURED_MARGIN)
        is_overdue = now - last_saved >= MAX_UNSAVED_SECONDS
        is_brief = is_measured and seconds <= BRIEF_SAVE_SECONDS
        is_long_pause = view.state.pause(now) >= min(PAUSE_PER_SAVE * seconds, MAX_UNSAVED_SECONDS)
        if is_long_pause or (is_overdue and is_brief):
            return plan_files(view, [(slot, draft)], None)
    if view.mirror.capacity.pooled:  # attention spans the whole pool, so an idle conversation slows the others
        latest = max((held.used for held in held_in.values()), default=now)
        for slot, held in held_in.items():
            if latest - held.used >= QUIET_SECONDS and _unsaved(view, held) <= SHORTEST_GAIN:
                return Plan((Erase(slot),))
    return plan_files(view, [], None)


def _unsaved(view: StoreView, held: Entry | None) -> int:
    return view.catalogue.unsaved(view.group.id, held) if held else 0
