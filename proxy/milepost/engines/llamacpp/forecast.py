"""The ways to place one request on llama.cpp, and what each would reuse and destroy."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from milepost.cache.beliefs import Credit, Habits
from milepost.cache.entry import Entry
from milepost.cache.mirror import Ask, Loss, Offer
from milepost.core.isolation import stays_in_slot
from milepost.engines.llamacpp.prompt_cache import PromptCache
from milepost.engines.llamacpp.rules import Memory, SlotRules, TaskStart, scrub, start_task

LEAST_RISK = 0.1  # that the prompt cache, whose size is a guess, drops an entry before it is wanted
UNPROVEN_RISK = 0.5  # while it has never been seen to hold as much as it would have to
MOST_NAMED = 3  # of the slots that match best, and again of those idle for longest


@dataclass(slots=True)
class Forecast:
    ask: Ask
    rules: SlotRules
    habits: Habits
    credit: Credit
    _commons: dict[Entry, int] = field(default_factory=dict)

    def start(self, memory: Memory, named: int | None) -> TaskStart:
        replies_return, rules = self.habits.replies_return, self.rules
        if self.ask.isolated:  # whatever the engine loads from its prompt cache is not used
            rules = replace(rules, prompt_cache=False, saves_idle=rules.clears_idle)
            memory = replace(memory, cache=PromptCache())
        return start_task(
            memory, rules, self.ask.prompt, common=self.common, named=named, replies_return=replies_return
        )

    def common(self, entry: Entry) -> int:
        if (common := self._commons.get(entry)) is None:
            common = self._commons[entry] = self.habits.common(entry, self.ask.prompt)
        return common

    def placements(self, memory: Memory) -> list[Offer]:
        """List the offers for a request that may name any idle slot. Of equal ones the first should win.

        Naming a slot makes the outcome certain, so it comes first. Not so where another request may empty the slot on
        the way, since a named empty slot never consults the prompt cache, nor where the engine may know better.
        """
        idle, slots = memory.idle(), memory.slots
        by_match = sorted(idle, key=lambda index: -self._match(slots[index].entry))
        unnamed = self.offer(memory, None)
        if self._continues(memory, by_match[0]):
            named, scrubbed = [self.offer(memory, by_match[0])], []
        else:
            by_age = sorted(idle, key=lambda index: (slots[index].entry is not None, slots[index].released))
            wanted = dict.fromkeys([*by_age[:MOST_NAMED], *by_match[:MOST_NAMED]])
            named = [self.offer(memory, index) for index in wanted]
            scrubbed = [*self._after_scrubs(memory, named, by_age)]
        if self.ask.isolated:
            offers = named
        elif self.rules.clears_idle or len(slots) == 1 or any(slot.unknown for slot in slots):
            offers = [unnamed, *named, *scrubbed]
        else:
            offers = [*named, unnamed, *scrubbed]
        root = min(max(offer.reuse for offer in offers), self.ask.prompt.system_end)
        return [replace(offer, root_gain=root - offer.reuse) if offer.reuse < root else offer for offer in offers]

    def offer(self, memory: Memory, named: int | None, scrubbed: int | None = None) -> Offer:
        ready = memory if scrubbed is None else scrub(memory, self.rules, scrubbed, self.habits.replies_return)
        started = self.start(ready, named)
        source, after = started.source, started.memory.slots
        leaving = tuple(
            (index, slot.entry)
            for index, slot in enumerate(memory.slots)
            if slot.entry and slot.ticket is None and (index == started.slot or after[index].entry is not slot.entry)
        )
        risk = 0.0
        if started.loaded:
            # A unified pool moves turns to the prompt cache before they can be saved, so there it has to be tried.
            trusted = self.rules.clears_idle or started.loaded.peak <= memory.limit.proven
            risk = LEAST_RISK if trusted else UNPROVEN_RISK
        return Offer(
            self.credit.scale(source, expected_reuse(self.ask, source, self.habits)) if source else 0,
            source,
            self._losses(memory, started, [entry for _, entry in leaving]),
            hint=named,
            slot=started.slot,
            leaving=leaving,
            scrub=scrubbed,
            risk=risk,
        )

    def _match(self, entry: Entry | None) -> int:
        return self.common(entry) if entry else 0

    def _continues(self, memory: Memory, index: int) -> bool:
        """Tell whether this is the next turn of what a slot holds, which no other placement can beat."""
        held, prompt = memory.slots[index].entry, self.ask.prompt
        if held is None or not self.common(held) >= held.prompt.last_message_end > held.prompt.system_end:
            return False
        return memory.cache.better(held, prompt, self.common, memory.limit) is None

    def _after_scrubs(self, memory: Memory, named: Sequence[Offer], by_age: Sequence[int]) -> Iterator[Offer]:
        """Offer the scrubs that help where a shared system prompt keeps the engine from its prompt cache."""
        if not self.rules.prompt_cache or self.rules.old_build or not self.ask.use_cache:
            return
        cached = memory.cache.better(None, self.ask.prompt, self.common, memory.limit)
        if self.rules.clears_idle:
            if cached:
                yield self.offer(memory, None, scrubbed=by_age[0])
            return
        for offer in named:
            if cached and not offer.risk:  # the slot then consults the cache
                yield self.offer(memory, offer.slot, scrubbed=offer.slot)
            other = next((index for index in by_age if index != offer.slot), None)
            if other is not None and offer.reuse and any(not loss.cached for loss in offer.losses):
                yield self.offer(memory, offer.slot, scrubbed=other)  # any task's start copies this slot to the cache

    def _losses(self, before: Memory, started: TaskStart, leaving: Sequence[Entry]) -> tuple[Loss, ...]:
        after = started.memory
        in_slots = {slot.entry for index, slot in enumerate(after.slots) if index != started.slot}
        in_cache = set(after.cache.surviving(after.limit))
        evicted = before.cache.surviving(before.limit) if after.cache is not before.cache else ()
        evicted = () if self.ask.isolated else evicted
        losses = []
        for entry in dict.fromkeys([*leaving, *(entry for entry in evicted if entry not in in_cache)]):
            if entry not in in_slots:
                tokens = self.credit.scale(entry, entry.length - self._kept(entry, started.source))
                # The fewer entries the cache holds, the less a place in it is worth.
                risk = min(max(after.limit.size(entry) / max(after.limit.capacity, 1), LEAST_RISK), 1.0)
                cached = entry in in_cache and not self.ask.isolated
                share = risk if cached else 1.0 if entry in leaving else 1.0 - risk
                losses.append(Loss(entry, int(tokens * share), cached))
        return tuple(losses)

    def _kept(self, entry: Entry, source: Entry | None) -> int:
        """Give how much of a lost entry its conversation could still resume from in the slot."""
        common, root = self.common(entry), self.ask.prompt.system_end
        resumed = source.resume(min(common, self.common(source)), self.habits.rewind) if source else 0
        return max(resumed, root) if common >= root else resumed  # any prefill leaves a checkpoint at the root


def expected_reuse(ask: Ask, source: Entry | None, habits: Habits) -> int:
    return habits.reuse(source, ask.prompt) if source and may_resume(ask, source) else 0


def may_resume(ask: Ask, source: Entry | None) -> bool:
    return ask.use_cache and (not ask.isolated or stays_in_slot(ask, source))
