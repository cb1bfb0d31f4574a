"""Steps that keep a request from aborting the engine, or from straying to another slot."""

from milepost.cache.mirror import Ask, Offer
from milepost.cache.slot_rules import parse_seconds
from milepost.steering.scene import Scene
from milepost.steering.steps import Fork, Scrub

STRAY_SECONDS = 0.25
SLOW_PARSE = 3  # times the usual, on top of that: guessing too short may abort the engine


def guard(scene: Scene, ask: Ask, offer: Offer, slot: int | None, position: int) -> list[Fork | Scrub]:
    """What must come before the prompt's first `position` tokens are sent to a slot as it stands."""
    stance = scene.stance
    if not stance.finding.aborts or not ask.use_cache:
        return []
    unknown = bool(stance.unknown) if slot is None else slot in stance.unknown
    holding = scene.mirror.holding(ask.prompt.cut(position))
    if ask.primeable:
        return [Fork(slot, position)] if (unknown or holding or scene.adrift) and position > 1 else []
    # Without token ids there is only the scrub, so a plain retry, which resumes safely before its reply, is let be.
    risky = [entry for entry in holding if not entry.reply or entry.prompt.keys != ask.prompt.keys]
    idle = scene.mirror.idle()
    return [Scrub(at) for at, held in idle if held in risky or (at in stance.unknown and slot in (None, at))]


def rivals(scene: Scene, ask: Ask, slot: int, ready: int) -> list[Scrub]:
    """An engine that is not told the slot takes the best match, so no other may match as well as the one prepared."""
    if not scene.stance.finding.primes:
        return []
    idle = scene.mirror.idle()
    return [Scrub(at) for at, held in idle if at != slot and held and held.common(ask.prompt) >= max(ready, 1)]


def stray_seconds(ask: Ask, since_sent: float) -> float:
    """For how long a cancelled call may yet become a task, and so land between the steps of the next plan."""
    return max(STRAY_SECONDS + SLOW_PARSE * parse_seconds(ask.prompt.tokens) - since_sent, 0.0)
