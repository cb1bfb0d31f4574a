"""Measure, from what the engine's slots really did, how long an ask waited although the engine could have taken it."""

from collections.abc import Mapping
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
    """One arm's tasks, each traced to the ask that it served. `sizes` has the tokens of each ask's prompt."""

    def __init__(self, setup: Setup, record: Record, sizes: Mapping[int, int]) -> None:
        self._setup = setup
        self._record = record
        self._sizes = sizes
        self._asks_by_task = _trace_tasks(record)
        tasks = record.activity.tasks
        self._for_clients = [task for task in tasks if task in self._asks_by_task or task.prompt_tokens is None]
        self._prefills = [batch for batch in record.activity.batches if batch.seconds >= MIN_PREFILL_SECONDS]

    def tasks_of(self, ask: int) -> list[Task]:
        return [task for task, number in self._asks_by_task.items() if number == ask]

    def wait(self, ask: Ask) -> Wait:
        """Return an ask's wait, less the time for which the machine left Milepost without a core."""
        excused = [*(task.span for task in self.tasks_of(ask.number)), *self._record.outages]
        idle = with_room = 0.0
        for attempt in self._record.attempts_at(ask.number):
            moments = [moment for moment in _moments(attempt) if not any(span.holds(moment) for span in excused)]
            idle += STEP_SECONDS * sum(self._is_idle(moment) for moment in moments) - attempt.starved
            with_room += (
                STEP_SECONDS * sum(self._has_room(moment, ask, attempt) for moment in moments) - attempt.starved
            )
        return Wait(idle, with_room)

    def _is_idle(self, moment: float) -> bool:
        return not any(task.span.holds(moment) for task in self._record.activity.tasks)

    def _has_room(self, moment: float, ask: Ask, attempt: Attempt) -> bool:
        running = [task for task in self._for_clients if task.span.holds(moment)]
        if not running:
            return True
        if len(running) + ask.choices > self._setup.slots:
            return False
        if any(prefill.holds(moment) for prefill in self._prefills):
            return False
        if not self._setup.shares_pool:
            return True
        taken = max(sum(task.tokens for task in running), self._promised(moment, attempt, running))
        needed = self._sizes[ask.number] + ask.choices * ask.reply_tokens
        return taken + needed <= MAX_POOL_SHARE * self._setup.pool

    def _promised(self, moment: float, attempt: Attempt, running: list[Task]) -> int:
        """Return the room in a shared pool that is due to an earlier request, which would overflow it now.

        Sent directly, that one would be in the pool already. Others may pass it only if it will still fit beside them.
        """
        taken = sum(task.tokens for task in running)
        running_asks = {self._asks_by_task.get(task) for task in running}
        promised = 0
        for other in self._record.attempts:
            size = self._sizes.get(other.ask, 0)
            is_earlier = other.span.began < attempt.span.began and other.span.holds(moment)
            lacks_room = size < self._setup.pool and taken + size > MAX_POOL_SHARE * self._setup.pool
            if is_earlier and lacks_room and other.ask not in running_asks:
                passed = sum(task.tokens for task in running if task.span.began > other.span.began)
                promised = max(promised, size + passed)
        return promised


def prompt_sizes(*records: Record) -> dict[int, int]:
    """Return the tokens of each ask whose prompt reached an engine in any of these arms."""
    sizes = {}
    for record in records:
        for prompt in record.prompts:
            if (number := marked_ask(prompt.text)) is not None:
                sizes[number] = prompt.tokens
    return sizes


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


def _moments(attempt: Attempt) -> list[float]:
    return [attempt.span.began + step * STEP_SECONDS for step in range(int(attempt.span.seconds / STEP_SECONDS))]
