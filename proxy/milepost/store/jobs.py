"""What the store does between requests."""

from enum import Enum, auto

from milepost.cache.entry import Entry
from milepost.store.plan import Plan
from milepost.store.planner import plan_files
from milepost.store.view import View

IDLE_SHARE = 0.25  # of a conversation that is unsaved; saving at each such step writes five times its final size


class Occasion(Enum):
    IDLE = auto()  # the engine has nothing to do, and might sleep or be restarted
    LEAVING = auto()  # Milepost stops, or the backend is drained
    PURGE = auto()  # files must really go, even at the price of a warm slot


def plan_job(view: View, occasion: Occasion) -> Plan:
    idle = view.mirror.idle()
    drafts = []
    for slot, held in idle if occasion is not Occasion.PURGE else ():
        due = held and (occasion is Occasion.LEAVING or _unsaved(view, held) > IDLE_SHARE * held.length)
        if held and due and (draft := view.worth_saving(held)):
            drafts.append((slot, draft))
    spare_slot = None
    if idle and occasion is Occasion.PURGE:
        spare_slot, _ = min(idle, key=lambda each: (_unsaved(view, each[1]), each[1].length if each[1] else 0))
    return plan_files(view, drafts, spare_slot)


def _unsaved(view: View, held: Entry | None) -> int:
    return held.length - view.catalogue.backing(view.group.id, held)[1] if held else 0
