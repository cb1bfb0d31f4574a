"""What the store adds to a mirror's offers: a file to resume from, and saves that soften a loss."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

from milepost.cache.entry import Entry
from milepost.cache.mirror import Ask, Loss, Offer
from milepost.core.isolation import stays_in_slot
from milepost.core.value import value
from milepost.store import older_builds
from milepost.store.files import SlotFile
from milepost.store.view import SHORTEST_GAIN, View

NEARLY = 512  # tokens


@value()
class Candidate:
    """One way to take a request on a backend that the store steers."""

    offer: Offer
    restore: SlotFile | None = None
    saves: tuple[tuple[int, SlotFile], ...] = ()  # slots to save first
    seconds: float = 0.0  # of the saves and the restore
    waits: bool = False  # its file is still being written


def candidates(view: View, ask: Ask) -> list[Candidate]:
    offers = view.mirror.offers(ask)
    if (context := view.capabilities.context) and ask.prompt.tokens >= context:
        return [*map(Candidate, offers)]  # the engine will refuse it
    if view.scrubs:  # no stray request may get between a scrub and its restore, or be saved under another's name
        offers = [offer for offer in offers if offer.hint is not None or offer.after is not None] or offers
    return [*_Pricer(view, ask).price(offers)]


def best_file(view: View, ask: Ask) -> tuple[SlotFile | None, int]:
    """Find the file that spares the most of a prompt, the smaller on a tie, and how many tokens that is."""
    catalogue, group = view.catalogue, view.group.id
    going = catalogue.being_replaced
    files = [file for file in catalogue.matching(group, ask.prompt) if file.name not in going]
    files += [file for file in catalogue.being_written if file.group == group]
    best, most = None, 0
    for file in files if ask.use_cache else ():
        reuse = file.reuse(ask.prompt, view.mirror.replies_return)
        better = reuse > most or (best is not None and reuse == most and file.size < best.size)
        alone = not ask.isolated or stays_in_slot(ask, file.entry)
        if better and alone and older_builds.may_restore(view.capabilities, file, ask.prompt):
            best, most = file, reuse
    return best, most


class _Pricer:
    def __init__(self, view: View, ask: Ask) -> None:
        self._view, self._ask = view, ask
        self._file, self._reuse = best_file(view, ask)
        self._backing = cache(lambda entry: view.catalogue.backing(view.group.id, entry))
        self._draft = cache(self._worth_saving)

    def price(self, offers: Sequence[Offer]) -> Iterator[Candidate]:
        for offer in offers:
            # The size of the engine's prompt cache is a guess, so a file that is nearly as good is worth its restore.
            risk = offer.risk * min(offer.reuse, self._reuse) / self._view.prefill_rate
            yield self._candidate(offer, None, risk)
            gains = offer.risk or self._reuse > offer.reuse + SHORTEST_GAIN
            if self._file and gains and offer.slot is not None and offer.scrub is None:
                losses = tuple(Loss(held, held.length, cached=slot != offer.slot) for slot, held in offer.leaving)
                restored = replace(offer, reuse=self._reuse, source=self._file.entry, losses=losses, risk=0.0)
                yield self._candidate(restored, self._file, self._view.restore_seconds(self._file))

    def _candidate(self, offer: Offer, restore: SlotFile | None, seconds: float) -> Candidate:
        view = self._view
        saves = [(slot, file) for slot, held in offer.leaving if (file := self._draft(held))]
        saved = {held: self._draft(held) for _, held in offer.leaving}
        losses = []
        for loss in offer.losses:
            tokens = int(self._to_recover(loss.entry, saved.get(loss.entry)))
            losses.append(replace(loss, tokens=min(tokens, loss.tokens)))
        seconds += sum(view.save_seconds(file) for _, file in saves)
        waits = restore is not None and restore.name not in view.catalogue.files
        if restore and waits:
            seconds += view.save_seconds(restore)
        return Candidate(replace(offer, losses=tuple(losses), root_gain=0), restore, tuple(saves), seconds, waits)

    def _worth_saving(self, held: Entry) -> SlotFile | None:
        view, prompt = self._view, self._ask.prompt
        goes_on = held.last_message_hash == view.parent or held.common(prompt) >= (
            held.prompt.last_message_end or held.prompt.tokens
        )
        if not goes_on:
            return view.worth_saving(held)
        if view.capabilities.resumes != "end":
            return None
        # Where a file holds one checkpoint, a chain is a row of files, which can only be saved between turns.
        due = held.length - self._backing(held)[1] >= view.rules.retention(view.capabilities.context).every // 2
        return view.worth_saving(held) if due else None

    def _to_recover(self, held: Entry, saved: SlotFile | None) -> float:
        """Give what getting an entry back would cost, in tokens' worth of time."""
        view = self._view
        file, covered = (saved, held.length) if saved else self._backing(held)
        restoring = view.restore_seconds(file) * view.prefill_rate if file else 0.0
        # A pin weighs against losing a conversation, and one that has a file is not lost.
        weight = max(view.chance(held.last_message_hash), 1.0) if covered >= held.length - NEARLY else 1.0
        return min(held.length - covered + restoring, held.length) / weight
