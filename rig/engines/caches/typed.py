"""mlx-lm's prompt cache: one queue for each type of entry."""

from milepost.sim.model import Tokens
from rig.engines.caches.base import Cache, Start, Task
from rig.engines.tokens import common_prefix, starts_with


class TypedCache(Cache):
    holds_last_token = True

    def __init__(self, size: int = 10, *, trimmable: bool = True) -> None:
        self._size, self._trimmable = size, trimmable
        self.queues: dict[str, list[Tokens]] = {"assistant": [], "user": [], "system": []}

    def begin(self, task: Task) -> Start:
        prompt, cached = task.tokens, 0
        for entry in (entry for queue in self.queues.values() for entry in queue):
            shared = common_prefix(entry, prompt[:-1])
            if self._trimmable or shared == len(entry):
                cached = max(cached, shared)
        turns = task.turn_starts()
        if task.user_last and len(turns) > 2 and turns[1] > cached:
            self._insert("system", prompt[: turns[1]])
        if len(prompt) - 1 > cached:
            self._insert("user" if task.user_last else "assistant", prompt[:-1])
        return Start(cached)

    def end(self, task: Task, start: Start, output: Tokens) -> None:
        self._insert("assistant", task.tokens + output)

    def wipe(self) -> None:
        for queue in self.queues.values():
            queue.clear()

    def _insert(self, kind: str, tokens: Tokens) -> None:
        for queue in self.queues.values():
            queue[:] = [old for old in queue if old != tokens and not (self._trimmable and starts_with(tokens, old))]
        self.queues[kind].append(tokens)
        assistant, user, system = self.queues.values()
        if len(assistant) + len(user) + len(system) > self._size:
            if assistant and len(assistant) >= len(user):
                del assistant[0]
            elif user and len(user) >= len(system):
                del user[0]
            else:
                del system[0]
