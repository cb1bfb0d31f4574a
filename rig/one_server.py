"""One llama-server behind Milepost, and a client that counts what each request made the engine read."""

import asyncio
import json
import random
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp

from rig.agents import Message, say
from rig.folders import file_sizes
from rig.servers import START_SECONDS, Argument, LlamaServer, MilepostServer, Server

ONE_SLOT: tuple[Argument, ...] = ("-np", 1, "--cache-ram", 0)
STORE: tuple[Argument, ...] = ("--steer", "store")
MOUNTED: tuple[Argument, ...] = (*STORE, "--checkpoint-dir", "{slots}")
PROBED = ("backend saves checkpoints", "no checkpoints are saved")
ROUTES = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}


@dataclass(frozen=True, slots=True)
class Served:
    prompt: int
    read: int  # by the engine's own counter, so with whatever Milepost added
    seconds: float

    @property
    def reused(self) -> int:
        return self.prompt - self.read


@dataclass
class Rig:
    engine: LlamaServer
    proxy: MilepostServer
    slots: Path
    route: str = "chat"
    stream: bool = False

    async def send(self, messages: Sequence[Message], *, direct: bool = False, **fields: Any) -> Served:
        body = {"model": "tiny", "temperature": 0, "stream": self.stream, **_worded(self.route, messages), **fields}
        url = (self.engine if direct else self.proxy).url + ROUTES[self.route]
        before, started = await self.engine.tokens_read(), time.perf_counter()
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=None)) as http,
            http.post(url, json=body, raise_for_status=True) as response,
        ):
            text = await response.text()
        seconds = time.perf_counter() - started
        events = [line[5:] for line in text.splitlines() if line.startswith("data: {")] if self.stream else [text]
        prompt = max(prompt_tokens(json.loads(event)) for event in events)
        return Served(prompt, await self.engine.tokens_read() - before, seconds)

    async def restart_both(self) -> None:
        await self.engine.stop()
        await self.proxy.stop()
        await self.engine.start()
        await self.proxy.start()
        await self.settled()

    async def settled(self) -> None:
        """Send a word, so that Milepost has seen the engine's present process."""
        await self.send([say("user", 1, random.Random())])

    def files(self) -> list[Path]:
        """List the files that hold conversations: whole ones, temporary ones, pieces and manifests."""
        return sorted(path for path, size in file_sizes(self.slots).items() if size and "marker" not in path.name)


@asynccontextmanager
async def rig(
    kind: str,
    folder: Path,
    engine_flags: Sequence[Argument] = ONE_SLOT,
    flags: Sequence[Argument] = STORE,
    old: bool = False,
) -> AsyncIterator[Rig]:
    """In `flags`, {slots} stands for the engine's folder."""
    slots = folder / "slots"
    slots.mkdir(parents=True)
    flags = [str(flag).replace("{slots}", str(slots)) for flag in flags]
    async with (
        LlamaServer(kind, *engine_flags, "--slot-save-path", slots, folder=folder, old=old) as engine,
        MilepostServer([engine.url], *flags, folder=folder) as proxy,
    ):
        made = Rig(engine, proxy, slots)
        await made.settled()
        if "store" in flags:
            await probed(proxy)
        yield made


async def probed(proxy: Server, backends: int = 1) -> None:
    """Wait until the store has tried its backends' files. A request would otherwise be charged for those tokens."""
    async with asyncio.timeout(START_SECONDS):
        while sum(map(proxy.log().count, PROBED)) < backends:  # noqa: ASYNC110 - it is another process's log
            await asyncio.sleep(0.02)


def _worded(route: str, messages: Sequence[Message]) -> dict[str, Any]:
    if route == "chat":
        return {"messages": messages, "max_tokens": 4}
    system, rest = (messages[0]["content"], messages[1:]) if messages[0]["role"] == "system" else (None, messages)
    if route == "messages":
        return {"messages": rest, "max_tokens": 4} | ({"system": system} if system else {})
    items = [{"type": "message", **message} for message in rest]
    return {"input": items, "max_output_tokens": 4} | ({"instructions": system} if system else {})


def prompt_tokens(event: dict[str, Any]) -> int:
    usage = (event.get("message") or event.get("response") or event).get("usage") or {}
    timings = event.get("timings") or {}
    counted = usage.get("prompt_tokens") or usage.get("input_tokens", 0) + usage.get("cache_read_input_tokens", 0)
    return int(counted or timings.get("cache_n", 0) + timings.get("prompt_n", 0))
