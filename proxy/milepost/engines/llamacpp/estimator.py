"""Several guesses at how a llama.cpp server was started, of which the one that has predicted best speaks."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from milepost.cache.beliefs import Habits
from milepost.cache.contents import Contents
from milepost.cache.entry import Entry
from milepost.cache.mirror import Ask, Offer, Outcome
from milepost.engines.llamacpp.mirror import LlamaMirror
from milepost.engines.llamacpp.rules import SCRUBBED, SlotRules

HEAD_START = 0.5  # of each guess over the next, in mispredictions
MEMORY = 0.97
HOPELESS = 8.0


class ConfigEstimator:
    """A `SlotMirror` for a server whose cache flags no route shows. It runs one mirror for each guess."""

    def __init__(self, n_slots: int, guesses: Sequence[SlotRules], habits: Habits) -> None:
        self.habits = habits
        self._n_slots = n_slots
        self._guesses = guesses
        self.clear()

    def clear(self) -> None:
        """Forget the contents, and the flags too: a server that has lost its cache may have been given others."""
        mirrors = [LlamaMirror(self._n_slots, rules, self.habits) for rules in self._guesses]
        self._errors = {mirror: rank * HEAD_START for rank, mirror in enumerate(mirrors)}
        self._bystanders: dict[int, list[int]] = {}  # by ticket: the slots whose fate shows if the pool is unified
        self.leader = mirrors[0]

    @property
    def replies_return(self) -> bool:
        return self.habits.replies_return

    def entries(self) -> Iterable[Entry]:
        return self.leader.entries()

    def idle(self) -> Sequence[tuple[int, Entry | None]]:
        return [(index, self.leader.memory.slots[index].entry) for index in self.leader.memory.idle()]

    def offers(self, ask: Ask) -> Sequence[Offer]:
        offers = self.leader.offers(ask)
        if self._pool_is_known():
            return offers
        return [replace(offer, read_back=True) if self._others(offer.slot) else offer for offer in offers]

    def begin(self, ticket: int, ask: Ask, hint: int | None, now: float) -> None:
        others = [] if self._pool_is_known() else self._others(None)
        self._bystanders.clear()  # this task may overwrite them
        for mirror in self._errors:
            mirror.begin(ticket, ask, hint, now)
        if others := [index for index in others if self.leader.memory.slots[index].ticket is None]:
            self._bystanders[ticket] = others

    def finish(self, ticket: int, outcome: Outcome, now: float) -> None:
        wrong = {mirror: mirror.finish(ticket, outcome, now, teach=mirror is self.leader) for mirror in self._errors}
        if len(set(wrong.values()) - {None}) > 1:
            self._rank({mirror: error * MEMORY + bool(wrong[mirror]) for mirror, error in self._errors.items()})
        bystanders, lengths = self._bystanders.pop(ticket, ()), outcome.slot_lengths
        seen = [lengths[index] for index in bystanders if index < len(lengths) and lengths[index] is not None]
        if seen and outcome.cached is not None:
            unified = not any(seen)
            fitting = {mirror: error for mirror, error in self._errors.items() if mirror.rules.clears_idle == unified}
            self._rank(fitting or self._errors)

    def load(self, slot: int, entry: Entry | None) -> None:
        for mirror in self._errors:
            mirror.load(slot, entry)

    def scrub(self, slot: int) -> None:
        for mirror in self._errors:
            mirror.scrub(slot)

    def task_started(self) -> None:
        for mirror in self._errors:
            mirror.task_started()

    def calibrate(self, rewinds: bool, token_bytes: float, checkpoint_bytes: int) -> None:
        self.habits.settle(rewinds)
        for mirror in self._errors:
            mirror.calibrate(max(token_bytes, 1.0), checkpoint_bytes)

    def contents(self) -> Contents:
        return self.leader.contents()

    def adopt(self, contents: Contents) -> None:
        for mirror in self._errors:
            mirror.adopt(contents)
        leader = next((mirror for mirror in self._errors if mirror.rules.guess == contents.guess), self.leader)
        if leader is not self.leader:
            self._errors[leader], self.leader = self._errors[self.leader] - HEAD_START, leader

    def _pool_is_known(self) -> bool:
        """Tell whether asking could show no more. An old build's /slots gives no lengths."""
        return self.leader.rules.old_build or len({mirror.rules.clears_idle for mirror in self._errors}) == 1

    def _others(self, slot: int | None) -> list[int]:
        return [index for index, entry in self.idle() if entry and entry is not SCRUBBED and index != slot]

    def _rank(self, errors: dict[LlamaMirror, float]) -> None:
        self.leader = min(errors, key=errors.__getitem__)
        self._errors = {mirror: error for mirror, error in errors.items() if error < errors[self.leader] + HOPELESS}
