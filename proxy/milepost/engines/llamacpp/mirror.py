"""llama.cpp's slots, prompt cache and checkpoints, under one set of `SlotRules`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from milepost.cache.alignment import aligned
from milepost.cache.beliefs import Credit, Habits
from milepost.cache.contents import PARKED, Contents, Held
from milepost.cache.entry import Entry
from milepost.cache.mirror import Ask, Offer, Outcome
from milepost.core.retention import Checkpoint
from milepost.core.value import value
from milepost.engines.llamacpp import rules as engine
from milepost.engines.llamacpp.forecast import Forecast, expected_reuse, may_resume
from milepost.engines.llamacpp.prompt_cache import UNLIMITED, Cached, Limit, PromptCache
from milepost.engines.llamacpp.rules import Memory, Slot, SlotRules, TaskStart

STEP_DOWN = 0.65  # of the way from what the prompt cache has held to what it has not; too low is slow to show
LARGEST_CUT = 0.8  # of its capacity, by a miss that an earlier hit contradicts
FEW_ENTRIES = 3
LENGTH_SLACK = 32  # tokens by which a slot's length may differ from the usage, as with drafts and stop words
SHARED_BATCHES = 2  # checkpoints that a prefill may add when it shares its batches with another


@value()
class Task:
    """A request that is running."""

    ask: Ask
    start: TaskStart
    overwritten: Slot  # as it was before any load from the prompt cache
    unsure: bool  # the engine may have put it in another slot


class LlamaMirror:
    def __init__(self, n_slots: int, rules: SlotRules, habits: Habits) -> None:
        self.rules = rules
        self.habits = habits
        self.memory = Memory((Slot(unknown=n_slots > 1),) * n_slots, PromptCache(), Limit())
        self._warned = False  # by a miss that was not believed
        self._credit = Credit()
        self._tasks: dict[int, Task] = {}

    def entries(self) -> Iterator[Entry]:
        held = [*(slot.entry for slot in self.memory.slots), *self.memory.cache.surviving(self.memory.limit)]
        return (entry for entry in dict.fromkeys(held) if entry and entry is not engine.SCRUBBED)

    def offers(self, ask: Ask) -> Sequence[Offer]:
        memory, forecast = self.memory, Forecast(ask, self.rules, self.habits, self._credit)
        own = None if ask.slot is None else ask.slot % len(memory.slots)
        idle = memory.idle()
        offers = []
        if own is None and idle:
            offers = forecast.placements(memory) if self._may_name(ask) else [forecast.offer(memory, None)]
            offers = [offer if offer.hint is not None else self._unnamed(offer, ask) for offer in offers]
        elif own in idle:
            offers = [replace(forecast.offer(memory, own), hint=None)]
        most = max((offer.reuse for offer in offers), default=-1)
        for index, slot in enumerate(memory.slots):
            task = self._tasks.get(slot.ticket) if slot.ticket is not None else None
            if task and own in (None, index) and (task.ask.prompt.common(ask.prompt) > most):
                result = self._result(task.ask, task.start.source, Outcome(task.ask.prompt.tokens), slot.released)
                freed = memory.with_slot(index, Slot(result, slot.released))
                offers.append(replace(forecast.offer(freed, own), hint=None, after=slot.ticket))
        return offers

    def begin(self, ticket: int, ask: Ask, hint: int | None, now: float) -> None:
        before = self.memory
        named = hint if ask.slot is None else ask.slot % len(before.slots)
        idle = before.idle()
        if not idle or named not in (None, *idle):
            return  # the engine will queue it, and where it lands cannot be known
        start = Forecast(ask, self.rules, self.habits, self._credit).start(before, named)
        unsure = named is None and len(idle) > 1 and (not ask.may_hint or self._may_know_better(ask, start.source))
        if ask.isolated and (named is None or not may_resume(ask, start.source)):
            ask = replace(ask, use_cache=False)
        self._tasks[ticket] = Task(ask, start, before.slots[start.slot], unsure)
        self.memory = start.memory.with_slot(start.slot, Slot(start.source, now, ticket))

    def finish(self, ticket: int, outcome: Outcome, now: float, *, teach: bool = True) -> bool | None:
        """Follow a request's end. Returns whether these rules mispredicted it, or None if nothing shows."""
        if (task := self._tasks.pop(ticket, None)) is None:
            return None
        ask, source, wrong = task.ask, task.start.source, None
        if outcome.counted and outcome.counted != ask.prompt.tokens == outcome.reached:
            ask, outcome = _as_counted(ask, outcome, outcome.counted, source)
        if outcome.cached is not None and ask.use_cache:
            wrong = not self._explains(source, ask, outcome.cached)
            source = self._correct(task, ask, outcome.cached, now, teach)
        result = self._result(ask, source, outcome, now) if outcome.reached else source
        index = next(index for index, slot in enumerate(self.memory.slots) if slot.ticket == ticket)
        self.memory = self.memory.with_slot(index, Slot(result, now))
        if len(outcome.slot_lengths) == len(self.memory.slots):
            self._read_back(outcome.slot_lengths, index, task)
        return wrong

    def load(self, slot: int, entry: Entry | None) -> None:
        self.memory = self.memory.holding(slot, entry)

    def scrub(self, slot: int) -> None:
        if self.memory.slots[slot].ticket is None:
            self.memory = engine.scrub(self.memory, self.rules, slot, self.habits.replies_return)

    def task_started(self) -> None:
        self.memory = engine.save_idle(self.memory, self.rules, self.habits.replies_return)

    def calibrate(self, token_bytes: float, checkpoint_bytes: int) -> None:
        capacity = self.memory.limit.capacity
        if capacity == UNLIMITED:  # no count has shown it yet
            capacity = int(self.rules.cache_bytes / token_bytes)
        self._set_limit(capacity=capacity, checkpoint_tokens=checkpoint_bytes / token_bytes)

    def contents(self) -> Contents:
        held = [Held(cached.entry, PARKED, peak=cached.peak) for cached in self.memory.cache.listed()]
        held += [Held(slot.entry, index) for index, slot in enumerate(self.memory.slots) if slot.entry]
        return replace(self.habits.describe(held), guess=self.rules.guess, capacity=self.memory.limit.capacity)

    def adopt(self, contents: Contents) -> None:
        self.habits.adopt(contents)
        limit = replace(self.memory.limit, capacity=UNLIMITED if contents.capacity is None else contents.capacity)
        cached = [Cached(held.entry, held.peak) for held in contents.held if held.place == PARKED]
        cache = PromptCache.of([*self.memory.cache.listed(), *cached] if self.rules.prompt_cache else (), limit)
        self.memory = Memory(self.memory.slots, cache, limit)
        for held in contents.held:
            if 0 <= held.place < len(self.memory.slots):
                ticket = self.memory.slots[held.place].ticket
                self.memory = self.memory.with_slot(held.place, Slot(held.entry, held.entry.used, ticket))

    def _may_name(self, ask: Ask) -> bool:
        """A request that names a busy slot waits for it, so none is named while it is unsure which are busy."""
        obeyed = not (self.rules.old_build and ask.route == "messages")
        return ask.may_hint and obeyed and not any(task.unsure for task in self._tasks.values())

    def _may_know_better(self, ask: Ask, source: Entry | None) -> bool:
        """Tell whether a slot of unknown contents could match a request better than what the mirror has for it."""
        in_conversation = (
            source is not None and source.common(ask.prompt) >= source.prompt.first_turn_end > source.prompt.system_end
        )
        return not in_conversation and any(slot.unknown for slot in self.memory.slots)

    def _unnamed(self, offer: Offer, ask: Ask) -> Offer:
        """Mark an offer whose slot the engine picks. Unless that is for the slot's contents, the pick is read back."""
        unknown = self._may_know_better(ask, offer.source)
        by_contents = offer.source is not None and offer.reuse > 0 and not offer.risk
        read_back = len(self.memory.slots) > 1 and (unknown or not by_contents or not ask.may_hint)
        return replace(offer, unknown_slots=unknown, read_back=read_back)

    def _result(self, ask: Ask, source: Entry | None, outcome: Outcome, now: float) -> Entry:
        """Work out what the slot holds once a request that resumed from `source` has ended."""
        start = expected = expected_reuse(ask, source, self.habits)
        surprised = outcome.cached is not None and abs(outcome.cached - expected) > ask.tolerance
        if outcome.cached is not None and (ask.exact or surprised):
            start = outcome.cached
        # A sliding window's checkpoint serves one token less than its position.
        kept = [each.position for each in source.checkpoints_to(start + 1)] if source and start else []
        made = source.checkpoints_made - len(source.checkpoints) + len(kept) if source and start else 0
        if surprised and start:
            made += self.rules.checkpoints  # it resumed from something that the mirror did not know
            if expected < start <= ask.prompt.system_end:
                kept.append(start)  # other conversations will use that checkpoint too
        positions, new = engine.take_checkpoints(kept, ask, start, self.rules)
        made += new + SHARED_BATCHES + sum(start <= at < ask.prompt.last_message_end for at in ask.prompt.boundaries)
        reached = max(outcome.reached, start)
        checkpoints = tuple(Checkpoint(position, now) for position in positions if position < reached)
        # The last sampled token is never fed back, so the slot holds one fewer than was generated.
        return Entry(
            ask.prompt.cut(reached), now, ask.last_message_hash, max(outcome.reply - 1, 0), checkpoints, made, ask.exact
        )

    def _read_back(self, lengths: Sequence[int | None], predicted: int, task: Task) -> None:
        """Put the slots right by their true lengths, starting with the one in which a request has just ended."""
        slots = [*self.memory.slots]
        ended = slots[predicted]
        # Of slots that fit equally well, one that nothing else accounts for wins, and then the predicted one.
        before = [task.overwritten.entry if slot is ended else slot.entry for slot in slots]
        errors = {
            index: (_error(ended.entry, length), _error(before[index], length) == 0, index != predicted)
            for index, length in enumerate(lengths)
            if length and _fits(ended.entry, length)
        }
        if (actual := min(errors, key=errors.__getitem__, default=predicted)) != predicted:
            # If that slot is taken to be busy, or to hold what the predicted one does, two requests swapped slots.
            other = slots[actual]
            swapped = other.ticket is not None or _fits(other.entry, lengths[predicted] or 0)
            slots[predicted], slots[actual] = other if swapped else task.overwritten, ended
        for index, (slot, length) in enumerate(zip(slots, lengths, strict=True)):
            if slot.ticket is not None:
                continue
            if length is None:
                slots[index] = replace(slot, unknown=False)
            elif not length or (slot is not ended and not _fits(slot.entry, length)):
                slots[index] = Slot(None, slot.released, unknown=length > LENGTH_SLACK)
        self.memory = replace(self.memory, slots=tuple(slots))

    def _explains(self, source: Entry | None, ask: Ask, cached: int) -> bool:
        return self.habits.explains(source, ask, cached) if source else cached <= ask.tolerance

    def _correct(self, task: Task, ask: Ask, cached: int, now: float, teach: bool) -> Entry | None:
        """Learn from the engine's count, and return the entry that it really resumed from."""
        source, loaded = task.start.source, task.start.loaded
        expected = expected_reuse(ask, source, self.habits)
        gone = loaded and self.habits.proven and not cached and expected > ask.tolerance
        if self._explains(source, ask, cached) and not gone:
            if loaded and cached > ask.prompt.system_end + ask.tolerance:
                self._warned = False
                self._set_limit(proven=max(self.memory.limit.proven, loaded.peak))
            if source and teach:
                self.habits.learn(source, ask, cached)
            if source:
                self._credit.learn(source, ask, expected_reuse(ask, source, self.habits), cached, now)
            return source
        if cached < expected and loaded:
            self._shrink(loaded)
            return self._load_instead(task.overwritten.entry, ask, cached)
        if cached > expected:
            return self._find(ask, cached, task.start.consulted) or source
        if source and cached <= ask.tolerance:  # any more shows that the engine has not been emptied
            self._credit.learn(source, ask, expected, cached, now)
        return source

    def _shrink(self, lost: Cached) -> None:
        """Lower the cache's capacity. A miss that would leave hardly any cache is believed only the second time."""
        limit = self.memory.limit
        if lost.peak < FEW_ENTRIES * limit.size(lost.entry) and not self._warned:
            self._warned = True
            return
        if lost.peak > limit.proven:
            held = max(limit.proven, limit.size(lost.entry))
            capacity = int(held + STEP_DOWN * (lost.peak - held)) - 1
        else:
            capacity = max(lost.peak - 1, int(limit.capacity * LARGEST_CUT))
        self._set_limit(capacity=min(capacity, limit.capacity), proven=min(limit.proven, lost.peak - 1))

    def _load_instead(self, held: Entry | None, ask: Ask, cached: int) -> Entry | None:
        """Take out of the prompt cache what the engine loaded in place of an entry that was gone, if anything."""
        cache = self.memory.cache
        other = cache.better(held, ask.prompt, lambda entry: self.habits.common(entry, ask.prompt), self.memory.limit)
        if other is None or not self._explains(other.entry, ask, cached):
            return held
        self.memory = replace(self.memory, cache=cache.without([other.entry]))
        return other.entry

    def _find(self, ask: Ask, cached: int, consulted: bool) -> Entry | None:
        """Explain a count that is higher than expected: the cache is larger, or the engine used another entry."""
        cache, limit = self.memory.cache, self.memory.limit
        for entry, peak in reversed([*cache.listed(), *cache.skipped]):
            if abs(expected_reuse(ask, entry, self.habits) - cached) <= ask.tolerance:
                if consulted and peak > limit.capacity:  # past it, since only a miss can show too large a size
                    limit = replace(limit, proven=peak, capacity=2 * peak - limit.capacity)
                self.memory = Memory(self.memory.slots, cache.without([entry]), limit)
                return entry
        return None

    def _set_limit(self, **changes: Any) -> None:
        self.memory = replace(self.memory, limit=replace(self.memory.limit, **changes))


def _as_counted(ask: Ask, outcome: Outcome, counted: int, source: Entry | None) -> tuple[Ask, Outcome]:
    """Put a request that Milepost miscounted into the engine's own tokens, which its slots and files are in."""
    scale = counted / ask.prompt.tokens
    cached = outcome.cached and round(outcome.cached * scale)
    ask = aligned(replace(ask, exact=False), counted, source.prompt if source else None)
    return ask, replace(outcome, reached=counted, reply=round(outcome.reply * scale), cached=cached)


def _error(entry: Entry | None, length: int) -> int:
    return abs(entry.length - length) if entry else UNLIMITED


def _fits(entry: Entry | None, length: int) -> bool:
    return _error(entry, length) <= LENGTH_SLACK
