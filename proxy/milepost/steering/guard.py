"""Steps that keep a request from aborting the engine, or from straying to another slot."""

from collections.abc import Sequence

from milepost.cache.entry import Entry
from milepost.cache.mirror import Ask, Offer
from milepost.cache.slot_rules import parse_seconds
from milepost.steering.scene import Scene
from milepost.steering.steps import Fork, Scrub

STRAY_SECONDS = 0.25
SLOW_PARSE = 3  # times the usual, on top of that: guessing too short may abort the engine


def guard(scene: Scene, ask: Ask, slot: int | None, position: int) -> list[Fork | Scrub]:
    """What must come before the prompt's first `position` tokens are sent to a slot as it stands."""
    stance, mirror = scene.stance, scene.mirror
    if not stance.finding.aborts or not ask.use_cache:
        return []
    if not ask.primeable:
        risky = _repeats(scene, ask)
        return [
            Scrub(at) for at, held in mirror.idle() if held in risky or (at in stance.unknown and slot in (None, at))
        ]
    prompt = ask.prompt.cut(position)
    unknown = scene.adrift or (bool(stance.unknown) if slot is None else slot in stance.unknown)
    # The host cache outlasts Milepost's restarts and Redis's outages, so it may hold what no mirror has heard of.
    loads = mirror.may_load(prompt, slot if ask.may_hint or ask.slot is not None else None)
    return [Fork(slot, position)] if position > 1 and (unknown or loads or mirror.holding(prompt)) else []


def safe_offers(scene: Scene, ask: Ask, offers: Sequence[Offer]) -> Sequence[Offer]:
    """No scrub reaches the host cache, but a request that names its slot keeps the engine away from it."""
    if scene.stance.finding.aborts and ask.use_cache and not ask.primeable and _repeats(scene, ask):
        return [offer for offer in offers if offer.hint is not None] or offers
    return offers


def _repeats(scene: Scene, ask: Ask) -> list[Entry]:
    """Without token ids there is only the scrub, so a plain retry, which resumes safely before its reply, is let be."""
    holding = scene.mirror.holding(ask.prompt)
    return [entry for entry in holding if not entry.reply or entry.prompt.keys != ask.prompt.keys]


def rivals(scene: Scene, ask: Ask, slot: int, ready: int) -> list[Scrub]:
    """An engine that is not told the slot takes the best match, so no other may match as well as the one prepared."""
    if not scene.stance.finding.primes:
        return []
    idle = scene.mirror.idle()
    return [Scrub(at) for at, held in idle if at != slot and held and held.common(ask.prompt) >= max(ready, 1)]


def stray_seconds(ask: Ask, since_sent: float) -> float:
    """For how long a cancelled call may yet become a task, and so land between the steps of the next plan."""
    return max(STRAY_SECONDS + SLOW_PARSE * parse_seconds(ask.prompt.tokens) - since_sent, 0.0)
