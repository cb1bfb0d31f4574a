"""Backends of one model share a pool."""

from rig.engines import LlamaEngine, PagedCache, SlotCache, VllmEngine
from rig.simulated import conversation, rigged
from tests.support.admin import admin


async def test_engines_of_two_kinds_give_the_same_keys_whichever_came_first():
    question = {"messages": conversation(1000, [500], "agent")[0]}
    llama, vllm = lambda: LlamaEngine(SlotCache()), lambda: VllmEngine(PagedCache())
    chains = set()
    for first, second in ((llama, vllm), (vllm, llama)):
        async with rigged(first()) as rig, second() as later:
            await admin(rig.proxy, "POST", "backends", {"url": later.url}, 201)
            chains.add((await admin(rig.proxy, "POST", "explain", question))["chain"])
    assert len(chains) == 1
