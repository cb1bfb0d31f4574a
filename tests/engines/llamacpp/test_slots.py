"""With no flags and no folder, on a real llama-server: which slot each conversation gets."""

import random

import pytest

from rig.agents import say
from rig.dialogues import dialogue, extended
from rig.engines import LlamaEngine, SlotCache
from rig.one_server import Rig, rig
from rig.simulated import conversation, rigged
from tests.support.resuming import resumed_limit

SYSTEM = say("system", 6_000, random.Random(1))


async def take_turns(client, direct, turns=6):
    """Two conversations that share a long system prompt. Gives the tokens read."""
    chats, read = [[SYSTEM, say("user", 300, random.Random(seed))] for seed in (2, 3)], 0
    for turn in range(turns):
        for number, chat in enumerate(chats):
            read += (await client.send(chat, direct=direct)).read
            chats[number] = extended(chat, 300, seed=10 * turn + number)
    return read


@pytest.mark.parametrize(
    "flags", [("-np", 2), ("-np", 2, "--cache-ram", 0), ()], ids=["two slots", "no cache", "one pool"]
)
async def test_two_conversations_that_share_a_system_prompt_get_a_slot_each(llama, milepost_process, tmp_path, flags):
    engine, peer = await llama("hybrid", *flags), await llama("hybrid", "-np", 2, "--cache-ram", 0, "-sps", 0)
    read = await take_turns(Rig(engine, await milepost_process(engine), tmp_path), direct=False)
    assert read <= 1.05 * await take_turns(Rig(peer, None, tmp_path), direct=True)


@pytest.mark.real
async def test_a_prompt_cache_that_only_the_engine_s_own_pick_consults_is_found(tmp_path):
    chats = [dialogue(20, 1_000, 1, seed) for seed in range(3)]
    async with rig("hybrid", tmp_path, ("-np", 2, "-sps", 0), flags=()) as made:
        for turn in range(5):
            reads = [(await made.send(chat)).read for chat in chats]
            chats = [extended(chat, 100, turn) for chat in chats]
    assert max(reads) < resumed_limit(100)


@pytest.mark.real
async def test_new_conversations_that_never_return_share_the_system_prompt_as_they_would_directly(tmp_path):
    async with rig("hybrid", tmp_path, ("-np", 4), flags=()) as made:
        reads = [(await made.send([SYSTEM, say("user", 300, random.Random(seed))])).read for seed in range(6)]
    assert max(reads[1:]) < resumed_limit(300)


async def test_marked_side_requests_reuse_each_other_s_slot_and_spare_the_chat():
    chat, side = conversation(500, [1_000] * 3, "chat"), {"x-claude-code-request-class": "auxiliary"}
    async with rigged((LlamaEngine(SlotCache(2)), {"cache_ram": 0})) as simulated:
        first = await simulated.chat(chat[0])
        for number in range(3):
            await simulated.chat(conversation(100, [2_000], number)[0], side)
        assert (await simulated.chat(chat[1])).reused >= first.tokens


@pytest.mark.real
async def test_after_milepost_restarts_conversations_are_found_in_the_slots_that_they_were_left_in(tmp_path):
    chats = [[SYSTEM, *dialogue(0, 1_000, 2, seed=seed)[1:]] for seed in (1, 2)]
    async with rig("hybrid", tmp_path, ("-np", 3, "--cache-ram", 0), flags=()) as made:
        for slot, chat in zip((2, 1), chats, strict=True):
            await made.send(chat, direct=True, id_slot=slot)
        await made.proxy.restart()
        for seed in range(3):
            chats = [extended(chat, 100, seed) for chat in chats]
            assert max([(await made.send(chat)).read for chat in chats]) < resumed_limit(100)


async def test_what_was_learnt_of_an_engine_s_flags_is_forgotten_when_it_restarts():
    async def errors(simulated, seed):
        chats = [conversation(100, [1_000] * 5, f"{seed}/{number}") for number in range(4)]
        return [(await simulated.chat(chat[turn])).error for turn in range(5) for chat in chats]

    engine = LlamaEngine(SlotCache(1, host_tokens=0))
    async with rigged(engine) as simulated:
        assert max((await errors(simulated, "before"))[-8:]) < 0.02
        await engine.restart(SlotCache(1, host_tokens=10**6))
        await simulated.probe()
        assert max(await errors(simulated, "after")) < 0.02
