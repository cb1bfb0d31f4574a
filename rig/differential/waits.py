"""Measure, from what the engine's slots really did, how long an ask waited although the engine could have taken it."""

from collections.abc import Iterator
from dataclasses import dataclass

from rig.differential.day import Ask, Setup, marked_ask
from rig.differential.record import Attempt, Record, Task

STEP_SECONDS = 0.05  # between the moments that are looked at
MIN_PREFILL_SECONDS = 0.2  # a longer batch is a prefill, and whatever arrives during one waits for its end
MAX_POOL_SHARE = 0.9  # a request that would fill a shared pool further is not said to fit
CLOCK_ERROR_SECONDS = 0.1  # between the engine's log and the names of its prompts' files


@dataclass(frozen=True, slots=True)
class Wait:
    """The seconds, over all its attempts, for which an ask was neither in a slot nor kept out of one by the engine."""

    idle: float  # no slot was at work
    with_room: float  # a slot was free and the ask fitted; Milepost's own prompts, such as probes, are no excuse


class Timeline:
    """One arm's tasks, each traced to the ask that it served."""

    def __init__(self, setup: Setup, record: Record) -> None:
        self._setup = setup
        self._record = record
        self._asks_by_task = _trace_tasks(record)
        tasks = record.activity.tasks
        self._for_clients = [task for task in tasks if task in self._asks_by_task or task.prompt_tokens is None]
        self._prefills = [batch for batch in record.activity.batches if batch.seconds >= MIN_PREFILL_SECONDS]

    def tasks_of(self, ask: int) -> list[Task]:
        return [task for task, number in self._asks_by_task.items() if number == ask]

    def wait(self, ask: Ask, prompt_tokens: int) -> Wait:
        """Return an ask's wait, less the time for which the machine left Milepost without a core."""
        excused = [*(task.span for task in self.tasks_of(ask.number)), *self._record.outages]
        attempts = self._record.attempts_at(ask.number)
        moments = [moment for moment in _moments(attempts) if not any(span.holds(moment) for span in excused)]
        idle = sum(self._is_idle(moment) for moment in moments)
        with_room = sum(self._has_room(moment, ask, prompt_tokens) for moment in moments)
        starved = sum(attempt.starved for attempt in attempts)
        return Wait(idle * STEP_SECONDS - starved, with_room * STEP_SECONDS - starved)

    def _is_idle(self, moment: float) -> bool:
        return not any(task.span.holds(moment) for task in self._record.activity.tasks)

    def _has_room(self, moment: float, ask: Ask, prompt_tokens: int) -> bool:
        running = [task for task in self._for_clients if task.span.holds(moment)]
        if not running:
            return True
        if len(running) + ask.choices > self._setup.slots:
            return False
        if any(prefill.holds(moment) for prefill in self._prefills):
            return False
        if self._setup.parallel:
            return True
        taken = sum(max(task.prompt_tokens or 0, task.final_tokens) for task in running)
        return taken + prompt_tokens + ask.choices * ask.reply_tokens <= MAX_POOL_SHARE * self._setup.pool


def _trace_tasks(record: Record) -> dict[Task, int]:
    """Pair each task with the latest unclaimed prompt of its length that had arrived. Unmarked ones are Milepost's."""
    unclaimed = sorted(record.prompts, key=lambda prompt: prompt.arrived, reverse=True)
    asks_by_task = {}
    for task in record.activity.tasks:
        for prompt in unclaimed:
            had_arrived = prompt.arrived <= task.span.began + CLOCK_ERROR_SECONDS
            if had_arrived and prompt.tokens == task.prompt_tokens:
                unclaimed.remove(prompt)
                if (number := marked_ask(prompt.text)) is not None:
                    asks_by_task[task] = number
                break
    return asks_by_task


def _moments(attempts: list[Attempt]) -> Iterator[float]:
    for attempt in attempts:
        for step in range(int(attempt.span.seconds / STEP_SECONDS)):
            yield attempt.span.began + step * STEP_SECONDS
