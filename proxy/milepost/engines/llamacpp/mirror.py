"""llama.cpp's slots, prompt cache and checkpoints, under one set of `SlotRules`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from milepost.core import tuning
from milepost.core.entry import Entry
from milepost.core.protocols import PROMPT_CACHE, MirrorSnapshot, SnapshotEntry
from milepost.core.request import Candidate, RoutingRequest, Usage
from milepost.core.retention import Checkpoint
from milepost.core.value import value
from milepost.engines.alignment import aligned
from milepost.engines.llamacpp import rules as engine
from milepost.engines.llamacpp.forecast import Forecast, expected_reuse
from milepost.engines.llamacpp.prompt_cache import UNLIMITED, Cached, Limit, PromptCache
from milepost.engines.llamacpp.rules import (
    ID_SLOT,
    LENGTH_SLACK,
    Memory,
    Slot,
    SlotRules,
    TaskStart,
    may_name_slot,
    wants_reuse,
)
from milepost.engines.memory_type import MemoryTypeEstimator

SHARED_BATCHES = 2  # checkpoints that a prefill may add when it shares its batches with another
MISSES_BEYOND_RACES = 3  # in a row; fewer may come from the order in which requests reached a unified pool

Lengths = Sequence[int | None]  # of the slots, with None for one that is busy


@value()
class Task:
    """A request that is running."""

    request: RoutingRequest
    start: TaskStart
    overwritten: Slot  # as it was before any load from the prompt cache
    unsure: bool  # the engine may have put it in another slot
    racing: bool  # on a unified pool, the order of its neighbours' starts and ends decides which slots it finds full


class LlamaMirror:
    """Follows a server under one guess at its flags, and says after each request whether the guess was wrong."""

    def __init__(self, n_slots: int, rules: SlotRules, memory_type: MemoryTypeEstimator) -> None:
        self.rules = rules
        self.memory_type = memory_type
        self.memory = Memory((Slot(unknown=n_slots > 1),) * n_slots, PromptCache(), Limit())
        self._tasks: dict[int, Task] = {}
        self._missed_loads = 0  # from the prompt cache, in a row

    def entries(self) -> Iterator[Entry]:
        held = [*(slot.entry for slot in self.memory.slots), *self.memory.cache.surviving(self.memory.limit)]
        return (entry for entry in dict.fromkeys(held) if entry and entry is not engine.SCRUBBED)

    def match(self, request: RoutingRequest) -> list[Candidate]:
        memory = self.memory
        forecast = Forecast(request, self.rules, self.memory_type, self._running_cells())
        own = self._own_slot(request)
        idle = memory.idle()
        candidates = []
        if own is None and idle:
            candidates = forecast.placements(memory) if self._may_name(request) else [forecast.candidate(memory, None)]
            for candidate in candidates:
                if candidate.hint is None:
                    self._mark_unnamed(candidate, request)
        elif own in idle:
            candidates = [replace(forecast.candidate(memory, own), hint=None)]
        most = max((candidate.reuse for candidate in candidates), default=-1)
        for index, slot in enumerate(memory.slots):
            task = self._tasks.get(slot.ticket) if slot.ticket is not None else None
            if task and own in (None, index) and (task.request.prompt.common(request.prompt) > most):
                result = self._result(task.request, task.start.source, Usage(task.request.prompt.tokens), slot.released)
                freed = memory.with_slot(index, Slot(result, slot.released))
                afterwards = replace(forecast, running_cells=self._running_cells(without=task))
                candidates.append(replace(afterwards.candidate(freed, own), hint=None, after=slot.ticket))
        return candidates

    def begin(self, ticket: int, request: RoutingRequest, hint: int | None, now: float) -> None:
        before = self.memory
        own = self._own_slot(request)
        named = hint if own is None else own
        idle = before.idle()
        if not idle or named not in (None, *idle):
            return  # the engine will queue it, and where it lands cannot be known
        start = Forecast(request, self.rules, self.memory_type).start(before, named)
        unsure = (
            named is None
            and len(idle) > 1
            and (not may_name_slot(request) or self._may_know_better(request, start.source))
        )
        racing = self.rules.clears_idle and named is None and bool(self._tasks)
        self._tasks[ticket] = Task(request, start, before.slots[start.slot], unsure, racing)
        self.memory = start.memory.with_slot(start.slot, Slot(start.source, now, ticket))

    def finish(self, ticket: int, usage: Usage, now: float, *, teach: bool = True) -> bool | None:
        """Follow a request's end. Returns whether these rules mispredicted it, or None if nothing shows."""
        if (task := self._tasks.pop(ticket, None)) is None:
            return None
        request, source, wrong = task.request, task.start.source, None
        if usage.counted and usage.counted != request.prompt.tokens == usage.reached:
            request, usage = aligned(request, usage, source)
        if usage.cached is not None and wants_reuse(request):
            wrong = not self._explains(source, request, usage.cached)
            if wrong and task.racing and usage.cached < expected_reuse(request, source, self.memory_type):
                wrong = None  # that says nothing of the flags
            source = self._correct(task, request, usage.cached, teach)
        result = self._result(request, source, usage, now) if usage.reached else source
        index = next(index for index, slot in enumerate(self.memory.slots) if slot.ticket == ticket)
        self.memory = self.memory.with_slot(index, Slot(result, now))
        if len(usage.slot_lengths) == len(self.memory.slots):
            self._read_back(usage, index, task)
        return wrong

    def load(self, slot: int, entry: Entry | None) -> None:
        self.memory = self.memory.holding(slot, entry)

    def scrub(self, slot: int) -> None:
        if self.memory.slots[slot].ticket is None:
            self.memory = engine.scrub(self.memory, self.rules, slot, self.memory_type.output_reused)

    def task_started(self) -> None:
        self.memory = engine.save_idle(self.memory, self.rules, self.memory_type.output_reused)

    def calibrate(self, token_bytes: float, checkpoint_bytes: int) -> None:
        capacity = self.memory.limit.capacity
        if capacity == UNLIMITED:  # no count has shown it yet
            capacity = int(self.rules.cache_bytes / token_bytes)
        self._set_limit(capacity=capacity, checkpoint_tokens=checkpoint_bytes / token_bytes)

    def snapshot(self) -> MirrorSnapshot:
        held = [SnapshotEntry(cached.entry, PROMPT_CACHE, peak=cached.peak) for cached in self.memory.cache.listed()]
        held += [SnapshotEntry(slot.entry, index) for index, slot in enumerate(self.memory.slots) if slot.entry]
        return replace(self.memory_type.snapshot(held), guess=self.rules.guess, capacity=self.memory.limit.capacity)

    def restore(self, snapshot: MirrorSnapshot) -> None:
        self.memory_type.restore(snapshot)
        limit = replace(self.memory.limit, capacity=UNLIMITED if snapshot.capacity is None else snapshot.capacity)
        cached = [Cached(held.entry, held.peak) for held in snapshot.entries if held.place == PROMPT_CACHE]
        cache = PromptCache.of([*self.memory.cache.listed(), *cached] if self.rules.prompt_cache else (), limit)
        self.memory = Memory(self.memory.slots, cache, limit)
        for held in snapshot.entries:
            if 0 <= held.place < len(self.memory.slots):
                ticket = self.memory.slots[held.place].ticket
                self.memory = self.memory.with_slot(held.place, Slot(held.entry, held.entry.used, ticket))

    def _running_cells(self, without: Task | None = None) -> int:
        if not self.rules.pool:
            return 0
        others = [task for task in self._tasks.values() if task is not without]
        return sum(engine.cells_for(task.request, self.rules.pool) for task in others)

    def _own_slot(self, request: RoutingRequest) -> int | None:
        slot: int | None = request.engine.get(ID_SLOT)
        return None if slot is None else slot % len(self.memory.slots)

    def _may_name(self, request: RoutingRequest) -> bool:
        """Tell whether to name a slot. A request waits for a busy one, so not while it is unsure which are busy."""
        obeyed = not (self.rules.old_build and request.dialect == "messages")
        return may_name_slot(request) and obeyed and not any(task.unsure for task in self._tasks.values())

    def _may_know_better(self, request: RoutingRequest, source: Entry | None) -> bool:
        """Tell whether a slot of unknown contents could match a request better than what the mirror has for it."""
        in_session = (
            source is not None
            and source.common(request.prompt) >= source.prompt.first_turn_end > source.prompt.system_end
        )
        return not in_session and any(slot.unknown for slot in self.memory.slots)

    def _mark_unnamed(self, candidate: Candidate, request: RoutingRequest) -> None:
        """Mark a candidate whose slot the engine picks. Unless that is for its contents, the pick is read back."""
        unknown = self._may_know_better(request, candidate.source)
        by_contents = candidate.source is not None and candidate.reuse > 0 and not candidate.risk
        candidate.unknown_slots = unknown
        candidate.read_back = len(self.memory.slots) > 1 and (unknown or not by_contents or not may_name_slot(request))

    def _result(self, request: RoutingRequest, source: Entry | None, usage: Usage, now: float) -> Entry:
        """Work out what the slot holds once a request that resumed from `source` has ended."""
        start = expected = expected_reuse(request, source, self.memory_type)
        surprised = usage.cached is not None and abs(usage.cached - expected) > request.tolerance
        if usage.cached is not None and (request.exact or surprised):
            start = usage.cached
        # A sliding window's checkpoint serves one token less than its position.
        kept = [each.position for each in source.checkpoints_to(start + 1)] if source and start else []
        made = source.checkpoints_made - len(source.checkpoints) + len(kept) if source and start else 0
        if surprised and start:
            made += self.rules.checkpoints  # it resumed from something that the mirror did not know
            if expected < start <= request.prompt.system_end:
                kept.append(start)  # other sessions will use that checkpoint too
        positions, new = engine.take_checkpoints(kept, request, start, self.rules)
        made += (
            new
            + SHARED_BATCHES
            + sum(start <= at < request.prompt.last_message_end for at in request.prompt.boundaries)
        )
        reached = max(usage.reached, start)
        checkpoints = tuple(Checkpoint(position, now) for position in positions if position < reached)
        # The last sampled token is never fed back, so the slot holds one fewer than was generated.
        return Entry(
            request.prompt.cut(reached),
            now,
            request.last_message_hash,
            max(usage.output - 1, 0),
            checkpoints,
            made,
            request.exact,
        )

    def _read_back(self, usage: Usage, predicted: int, task: Task) -> None:
        """Put the slots right by their true lengths, starting with the one in which a request has just ended."""
        slots, lengths = [*self.memory.slots], usage.slot_lengths
        ended = slots[predicted]
        before = [task.overwritten if slot is ended else slot for slot in slots]
        find = _slot_of_finished if usage.finished else _slot_of_cancelled
        if (actual := find(ended.entry, before, lengths, predicted)) != predicted:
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

    def _explains(self, source: Entry | None, request: RoutingRequest, cached: int) -> bool:
        return self.memory_type.explains(source, request, cached) if source else cached <= request.tolerance

    def _correct(self, task: Task, request: RoutingRequest, cached: int, teach: bool) -> Entry | None:
        """Learn from the engine's count, and return the entry that it really resumed from."""
        source, loaded = task.start.source, task.start.loaded
        expected = expected_reuse(request, source, self.memory_type)
        gone = loaded and self.memory_type.proven and not cached and expected > request.tolerance
        if self._explains(source, request, cached) and not gone:
            if loaded and cached > request.prompt.system_end + request.tolerance:
                self._missed_loads = 0
                self._set_limit(proven=max(self.memory.limit.proven, loaded.peak))
            if source and teach:
                self.memory_type.learn(source, request, cached)
            return source
        if cached < expected and loaded:
            self._missed_loads += 1
            if not task.racing or self._missed_loads >= MISSES_BEYOND_RACES:
                self._shrink(loaded)
            return self._load_instead(task.overwritten.entry, request, cached)
        if cached > expected:
            return self._find(request, cached, task.start.consulted) or source
        return source

    def _shrink(self, lost: Cached) -> None:
        """Lower the capacity. A miss that an earlier hit contradicts may have another cause, and cuts less."""
        limit, capacity = self.memory.limit, lost.peak - 1
        if lost.peak <= limit.proven:
            capacity = max(capacity, int(min(limit.capacity, limit.proven) * tuning.LARGEST_CUT))
        self._set_limit(capacity=min(capacity, limit.capacity), proven=min(limit.proven, capacity))

    def _load_instead(self, held: Entry | None, request: RoutingRequest, cached: int) -> Entry | None:
        """Take out of the prompt cache what the engine loaded in place of an entry that was gone, if anything."""
        cache = self.memory.cache
        other = cache.better(
            held, request.prompt, lambda entry: self.memory_type.common(entry, request.prompt), self.memory.limit
        )
        if other is None or not self._explains(other.entry, request, cached):
            return held
        self.memory = replace(self.memory, cache=cache.without([other.entry]))
        return other.entry

    def _find(self, request: RoutingRequest, cached: int, consulted: bool) -> Entry | None:
        """Explain a count that is higher than expected: the cache is larger, or the engine used another entry."""
        cache, limit = self.memory.cache, self.memory.limit
        for entry, peak in reversed([*cache.listed(), *cache.skipped]):
            if abs(expected_reuse(request, entry, self.memory_type) - cached) <= request.tolerance:
                if consulted and peak > limit.capacity:  # past it, since only a miss can show too large a size
                    limit = replace(limit, proven=peak, capacity=2 * peak - limit.capacity)
                self.memory = Memory(self.memory.slots, cache.without([entry]), limit)
                return entry
        return None

    def _set_limit(self, **changes: Any) -> None:
        self.memory = replace(self.memory, limit=replace(self.memory.limit, **changes))


def _slot_of_finished(entry: Entry | None, before: Sequence[Slot], lengths: Lengths, predicted: int) -> int:
    """Find a request's slot by its length. Of equal ones, one that nothing else accounts for wins."""
    errors = {
        index: (_error(entry, length), _error(before[index].entry, length) == 0, index != predicted)
        for index, length in enumerate(lengths)
        if length and _fits(entry, length)
    }
    return min(errors, key=errors.__getitem__, default=predicted)


def _slot_of_cancelled(entry: Entry | None, before: Sequence[Slot], lengths: Lengths, predicted: int) -> int:
    """Find the slot of a request that gave no count. It is still busy, or has a length that nothing accounts for."""
    errors = {}
    for index, (slot, length) in enumerate(zip(before, lengths, strict=True)):
        if slot.ticket is not None:
            continue
        if length is None:
            errors[index] = (0, index != predicted)
        elif length > LENGTH_SLACK and not _fits(slot.entry, length):
            errors[index] = (_error(entry, length), index != predicted)
    return min(errors, key=errors.__getitem__, default=predicted)


def _error(entry: Entry | None, length: int) -> int:
    return abs(entry.length - length) if entry else UNLIMITED


def _fits(entry: Entry | None, length: int) -> bool:
    return _error(entry, length) <= LENGTH_SLACK
