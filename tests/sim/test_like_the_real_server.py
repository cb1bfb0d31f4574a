"""The same token sequences go to a real llama-server and to the simulated slots."""

import random

import aiohttp
import pytest

from milepost.sim import SlotCache
from milepost.sim.caches.base import Task


def prompts(rng):
    """Three conversations over one system prompt that grow, branch and are interrupted."""

    def fresh(length):
        return tuple(rng.choices(range(1000, 9000), k=length))

    system = fresh(400)
    chats = [system] * 3
    for _ in range(40):
        number, luck = rng.randrange(3), rng.random()
        if luck < 0.1:
            yield fresh(rng.randint(20, 200))
            continue
        if luck < 0.5:
            chats[number] = chats[number][: max(400, len(chats[number]) - rng.choice((2, 30, 300, 700)))]
        chats[number] += fresh(rng.choice((10, 60, 200, 700)))
        yield chats[number]


@pytest.mark.parametrize(
    ("kind", "flags", "likeness"),
    [
        ("attention", "--cache-ram 0", {}),
        ("hybrid", "--cache-ram 0", {"hybrid": True}),
        ("hybrid", "--cache-ram 1024", {"hybrid": True, "host_tokens": 10**6}),
        ("hybrid", "--cache-ram 1024 --kv-unified", {"hybrid": True, "host_tokens": 10**6, "unified": True}),
    ],
    ids=["attention", "hybrid", "host cache", "unified"],
)
async def test_the_same_slot_is_chosen_and_the_same_tokens_reused(llama, kind, flags, likeness):
    server = await llama(kind, "-np", "2", "-c", "16384", *flags.split())
    cache, real, simulated = SlotCache(2, **likeness), [], []
    async with aiohttp.ClientSession(raise_for_status=True) as http:
        for tokens in prompts(random.Random(1)):
            async with http.post(f"{server.url}/completion", json={"prompt": tokens, "n_predict": 1}) as response:
                reply = await response.json()
            real.append((reply["timings"]["cache_n"], reply["id_slot"]))
            simulated.append(start := cache.begin(Task(tokens)))
            cache.end(Task(tokens), start, ())
    assert simulated == real
