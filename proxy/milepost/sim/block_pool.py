"""A simulated paged KV cache, as in vLLM and SGLang: blocks that all conversations share."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import accumulate, takewhile

from milepost.core.prompt import Prompt


def block_hashes(prompt: Prompt) -> list[int]:
    """Return a hash for each block, which stands for it and for all before it."""
    keys = memoryview(prompt.keys).cast("I")
    return list(accumulate(keys, lambda parent, key: hash((parent, key))))


class BlockPool:
    """The cached blocks of one engine, of which the least recently used are evicted."""

    def __init__(self, capacity: float) -> None:
        self.capacity = capacity  # in tokens
        self.n_tokens = 0
        # Each block's length by its hash, the least recently used first.
        self.blocks: OrderedDict[int, int] = OrderedDict()

    def match(self, hashes: Iterable[int]) -> int:
        """Return how many tokens are cached, up to the first block that is not."""
        cached = takewhile(self.blocks.__contains__, hashes)
        return sum(map(self.blocks.__getitem__, cached))

    def store(self, hashes: Sequence[int], ends: Sequence[int]) -> None:
        """Make these blocks the newest, tail first, so that a shared prefix outlasts the rest."""
        starts = [0, *ends]
        for block, start, end in reversed(list(zip(hashes, starts, ends, strict=False))):
            length = end - start
            old_length = self.blocks.pop(block, 0)
            self.n_tokens += length - old_length
            self.blocks[block] = length

    def evict(self) -> list[int]:
        """Drop the least recently used blocks until the rest fit, and return their hashes."""
        evicted = []
        while self.n_tokens > self.capacity:
            block, length = self.blocks.popitem(last=False)
            self.n_tokens -= length
            evicted.append(block)
        return evicted
