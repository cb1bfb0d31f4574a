"""The ways to place one request on llama.cpp, and what each would reuse and destroy."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from milepost.core import tuning
from milepost.core.entry import Entry
from milepost.core.request import Candidate, Loss, RoutingRequest
from milepost.engines.llamacpp.prompt_cache import PromptCache
from milepost.engines.llamacpp.rules import (
    Memory,
    SlotRules,
    TaskStart,
    cells_for,
    scrub,
    slots_to_erase,
    start_task,
    wants_reuse,
)
from milepost.engines.memory_type import MemoryTypeEstimator

MOST_NAMED = 3  # of the slots that match best, and again of those idle for longest


@dataclass(slots=True)
class Forecast:
    """One request against one set of rules. It remembers what the prompt shares with each entry."""

    request: RoutingRequest
    rules: SlotRules
    memory_type: MemoryTypeEstimator
    running_cells: int = 0  # that the other running requests take of `rules.pool`
    _commons: dict[Entry, int] = field(default_factory=dict)

    def start(self, memory: Memory, named: int | None) -> TaskStart:
        output_reused, rules = self.memory_type.output_reused, self.rules
        if self.request.isolated:  # its engine has been tested to have no prompt cache
            rules = replace(rules, prompt_cache=False, saves_idle=False, clears_idle=False)
            memory = replace(memory, cache=PromptCache())
        return start_task(
            memory, rules, self.request.prompt, common=self.common, named=named, output_reused=output_reused
        )

    def common(self, entry: Entry) -> int:
        if (common := self._commons.get(entry)) is None:
            common = self._commons[entry] = self.memory_type.common(entry, self.request.prompt)
        return common

    def placements(self, memory: Memory) -> list[Candidate]:
        """List the candidates of a request that may name any idle slot. Of equal ones the first should win.

        Naming a slot makes the outcome certain, so it comes first. Not so where another request may empty the slot on
        the way, since a named empty slot never consults the prompt cache, nor where the engine may know better.
        """
        idle, slots = memory.idle(), memory.slots
        by_match = sorted(idle, key=lambda index: -self._match(slots[index].entry))
        unnamed = self.candidate(memory, None)
        scrubbed: list[Candidate] = []
        if self._continues(memory, by_match[0]):
            named = [self.candidate(memory, by_match[0])]
        elif outgrown := [index for index in idle if self._replaces(slots[index].entry)]:
            named = [self.candidate(memory, outgrown[0])]
        else:
            by_age = sorted(idle, key=lambda index: (slots[index].entry is not None, slots[index].released))
            wanted = dict.fromkeys([*by_age[:MOST_NAMED], *by_match[:MOST_NAMED]])
            named = [self.candidate(memory, index) for index in wanted]
            scrubbed = [*self._after_scrubs(memory, named, by_age)]
        if self.request.isolated:
            candidates = named
        elif self.rules.clears_idle or len(slots) == 1 or any(slot.unknown for slot in slots):
            candidates = [unnamed, *named, *scrubbed]
        else:
            candidates = [*named, unnamed, *scrubbed]
        shared = min(max(candidate.reuse for candidate in candidates), self.request.prompt.system_end)
        for candidate in candidates:
            candidate.system_prefill = max(shared - candidate.reuse, 0)
        return candidates

    def candidate(self, memory: Memory, named: int | None, scrubbed: int | None = None) -> Candidate:
        ready = memory if scrubbed is None else scrub(memory, self.rules, scrubbed, self.memory_type.output_reused)
        started = self.start(ready, named)
        erases = []
        if pool := self.rules.pool:
            erases = slots_to_erase(memory, started.slot, pool - self.running_cells - cells_for(self.request, pool))
        for index in erases:
            started = replace(started, memory=started.memory.holding(index, None))
        source, after = started.source, started.memory.slots
        leaving = tuple(
            (index, slot.entry)
            for index, slot in enumerate(memory.slots)
            if slot.entry and slot.ticket is None and (index == started.slot or after[index].entry is not slot.entry)
        )
        leaving = tuple((index, entry) for index, entry in leaving if not self._replaces(entry))
        risk = 0.0
        if started.loaded:
            # A unified pool moves turns to the prompt cache before they can be saved, so there it has to be tried.
            trusted = self.rules.clears_idle or started.loaded.peak <= memory.limit.proven
            risk = tuning.LEAST_RISK if trusted else tuning.UNPROVEN_RISK
        return Candidate(
            expected_reuse(self.request, source, self.memory_type),
            source,
            self._losses(memory, started, [entry for _, entry in leaving]),
            hint=named,
            slot=started.slot,
            leaving=leaving,
            erases=tuple(erases),
            scrub=scrubbed,
            risk=risk,
        )

    def _match(self, entry: Entry | None) -> int:
        return self.common(entry) if entry else 0

    def _continues(self, memory: Memory, index: int) -> bool:
        """Tell whether this is the next turn of what a slot holds, which no other placement can beat."""
        held, prompt = memory.slots[index].entry, self.request.prompt
        if held is None or not self.common(held) >= held.prompt.last_message_end > held.prompt.system_end:
            return False
        return memory.cache.better(held, prompt, self.common, memory.limit) is None

    def _replaces(self, held: Entry | None) -> bool:
        """Tell whether a slot holds this chat as it was before it dropped its oldest turns.

        Nothing returns to that version, and with `--cache-reuse` the engine shifts the rest of it into place.
        """
        if held is None or not held.prompt.system_end <= self.common(held) < held.prompt.last_message_end:
            return False
        return self.request.prompt.drops_start_of(held.prompt)

    def _after_scrubs(self, memory: Memory, named: Sequence[Candidate], by_age: Sequence[int]) -> Iterator[Candidate]:
        """Offer the scrubs that help where a shared system prompt keeps the engine from its prompt cache."""
        if not self.rules.prompt_cache or self.rules.old_build or not wants_reuse(self.request):
            return
        cached = memory.cache.better(None, self.request.prompt, self.common, memory.limit)
        if self.rules.clears_idle:
            if cached:
                yield self.candidate(memory, None, scrubbed=by_age[0])
            return
        for candidate in named:
            if cached and not candidate.risk:  # the slot then consults the cache
                yield self.candidate(memory, candidate.slot, scrubbed=candidate.slot)
            other = next((index for index in by_age if index != candidate.slot), None)
            if other is not None and candidate.reuse and any(not loss.cached for loss in candidate.losses):
                yield self.candidate(
                    memory, candidate.slot, scrubbed=other
                )  # any task's start copies this slot to the cache

    def _losses(self, before: Memory, started: TaskStart, leaving: Sequence[Entry]) -> tuple[Loss, ...]:
        after = started.memory
        in_slots = {slot.entry for index, slot in enumerate(after.slots) if index != started.slot}
        in_cache = set(after.cache.surviving(after.limit))
        evicted = before.cache.surviving(before.limit) if after.cache is not before.cache else ()
        evicted = () if self.request.isolated else evicted
        losses = []
        for entry in dict.fromkeys([*leaving, *(entry for entry in evicted if entry not in in_cache)]):
            if entry not in in_slots:
                tokens = entry.length - self._kept(entry, started.source)
                # The fewer entries the cache holds, the less a place in it is worth.
                risk = min(max(after.limit.size(entry) / max(after.limit.capacity, 1), tuning.LEAST_RISK), 1.0)
                cached = entry in in_cache and not self.request.isolated
                share = risk if cached else 1.0 if entry in leaving else 1.0 - risk
                losses.append(Loss(entry, int(tokens * share), cached))
        return tuple(losses)

    def _kept(self, entry: Entry, source: Entry | None) -> int:
        """Give how much of a lost entry its session could still resume from in the slot."""
        common, system_end = self.common(entry), self.request.prompt.system_end
        resumed = source.resume(min(common, self.common(source)), self.memory_type.current) if source else 0
        return max(resumed, system_end) if common >= system_end else resumed  # any prefill leaves a checkpoint there


def expected_reuse(request: RoutingRequest, source: Entry | None, memory_type: MemoryTypeEstimator) -> int:
    return memory_type.reuse(source, request.prompt) if source and wants_reuse(request) else 0
