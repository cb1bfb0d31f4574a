"""This module models what one llama.cpp slot holds, where it can resume, and where it takes checkpoints.

An attention model can drop any tail of its cache. A hybrid model's recurrent state cannot be
rewound, so it goes back only to a checkpoint. The engine prefills a prompt in batches, and can
take a checkpoint only at the start of one. Batches that end merely because they are full are left
out here, since no checkpoint follows them.
"""

from dataclasses import dataclass

from milepost.sim.caches.base import Task
from milepost.sim.tokens import Tokens, common_prefix

N_UBATCH = 512
STOPS_BEFORE_END = (N_UBATCH + 4, 4)


@dataclass(frozen=True, slots=True)
class History:
    tokens: Tokens = ()
    checkpoints: tuple[int, ...] = ()  # ascending

    def resume_point(self, prompt: Tokens, hybrid: bool) -> int:
        """Return how many of the prompt's tokens need no prefill. The last one always does."""
        shared = min(common_prefix(self.tokens, prompt), len(prompt) - 1)
        if not hybrid or shared == len(self.tokens):
            return shared
        return max((position for position in self.checkpoints if position <= shared), default=0)


@dataclass(frozen=True, slots=True)
class CheckpointRules:
    limit: int  # --ctx-checkpoints
    min_step: int  # --checkpoint-min-step

    def after_prefill(self, checkpoints: tuple[int, ...], task: Task, resume: int) -> tuple[int, ...]:
        """Return a slot's checkpoints after it has prefilled the task's prompt from `resume` on."""
        if not self.limit:
            return ()
        held = [position for position in checkpoints if position <= resume]
        own: set[int] = set()
        start, length = resume, len(task.tokens)
        while start < length:
            # The batch's end is settled first, so it does not depend on the checkpoint at its start.
            end = self._batch_end(start, task, held)
            near_end = length - end < N_UBATCH
            if start > 0 and (near_end or self._is_due(start, task, held)):
                held = [position for position in self._with_room(held, own) if position != start]
                held.append(start)
                own.add(start)
            start = end
        return tuple(held)

    def _batch_end(self, start: int, task: Task, held: list[int]) -> int:
        length = len(task.tokens)
        stops = [length, *(length - offset for offset in STOPS_BEFORE_END)]
        stops += [position for position in task.user_starts if position > start and self._is_due(position, task, held)]
        return min(stop for stop in stops if stop > start)

    def _is_due(self, position: int, task: Task, held: list[int]) -> bool:
        """Tell whether a user message starts here that is the last, or has no checkpoint close before it."""
        if position not in task.user_starts:
            return False
        return position == task.user_starts[-1] or not held or position - held[-1] > self.min_step

    def _with_room(self, held: list[int], own: set[int]) -> list[int]:
        """Return what stays of the checkpoints when one more is about to be taken.

        The oldest that lie close to their predecessor go, unless this task took them, until the
        new one would leave the list one short of its limit. If it would still overflow, the first go.
        """
        surplus = len(held) + 2 - self.limit
        kept = held[:1]
        for position in held[1:]:
            if surplus > 0 and position not in own and position - kept[-1] <= self.min_step:
                surplus -= 1
            else:
                kept.append(position)
        overflow = max(len(kept) + 1 - self.limit, 0)
        return kept[overflow:]
