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
    unknown = scene.unheard or (bool(stance.unknown) if slot is None else slot in stance.unknown)
    # The host cache outlasts Milepost's restarts and Redis's outages, so it may hold what no mirror has heard of.
    loads = mirror.may_load(prompt, None if ask.strays else slot)
    return [Fork(slot, position)] if position > 1 and (unknown or loads or mirror.holding(prompt)) else []


def safe_offers(scene: Scene, ask: Ask, offers: Sequence[Offer]) -> Sequence[Offer]:
    """The offers that the guard can protect."""
    if not scene.stance.finding.aborts or not ask.use_cache:
        return offers
    if ask.strays and scene.mirror.will_hold(ask.prompt):  # that slot may come free at any moment, and be picked
        return [offer for offer in offers if offer.after is not None] or offers
    named = [offer for offer in offers if offer.hint is not None]
    return named if named and _needs_name(scene, ask) else offers


def _needs_name(scene: Scene, ask: Ask) -> bool:
    if ask.primeable:  # only once its slot is known can the rivals be scrubbed
        return ask.strays and bool(scene.stance.unknown or scene.mirror.holding(ask.prompt))
    return ask.terse or bool(_repeats(scene, ask))  # a name keeps the engine from its host cache, where no scrub goes


def _repeats(scene: Scene, ask: Ask) -> list[Entry]:
    """Without token ids there is only the scrub, so a plain retry, which resumes safely before its reply, is let be."""
    holding = scene.mirror.holding(ask.prompt)
    return [entry for entry in holding if not entry.reply or entry.prompt.keys != ask.prompt.keys]


def rivals(scene: Scene, ask: Ask, slot: int, ready: int) -> list[Scrub]:
    """An engine that is not told the slot takes the best match, so no other may match as well as the one prepared."""
    if not scene.stance.finding.primes:
        return []
    aborts = scene.stance.finding.aborts
    unknown, holding = (scene.stance.unknown, scene.mirror.holding(ask.prompt)) if aborts else (set(), ())
    return [
        Scrub(at)
        for at, held in scene.mirror.idle()
        if at != slot and (at in unknown or held in holding or (held and held.common(ask.prompt) >= max(ready, 1)))
    ]


def stray_seconds(ask: Ask, since_sent: float) -> float:
    """For how long a cancelled call may yet become a task, and so land between the steps of the next plan."""
    return max(STRAY_SECONDS + SLOW_PARSE * parse_seconds(ask.prompt.tokens) - since_sent, 0.0)
