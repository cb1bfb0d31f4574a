"""This module is the virtual-time face of the simulated caches: it adds queues, speeds and slot files."""

import asyncio
from abc import ABC, abstractmethod
from array import array
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal, NamedTuple

from milepost.core.plan import Thinned, Transfer
from milepost.core.prompt import Prompt
from milepost.core.protocols import Keep
from milepost.sim.block_pool import BlockPool, block_hashes
from milepost.sim.clock import Processor, now
from milepost.sim.slot_cache import History, SlotCache

PARSE_SECONDS, TOKENIZE_RATE = 0.008, 100_000  # llama.cpp's, before a request is queued; see docs/simulate.md
QUEUE_FRONT = 16  # waking only the front of a queue keeps an overloaded run linear
ONE_TOKEN = Prompt(b"\xff" * 4, array("I", [1]))


@dataclass(frozen=True, slots=True)
class Machine:
    """A machine describes one backend. Speeds are tokens or bytes a second."""

    engine: Literal["hybrid", "attention", "paged"] = "hybrid"
    slots: int = 2
    context: int = 262_144
    prefill: float = 4000
    decode: float = 60
    token_bytes: int = 20_000
    checkpoint_bytes: int = 50_000_000  # of a hybrid model's recurrent state
    cache_ram: int = 8 * 1024**3  # llama.cpp's prompt cache, or a paged engine's whole cache
    disk: int = 3 * 1000**3


class Read(NamedTuple):
    """This is what an engine reports of one request's prefill."""

    cached: int
    seconds: float
    first_token: float  # the time at which it came


class Engine(ABC):
    def __init__(self, name: str, machine: Machine) -> None:
        self.name, self.machine = name, machine
        self.processor = Processor()
        self.prefilled = self.in_flight = 0
        self.queued = 0  # tokens of prefill that wait for a slot
        self.written = Counter[int]()  # bytes, by the hour

    @abstractmethod
    def peek(self, prompt: Prompt) -> int:
        """Return how many of the prompt's tokens are cached, and change nothing."""

    @abstractmethod
    async def serve(self, prompt: Prompt, out: int, slot: int | None = None) -> Read:
        """Prefill the prompt and generate `out` tokens, in the named slot if there is one."""

    async def _compute(self, prompt: Prompt, cached: int, out: int) -> Read:
        self.prefilled += prompt.tokens - cached
        seconds = (prompt.tokens - cached) / self.machine.prefill
        await self.processor.occupy(seconds)
        read = Read(cached, seconds, first_token=now())
        await self.processor.share(out / self.machine.decode)
        return read


class PagedEngine(Engine):
    """As in vLLM, a request waits in turn until its blocks fit beside the running ones, and only then is looked up."""

    def __init__(self, name: str, machine: Machine) -> None:
        super().__init__(name, machine)
        self._pool = BlockPool(machine.cache_ram // machine.token_bytes)
        self._scheduling = asyncio.Lock()
        self._freed = asyncio.Event()
        self._running_tokens = 0

    def peek(self, prompt: Prompt) -> int:
        return min(self._pool.match(block_hashes(prompt)), prompt.tokens - 1)

    async def serve(self, prompt: Prompt, out: int, slot: int | None = None) -> Read:
        hashes = block_hashes(prompt)
        expected = prompt.tokens - self._pool.match(hashes)
        self.in_flight += 1
        self.queued += expected
        async with self._scheduling:
            await asyncio.sleep(self.processor.backlog)
            while self._running_tokens and self._running_tokens + prompt.tokens > self._pool.capacity:
                self._freed.clear()
                await self._freed.wait()
            self.queued -= expected
            self._running_tokens += prompt.tokens
            cached = min(self._pool.match(hashes), prompt.tokens - 1)
            self._pool.store(hashes, prompt.ends)
            self._pool.evict()
        read = await self._compute(prompt, cached, out)
        self._pool.store(hashes, prompt.ends)  # blocks age from their release
        self._pool.evict()
        self._running_tokens -= prompt.tokens
        self._freed.set()
        self.in_flight -= 1
        return read


def user_starts(prompt: Prompt) -> list[int]:
    """Guess where user messages start, since traces give no roles: after the system prompt, and at the last message."""
    last = [position for position in prompt.boundaries if position < prompt.last_message_end][-1:]
    return sorted({prompt.system_end, *last} - {0})


class SlotEngine(Engine):
    """This is llama.cpp. It is also a `SlotDriver` and a `SlotFolder`, so the store's real executor can work it."""

    def __init__(self, name: str, machine: Machine, folder: dict[str, History]) -> None:
        super().__init__(name, machine)
        hybrid = machine.engine == "hybrid"
        self._state_bytes = machine.checkpoint_bytes if hybrid else 0
        self._cache = SlotCache(
            machine.slots,
            hybrid=hybrid,
            host_tokens=machine.cache_ram / machine.token_bytes,
            state_tokens=self._state_bytes / machine.token_bytes,
        )
        self._folder = folder  # which the whole fleet shares
        self._queue: deque[asyncio.Event] = deque()

    def peek(self, prompt: Prompt) -> int:
        histories = [slot.history for slot in self._cache.slots] + self._cache.prompt_cache
        return max(self._cache.reusable(history, prompt) for history in histories)

    async def serve(self, prompt: Prompt, out: int, slot: int | None = None) -> Read:
        self.in_flight += 1
        await asyncio.sleep(PARSE_SECONDS + prompt.tokens / TOKENIZE_RATE)
        read = await self._run(prompt, out, slot)
        self.in_flight -= 1
        return read

    async def _run(self, prompt: Prompt, out: int, id_slot: int | None) -> Read:
        self._queue.append(slot_freed := asyncio.Event())
        while not self._cache.idle_slots(id_slot):
            uncached = prompt.tokens - self.peek(prompt)
            self.queued += uncached
            await slot_freed.wait()
            slot_freed.clear()
            self.queued -= uncached
        self._queue.remove(slot_freed)
        n_output = max(out - 1, 0)  # the last token is sampled, but never fed back
        slot, cached = self._cache.begin(prompt, id_slot=id_slot, user_starts=user_starts(prompt), n_output=n_output)
        read = await self._compute(prompt, cached, out)
        self._cache.end(slot)
        for waiter in islice(self._queue, self.machine.slots + QUEUE_FRONT):
            waiter.set()
        return read

    async def can_save(self) -> bool:
        return True

    async def instance(self) -> str:
        return ""

    async def adapters(self) -> tuple[float, ...]:
        return ()

    async def inspect(self) -> Sequence[int | None]:
        return [None if slot.busy else slot.history.length for slot in self._cache.slots]

    async def busy_slots(self) -> Sequence[int]:
        return [slot.id for slot in self._cache.slots if slot.busy]

    async def scrub(self, slot: int) -> None:
        await self._run(ONE_TOKEN, 0, slot)

    async def erase(self, slot: int) -> None:
        self._cache.slots[slot].history = History()

    async def save(self, slot: int, name: str) -> Transfer:
        self._folder[name] = self._cache.slots[slot].history
        self.written[int(now() // 3600)] += self._size(name)
        return await self._transfer(name)

    async def restore(self, slot: int, name: str) -> Transfer:
        self._cache.slots[slot].history = self._folder[name]
        return await self._transfer(name)

    async def size(self, name: str) -> int | None:
        return self._size(name) if name in self._folder else None

    async def hash(self, name: str, instance: str) -> str:
        return ""

    async def make_private(self, name: str, like: str) -> None:
        """Do nothing, since simulated files have no permissions."""

    async def unlink(self, name: str) -> None:
        self._folder.pop(name, None)

    async def thin(self, name: str, keep: Keep) -> Thinned | None:
        before = self._folder[name].checkpoints
        after = tuple(sorted(keep(before)))
        self._folder[name] = replace(self._folder[name], checkpoints=after)
        moved = self._state_bytes * sum(old != new for old, new in zip(before, after, strict=False))
        self.written[int(now() // 3600)] += moved
        thinned = Thinned(before, after, size=self._size(name), written=moved, seconds=moved / self.machine.disk)
        await asyncio.sleep(thinned.seconds)
        return thinned

    def _size(self, name: str) -> int:
        return int(self._folder[name].size(self.machine.token_bytes, self._state_bytes))

    async def _transfer(self, name: str) -> Transfer:
        transfer = Transfer(self._folder[name].length, self._size(name), self._size(name) / self.machine.disk)
        await self.processor.occupy(transfer.seconds)
        return transfer
