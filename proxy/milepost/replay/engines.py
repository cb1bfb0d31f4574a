"""Engines that work on blocks instead of text. They share no rule with the mirrors that have to predict them."""

from collections import Counter, OrderedDict
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, NamedTuple

from milepost.core.prompt import Prompt
from milepost.replay.timing import Processor, now


@dataclass(frozen=True, slots=True)
class Machine:
    """One backend. Speeds are tokens or bytes a second."""

    engine: Literal["hybrid", "attention", "paged"] = "hybrid"
    slots: int = 2
    context: int = 262_144
    prefill: float = 4000
    decode: float = 60
    token_bytes: int = 20_000
    checkpoint_bytes: int = 50_000_000  # of a hybrid model's recurrent state
    cache_ram: int = 8 * 1024**3  # llama.cpp's prompt cache, or a paged engine's whole cache
    disk: int = 3 * 1000**3

    @property
    def cache_tokens(self) -> int:
        return self.cache_ram // self.token_bytes


class Read(NamedTuple):
    cached: int
    seconds: float
    slot: int | None = None
    first_token: float = 0.0  # when


class Engine:
    def __init__(self, name: str, machine: Machine) -> None:
        self.name, self.machine = name, machine
        self.processor = Processor()
        self.tokens_read = self.in_flight = 0
        self.written = Counter[int]()  # bytes, by the hour
        self.queued = 0  # tokens that wait for a slot

    def peek(self, prompt: Prompt) -> int:
        raise NotImplementedError

    async def serve(self, prompt: Prompt, out: int, slot: int | None = None) -> Read:
        raise NotImplementedError

    async def _compute(self, tokens: int, cached: int, slot: int | None) -> Read:
        self.tokens_read += tokens - cached
        seconds = (tokens - cached) / self.machine.prefill
        await self.processor.occupy(seconds)
        return Read(cached, seconds, slot, now())


class PagedEngine(Engine):
    def __init__(self, name: str, machine: Machine) -> None:
        super().__init__(name, machine)
        self._blocks: OrderedDict[int, int] = OrderedDict()  # their lengths, least recently used first
        self._tokens = 0

    def peek(self, prompt: Prompt) -> int:
        held = 0
        for name, end in zip(block_names(prompt), prompt.ends, strict=True):
            if name not in self._blocks:
                break
            held = end
        return min(held, prompt.tokens - 1)

    async def serve(self, prompt: Prompt, out: int, slot: int | None = None) -> Read:
        self.in_flight += 1
        cached = self.peek(prompt)
        lengths = (end - start for start, end in zip([0, *prompt.ends], prompt.ends, strict=False))
        for name, length in reversed([*zip(block_names(prompt), lengths, strict=True)]):  # a tail leaves first
            self._tokens += length - self._blocks.pop(name, 0)
            self._blocks[name] = length
        while self._tokens > self.machine.cache_tokens:
            self._tokens -= self._blocks.popitem(last=False)[1]
        read = await self._compute(prompt.tokens, cached, None)
        await self.processor.share(out / self.machine.decode)
        self.in_flight -= 1
        return read


def block_names(prompt: Prompt) -> list[int]:
    """Each stands for its block and all before it."""
    return list(accumulate(memoryview(prompt.keys).cast("I"), lambda before, key: hash((before, key))))
