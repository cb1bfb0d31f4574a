"""What routing knows, put in the checkpoint store's terms."""

from milepost.routing.speed import DEFAULT_PREFILL_RATE
from milepost.routing.standing import Standing
from milepost.routing.threads import ONGOING, Threads, Turn
from milepost.steering.scene import Outlook, Scene
from milepost.steering.slotted import is_slotted
from milepost.steering.store import Store


def outlook_for(store: Store, threads: Threads, turn: Turn, now: float) -> Outlook:
    # A conversation's tip moves only when its turn ends, but its files are written before that.
    running = {visit.ask.tip for visit in store.visits.values() if visit.ask}
    returns = threads.returns(turn)

    def chance(tip: int) -> float:
        if not tip:
            return 0.0
        return returns if tip == turn.tip else ONGOING if tip in running else threads.chance(tip, now)

    return Outlook(chance, now, threads.parent(turn), returns, turn.chain in threads.pins)


def scene_for(store: Store, standing: Standing, outlook: Outlook, rate: float | None = None) -> Scene | None:
    stance, mirror = store.stances.get(standing.name), standing.mirror
    if stance is None or not is_slotted(mirror):
        return None
    rate = rate or standing.speed.prefill_rate or DEFAULT_PREFILL_RATE
    others = standing.seated
    if unheard := store.unheard(outlook.now):
        stance = stance.without_files(tried=store.adrift)
    rules, catalogue = store.rules, store.catalogue
    return Scene(rules, catalogue, stance, mirror, outlook, rate, others, store.need, store.paused, unheard)
