"""What Milepost must forget: caches that are gone, and more than it has room for."""

import asyncio
import gc
import sys
from functools import partial

import pytest

from tests.field.cache_misses import entries, llama, milepost, paged, say

ROOM_FOR_THREE = pytest.mark.parametrize(
    "backend", [partial(entries, 3), partial(llama, "attention", 3), paged], ids=["entries", "llama.cpp", "paged"]
)


async def three_warm_chats(fleet):
    chats = [fleet.chat(f"chat {number}") for number in range(3)]
    for chat in chats:
        await chat.turn(50_000)
        await chat.continues_warm()
    return chats


async def readiness(fleet, status):
    async with asyncio.timeout(20):
        while True:
            async with fleet.http.get(f"{fleet.url}/readyz") as response:
                if response.status == status:
                    return
            await asyncio.sleep(0.02)


@ROOM_FOR_THREE
async def test_a_restart_that_the_probes_see_clears_the_mirror_at_once(backend):
    async with milepost(backend(), probe_interval=0.05) as fleet:
        *_, newest = await three_warm_chats(fleet)

        await fleet.engines["X"].__aexit__()
        await readiness(fleet, 503)
        await fleet.engines["X"].__aenter__()
        await readiness(fleet, 200)

        first = await newest.turn()
        assert first.predicted == first.cached == 0


async def test_a_flood_of_unique_prompts_and_session_ids_leaves_memory_flat_and_a_regular_chat_warm(monkeypatch):
    for bound in ("history.MAX_RECORDS", "turns.MAX_TURNS", "conversations.MAX_CONVERSATIONS"):
        monkeypatch.setattr(f"milepost.insight.{bound}", 50)  # so that the first flood fills the history too

    async def flood(numbers):
        for number in numbers:
            ids = {"session-id": f"session {number}", "thread-id": f"thread {number}"}
            # Each prompt is a new combination of old messages, since token counts are kept under a budget of their own.
            topics = [f"digit {digit}" for digit in reversed(f"{number:04}")]
            await fleet.send([say("user", 30, topic) for topic in topics], ids, max_tokens=1)
            if number % 25 == 0:
                assert (await fleet.send(regular.messages)).reuses(regular.last)  # a retry, so that it does not grow
        fleet.engines["X"].served.clear()
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()  # it keeps attributes' names alive
        gc.collect()
        return sys.getallocatedblocks()

    async with milepost(paged(20_000), max_chains=50) as fleet:
        regular = fleet.chat("regular")
        await regular.turn(5000)
        filled = await flood(range(1200))
        later = await flood(second_flood := range(1200, 2000))

    # Anything kept for each request costs a block or more.
    assert later - filled < len(second_flood)
