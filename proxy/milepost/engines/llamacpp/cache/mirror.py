"""Milepost's copy of one llama.cpp server's slots and prompt cache, under one set of `SlotRules`.

`match` lists the places where a request could run, `begin` follows the one that is sent, and
`finish` corrects the copy by the engine's count of cached tokens. The engine's own rules are in
`rules` and `checkpoints`.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from milepost.core import tuning
from milepost.core.entry import Entry
from milepost.core.protocols import PROMPT_CACHE, WITH_STORE, MirrorSnapshot, SnapshotEntry
from milepost.core.request import BLOCK_TOLERANCE, Candidate, Clearing, Doubt, RoutingRequest, Usage
from milepost.core.value import value
from milepost.engines.llamacpp.cache import rules as engine
from milepost.engines.llamacpp.cache.checkpoints import entry_after
from milepost.engines.llamacpp.cache.forecast import Forecast, expected_reuse
from milepost.engines.llamacpp.cache.prompt_cache import UNLIMITED, Cached, Limit, PromptCache
from milepost.engines.llamacpp.cache.read_back import corrected_slots
from milepost.engines.llamacpp.cache.rules import Memory, Slot, SlotRules, TaskStart
from milepost.engines.mirrors.alignment import aligned
from milepost.engines.mirrors.memory_type import MemoryTypeEstimator

MAX_OVERTAKEN = 16  # entries that are remembered as perhaps never copied to the prompt cache
MIN_RACING_MISSES = 3  # in a row; fewer may come from the order in which requests arrived
TRUSTED_AFTER = 16  # requests in a row that brought no surprise


@value()
class Task:
    """A request that is running."""

    request: RoutingRequest
    start: TaskStart
    overwritten: Slot  # as it was before any load from the prompt cache
    unsure: bool  # the engine may have put it in another slot
    racing: bool  # which slots it finds emptied depends on when other requests start and end


class LlamaMirror:
    """Follows a server under one guess at its flags, and tells when that guess has been wrong."""

    def __init__(self, n_slots: int, rules: SlotRules, memory_type: MemoryTypeEstimator) -> None:
        self.rules = rules
        self.memory_type = memory_type
        self.memory = Memory((Slot(unknown=n_slots > 1),) * n_slots, PromptCache(), Limit())
        self._tasks: dict[int, Task] = {}
        self._deferred: dict[int, RoutingRequest] = {}  # in the engine's own queue, by ticket
        self._missed_loads = 0  # from the prompt cache, in a row
        self._overtaken = deque[Entry](maxlen=MAX_OVERTAKEN)
        self._since_surprise = 0  # requests, since a count or a read-back contradicted the mirror

    def entries(self) -> Iterator[Entry]:
        """Yield each entry in the slots and the prompt cache, once."""
        in_slots = [slot.entry for slot in self.memory.slots]
        in_cache = self.memory.cache.surviving(self.memory.limit)
        for entry in dict.fromkeys([*in_slots, *in_cache]):
            if entry and entry is not engine.SCRUBBED:
                yield entry

    def match(self, request: RoutingRequest) -> list[Candidate]:
        """List the idle slots where a request could run, and busy ones that would reuse more."""
        forecast = Forecast(request, self.rules, self.memory_type, self._running_cells())
        candidates = self._in_idle_slots(forecast)
        return candidates + self._in_busy_slots(forecast, candidates)

    def begin(self, ticket: int, request: RoutingRequest, hint: int | None, now: float) -> None:
        """Follow a request that is being sent. `hint` is the slot that Milepost has named."""
        before = self.memory
        idle = before.idle()
        named = self._client_slot(request)
        if named is None:
            named = hint
        if not idle and named is None:
            self._deferred[ticket] = request
            return
        if named not in (None, *idle):
            return  # the engine will queue it for that slot, and when it gets it cannot be known
        start = Forecast(request, self.rules, self.memory_type).start(before, named)
        unsure = False
        racing = False
        if named is None:
            unsure = len(idle) > 1 and self._is_pick_uncertain(request, start.source)
            racing = self.rules.clears_idle and bool(self._tasks)
        self._tasks[ticket] = Task(request, start, before.slots[start.slot], unsure, racing)
        self.memory = start.memory.with_slot(start.slot, Slot(start.source, now, ticket))

    def finish(self, ticket: int, usage: Usage, now: float, *, teach: bool = True) -> bool | None:
        """Follow a request's end. Return whether these rules mispredicted it, or None if unknown.

        With `teach`, its count is also evidence of the kind of model.
        """
        self._deferred.pop(ticket, None)
        task = self._tasks.pop(ticket, None)
        if task is None:
            return None
        request = task.request
        source = task.start.source
        prefill_finished = usage.reached == request.prompt.tokens
        count_differs = bool(usage.counted) and usage.counted != request.prompt.tokens
        if prefill_finished and count_differs:
            request, usage = aligned(request, usage, source)

        mispredicted = None
        if usage.cached is not None and engine.wants_reuse(request):
            mispredicted = self._was_mispredicted(task, request, usage.cached)
            source = self._learn_from_count(task, request, usage.cached, teach)

        held = source
        if usage.reached:
            held = self._entry_after(request, source, usage, now)
        index = [slot.ticket for slot in self.memory.slots].index(ticket)
        self.memory = self.memory.with_slot(index, Slot(held, now))
        was_surprise = bool(mispredicted)
        if len(usage.slot_lengths) == len(self.memory.slots):
            slots = corrected_slots(self.memory.slots, usage, index, task.overwritten)
            was_surprise |= slots != self.memory.slots
            self.memory = replace(self.memory, slots=slots)
        self._since_surprise += 1
        if was_surprise:
            self._since_surprise = 0
        self._begin_deferred(now)
        return mispredicted

    def _begin_deferred(self, now: float) -> None:
        """Give the slot that has come free to the first request in the engine's queue, if any."""
        if not self._deferred:
            return
        ticket = next(iter(self._deferred))
        self.begin(ticket, self._deferred.pop(ticket), None, now)
        if len(self.memory.slots) > 1:  # another may have come free first, unheard of as yet
            self._tasks[ticket] = replace(self._tasks[ticket], unsure=True)

    def load(self, slot: int, entry: Entry | None) -> None:
        """Note that an idle slot has been restored or erased.

        That may overtake a request which the engine is still parsing, and whose start was to copy
        the slot to the prompt cache. A miss on that entry then says nothing of the cache's size.
        """
        overwritten = self.memory.slots[slot].entry
        if overwritten and self._tasks:
            self._overtaken.append(overwritten)
        self.memory = self.memory.holding(slot, entry)

    def scrub(self, slot: int) -> None:
        """Note that a slot has run a task of one token, unless it is busy."""
        if self.memory.slots[slot].ticket is None:
            output_reused = self.memory_type.output_reused
            self.memory = engine.scrub(self.memory, self.rules, slot, output_reused)

    def task_started(self) -> None:
        """Note that a task starts now, which may save and empty the idle slots."""
        self.memory = engine.save_idle(self.memory, self.rules, self.memory_type.output_reused)

    def calibrate(self, token_bytes: float, checkpoint_bytes: int) -> None:
        """Turn `--cache-ram` into tokens, unless a count has shown the capacity already."""
        capacity = self.memory.limit.capacity
        if capacity == UNLIMITED:
            capacity = int(self.rules.cache_bytes / token_bytes)
        self._set_limit(capacity=capacity, checkpoint_tokens=checkpoint_bytes / token_bytes)

    def snapshot(self) -> MirrorSnapshot:
        """Return the slots and the prompt cache as plain values, for another replica."""
        memory = self.memory
        cached = memory.cache.listed()
        held = [SnapshotEntry(entry, PROMPT_CACHE, peak=peak) for entry, peak in cached]
        for index, slot in enumerate(memory.slots):
            if slot.entry:
                held.append(SnapshotEntry(slot.entry, index))
        snapshot = self.memory_type.snapshot(held)
        return replace(snapshot, guess=self.rules.guess, capacity=memory.limit.capacity)

    def restore(self, snapshot: MirrorSnapshot) -> None:
        """Add another replica's snapshot to what the mirror holds."""
        self.memory_type.restore(snapshot)
        if snapshot.capacity is None:
            self._set_limit(capacity=UNLIMITED)
        else:
            self._set_limit(capacity=snapshot.capacity)
        cached = self.memory.cache.listed()
        for held in snapshot.entries:
            if held.place == PROMPT_CACHE:
                cached.append(Cached(held.entry, held.peak))
            elif 0 <= held.place < len(self.memory.slots):
                slot = Slot(held.entry, held.entry.used, self.memory.slots[held.place].ticket)
                self.memory = self.memory.with_slot(held.place, slot)
        if not self.rules.prompt_cache:
            cached = []
        self.memory = replace(self.memory, cache=PromptCache.of(cached, self.memory.limit))

    # Where a request could run.

    def _in_idle_slots(self, forecast: Forecast) -> list[Candidate]:
        """List the candidates that can start now: in the client's own slot, or in any idle one."""
        request = forecast.request
        idle = self.memory.idle()
        client_slot = self._client_slot(request)
        if client_slot in idle:
            return [replace(forecast.candidate(self.memory, client_slot), hint=None)]
        if client_slot is not None or not idle:
            return []
        if self._may_name_slot(request):
            candidates = forecast.placements(self.memory)
        else:
            candidates = [forecast.candidate(self.memory, None)]
        for candidate in candidates:
            if candidate.hint is None:
                self._mark_unnamed(candidate, request)
        return candidates

    def _in_busy_slots(self, forecast: Forecast, in_idle: list[Candidate]) -> list[Candidate]:
        """Offer each busy slot that is worth waiting for, and any other if none is idle.

        A slot is worth it if its prompt shares clearly more than any idle slot would reuse.
        """
        request = forecast.request
        client_slot = self._client_slot(request)
        best_reuse = max((candidate.reuse for candidate in in_idle), default=0)
        candidates = []
        plain: dict[int, Task] = {}  # the slots that have nothing special to offer
        for index, slot in enumerate(self.memory.slots):
            if slot.ticket is None or client_slot not in (None, index):
                continue
            task = self._tasks.get(slot.ticket)
            if task is None:
                continue
            shares_more = task.request.prompt.common(request.prompt) > best_reuse + BLOCK_TOLERANCE
            if shares_more or client_slot is not None:
                candidates.append(self._once_free(forecast, index, task))
            else:
                plain[index] = task

        if plain and not in_idle:  # the one with least to lose stands for whichever is free first
            index = min(plain, key=lambda index: plain[index].request.prompt.tokens)
            any_slot = self._once_free(forecast, index, plain[index])
            any_slot.after = None
            any_slot.waits_for = "slot"
            if _loads_unaided(any_slot, request):
                any_slot.doubt = any_slot.doubt._replace(any_slot=True, read_back=len(plain) > 1)
            candidates.append(any_slot)
        return candidates

    def _once_free(self, forecast: Forecast, index: int, task: Task) -> Candidate:
        """Describe a request that starts once the task in a slot has ended."""
        slot = self.memory.slots[index]
        usage = Usage(reached=task.request.prompt.tokens)
        held = self._entry_after(task.request, task.start.source, usage, slot.released)
        freed = self.memory.with_slot(index, Slot(held, slot.released))
        afterwards = replace(forecast, running_cells=self._running_cells(without=task))
        candidate = afterwards.candidate(freed, self._client_slot(forecast.request))
        if engine.may_name_slot(forecast.request) and not forecast.request.origin.isolated:
            candidate = afterwards.with_scrub_if_better(freed, candidate)
        candidate.hint = None
        candidate.after = slot.ticket
        return candidate

    def _running_cells(self, without: Task | None = None) -> int:
        if not self.rules.pool:
            return 0
        others = [task for task in self._tasks.values() if task is not without]
        return sum(engine.cells_for(task.request, self.rules.pool) for task in others)

    def _client_slot(self, request: RoutingRequest) -> int | None:
        """Return the slot that the client itself has named. The engine wraps a large id around."""
        slot: int | None = request.engine.get(engine.ID_SLOT)
        if slot is None:
            return None
        return slot % len(self.memory.slots)

    def _may_name_slot(self, request: RoutingRequest) -> bool:
        """Tell whether a slot may be named. A busy one makes it wait, so all must be known."""
        knows_busy_slots = not any(task.unsure for task in self._tasks.values())
        return engine.may_name_slot(request) and knows_busy_slots

    def _is_pick_uncertain(self, request: RoutingRequest, source: Entry | None) -> bool:
        """Tell whether the engine may put a request that names no slot in an unforeseen one."""
        return not engine.may_name_slot(request) or self._may_match_unknown_slot(request, source)

    def _may_match_unknown_slot(self, request: RoutingRequest, source: Entry | None) -> bool:
        """Tell whether a slot of unknown contents could suit a request better than `source`."""
        if source and source.prompt.has_messages and request.continues(source):
            return False
        return any(slot.unknown for slot in self.memory.slots)

    def _mark_unnamed(self, candidate: Candidate, request: RoutingRequest) -> None:
        """Ask for the engine's pick to be read back, unless a slot's contents make it certain."""
        source = candidate.source
        risk = candidate.doubt.risk
        resumes = source is not None and candidate.reuse > 0
        is_foreseen = resumes and (not risk or self._is_routine_load(request))
        is_certain = is_foreseen and not self._is_pick_uncertain(request, source)
        candidate.doubt = Doubt(
            risk,
            unknown_slots=self._may_match_unknown_slot(request, source),
            read_back=len(self.memory.slots) > 1 and not is_certain,
        )

    def _is_routine_load(self, request: RoutingRequest) -> bool:
        """Tell whether a request that resumes from the prompt cache can do without a read-back.

        Where idle slots are emptied, most turns resume so. It can if it runs alone, and the mirror
        has long been right. The store saves a slot by its number, and so always has to be sure.
        """
        if not self.rules.clears_idle or self._tasks or WITH_STORE in request.engine:
            return False
        return self._since_surprise >= TRUSTED_AFTER

    # What the engine's count of cached tokens shows.

    def _entry_after(
        self,
        request: RoutingRequest,
        source: Entry | None,
        usage: Usage,
        now: float,
    ) -> Entry:
        expected = expected_reuse(request, source, self.memory_type)
        return entry_after(request, source, usage, self.rules, expected_reuse=expected, now=now)

    def _explains(self, source: Entry | None, request: RoutingRequest, cached: int) -> bool:
        if source is None:
            return cached <= request.tolerance
        return self.memory_type.explains(source, request, cached)

    def _was_mispredicted(self, task: Task, request: RoutingRequest, cached: int) -> bool | None:
        """Tell whether the engine's count of `cached` tokens contradicts the predicted entry.

        It does not if that entry explains the count on any kind of model. Return None if another
        request, sent at the same moment, may have emptied the slot first.
        """
        source = task.start.source
        if self._explains(source, request, cached):
            return False
        if task.racing and cached < expected_reuse(request, source, self.memory_type):
            return None  # a lost race says nothing of the flags
        return True

    def _learn_from_count(
        self,
        task: Task,
        request: RoutingRequest,
        cached: int,
        teach: bool,
    ) -> Entry | None:
        """Correct the prompt cache by a count, and return the entry that was really resumed."""
        source = task.start.source
        loaded = task.start.loaded
        expected = expected_reuse(request, source, self.memory_type)
        # Until the kind of model is known, a count of 0 may only mean that it cannot rewind.
        missed_all = self.memory_type.proven and cached == 0 and expected > request.tolerance
        load_failed = loaded is not None and missed_all
        if self._explains(source, request, cached) and not load_failed:
            if loaded and cached > request.prompt.system_end + request.tolerance:
                self._missed_loads = 0
                limit = self.memory.limit
                self._set_limit(proven=max(limit.proven, loaded.peak), hits=limit.hits + 1)
            if source and teach:
                self.memory_type.learn(source, request, cached)
            return source
        if loaded and cached < expected:
            self._missed_loads += 1
            lost_race = task.racing or loaded.entry in self._overtaken
            if not lost_race or self._missed_loads >= MIN_RACING_MISSES:
                self._set_limit(hits=0)
                self._lower_capacity(loaded)
            return self._loaded_instead(task.overwritten.entry, request, cached)
        if cached > expected:
            return self._find_in_cache(request, cached, task.start.consulted) or source
        return source

    def _lower_capacity(self, lost: Cached) -> None:
        """Make the prompt cache too small for an entry that it has lost.

        A miss that an earlier hit contradicts may have another cause, and so cuts less.
        """
        limit = self.memory.limit
        capacity = lost.peak - 1
        if lost.peak <= limit.proven:
            floor = int(min(limit.capacity, limit.proven) * tuning.MIN_SHARE_KEPT)
            capacity = max(capacity, floor)
        self._set_limit(capacity=min(capacity, limit.capacity), proven=min(limit.proven, capacity))

    def _loaded_instead(
        self,
        held: Entry | None,
        request: RoutingRequest,
        cached: int,
    ) -> Entry | None:
        """Return what the engine used in place of a lost entry: the next best, or `held`."""
        cache = self.memory.cache
        common = Forecast(request, self.rules, self.memory_type).common
        next_best = cache.better(held, request.prompt, common, self.memory.limit)
        if next_best is None or not self._explains(next_best.entry, request, cached):
            return held
        self.memory = replace(self.memory, cache=cache.without([next_best.entry]))
        return next_best.entry

    def _find_in_cache(self, request: RoutingRequest, cached: int, consulted: bool) -> Entry | None:
        """Take out of the prompt cache the entry that explains a count above the expected one."""
        cache = self.memory.cache
        limit = self.memory.limit
        for entry, peak in reversed([*cache.listed(), *cache.skipped]):
            error = abs(expected_reuse(request, entry, self.memory_type) - cached)
            if error > request.tolerance:
                continue
            if consulted and peak > limit.capacity:
                # Overshoot, since only a miss can show that a capacity is too large.
                limit = replace(limit, proven=peak, capacity=2 * peak - limit.capacity)
            self.memory = Memory(self.memory.slots, cache.without([entry]), limit)
            return entry
        return None

    def _set_limit(self, **changes: Any) -> None:
        self.memory = replace(self.memory, limit=replace(self.memory.limit, **changes))


def _loads_unaided(candidate: Candidate, request: RoutingRequest) -> bool:
    """Tell whether the engine would resume a conversation from its prompt cache with no steps."""
    loads = candidate.doubt.risk > 0 and request.continues(candidate.source)
    return loads and candidate.clearing == Clearing()
