"""This module simulates a paged KV cache, as in vLLM and SGLang: blocks that all conversations share."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import accumulate, takewhile

from milepost.core.prompt import Prompt


def block_hashes(prompt: Prompt) -> list[int]:
    """Return a hash for each block, which stands for it and for all before it."""
    return list(accumulate(memoryview(prompt.keys).cast("I"), lambda parent, key: hash((parent, key))))


class BlockPool:
    def __init__(self, capacity: float) -> None:
        self.capacity = capacity  # in tokens
        self.n_tokens = 0
        self.blocks: OrderedDict[int, int] = OrderedDict()  # lengths by hash, least recently used first

    def match(self, hashes: Iterable[int]) -> int:
        """Return how many tokens are cached, up to the first block that is not."""
        return sum(map(self.blocks.__getitem__, takewhile(self.blocks.__contains__, hashes)))

    def store(self, hashes: Sequence[int], ends: Sequence[int]) -> None:
        """Make these blocks the newest, tail first, so that a shared prefix outlasts what follows it."""
        for block, start, end in reversed(list(zip(hashes, [0, *ends], ends, strict=False))):
            self.n_tokens += end - start - self.blocks.pop(block, 0)
            self.blocks[block] = end - start

    def evict(self) -> list[int]:
        """Drop the least recently used blocks until the rest fit, and return their hashes."""
        evicted = []
        while self.n_tokens > self.capacity:
            block, length = self.blocks.popitem(last=False)
            self.n_tokens -= length
            evicted.append(block)
        return evicted
