"""Hold a conversation on Messages with a real SGLang of two ranks, directly and through Milepost. Print what it reused.

The ports at which ranks meet cannot be given an address, so this runs only where loopback is the one interface.
"""

import asyncio
import json
import random
import sys
from pathlib import Path

import aiohttp
import psutil

from rig.agents import say
from rig.servers import MilepostServer
from rig.sglang_server import SglangServer

TURNS = 4


async def converse(url, seed, **headers):
    """Return, for each turn, the backend that Milepost names and the tokens that the engine reused."""
    rng, messages, turns = random.Random(seed), [], []
    async with aiohttp.ClientSession(url, headers=headers, raise_for_status=True) as http:
        for _ in range(TURNS):
            messages.append(say("user", 200, rng))
            response = await http.post("/v1/messages", json={"model": "tiny", "messages": messages, "max_tokens": 1})
            reused = (await response.json())["usage"].get("cache_read_input_tokens", 0)
            turns.append({"backend": response.headers.get("x-milepost-backend"), "reused": reused})
            messages.append(say("assistant", 1, rng))
    return turns


async def main(folder):
    assert [name for name, interface in psutil.net_if_stats().items() if interface.isup] == ["lo"]
    server = SglangServer("--dp-size=2", folder=folder)
    # Each rank meets itself, so they cannot share one file for that.
    server.command = [word for word in server.command if not word.startswith("SGLANG_DISTRIBUTED_INIT_METHOD")]
    server.env["SGLANG_CPU_OMP_THREADS_BIND"] = "0|1"
    async with server:
        seen = {"direct": await converse(server.url, "direct")}
        async with MilepostServer([server.url], "--probe-timeout=60", folder=folder) as proxy:
            seen["routed"] = [await converse(proxy.url, seed) for seed in ("first", "second")]
            seen["named"] = await converse(proxy.url, "named", **{"X-Data-Parallel-Rank": "1"})
    print(json.dumps(seen))


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
