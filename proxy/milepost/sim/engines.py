"""The simulated engines in virtual time, which add queues, speeds and slot files to the caches."""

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

# What llama.cpp spends on a request before it queues it; see docs/simulate.md.
PARSE_SECONDS = 0.008
TOKENIZE_RATE = 100_000
QUEUE_FRONT = 16  # waking only the front of a queue keeps an overloaded run linear
HOUR = 3600
ONE_TOKEN = Prompt(b"\xff" * 4, array("I", [1]))


@dataclass(frozen=True, slots=True)
class Machine:
    """The engine, model and hardware of one backend. Speeds are tokens or bytes a second."""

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
    def state_bytes(self) -> int:
        """Return the size of the model's recurrent state, which only a hybrid model has."""
        if self.engine == "hybrid":
            return self.checkpoint_bytes
        return 0


class Prefill(NamedTuple):
    """What an engine reports of one request's prefill."""

    cached: int  # tokens that needed none
    seconds: float
    first_token: float  # the time at which it came


class Engine(ABC):
    """A simulated inference server, with the counters that routers and reports read."""

    def __init__(self, name: str, machine: Machine) -> None:
        self.name = name
        self.machine = machine
        self.processor = Processor()
        self.prefilled = 0  # tokens, in all
        self.in_flight = 0  # requests
        self.queued = 0  # tokens of prefill that wait for a slot
        self.written = Counter[int]()  # bytes, by the hour

    @abstractmethod
    def peek(self, prompt: Prompt) -> int:
        """Return how many of the prompt's tokens are cached, and change nothing."""

    @abstractmethod
    async def serve(self, prompt: Prompt, out: int, slot: int | None = None) -> Prefill:
        """Prefill the prompt and generate `out` tokens, in the named slot if there is one."""

    async def _compute(self, prompt: Prompt, cached: int, out: int) -> Prefill:
        """Spend the time that it takes to prefill what is not cached, and then to decode."""
        uncached = prompt.tokens - cached
        self.prefilled += uncached
        seconds = uncached / self.machine.prefill
        await self.processor.occupy(seconds)
        prefill = Prefill(cached, seconds, first_token=now())
        await self.processor.share(out / self.machine.decode)
        return prefill


class PagedEngine(Engine):
    """A simulated vLLM."""

    def __init__(self, name: str, machine: Machine) -> None:
        super().__init__(name, machine)
        self._pool = BlockPool(machine.cache_ram // machine.token_bytes)
        self._scheduling = asyncio.Lock()
        self._freed = asyncio.Event()
        self._running_tokens = 0

    def peek(self, prompt: Prompt) -> int:
        """Return how many of the prompt's tokens are cached. The last is always prefilled."""
        return min(self._pool.match(block_hashes(prompt)), prompt.tokens - 1)

    async def serve(self, prompt: Prompt, out: int, slot: int | None = None) -> Prefill:
        """Serve a request, in its turn and once its blocks fit beside the running ones.

        As in vLLM, it is looked up in the cache only then.
        """
        hashes = block_hashes(prompt)
        expected_prefill = prompt.tokens - self._pool.match(hashes)
        self.in_flight += 1
        self.queued += expected_prefill
        async with self._scheduling:
            await asyncio.sleep(self.processor.backlog)
            while not self._has_room_for(prompt):
                self._freed.clear()
                await self._freed.wait()
            self.queued -= expected_prefill
            self._running_tokens += prompt.tokens
            cached = min(self._pool.match(hashes), prompt.tokens - 1)
            self._pool.store(hashes, prompt.ends)
            self._pool.evict()

        prefill = await self._compute(prompt, cached, out)

        self._pool.store(hashes, prompt.ends)  # blocks age from their release
        self._pool.evict()
        self._running_tokens -= prompt.tokens
        self._freed.set()
        self.in_flight -= 1
        return prefill

    def _has_room_for(self, prompt: Prompt) -> bool:
        """Tell whether a prompt fits beside the running ones. Alone, any prompt may run."""
        if not self._running_tokens:
            return True
        return self._running_tokens + prompt.tokens <= self._pool.capacity


def user_starts(prompt: Prompt) -> list[int]:
    """Guess where a prompt's user messages start, since traces give no roles.

    One is taken to follow the system prompt, and another to be the last message.
    """
    starts = {prompt.system_end}
    earlier = [position for position in prompt.boundaries if position < prompt.last_message_end]
    if earlier:
        starts.add(earlier[-1])
    starts.discard(0)
    return sorted(starts)


class SlotEngine(Engine):
    """A simulated llama.cpp.

    It is also a `SlotDriver` and a `SlotFolder`, so that the store's real executor can work it.
    """

    def __init__(self, name: str, machine: Machine, folder: dict[str, History]) -> None:
        super().__init__(name, machine)
        self._cache = SlotCache(
            machine.slots,
            hybrid=machine.engine == "hybrid",
            host_tokens=machine.cache_ram / machine.token_bytes,
            state_tokens=machine.state_bytes / machine.token_bytes,
        )
        self._folder = folder  # slot files by name, which the whole fleet shares
        self._queue: deque[asyncio.Event] = deque()

    def peek(self, prompt: Prompt) -> int:
        """Return the most that any slot, or any entry in the prompt cache, could reuse."""
        histories = [slot.history for slot in self._cache.slots] + self._cache.prompt_cache
        return max(self._cache.reusable(history, prompt) for history in histories)

    async def serve(self, prompt: Prompt, out: int, slot: int | None = None) -> Prefill:
        """Parse and tokenise a request, and run it in the named slot or in any."""
        self.in_flight += 1
        await asyncio.sleep(PARSE_SECONDS + prompt.tokens / TOKENIZE_RATE)
        prefill = await self._run(prompt, out, slot)
        self.in_flight -= 1
        return prefill

    async def _run(self, prompt: Prompt, out: int, id_slot: int | None) -> Prefill:
        """Wait for a slot, compute in it, and wake the requests that wait next."""
        await self._wait_for_slot(prompt, id_slot)
        n_output = max(out - 1, 0)  # the last token is sampled, but never fed back
        slot, cached = self._cache.begin(
            prompt, id_slot=id_slot, user_starts=user_starts(prompt), n_output=n_output
        )
        prefill = await self._compute(prompt, cached, out)
        self._cache.end(slot)
        for waiter in islice(self._queue, self.machine.slots + QUEUE_FRONT):
            waiter.set()
        return prefill

    async def _wait_for_slot(self, prompt: Prompt, id_slot: int | None) -> None:
        slot_freed = asyncio.Event()
        self._queue.append(slot_freed)
        while not self._cache.idle_slots(id_slot):
            uncached = prompt.tokens - self.peek(prompt)
            self.queued += uncached
            await slot_freed.wait()
            slot_freed.clear()
            self.queued -= uncached
        self._queue.remove(slot_freed)

    # As a SlotDriver.

    async def can_save(self) -> bool:
        """Return True, since a simulated engine always has a folder."""
        return True

    async def instance(self) -> str:
        """Return no name for the process, which never restarts."""
        return ""

    async def adapters(self) -> tuple[float, ...]:
        """Return no scales, since LoRA adapters are not simulated."""
        return ()

    async def inspect(self) -> Sequence[int | None]:
        """Return each slot's length, or None for a busy one."""
        return [None if slot.busy else slot.history.length for slot in self._cache.slots]

    async def busy_slots(self) -> Sequence[int]:
        """Return the slots that are running a request."""
        return [slot.id for slot in self._cache.slots if slot.busy]

    async def scrub(self, slot: int) -> None:
        """Run a task of one token in a slot."""
        await self._run(ONE_TOKEN, 0, slot)

    async def erase(self, slot: int) -> None:
        """Empty a slot."""
        self._cache.slots[slot].history = History()

    async def save(self, slot: int, name: str) -> Transfer:
        """Copy a slot to the named file."""
        self._folder[name] = self._cache.slots[slot].history
        self._count_written(self._size(name))
        return await self._transfer(name)

    async def restore(self, slot: int, name: str) -> Transfer:
        """Copy the named file to a slot."""
        self._cache.slots[slot].history = self._folder[name]
        return await self._transfer(name)

    # As a SlotFolder.

    async def size(self, name: str) -> int | None:
        """Return a file's size in bytes, or None if there is no such file."""
        if name not in self._folder:
            return None
        return self._size(name)

    async def hash(self, name: str, instance: str) -> str:
        """Return no hash, since simulated files are never damaged."""
        return ""

    async def make_private(self, name: str, like: str) -> None:
        """Do nothing, since simulated files have no permissions."""

    async def unlink(self, name: str) -> None:
        """Delete a file, if it exists."""
        self._folder.pop(name, None)

    async def thin(self, name: str, keep: Keep) -> Thinned | None:
        """Drop checkpoints from a file. Only those that move to fill a gap are written again."""
        before = self._folder[name].checkpoints
        after = tuple(sorted(keep(before)))
        self._folder[name] = replace(self._folder[name], checkpoints=after)
        n_moved = sum(old != new for old, new in zip(before, after, strict=False))
        written = self.machine.state_bytes * n_moved
        self._count_written(written)
        seconds = written / self.machine.disk
        thinned = Thinned(before, after, size=self._size(name), written=written, seconds=seconds)
        await asyncio.sleep(seconds)
        return thinned

    def _size(self, name: str) -> int:
        return int(self._folder[name].size(self.machine.token_bytes, self.machine.state_bytes))

    def _count_written(self, n_bytes: int) -> None:
        self.written[int(now() // HOUR)] += n_bytes

    async def _transfer(self, name: str) -> Transfer:
        """Hold the processor for as long as the disk takes to write or read a file."""
        size = self._size(name)
        transfer = Transfer(self._folder[name].length, size, size / self.machine.disk)
        await self.processor.occupy(transfer.seconds)
        return transfer
