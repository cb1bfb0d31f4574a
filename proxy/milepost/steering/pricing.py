"""What the store adds to a mirror's offers: files to resume from, and files that soften a loss."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

from milepost.cache.entry import Entry
from milepost.cache.mirror import Ask, Loss, Offer
from milepost.steering.guard import safe_offers
from milepost.steering.saved import Saved
from milepost.steering.scene import SHORTEST_GAIN, Scene
from milepost.steering.stance import STEP_SECONDS
from milepost.steering.vault import Vault
from milepost.value import value

SURE_CHECKPOINTS = 2  # of an engine's own, counted from the end; no route says how many it keeps
PARKED_LOST = 0.5  # the chance that the host cache lets an entry go before it is wanted
PARKED_GONE = 0.25  # and that it has done so while the mirror says otherwise
NEARLY = 512  # tokens
TRUSTED = 1024  # tokens that are left to the host cache, since finding out that it is gone costs little


@value()
class Sketch:
    offer: Offer
    restore: Saved | None = None
    rescues: tuple[tuple[int, Saved], ...] = ()  # slots to save first
    seconds: float = 0.0
    files: bool = False  # it was priced with the store's help, and may use it


def sketches(scene: Scene, ask: Ask) -> list[Sketch]:
    vault = scene.vault
    if vault is None or not scene.fits(ask) or not _helps(scene, vault, ask):
        return [Sketch(offer) for offer in safe_offers(scene, ask, scene.mirror.offers(ask))]
    # Priming steers a route that ignores the slot's name: the engine then picks the slot that matches best.
    offers = scene.mirror.offers(replace(ask, may_hint=True) if scene.primes(ask) else ask)
    pricer = _Pricer(scene, vault, ask)
    return [sketch for offer in safe_offers(scene, ask, offers) for sketch in pricer.variants(offer)]


def _helps(scene: Scene, vault: Vault, ask: Ask) -> bool:
    """Where the disk is little faster than reading, only pins and files that exist anyway are served."""
    return (
        bool(scene.cover)
        or scene.outlook.pinned
        or scene.catalogue.best(vault.id, ask.prompt)[1] > ask.prompt.tokens // 2
    )


def is_named(scene: Scene, ask: Ask, offer: Offer) -> bool:
    """Whether the request is sure to run in the offer's slot."""
    return offer.slot is not None and (
        offer.hint is not None or ask.slot is not None or not scene.stance.finding.primes
    )


class _Pricer:
    def __init__(self, scene: Scene, vault: Vault, ask: Ask) -> None:
        self._scene, self._vault, self._ask = scene, vault, ask
        self._file, self._reuse = scene.catalogue.best(vault.id, ask.prompt, scene.mirror.replies_return)
        self._backing = cache(lambda entry: scene.catalogue.best(vault.id, entry.prompt))

    def variants(self, offer: Offer) -> Iterator[Sketch]:
        file, named = self._file if self._ask.use_cache else None, is_named(self._scene, self._ask, offer)
        doubted = file is not None and (self._doubted(offer) or self._forsakes_pin(offer, file))
        if not doubted:
            yield self._sketch(
                offer, None, (0.0 if named else STEP_SECONDS) + (self._risk(offer, file) if file else 0.0)
            )
        if file and named and (doubted or self._reuse > offer.reuse + SHORTEST_GAIN):
            restored = replace(offer, reuse=self._reuse, source=file.entry)
            yield self._sketch(restored, file, self._scene.stance.restore_seconds(file.size))
        elif doubted:
            yield self._sketch(replace(offer, reuse=0), None, STEP_SECONDS)

    def _risk(self, offer: Offer, file: Saved) -> float:
        """What trusting the host cache, whose size is a guess, may cost: enough to prefer a file nearly as good."""
        scene = self._scene
        if self._reuse < TRUSTED or not self._is_parked(offer):
            return 0.0
        nearly = scene.stance.restore_seconds(file.size) + NEARLY / scene.rate
        return min(PARKED_GONE * min(offer.reuse, self._reuse) / scene.rate, nearly)

    def _forsakes_pin(self, offer: Offer, file: Saved) -> bool:
        pinned = file.pinned_until > self._scene.outlook.now
        return pinned and offer.reuse <= self._reuse + NEARLY and self._is_parked(offer)

    def _is_parked(self, offer: Offer) -> bool:
        idle = self._scene.mirror.idle()
        return offer.reuse > 0 and offer.after is None and all(held is not offer.source for _, held in idle)

    def _doubted(self, offer: Offer) -> bool:
        """A file that is nearly as good beats an old checkpoint of the engine's, which may be gone."""
        if self._vault.trimmable or not self._scene.stance.finding.primes or not is_deep(offer):
            return False
        return self._scene.stance.shallow or offer.reuse - self._reuse <= 2 * self._scene.retention.every

    def _sketch(self, offer: Offer, restore: Saved | None, seconds: float) -> Sketch:
        scene, lost = self._scene, {loss.entry: loss.tokens for loss in offer.losses}
        rescues = []
        for slot, held in offer.leaving:
            if file := self._rescue(held, offer, 1.0 if held in lost else PARKED_LOST):
                rescues.append((slot, file))
                seconds += scene.stance.save_seconds(file.size) * (1 + scene.others)
        rescued = {held: file for slot, held in offer.leaving for at, file in rescues if at == slot}
        losses = [Loss(held, min(tokens, self._to_recover(held, rescued.get(held)))) for held, tokens in lost.items()]
        parked = (held for _, held in offer.leaving if held not in lost and held is not offer.source)
        losses += [Loss(held, int(PARKED_LOST * self._to_recover(held, rescued.get(held)))) for held in parked]
        bare = 1 - scene.cover
        softened = replace(
            offer, losses=tuple(losses), root_gain=int(offer.root_gain * bare), toll=int(offer.toll * bare)
        )
        return Sketch(softened, restore, tuple(rescues), seconds, files=True)

    def _rescue(self, held: Entry, offer: Offer, risk: float) -> Saved | None:
        scene = self._scene
        file = scene.snapshot(self._vault, held) if scene.may_save else None
        if file is None:
            return None
        unsaved = file.position - self._backing(held)[1]
        if held.tip == scene.outlook.parent or held.common(self._ask.prompt) >= held.prompt.settled:
            # The conversation goes on. Without priming, between turns is the only time to take its checkpoints.
            due = not file.trimmable and unsaved >= scene.retention.every // 2
            return file if due and scene.pays(unsaved * scene.outlook.returns * scene.need, file) else None
        worthwhile = unsaved > SHORTEST_GAIN and scene.pays(unsaved * scene.outlook.chance(held.tip) * risk, file)
        return file if worthwhile else None

    def _to_recover(self, held: Entry, rescue: Saved | None) -> int:
        """What getting an entry back would cost, in tokens' worth of time."""
        file, reuse = (rescue, rescue.position) if rescue else self._backing(held)
        restoring = self._scene.stance.restore_seconds(file.size) * self._scene.rate if file else 0
        # A pin weighs against losing a conversation, and one that has a file is not lost.
        weight = max(self._scene.outlook.chance(held.tip), 1.0) if reuse >= held.length - NEARLY else 1.0
        return int((held.length - reuse + restoring) / weight)


def is_deep(offer: Offer) -> bool:
    """Whether it counts on more than the engine's latest checkpoints."""
    later = [mark for mark in offer.source.checkpoints if mark.position > offer.reuse] if offer.source else []
    return offer.reuse > 0 and len(later) >= SURE_CHECKPOINTS


def stall_seconds(scene: Scene, ask: Ask, ways: Sequence[Sketch]) -> float:
    """The least that running replies would wait for a request, as far as it could as well go elsewhere."""
    if not scene.others:
        return 0.0
    return scene.mobility * min((ask.prompt.tokens - way.offer.reuse) / scene.rate + way.seconds for way in ways)
