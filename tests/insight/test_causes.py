"""Causes on paged caches, and for a change at the very end of the system prompt."""

from itertools import pairwise

import pytest

from rig.engines import PagedCache, VllmEngine
from rig.simulated import conversation, rigged
from tests.field.cache_misses import llama, milepost, text
from tests.support.admin import admin, findings, latest


@pytest.mark.parametrize(("block", "hybrid"), [(128, False), (528, True)])
async def test_the_partial_last_block_of_a_paged_cache_is_no_miss(block, hybrid):
    async with rigged(VllmEngine(PagedCache(block_size=block, hybrid=hybrid))) as rig:
        served = [await rig.chat(messages) for messages in conversation(1000, [150] * 12, "agent")]
        assert max(before.tokens - after.reused for before, after in pairwise(served)) > 100
        assert (await admin(rig.proxy, "GET", "stats"))["misses"] == {"new_conversation": 1}


async def test_what_a_paged_cache_evicts_from_a_prompt_s_end_is_evicted():
    scripts = [conversation(2000, [300] * 4, number) for number in range(3)]
    async with rigged(VllmEngine(PagedCache(7000, block_size=128))) as rig:
        served = [await rig.chat(messages) for turns in zip(*scripts, strict=True) for messages in turns]
        assert any(0 < each.reused < 2000 for each in served)
        assert set((await admin(rig.proxy, "GET", "stats"))["misses"]) == {"new_conversation", "evicted"}
        assert "--gpu-memory-utilization" in (await findings(rig.proxy))["evicted"]["fix"]
        assert "None" not in (await latest(rig.proxy))["explanation"]


@pytest.mark.parametrize("ending", ["\nCurrent time: {}", " It is now {}."], ids=["own line", "end of a long line"])
async def test_a_time_at_the_very_end_of_the_system_prompt_is_named(ending):
    async with milepost(llama("hybrid")) as fleet:
        chat = fleet.chat("chat", {})
        for time in ("9:59:58", "9:59:59", "10:00:01"):
            chat.messages[0] = {"role": "system", "content": text(2000, "rules") + ending.format(time)}
            await chat.turn(5)
        assert list(await findings(fleet)) == ["date_line"]
