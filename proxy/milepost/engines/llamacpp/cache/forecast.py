"""The ways to place one request on llama.cpp, and what each would reuse and destroy."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from milepost.core import tuning
from milepost.core.entry import Entry
from milepost.core.protocols import WITH_STORE
from milepost.core.request import BLOCK_TOLERANCE, Candidate, Clearing, Doubt, Loss, RoutingRequest
from milepost.engines.llamacpp.cache.prompt_cache import PromptCache, Turnover, turnover
from milepost.engines.llamacpp.cache.rules import (
    Memory,
    SlotRules,
    TaskStart,
    cells_for,
    scrub,
    slots_to_erase,
    start_task,
    wants_reuse,
)
from milepost.engines.mirrors.memory_type import MemoryTypeEstimator
from milepost.insight.gain import SHORT_PROMPT

MAX_NAMED = 3  # of the slots that match best, and again of those that have been idle for longest


@dataclass(slots=True)
class Forecast:
    """One request against one set of rules. It remembers what the prompt shares with each entry."""

    request: RoutingRequest
    rules: SlotRules
    memory_type: MemoryTypeEstimator
    running_cells: int = 0  # that the other running requests take of `rules.pool`
    _commons: dict[Entry, int] = field(default_factory=dict)

    def common(self, entry: Entry) -> int:
        """Count the tokens that the prompt shares with an entry."""
        common = self._commons.get(entry)
        if common is None:
            common = self.memory_type.common(entry, self.request.prompt)
            self._commons[entry] = common
        return common

    def start(self, memory: Memory, named: int | None) -> TaskStart:
        """Work out what the request's start would do, in a named slot or the engine's pick."""
        rules = self.rules
        if self.request.origin.isolated:  # its engine has been tested to have no prompt cache
            rules = replace(rules, prompt_cache=False, saves_idle=False, clears_idle=False)
            memory = replace(memory, cache=PromptCache())
        return start_task(
            memory,
            rules,
            self.request.prompt,
            common=self.common,
            named=named,
            output_reused=self.memory_type.output_reused,
        )

    def placements(self, memory: Memory) -> list[Candidate]:
        """List the candidates of a request that may name any idle slot. The first wins a tie."""
        if self.request.origin.isolated:
            candidates, _ = self._named_placements(memory)
        else:
            candidates = self._around_engines_pick(memory)
        best_reuse = max(candidate.reuse for candidate in candidates)
        reusable_system = min(best_reuse, self.request.prompt.system_end)
        for candidate in candidates:
            candidate.system_prefill = max(reusable_system - candidate.reuse, 0)
        return candidates

    def candidate(
        self,
        memory: Memory,
        named: int | None,
        scrubbed: int | None = None,
    ) -> Candidate:
        """Describe the request in slot `named` or the engine's pick, after any scrub."""
        ready = memory
        if scrubbed is not None:
            ready = scrub(memory, self.rules, scrubbed, self.memory_type.output_reused)
        started = self.start(ready, named)
        erases = self._slots_to_erase(memory, started.slot)
        for index in erases:
            started = replace(started, memory=started.memory.holding(index, None))
        leaving = tuple(self._leaving(memory, started))
        return Candidate(
            reuse=expected_reuse(self.request, started.source, self.memory_type),
            source=started.source,
            losses=self._losses(memory, started, [entry for _, entry in leaving]),
            hint=named,
            slot=started.slot,
            leaving=leaving,
            clearing=Clearing(tuple(erases), scrubbed),
            doubt=Doubt(self._risk(memory, started)),
        )

    def with_scrub_if_better(self, memory: Memory, candidate: Candidate) -> Candidate:
        """Return a candidate, or the same after a scrub if that loads the request's conversation.

        Otherwise a busy server that has the conversation in its prompt cache would look cold.
        """
        loads_already = candidate.doubt.risk > 0
        if loads_already or not self.rules.prompt_cache:
            return candidate
        cached = memory.cache.better(None, self.request.prompt, self.common, memory.limit)
        if cached is None or not self.request.continues(cached.entry):
            return candidate
        scrubbed = self.candidate(memory, candidate.slot, scrubbed=candidate.slot)
        return max(candidate, scrubbed, key=lambda placement: placement.reuse)

    # Which placements are worth pricing.

    def _around_engines_pick(self, memory: Memory) -> list[Candidate]:
        """Return the engine's own pick, and the placements that might do better."""
        pick = self.candidate(memory, None)
        if self._is_harmless_and_best(memory, pick):
            if pick.source is None and self.request.prompt.tokens <= SHORT_PROMPT:
                pick.hint = pick.slot  # it has no use for the prompt cache, so it may be made sure
                return [pick]
            # The store needs named slots too, to restore a file into.
            if self.rules.clears_idle and WITH_STORE not in self.request.engine:
                return [pick]
        named, scrubbed = self._named_placements(memory)
        if self._prefers_engines_pick(memory):
            return [pick, *named, *scrubbed]
        return [*named, pick, *scrubbed]

    def _is_harmless_and_best(self, memory: Memory, pick: Candidate) -> bool:
        """Tell whether the engine's pick takes nobody's place, and no slot has much more for it."""
        slots = memory.slots
        if len(slots) == 1 or any(slot.unknown for slot in slots):
            return False
        takes_slot = pick.slot is None or slots[pick.slot].entry is not None
        takes_cached = pick.source is not None and not self._is_last_turn(pick.source)
        if takes_slot or takes_cached or pick.clearing.erases:
            return False
        best_match = max(self._match(slots[index].entry) for index in memory.idle())
        return best_match <= pick.reuse + BLOCK_TOLERANCE

    def _prefers_engines_pick(self, memory: Memory) -> bool:
        """Tell whether naming no slot is the safer choice. Otherwise a name makes the outcome sure.

        Another request may empty a slot on the way, and a named empty slot never consults the
        prompt cache. And where a slot's contents are unknown, the engine may know better.
        """
        has_unknown = any(slot.unknown for slot in memory.slots)
        return self.rules.clears_idle or has_unknown or len(memory.slots) == 1

    def _named_placements(self, memory: Memory) -> tuple[list[Candidate], list[Candidate]]:
        """Return the candidates that name a slot, and those that scrub one first."""
        idle = memory.idle()
        slots = memory.slots
        by_match = sorted(idle, key=lambda index: -self._match(slots[index].entry))
        if self._is_next_turn(memory, by_match[0]):
            return [self.candidate(memory, by_match[0])], []
        for index in idle:
            if self._is_outgrown(slots[index].entry):
                return [self.candidate(memory, index)], []

        def empty_then_oldest(index: int) -> tuple[bool, float]:
            return slots[index].entry is not None, slots[index].released

        by_age = sorted(idle, key=empty_then_oldest)
        wanted = dict.fromkeys([*by_age[:MAX_NAMED], *by_match[:MAX_NAMED]])
        empty = [index for index in wanted if slots[index].entry is None]
        alike = empty[1:]  # one empty slot is as good as another
        named = [self.candidate(memory, index) for index in wanted if index not in alike]
        return named, list(self._after_scrubs(memory, named, by_age))

    def _match(self, entry: Entry | None) -> int:
        if entry is None:
            return 0
        return self.common(entry)

    def _is_next_turn(self, memory: Memory, index: int) -> bool:
        """Tell whether the request continues what a slot holds, so that no place is better."""
        held = memory.slots[index].entry
        if held is None or not self._is_last_turn(held):
            return False
        return memory.cache.better(held, self.request.prompt, self.common, memory.limit) is None

    def _is_last_turn(self, entry: Entry) -> bool:
        """Tell whether an entry has messages, and the request has them all."""
        return entry.prompt.has_messages and self.common(entry) >= entry.prompt.last_message_end

    def _is_outgrown(self, held: Entry | None) -> bool:
        """Tell whether an entry is this chat as it was before it dropped its oldest turns.

        Nothing returns to that version, and `--cache-reuse` shifts the rest of it into place.
        """
        if held is None:
            return False
        diverges = held.prompt.system_end <= self.common(held) < held.prompt.last_message_end
        return diverges and self.request.prompt.drops_start_of(held.prompt)

    def _after_scrubs(
        self,
        memory: Memory,
        named: Sequence[Candidate],
        by_age: Sequence[int],
    ) -> Iterator[Candidate]:
        """Offer the scrubs that make the engine use its prompt cache.

        Left alone, it ignores that cache whenever a shared system prompt is most of a slot.
        """
        if not self.rules.prompt_cache or not wants_reuse(self.request):
            return
        cached = memory.cache.better(None, self.request.prompt, self.common, memory.limit)
        if self.rules.clears_idle:
            if cached:  # any scrub empties every idle slot
                yield self.candidate(memory, None, scrubbed=by_age[0])
            return
        for candidate in named:
            loads_already = candidate.doubt.risk > 0
            if cached and not loads_already:  # a scrubbed slot consults the cache
                yield self.candidate(memory, candidate.slot, scrubbed=candidate.slot)
            others = [index for index in by_age if index != candidate.slot]
            destroys = any(not loss.cached for loss in candidate.losses)
            if others and candidate.reuse and destroys:  # a scrub elsewhere copies it to the cache
                yield self.candidate(memory, candidate.slot, scrubbed=others[0])

    # What one placement costs.

    def _slots_to_erase(self, memory: Memory, slot: int) -> list[int]:
        pool = self.rules.pool
        if not pool:
            return []
        free_cells = pool - self.running_cells - cells_for(self.request, pool)
        return slots_to_erase(memory, slot, free_cells)

    def _leaving(self, before: Memory, started: TaskStart) -> Iterator[tuple[int, Entry]]:
        """List the idle slots that lose a conversation which may return, each with that entry."""
        for index, slot in enumerate(before.slots):
            if slot.entry is None or slot.ticket is not None:
                continue
            stays = index != started.slot and started.memory.slots[index].entry is slot.entry
            if not stays and not self._is_outgrown(slot.entry):
                yield index, slot.entry

    def _risk(self, before: Memory, started: TaskStart) -> float:
        """Return the chance that the entry which is to come from the prompt cache has gone.

        It falls with each load in a row that has worked.
        """
        if started.loaded is None:
            return 0.0
        is_proven = started.loaded.peak <= before.limit.proven
        risk = tuning.UNPROVEN_RISK
        # Where idle slots are emptied, some turns reach only that cache, so it has to be tried.
        if is_proven or self.rules.clears_idle:
            risk = tuning.MIN_RISK
        return risk / (1 + before.limit.hits)

    def _losses(
        self,
        before: Memory,
        started: TaskStart,
        leaving: Sequence[Entry],
    ) -> tuple[Loss, ...]:
        """List the entries that leave their slot or the prompt cache, with what each would lose."""
        after = started.memory
        in_slots = {slot.entry for index, slot in enumerate(after.slots) if index != started.slot}
        in_cache, evicted = Turnover()
        if not self.request.origin.isolated:
            in_cache, evicted = turnover(before.cache, after.cache, after.limit)

        losses = []
        for entry in dict.fromkeys([*leaving, *evicted]):
            if entry in in_slots:
                continue
            # The fewer entries the cache holds, the less a place in it is worth.
            share_of_cache = after.limit.size(entry) / max(after.limit.capacity, 1)
            eviction_risk = min(max(share_of_cache, tuning.MIN_RISK), 1.0)
            if entry in in_cache:
                lost_share = eviction_risk
            elif entry in leaving:
                lost_share = 1.0
            else:
                lost_share = 1.0 - eviction_risk
            tokens = entry.length - self._still_reusable(entry, started.source)
            losses.append(Loss(entry, int(tokens * lost_share), cached=entry in in_cache))
        return tuple(losses)

    def _still_reusable(self, lost: Entry, source: Entry | None) -> int:
        """Count the tokens of a lost entry that could still be resumed in this request's slot."""
        common = self.common(lost)
        reusable = 0
        if source:
            reusable = source.resume(min(common, self.common(source)), self.memory_type.current)
        system_end = self.request.prompt.system_end
        if common >= system_end:  # any prefill leaves a checkpoint there
            return max(reusable, system_end)
        return reusable


def expected_reuse(
    request: RoutingRequest,
    source: Entry | None,
    memory_type: MemoryTypeEstimator,
) -> int:
    """Count the tokens that a request is spared by resuming from `source`."""
    if source is None or not wants_reuse(request):
        return 0
    return memory_type.reuse(source, request.prompt)
