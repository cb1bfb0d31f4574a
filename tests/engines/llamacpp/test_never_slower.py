"""Where the mirror can only guess, a request gets what a direct connection would give it."""

import json
import random
from array import array
from contextlib import AsyncExitStack

import pytest

from milepost.core.entry import ATTENTION
from milepost.core.prompt import Prompt
from milepost.core.request import RoutingRequest, Usage
from milepost.engines.llamacpp.cache.estimator import ConfigEstimator
from milepost.engines.llamacpp.cache.guesses import guesses
from milepost.engines.llamacpp.engine import LlamaOptions
from milepost.engines.mirrors.memory_type import MemoryTypeEstimator
from rig.agents import say
from rig.dialogues import dialogue, extended
from rig.paced import Pace
from tests.support.client import client_of

FAST = Pace(prefill=100_000, step_ms=1)


@pytest.mark.parametrize("flags", [("-np", 4), ("-np", 4, "--cache-ram", 0), ("-np", 2)])
async def test_slots_with_contexts_of_their_own_all_run_at_once(llama, milepost_process, flags):
    n_slots = flags[1]
    engine = await llama("hybrid", *flags, "-c", 8192 * n_slots, pace=Pace(100_000, step_ms=50))
    proxy = await milepost_process(engine)
    async with client_of(proxy.url) as milepost, AsyncExitStack() as replies:
        for seed in range(n_slots):  # no reply can end before the last has begun
            body = {"messages": dialogue(200, 5000, 1, seed), "stream": True}
            reply = await replies.enter_async_context(milepost.open(body))
            assert (await reply.content.readline()).startswith(b"data:")
        assert await milepost.metric("in_flight") == n_slots
        assert await milepost.metric("wait_seconds_count", reason="kv_pool") == 0


async def prefilled_by_a_full_chat(engine, url, n_chats):
    """Play chats that keep their last four turns, and count what the engine prefills once they are full."""
    rng = random.Random(1)
    chats = [[say("system", 600, rng)] for _ in range(n_chats)]
    async with client_of(url) as client:
        for turn in range(9):
            if turn == 5:
                before = await engine.tokens_read()
            for chat in chats:
                chat.append(say("user", 300, rng))
                del chat[1:-7]
                result = await client.post({"messages": chat, "max_tokens": 8, "temperature": 0})
                chat.append(json.loads(result.body)["choices"][0]["message"])
    return await engine.tokens_read() - before


@pytest.mark.parametrize(("n_chats", "store"), [(1, False), (2, False), (1, True)])
async def test_a_chat_that_drops_its_oldest_turn_keeps_the_slot_that_can_shift_it(
    llama, milepost_process, tmp_path, n_chats, store
):
    engine = await llama("attention", "--cache-reuse", 256, "-np", 4, "--slot-save-path", tmp_path, pace=FAST)
    proxy = await milepost_process(engine, *["--steer", "store"] * store)
    assert await prefilled_by_a_full_chat(engine, proxy.url, n_chats) < n_chats * 4 * 400


async def test_beside_a_request_that_it_did_not_place_milepost_names_no_slot_that_is_busy(llama, milepost_process):
    engine = await llama("attention", "-np", 3, "--cache-ram", 0, "-c", 3 * 32768, pace=Pace(100_000, step_ms=50))
    proxy = await milepost_process(engine)
    opening = dialogue(20, 900, 1)
    endless = {"messages": dialogue(20, 100, 1, seed=2), "stream": True}
    async with client_of(proxy.url) as milepost, client_of(engine.url) as direct:
        await milepost.post({"messages": dialogue(20, 100, 1, seed=3), "max_tokens": 1})  # it then knows every slot
        await milepost.post({"messages": opening, "max_tokens": 1, "id_slot": 1})
        async with milepost.open({**endless, "id_slot": 0}) as first, direct.open({**endless, "id_slot": 1}) as second:
            await first.content.readline()
            await second.content.readline()
            assert (await milepost.post({"messages": extended(opening, 50), "max_tokens": 1})).status == 200


@pytest.mark.parametrize(("lengths", "pooled"), [([0, 500, 0, 0], True), ([500, 500, 0, 0], False)])
def test_a_pool_whose_flags_cannot_be_read_counts_as_shared_only_once_an_idle_slot_was_emptied(lengths, pooled):
    mirror = ConfigEstimator(4, guesses(LlamaOptions(), 4), MemoryTypeEstimator([ATTENTION]))
    for ticket, seen in enumerate(([500, 0, 0, 0], lengths)):
        assert not mirror.capacity.pooled
        keys = array("I", [0, ticket + 1]).tobytes()
        mirror.begin(ticket, RoutingRequest(Prompt(keys, array("I", [0, 500])), steer=True), ticket, ticket)
        mirror.finish(ticket, Usage(500, cached=0, slot_lengths=seen, finished=True), ticket)
    assert mirror.capacity.pooled is pooled
