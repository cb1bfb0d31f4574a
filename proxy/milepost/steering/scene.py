"""One request on one backend, as the store sees it."""

from dataclasses import dataclass, replace
from functools import cached_property

from milepost.cache.entry import Entry
from milepost.cache.mirror import Ask
from milepost.cache.retention import Retention
from milepost.steering.catalogue import Catalogue
from milepost.steering.rules import Rules
from milepost.steering.saved import Saved
from milepost.steering.slotted import Slotted
from milepost.steering.stance import Stance
from milepost.steering.tree import Chance
from milepost.steering.vault import Vault

SHORTEST_GAIN = 32  # tokens; counts are no finer than this
USUAL_TOKENS = 8192  # in a file
LEAST_COVER = 0.5


@dataclass(frozen=True)
class Outlook:
    """What routing knows of the traffic."""

    chance: Chance
    now: float
    parent: int | None = None  # the tip that this request continues
    returns: float = 0.0  # the chance of a turn after this one
    pinned: bool = False


@dataclass(frozen=True)
class Scene:
    rules: Rules
    catalogue: Catalogue
    stance: Stance
    mirror: Slotted
    outlook: Outlook
    rate: float  # tokens read a second
    others: int  # requests that a save would stall
    need: float  # how often a conversation is no longer in the engine at its next turn
    paused: bool  # nothing may be written
    unheard: bool = False  # other replicas may be using the slots

    @cached_property
    def vault(self) -> Vault | None:
        return self.catalogue.vaults.get(self.stance.vault(self.outlook.now) or "")

    @cached_property
    def retention(self) -> Retention:
        return self.rules.retention(self.stance.finding.context)

    @cached_property
    def cover(self) -> float:
        """The share of a second reading that saving and restoring spare. 0 if too little to be worth the stalls."""
        if self.vault is None:
            return 0.0
        size = self.vault.sizes.at_most(USUAL_TOKENS)
        cover = 1 - (self.stance.save_seconds(size) + self.stance.restore_seconds(size)) * self.rate / USUAL_TOKENS
        return cover if cover >= LEAST_COVER else 0.0

    @property
    def mobility(self) -> float:
        """The cover of a conversation that is still in its slot. An attention model's is saved only as it leaves."""
        return 0.0 if self.vault is None or self.vault.trimmable else self.cover

    @property
    def may_save(self) -> bool:
        return not self.paused and self.rules.capacity > 0

    def fits(self, ask: Ask) -> bool:
        context = self.stance.finding.context
        return context is None or ask.prompt.tokens < context

    def primes(self, ask: Ask) -> bool:
        return ask.primeable and ask.use_cache and self.fits(ask) and self.stance.primes(ask.route)

    def pays(self, tokens: float, file: Saved) -> bool:
        """Whether sparing this many tokens, in expectation, is worth the save. Either stops every other slot.

        A token that is restored is spared only for as much as restoring is faster than reading.
        """
        restoring = self.stance.restore_seconds(file.size) / max(file.position, 1)
        return tokens * (1 / self.rate - restoring) > self.stance.save_seconds(file.size)

    def draft(self, vault: Vault, entry: Entry, tokens: int, trimmable: bool = False, tail: bool = False) -> Saved:
        margin = 0 if self.stance.finding.primes and not trimmable else SHORTEST_GAIN
        size = vault.sizes.at_most(tokens + margin)
        return Saved("", vault.id, replace(entry, checkpoints=()), size, tokens, trimmable, tail)

    def snapshot(self, vault: Vault, held: Entry) -> Saved | None:
        """The file that saving an idle slot would give, if that is of any use to a later turn."""
        if vault.trimmable:
            return self.draft(vault, held, held.length, trimmable=True)
        settled = held.prompt.settled
        if self.stance.finding.primes or not any(mark.position == settled for mark in held.checkpoints):
            return None  # it ends in a reply, which may come back changed
        return self.draft(vault, Entry(held.prompt.cut(settled), held.used, held.tip), held.length)
