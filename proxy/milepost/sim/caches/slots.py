"""llama.cpp's slots and host cache, as in build 9222."""

from dataclasses import dataclass, replace
from itertools import count

from milepost.sim.caches.base import Cache, Start, Task
from milepost.sim.caches.history import History
from milepost.sim.tokens import Tokens, common_prefix, starts_with

SIMILAR_ENOUGH = 0.1  # --slot-prompt-similarity


@dataclass(slots=True)
class Slot:
    id: int
    history: History = History()  # noqa: RUF009 (frozen)
    busy: bool = False
    last_used: int = -1


class SlotCache(Cache):
    def __init__(
        self,
        slots: int = 1,
        *,
        hybrid: bool = False,
        host_tokens: int = 0,
        unified: bool = False,
        checkpoint_every: int = 8192,
    ) -> None:
        """`host_tokens` stands for --cache-ram, with 0 as off. `unified` parks idle slots when a task starts."""
        self.slots = [Slot(number) for number in range(slots)]
        self._hybrid, self._host_tokens, self._unified = hybrid, host_tokens, unified
        self._every = checkpoint_every
        self._parked: list[History] = []  # oldest first
        self._ticks = count()

    def can_begin(self, task: Task) -> bool:
        candidates = self.slots if task.slot is None else [self.slots[task.slot % len(self.slots)]]
        return not all(slot.busy for slot in candidates)

    def begin(self, task: Task) -> Start:
        # Naming a slot bypasses the host cache, both to save and to load.
        slot = self._choose(task.tokens) if task.slot is None else self.slots[task.slot % len(self.slots)]
        resume = slot.history.resume_point(task.tokens, self._hybrid) if task.reuse else 0
        slot.history = slot.history.after_reading(task.tokens, resume, self._hybrid, self._every)
        slot.busy = True
        if self._unified and self._host_tokens:
            for idle in self.slots:
                if not idle.busy:
                    self._park(idle.history)
                    self._trim_parked()
                    idle.history = History()
        return Start(resume, slot.id)

    def end(self, task: Task, start: Start, output: Tokens) -> None:
        slot = self.slots[start.slot]
        slot.history = replace(slot.history, tokens=task.tokens + output)
        slot.busy, slot.last_used = False, next(self._ticks)

    def wipe(self) -> None:
        self._parked.clear()
        for slot in self.slots:
            slot.history, slot.last_used = History(), -1

    def _choose(self, prompt: Tokens) -> Slot:
        idle = [slot for slot in self.slots if not slot.busy]
        slot = max(idle, key=lambda slot: common_prefix(slot.history.tokens, prompt))
        shared = common_prefix(slot.history.tokens, prompt)
        if shared / len(prompt) <= SIMILAR_ENOUGH:
            slot = min(reversed(idle), key=lambda slot: slot.last_used)
        elif shared >= len(slot.history.tokens) / 2:
            return slot
        if self._host_tokens:
            self._park(slot.history)
            slot.history = self._unpark_better(slot.history, prompt)
            self._trim_parked()
        return slot

    def _park(self, history: History) -> None:
        if history.tokens and not any(starts_with(parked.tokens, history.tokens) for parked in self._parked):
            self._parked = [parked for parked in self._parked if not starts_with(history.tokens, parked.tokens)]
            self._parked.append(history)

    def _unpark_better(self, current: History, prompt: Tokens) -> History:
        """An entry wins only if it shares more tokens and also loses a smaller part of itself."""
        best, best_shared = current, common_prefix(current.tokens, prompt)
        best_kept = best_shared / len(current.tokens) if current.tokens else -1.0
        for parked in self._parked:
            shared = common_prefix(parked.tokens, prompt)
            kept = shared / len(parked.tokens)
            if kept >= 0.25 and kept > best_kept and shared > best_shared:
                best, best_shared, best_kept = parked, shared, kept
        if best is not current:
            self._parked.remove(best)
        return best

    def _trim_parked(self) -> None:
        while len(self._parked) > 1 and sum(len(parked.tokens) for parked in self._parked) > self._host_tokens:
            del self._parked[0]
