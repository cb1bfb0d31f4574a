"""What engines do not say and Milepost works out from their counts of cached tokens."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from milepost.cache.contents import Contents, Held
from milepost.cache.entry import ATTENTION, HYBRID, Entry, Rewind
from milepost.cache.mirror import Ask
from milepost.core.prompt import Prompt

MOST_VOTES = 8  # a belief can be overturned in this many requests, however old it is
PROOF = 6  # votes for resuming just where a checkpoint was expected, well short of what matched
DOUBT = 0.25


class Habits:
    """Whether the model can rewind, and whether replies come back as they were generated."""

    def __init__(self, kinds: Sequence[Rewind]) -> None:
        self._votes = dict.fromkeys(kinds, 0)
        self.rewind = kinds[0]
        self.replies_return = True

    @property
    def proven(self) -> bool:
        """A setting or a count has told the believed kind apart from a model that rewinds differently."""
        return len(self._votes) == 1 or any(self._votes.values())

    def settle(self, rewinds: bool) -> None:
        """Take a probe's word on whether the model can go back to any token."""
        left = {kind: votes for kind, votes in self._votes.items() if (kind == ATTENTION) == rewinds}
        self._votes = left or {ATTENTION if rewinds else HYBRID: 0}
        self.rewind = max(self._votes, key=self._votes.__getitem__)

    def describe(self, held: Iterable[Held]) -> Contents:
        return Contents(tuple(held), self.rewind if self.proven else None, self.replies_return)

    def adopt(self, contents: Contents) -> None:
        self.replies_return = contents.replies_return
        if contents.rewind is not None and contents.rewind != self.rewind:
            self._votes = dict.fromkeys(self._votes, -1) | {contents.rewind: 2}
            self.rewind = contents.rewind

    def common(self, entry: Entry, prompt: Prompt) -> int:
        return entry.common(prompt, self.replies_return)

    def reuse(self, entry: Entry, prompt: Prompt, rewind: Rewind | None = None) -> int:
        # Every engine reads at least the last token again, to have something to sample from.
        return min(entry.resume(self.common(entry, prompt), rewind or self.rewind), max(prompt.tokens - 1, 0))

    def explains(self, entry: Entry, ask: Ask, cached: int) -> bool:
        """Whether resuming from `entry` gives this count on some kind of model."""
        commons = {entry.common(ask.prompt), entry.common(ask.prompt, replies_return=True)}
        return any(abs(entry.resume(c, kind) - cached) <= ask.tolerance for kind in self._votes for c in commons)

    def learn(self, entry: Entry, ask: Ask, cached: int) -> None:
        if cached and entry.reply and entry.common(ask.prompt, replies_return=True) == entry.length:
            self.replies_return = cached > entry.prompt.tokens + entry.reply // 2
        if cached <= ask.tolerance >= entry.common(ask.prompt, replies_return=True):
            return  # too short to tell the kinds apart
        errors = {kind: abs(self.reuse(entry, ask.prompt, kind) - cached) for kind in self._votes}
        fits = {kind: error <= ask.tolerance for kind, error in errors.items()}
        if ATTENTION in fits and ask.exact and cached < min(entry.common(ask.prompt), ask.prompt.tokens - 1):
            fits[ATTENTION] = False  # exact keys never match more than the tokens do
        if all(fits.values()) or not any(fits.values()):
            return
        # A zero may mean that the entry was gone, and a full match that a checkpoint happened to be near.
        weight = PROOF if cached and not fits.get(ATTENTION) else 2 if cached else 1
        for kind, fit in fits.items():
            self._votes[kind] = max(-MOST_VOTES, min(MOST_VOTES, self._votes[kind] + (weight if fit else -weight)))
        self.rewind = max(self._votes, key=self._votes.__getitem__)


@dataclass(slots=True)
class Credit:
    """After a miss that no rule explains, what was read before it counts for less, until some of it hits."""

    since: float = -math.inf
    level: float = 1.0

    def scale(self, entry: Entry, tokens: int) -> int:
        return int(tokens * self.level) if entry.used < self.since else tokens

    def learn(self, entry: Entry, ask: Ask, expected: int, cached: int, now: float) -> None:
        doubted = entry.used < self.since
        if expected <= 2 * ask.tolerance:
            return
        if cached < expected // 2:
            self.level = self.level * DOUBT if doubted else DOUBT
            self.since = self.since if doubted else now
        elif doubted and expected > ask.prompt.system_end + ask.tolerance:  # anyone may have read the root since
            self.since = entry.used
