"""llama.cpp in virtual time, with its slot files. It shares no rule with the mirror that has to predict it."""

import asyncio
from array import array
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from milepost.core.drivers import Keep, Thinned, Transfer
from milepost.core.prompt import Prompt
from milepost.replay.engines import Engine, Machine, Read
from milepost.replay.timing import now

# llama.cpp's own numbers
CHECKPOINTS, MIN_STEP, LAST_BATCHES = 32, 8192, (516, 4)
SIMILAR, KEPT, WORTH_LOADING = 0.1, 0.5, 0.25
PARSE_SECONDS, TOKENISE_RATE = 0.008, 100_000  # before a request joins its queue; measured as docs/simulate.md says
ONE_TOKEN = Prompt(b"\xff" * 4, array("I", [1]))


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

    def contains(self, other: "History") -> bool:
        """Replies never come back, so only one without a reply can lie within another."""
        return other is self or (other.prompt is not None and self.shared(other.prompt) >= other.length)

    def size(self, machine: Machine) -> int:
        states = 1 + len(self.checkpoints) if machine.engine == "hybrid" and self.prompt else 0
        return self.length * machine.token_bytes + states * machine.checkpoint_bytes


def user_starts(prompt: Prompt) -> list[int]:
    """Guess where user messages start, since traces give no roles: after the system prompt, and at the last message."""
    last = [position for position in prompt.boundaries if position < prompt.last_message_end][-1:]
    return sorted({prompt.system_end, *last} - {0})


class SlotEngine(Engine):
    """A server with a fixed number of slots, a prompt cache, and a folder that all servers share.

    It is also the `SlotDriver` and the `SlotFolder` that the store's executor works.
    """

    def __init__(self, name: str, machine: Machine, folder: dict[str, History]) -> None:
        super().__init__(name, machine)
        self._folder = folder
        self._slots = [History()] * machine.slots
        self._idle = list(range(machine.slots))  # longest idle first
        self._cached: list[History] = []  # oldest first
        self._waiting: list[asyncio.Future[None]] = []

    def peek(self, prompt: Prompt) -> int:
        return max(self._resume(held, prompt) for held in (*self._slots, *self._cached))

    async def serve(self, prompt: Prompt, out: int, slot: int | None = None) -> Read:
        self.in_flight += 1
        await asyncio.sleep(PARSE_SECONDS + prompt.tokens / TOKENISE_RATE)
        read = await self._run(prompt, out, slot)
        self.in_flight -= 1
        return read

    async def instance(self) -> str:
        return ""

    async def adapters(self) -> tuple[float, ...]:
        return ()

    async def inspect(self) -> Sequence[int | None]:
        return [held.length if index in self._idle else None for index, held in enumerate(self._slots)]

    async def scrub(self, slot: int, adapters: object = None) -> None:
        await self._run(ONE_TOKEN, 0, slot)

    async def erase(self, slot: int) -> None:
        self._slots[slot] = History()

    async def save(self, slot: int, name: str) -> Transfer:
        held = self._folder[name] = self._slots[slot]
        self.written[int(now() // 3600)] += held.size(self.machine)
        return await self._transfer(held)

    async def restore(self, slot: int, name: str) -> Transfer:
        held = self._slots[slot] = self._folder[name]
        return await self._transfer(held)

    async def size(self, name: str) -> int | None:
        return self._folder[name].size(self.machine) if name in self._folder else None

    async def hash(self, name: str, instance: str) -> str:
        return ""

    async def make_private(self, name: str, like: str) -> None:
        pass

    async def unlink(self, name: str) -> None:
        self._folder.pop(name, None)

    async def thin(self, name: str, keep: Keep) -> Thinned | None:
        before = self._folder[name].checkpoints
        after = tuple(sorted(keep(before)))
        thinned = self._folder[name] = replace(self._folder[name], checkpoints=after)
        moved = self.machine.checkpoint_bytes * sum(old != new for old, new in zip(before, after, strict=False))
        self.written[int(now() // 3600)] += moved
        await asyncio.sleep(seconds := moved / self.machine.disk)
        return Thinned(before, after, thinned.size(self.machine), moved, seconds)

    async def _transfer(self, held: History) -> Transfer:
        size = held.size(self.machine)
        await self.processor.occupy(seconds := size / self.machine.disk)
        return Transfer(held.length, size, seconds)

    async def _run(self, prompt: Prompt, out: int, named: int | None) -> Read:
        while not (self._idle if named is None else named in self._idle):
            self.queued += prompt.tokens - (expected := self.peek(prompt))
            self._waiting.append(turn := asyncio.get_running_loop().create_future())
            await turn
            self.queued -= prompt.tokens - expected
        slot = self._choose(prompt, named)
        self._idle.remove(slot)
        for other in sorted(self._idle):
            self._cache(self._slots[other])
        held = self._slots[slot]
        cached = self._resume(held, prompt)
        checkpoints = _checkpoints(held, cached, prompt) if self.machine.engine == "hybrid" else ()
        self._slots[slot] = History(prompt, max(out - 1, 0), checkpoints)
        read = await self._compute(prompt.tokens, cached, slot)
        await self.processor.share(out / self.machine.decode)
        self._idle.append(slot)
        while self._waiting:
            with suppress(asyncio.InvalidStateError):
                self._waiting.pop(0).set_result(None)
        return read

    def _resume(self, held: History, prompt: Prompt) -> int:
        shared = min(held.shared(prompt), prompt.tokens - 1)
        if self.machine.engine == "attention" or shared == held.length:
            return shared
        return max((position for position in held.checkpoints if position <= shared), default=0)

    def _choose(self, prompt: Prompt, named: int | None) -> int:
        slot = max(sorted(self._idle), key=lambda each: self._slots[each].shared(prompt)) if named is None else named
        held = self._slots[slot]
        similar = held.shared(prompt) > SIMILAR * prompt.tokens
        if (similar and held.shared(prompt) >= KEPT * held.length) or (named is not None and not held.prompt):
            return slot
        if named is None and not similar:
            slot = min(self._idle, key=lambda each: self._slots[each].length > 0)
        self._swap(slot, prompt)
        return slot

    def _swap(self, slot: int, prompt: Prompt) -> None:
        best = held = self._slots[slot]
        self._cache(held)
        most, share = held.shared(prompt), held.shared(prompt) / held.length if held.length else -1.0
        for other in self._cached:
            shared = other.shared(prompt)
            if shared > most and shared / other.length > share and shared >= WORTH_LOADING * other.length:
                best, most, share = other, shared, shared / other.length
        if best is not held:
            self._cached.remove(best)
            self._slots[slot] = best

    def _cache(self, held: History) -> None:
        machine = self.machine
        if (
            not held.prompt
            or held.size(machine) > machine.cache_ram
            or any(each.contains(held) for each in self._cached)
        ):
            return
        self._cached = [*(each for each in self._cached if not held.contains(each)), held]
        while sum(each.size(machine) for each in self._cached) > machine.cache_ram:
            del self._cached[0]


def _checkpoints(held: History, start: int, prompt: Prompt) -> tuple[int, ...]:
    older = [position for position in held.checkpoints if position <= start]
    near_the_end = [max(prompt.tokens - back, start) for back in LAST_BATCHES]
    new = sorted({*(at for at in user_starts(prompt) if at >= start), *near_the_end} - {0, *older})
    while len(older) + len(new) >= CHECKPOINTS:
        crowded = (at for at in range(1, len(older)) if older[at] - older[at - 1] <= MIN_STEP)
        del older[next(crowded, 0)]
    return (*older, *new)
