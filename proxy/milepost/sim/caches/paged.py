"""Fixed blocks that all conversations share, as vLLM keeps them."""

from collections import OrderedDict

from milepost.sim.caches.base import Cache, Start, Task
from milepost.sim.tokens import Tokens


class PagedCache(Cache):
    def __init__(self, capacity: int = 1_000_000, *, block_size: int = 16) -> None:
        """`capacity` is in tokens."""
        self._block_size, self._most_blocks = block_size, capacity // block_size
        self._blocks: OrderedDict[int, None] = OrderedDict()  # next to leave first

    def begin(self, task: Task) -> Start:
        keys = self._keys(task.tokens[:-1])
        held = next((index for index, key in enumerate(keys) if key not in self._blocks), len(keys))
        self._keep(keys)
        return Start(held * self._block_size)

    def end(self, task: Task, start: Start, output: Tokens) -> None:
        self._keep(self._keys(task.tokens + output))

    def wipe(self) -> None:
        self._blocks.clear()

    def _keys(self, tokens: Tokens) -> list[int]:
        key, size = 0, self._block_size
        return [key := hash((key, tokens[end - size : end])) for end in range(size, len(tokens) + 1, size)]

    def _keep(self, keys: list[int]) -> None:
        # Tail first, so that a shared prefix outlasts what follows it.
        for key in reversed(keys):
            self._blocks[key] = None
            self._blocks.move_to_end(key)
        while len(self._blocks) > self._most_blocks:
            self._blocks.popitem(last=False)
