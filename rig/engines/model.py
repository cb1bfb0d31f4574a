"""The work behind a simulated engine's HTTP face: queueing, reading, generating and counting."""

import asyncio
import math
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from milepost.sim.model import REPLY, pieces, tokenize
from rig.engines.caches.base import Cache, Task

REMEMBERED_REQUESTS = 1000


@dataclass(frozen=True, slots=True)
class Speed:
    """In tokens a second, for each running request."""

    prefill: float = math.inf
    decode: float = math.inf


@dataclass(slots=True)
class Run:
    """One request, as the engine saw it."""

    prompt_tokens: int
    cached_tokens: int
    slot: int
    prefill_seconds: float
    text: str = ""
    completion_tokens: int = 0

    @property
    def read(self) -> int:
        return self.prompt_tokens - self.cached_tokens


class Model:
    def __init__(self, cache: Cache, speed: Speed, parallel: int) -> None:
        self.cache, self.speed, self.parallel = cache, speed, parallel
        self.tokens_read = self.running = self.waiting = 0
        self.served: deque[Run] = deque(maxlen=REMEMBERED_REQUESTS)
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def reading(self, task: Task) -> AsyncIterator[Run]:
        """Waits for a place, reads the prompt, and holds the place while the caller generates."""
        await self._wait_for_place(task)
        start = self.cache.begin(task)
        read = len(task.tokens) - start.cached
        run = Run(len(task.tokens), start.cached, start.slot, prefill_seconds=read / self.speed.prefill)
        self.served.append(run)
        self.running += 1
        try:
            await asyncio.sleep(run.prefill_seconds)
            self.tokens_read += read
            yield run
        finally:
            self.running -= 1
            output = tokenize(run.text)
            self.cache.end(task, start, output if self.cache.holds_last_token else output[:-1])
            self._freed.set()

    async def generate(self, run: Run, max_tokens: int | None) -> AsyncIterator[str]:
        for piece in pieces(REPLY)[:max_tokens]:
            await asyncio.sleep(1 / self.speed.decode)
            run.text += piece
            run.completion_tokens += 1
            yield piece

    async def _wait_for_place(self, task: Task) -> None:
        self.waiting += 1
        try:
            while self.running >= self.parallel or not self.cache.can_begin(task):
                self._freed.clear()
                await self._freed.wait()
        finally:
            self.waiting -= 1
