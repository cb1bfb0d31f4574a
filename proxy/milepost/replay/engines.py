"""Engines that work on blocks instead of text. They share no rule with the mirrors that have to predict them."""

import asyncio
from collections import Counter, OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, NamedTuple

from milepost.cache.prompt import Prompt
from milepost.replay.timing import Processor, now

# llama.cpp's own numbers
CHECKPOINTS, EVERY, LAST_BATCHES, SPACING = 32, 8192, (516, 4), 64
SIMILAR, KEPT, WORTH_LOADING = 0.1, 0.5, 0.25
PARSE_SECONDS, TOKENISE_RATE = 0.008, 100_000  # before a request joins its queue; measured as docs/simulate.md says


@dataclass(frozen=True, slots=True)
class Machine:
    """One backend. Speeds are tokens or bytes a second."""

    engine: Literal["hybrid", "attention", "paged"] = "hybrid"
    slots: int = 2
    context: int = 262_144
    prefill: float = 4000
    decode: float = 60
    token_bytes: int = 20_000
    cache_ram: int = 8 * 1024**3  # llama.cpp's host cache, or a paged engine's whole cache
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


@dataclass(frozen=True, slots=True, eq=False)
class History:
    prompt: Prompt | None = None
    reply: int = 0
    checkpoints: tuple[int, ...] = ()

    @property
    def length(self) -> int:
        return self.prompt.tokens + self.reply if self.prompt else 0

    def shared(self, prompt: Prompt) -> int:
        return self.prompt.common(prompt) if self.prompt else 0


class SlotEngine(Engine):
    """llama.cpp with a fixed number of slots, a host cache, and a folder of saved slots that all engines share."""

    def __init__(self, name: str, machine: Machine, folder: dict[str, History]) -> None:
        super().__init__(name, machine)
        self._folder = folder
        self._slots = [History()] * machine.slots
        self._idle = list(range(machine.slots))[::-1]  # longest idle first
        self._parked: list[History] = []
        self._waiting: list[asyncio.Future[None]] = []

    def peek(self, prompt: Prompt) -> int:
        return max(self._resume(held, prompt) for held in (*self._slots, *self._parked))

    async def serve(self, prompt: Prompt, out: int, slot: int | None = None) -> Read:
        self.in_flight += 1
        await asyncio.sleep(PARSE_SECONDS + prompt.tokens / TOKENISE_RATE)
        read = await self.read(prompt, out, slot)
        self.in_flight -= 1
        return read

    async def read(self, prompt: Prompt, out: int, slot: int | None) -> Read:
        """A prompt that is already tokens."""
        while not (self._idle if slot is None else slot in self._idle):
            self.queued += prompt.tokens - (expected := self.peek(prompt))
            self._waiting.append(turn := asyncio.get_running_loop().create_future())
            await turn
            self.queued -= prompt.tokens - expected
        slot = self._choose(prompt) if slot is None else slot
        self._idle.remove(slot)
        held = self._slots[slot]
        cached = self._resume(held, prompt)
        self._slots[slot] = History(prompt, max(out - 1, 0), _checkpoints(held, cached, prompt.tokens))
        read = await self._compute(prompt.tokens, cached, slot)
        await self.processor.share(out / self.machine.decode)
        self._idle.append(slot)
        while self._waiting:
            with suppress(asyncio.InvalidStateError):
                self._waiting.pop(0).set_result(None)
        return read

    def scrub(self, slot: int) -> None:
        self._slots[slot] = History()

    async def save(self, slot: int, name: str) -> tuple[int, float]:
        """The tokens, and the seconds that the caller waited."""
        held, started = self._slots[slot], now()
        self._folder[name] = History(held.prompt, held.reply)
        self.written[int(started // 3600)] += held.length * self.machine.token_bytes
        await self.processor.occupy(self._disk_seconds(held))
        return held.length, now() - started

    async def restore(self, slot: int, name: str) -> float:
        held = self._slots[slot] = self._folder[name]
        await self.processor.occupy(seconds := self._disk_seconds(held))
        return seconds

    def _disk_seconds(self, held: History) -> float:
        return held.length * self.machine.token_bytes / self.machine.disk

    def _resume(self, held: History, prompt: Prompt) -> int:
        shared = min(held.shared(prompt), prompt.tokens - 1)
        if self.machine.engine == "attention" or shared == held.length:
            return shared
        return max((position for position in held.checkpoints if position <= shared), default=0)

    def _choose(self, prompt: Prompt) -> int:
        slot = max(sorted(self._idle), key=lambda each: self._slots[each].shared(prompt))
        held = self._slots[slot]
        if held.shared(prompt) <= SIMILAR * prompt.tokens:
            slot = self._idle[0]
        elif held.shared(prompt) >= KEPT * held.length:
            return slot
        if self.machine.cache_ram:
            self._swap(slot, prompt)
        return slot

    def _swap(self, slot: int, prompt: Prompt) -> None:
        best = held = self._slots[slot]
        if held.prompt and not any(other.shared(held.prompt) >= held.prompt.tokens for other in self._parked):
            self._parked = [other for other in self._parked if other.shared(held.prompt) < other.length - other.reply]
            self._parked.append(held)
        most, share = held.shared(prompt), held.shared(prompt) / held.length if held.length else -1.0
        for other in self._parked:
            shared = other.shared(prompt)
            if shared > most and shared / other.length > share and shared >= WORTH_LOADING * other.length:
                best, most, share = other, shared, shared / other.length
        if best is not held:
            self._parked.remove(best)
            self._slots[slot] = best
        while len(self._parked) > 1 and sum(other.length for other in self._parked) > self.machine.cache_tokens:
            del self._parked[0]


def _checkpoints(held: History, start: int, end: int) -> tuple[int, ...]:
    kept = [position for position in held.checkpoints if position <= start]
    near_the_end = [max(end - back, start) for back in LAST_BATCHES]
    for position in (*range(max((kept or [0])[-1] + EVERY, start), near_the_end[0], EVERY), *near_the_end):
        if position >= SPACING and (not kept or position > kept[-1] + SPACING):
            kept.append(position)
    return tuple(kept[-CHECKPOINTS:])
