"""This module models how today's llama.cpp gives a task a slot, and when it turns to its prompt cache."""

from dataclasses import dataclass, replace
from itertools import count

from milepost.sim.caches.base import Cache, Start, Task
from milepost.sim.caches.history import CheckpointRules, History
from milepost.sim.caches.prompt_cache import PromptCache
from milepost.sim.tokens import Tokens, common_prefix

SIMILAR_ENOUGH = 0.1  # --slot-prompt-similarity


@dataclass(slots=True)
class Slot:
    id: int
    history: History = History()  # noqa: RUF009 (frozen)
    busy: bool = False
    last_used: int = -1
    last_task: int | None = None

    def similar_prefix(self, prompt: Tokens) -> int:
        """Return how many tokens the slot shares with the prompt, or 0 if they are too small a part of it."""
        shared = common_prefix(self.history.tokens, prompt)
        return shared if shared / len(prompt) > SIMILAR_ENOUGH else 0


class SlotCache(Cache):
    """The arguments stand for llama-server's flags.

    `host_tokens` is --cache-ram in tokens, with 0 as off. A hybrid model's recurrent state, and
    each of its checkpoints, takes `state_tokens` of that. `unified` is --kv-unified, which a
    server without -np has; the size of its pool is not modelled.
    """

    def __init__(
        self,
        slots: int = 1,
        *,
        hybrid: bool = False,
        host_tokens: int = 0,
        state_tokens: float = 0,
        unified: bool = False,
        ctx_checkpoints: int = 32,
        checkpoint_min_step: int = 8192,
    ) -> None:
        self.slots = [Slot(number) for number in range(slots)]
        self.prompt_cache = PromptCache(host_tokens, state_tokens)
        self._hybrid, self._unified = hybrid, unified
        self._checkpoints = CheckpointRules(ctx_checkpoints if hybrid else 0, checkpoint_min_step)
        self._ticks = count()

    def can_begin(self, task: Task) -> bool:
        return bool(self._candidates(task))

    def begin(self, task: Task) -> Start:
        slot = self._choose(task)
        if self._wants_prompt_cache(slot, task):
            # The copy comes first, so it can evict the very entry that the prompt would have taken.
            self.prompt_cache.save(slot.history)
            slot.history = self.prompt_cache.take_better(slot.history, task.tokens)
        resume = slot.history.resume_point(task.tokens, self._hybrid) if task.reuse else 0
        slot.history = History(task.tokens, self._checkpoints.after_prefill(slot.history.checkpoints, task, resume))
        slot.busy, slot.last_task = True, next(self._ticks)
        if self.prompt_cache.capacity:
            self._cache_idle_slots()
        return Start(resume, slot.id)

    def end(self, task: Task, start: Start, output: Tokens) -> None:
        slot = self.slots[start.slot]
        slot.history = replace(slot.history, tokens=task.tokens + output)
        slot.busy, slot.last_used = False, next(self._ticks)

    def wipe(self) -> None:
        self.prompt_cache.entries.clear()
        for slot in self.slots:
            slot.history, slot.last_used = History(), -1

    def reset(self) -> None:
        """Become as in a new process, which has run no task."""
        self.wipe()
        self._ticks = count()
        for slot in self.slots:
            slot.last_task = None

    def _candidates(self, task: Task) -> list[Slot]:
        allowed = self.slots if task.slot is None else [self.slots[task.slot % len(self.slots)]]
        return [slot for slot in allowed if not slot.busy]

    def _choose(self, task: Task) -> Slot:
        """Return the most similar slot, or else an empty one, or else the least recently used.

        Among equals, the lowest id wins.
        """
        candidates = self._candidates(task)
        closest = max(candidates, key=lambda slot: slot.similar_prefix(task.tokens))
        if closest.similar_prefix(task.tokens):
            return closest
        return min(candidates, key=lambda slot: (bool(slot.history.tokens), slot.last_used))

    def _wants_prompt_cache(self, slot: Slot, task: Task) -> bool:
        """Tell whether under half of the slot would stay. An empty slot counts only if the engine chose it."""
        if not slot.history.tokens:
            return task.slot is None
        return slot.similar_prefix(task.tokens) < len(slot.history.tokens) / 2

    def _cache_idle_slots(self) -> None:
        for slot in self.slots:
            if not slot.busy:
                self.prompt_cache.save(slot.history)
                if self._unified:
                    slot.history = History()
