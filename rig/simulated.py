"""Milepost in this process, in front of simulated engines."""

import random
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp

from milepost.app import Proxy, serving
from milepost.config import Settings
from milepost.engines.settings import backend_settings
from milepost.sim.model import REPLY
from milepost.sim.workload import Message, words
from rig.engines import PlainEngine

MARKUP = 5  # tokens around a message's text
ANSWER: Message = {"role": "assistant", "content": REPLY}
ANSWER_TOKENS = 11

Told = Mapping[str, Any]  # a [[backend]] table


def say(role: str, tokens: int, seed: object) -> Message:
    """A message of exactly this many simulated tokens, its markup included."""
    return {"role": role, "content": words(tokens - MARKUP, random.Random(str(seed)))}


def conversation(system: int, turns: Sequence[int], seed: object) -> list[list[Message]]:
    """The prompt of each turn. A turn's length includes the answer to the one before."""
    history, prompts = [say("system", system, f"{seed}/system")], []
    for number, tokens in enumerate(turns):
        prompts.append([*history, say("user", tokens - (ANSWER_TOKENS if number else 0), f"{seed}/{number}")])
        history = [*prompts[-1], ANSWER]
    return prompts


@dataclass(frozen=True, slots=True)
class Served:
    """The tokens and the reuse are the engine's own figures."""

    backend: str
    tokens: int
    reused: int
    predicted: int

    @property
    def read(self) -> int:
        return self.tokens - self.reused

    @property
    def error(self) -> float:
        """Of the prediction, as a share of the prompt."""
        return abs(self.predicted - self.reused) / self.tokens


@dataclass(frozen=True, slots=True)
class Rig:
    proxy: Proxy
    engines: Mapping[str, PlainEngine]
    http: aiohttp.ClientSession

    async def chat(
        self,
        messages: Sequence[Message],
        headers: Mapping[str, str] | None = None,
        path: str = "/v1/chat/completions",
        **fields: Any,
    ) -> Served:
        body = {"model": "sim", "messages": messages, **fields}
        async with self.http.post(self.proxy.url + path, json=body, headers=headers, raise_for_status=True) as response:
            await response.read()
        name = response.headers["x-milepost-backend"]
        run = self.engines[name].served[-1]
        return Served(name, run.prompt_tokens, run.cached_tokens, int(response.headers["x-milepost-predicted-reuse"]))

    async def probe(self) -> None:
        """Has Milepost look at every backend now."""
        for backend in self.proxy.context.fleet.backends.values():
            await self.proxy.context.monitor.check(backend)


@asynccontextmanager
async def rigged(*backends: PlainEngine | tuple[PlainEngine, Told], **settings: Any) -> AsyncIterator[Rig]:
    """Starts the engines, named A, B, C and so on, and Milepost."""
    async with AsyncExitStack() as stack:
        engines, tables = {}, []
        for number, backend in enumerate(backends):
            name = chr(ord("A") + number)
            engine, told = backend if isinstance(backend, tuple) else (backend, {})
            engines[name] = await stack.enter_async_context(engine)
            tables.append(backend_settings(url=engine.url, name=name, **told))
        proxy = await stack.enter_async_context(serving(Settings(tuple(tables), port=0, drain_timeout=0, **settings)))
        await proxy.ready()
        yield Rig(proxy, engines, await stack.enter_async_context(aiohttp.ClientSession()))
