"""Several guesses at how a llama.cpp server was started, of which the one that has predicted best speaks."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from milepost.cache.beliefs import Habits
from milepost.cache.contents import Contents
from milepost.cache.entry import Entry, Rewind
from milepost.cache.mirror import Ask, Offer, Outcome
from milepost.cache.prompt import KEY_BYTES, Prompt
from milepost.cache.slot_mirror import SlotMirror
from milepost.cache.slot_rules import UNLIMITED, SlotRules

HEAD_START = 0.5  # of each guess over the next, in mispredictions
UNUSUAL = 1.5  # more, for a unified cache that was asked for beside -np
MEMORY = 0.97
HOPELESS = 8.0


class RivalMirrors:
    """No route says whether the host cache is on or idle slots are emptied, and build numbers mislead."""

    def __init__(self, slots: int, guesses: Sequence[SlotRules], habits: Habits) -> None:
        self.habits = habits
        self._errors = {
            SlotMirror(slots, rules, habits): rank * HEAD_START
            + UNUSUAL * (rules.empties_idle > guesses[0].empties_idle)
            for rank, rules in enumerate(guesses)
        }
        self.leader = next(iter(self._errors))

    def entries(self) -> Iterable[Entry]:
        return self.leader.entries()

    def offers(self, ask: Ask) -> Sequence[Offer]:
        return self.leader.offers(ask)

    def begin(self, ticket: int, ask: Ask, hint: int | None, now: float) -> None:
        for mirror in self._errors:
            mirror.begin(ticket, ask, hint, now)

    def finish(self, ticket: int, outcome: Outcome, now: float) -> None:
        if outcome.cached is not None:
            self._score(ticket, outcome.cached)
        for mirror in self._errors:
            mirror.finish(ticket, outcome, now, teach=mirror is self.leader)

    def clear(self) -> None:
        for mirror in self._errors:
            mirror.clear()

    def contents(self) -> Contents:
        return self.leader.contents()

    def adopt(self, contents: Contents) -> None:
        for mirror in self._errors:
            mirror.adopt(contents)
        leader = next((mirror for mirror in self._errors if mirror.rules.guess == contents.guess), self.leader)
        if leader is not self.leader:
            self._errors[leader], self.leader = self._errors[self.leader] - HEAD_START, leader

    @property
    def replies_return(self) -> bool:
        return self.habits.replies_return

    @property
    def keeps_idle(self) -> bool:
        return not self.leader.rules.empties_idle

    def idle(self) -> Sequence[tuple[int, Entry | None]]:
        return [(index, slot.entry) for index, slot in enumerate(self.leader.slots) if slot.ticket is None]

    def load(self, slot: int, entry: Entry | None) -> None:
        for mirror in self._errors:
            mirror.load(slot, entry)

    def task_started(self) -> None:
        for mirror in self._errors:
            mirror.task_started()

    def holding(self, prompt: Prompt) -> Sequence[Entry]:
        return [entry for mirror in self._errors for entry in mirror.possessions() if _covers(entry, prompt)]

    def will_hold(self, prompt: Prompt) -> bool:
        return any(ask.terse and _covers(Entry(ask.prompt, 0.0), prompt) for ask in self.leader.running())

    def may_load(self, prompt: Prompt, slot: int | None) -> bool:
        return any(mirror.rules.host_cache for mirror in self._errors) and self.leader.consults(prompt, slot)

    def rewinds_like(self, rewind: Rewind) -> None:
        self.habits.settle(rewind)

    def weighs(self, token_bytes: float) -> None:
        for mirror in self._errors:
            if mirror.capacity == UNLIMITED:  # no count has shown it yet
                mirror.capacity = int(mirror.rules.cache_bytes / max(token_bytes, 1))

    def _score(self, ticket: int, cached: int) -> None:
        wrong = {mirror: mirror.error(ticket, cached) for mirror in self._errors}
        if len(set(wrong.values()) - {None}) < 2:
            return
        errors = {mirror: error * MEMORY + bool(wrong[mirror]) for mirror, error in self._errors.items()}
        self.leader = min(errors, key=errors.__getitem__)
        self._errors = {mirror: error for mirror, error in errors.items() if error < errors[self.leader] + HOPELESS}


def _covers(entry: Entry, prompt: Prompt) -> bool:
    """The engine sees tokens alone, so the same text under another salt or tenant is the same prompt to it."""
    scope, text, held = prompt.keys[:KEY_BYTES], memoryview(prompt.keys)[KEY_BYTES:], entry.prompt.keys
    if not text:  # it could not be read, and matches only itself
        return held == scope
    if held.startswith(text, KEY_BYTES):  # whatever their lengths: two estimates of one prompt differ
        return True
    if entry.length < prompt.tokens:
        return False
    rescoped = replace(entry.prompt, keys=scope + held[KEY_BYTES:])
    return prompt.common(rescoped) >= min(prompt.tokens, rescoped.tokens)
