"""What the store does between requests."""

from enum import Enum, auto

from milepost.cache.entry import Entry
from milepost.steering.planning import plan_rest
from milepost.steering.scene import SHORTEST_GAIN, Scene
from milepost.steering.steps import Plan
from milepost.steering.vault import Vault

IDLE_SHARE = 0.25  # of a conversation that is unsaved; saving at each such step writes five times its final size


class Occasion(Enum):
    IDLE = auto()  # the engine has nothing to do, and might be restarted
    LEAVING = auto()  # Milepost stops, or the backend is drained
    PURGE = auto()  # files must really go, even at the price of a warm slot


def plan_chore(scene: Scene, occasion: Occasion) -> Plan:
    vault = scene.vault
    if vault is None:
        return Plan()
    idle = scene.mirror.idle()
    drafts = []
    for slot, held in idle if scene.may_save and occasion is not Occasion.PURGE else ():
        file = scene.snapshot(vault, held) if held and slot not in scene.stance.unknown else None
        least = max(SHORTEST_GAIN, IDLE_SHARE * held.length if held and occasion is Occasion.IDLE else 0)
        unsaved = _unsaved(scene, vault, held)
        if file and unsaved > least and scene.pays(unsaved * scene.outlook.chance(file.entry.tip), file):
            drafts.append((slot, file))
    scrub = None
    if idle and scene.stance.finding.primes and not scene.rules.mounted:
        slot, held = min(idle, key=lambda each: (_unsaved(scene, vault, each[1]), each[1].length if each[1] else 0))
        scrub = slot if occasion is Occasion.PURGE or (held is None and slot not in scene.stance.unknown) else None
    return plan_rest(scene, vault, drafts, scrub)


def _unsaved(scene: Scene, vault: Vault, held: Entry | None) -> int:
    return held.prompt.tokens - scene.catalogue.best(vault.id, held.prompt)[1] if held else 0
