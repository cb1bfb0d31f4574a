"""Real vLLMs or SGLangs on the CPU, with the tiny attention model, for the benchmarks that need a paged cache."""

import asyncio
import random
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import aiohttp

from rig.agents import Tally, ask, say
from rig.sglang_server import SglangServer
from rig.vllm_server import VllmServer

PagedServer = VllmServer | SglangServer

PAGED_ENGINES = ("vllm", "sglang")
CACHE_TOKENS = 20_480
TOKEN_BYTES = 512  # of the model's cache, in bfloat16
WARM_UP_TOKENS = 600


@asynccontextmanager
async def paged_fleet(
    engine: str, *flags: str, folder: Path, size: int = 2, cache_tokens: int = CACHE_TOKENS, events: bool = False
) -> AsyncIterator[list[PagedServer]]:
    """Start servers of one of `PAGED_ENGINES` together, and yield them once each has answered a request."""
    servers: list[PagedServer] = []
    for _ in range(size):
        if engine == "vllm":
            cache = str(cache_tokens * TOKEN_BYTES)
            servers.append(VllmServer("attention", *flags, folder=folder, cache=cache, events=events))
        else:
            servers.append(SglangServer(*flags, folder=folder, cache_tokens=cache_tokens, events=events))
    async with AsyncExitStack() as stack:
        async with asyncio.TaskGroup() as starting:
            for server in servers:
                stack.push_async_callback(server.stop)
                starting.create_task(_start_and_warm_up(server))
        yield servers


async def tokens_read(servers: Sequence[PagedServer]) -> int:
    """Return the prompt tokens that the servers have computed since they started, by their own counters."""
    return sum([await server.tokens_read() for server in servers])


async def empty_caches(servers: Sequence[PagedServer]) -> None:
    await asyncio.gather(*(server.reset_prefix_cache() for server in servers))


async def _start_and_warm_up(server: PagedServer) -> None:
    """Send one request too, so that the first arm does not pay for what an engine sets up on first use."""
    await server.start()
    chat = [say("user", WARM_UP_TOKENS, random.Random(0))]
    async with aiohttp.ClientSession(raise_for_status=True) as http:
        await ask(http, server.url, "tiny", chat, Tally(reword_replies=False))
