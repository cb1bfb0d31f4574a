import json
import random

import pytest

from rig.engines import ChainCache, StrataEngine
from rig.simulated import ANSWER, conversation, rigged, say

SIDE = {"x-claude-code-request-class": "auxiliary"}
TURNS = conversation(3_000, [1_000] * 20, "agent")
CONVERSATION_CACHE = {"conversation_cache_mib": 8192, "conversation_cache_slots": 2}


def strata(told=None, **rules):
    return StrataEngine(ChainCache(**{"chunk": 2048, **rules})), told or {}


def hints(engine):
    return {name: value for name, value in json.loads(engine.last_body).items() if name.startswith("strata")}


def edit(turn):
    return [*TURNS[turn][:-1], say("user", 100, "edit")]


@pytest.mark.parametrize(
    ("rules", "told"),
    [
        ({}, {}),
        ({"policy": "log", "every": 2048}, {"prompt_cache_policy": "log", "prompt_cache_every": 2048}),
        ({"policy": "spread", "every": 4096}, {"prompt_cache_policy": "spread", "prompt_cache_every": 4096}),
        ({"tail": True, "chunk": 512}, {"prompt_cache_tail": True, "prefill": 512}),
        ({"shortest_root": 0, "checkpoints": 3}, {"prompt_cache_root": 0, "prompt_cache": 3}),
        ({"checkpoints": 0}, {"prompt_cache": 0}),
        ({"parked": 2}, CONVERSATION_CACHE),
    ],
)
async def test_predictions_follow_strata_through_turns_retries_edits_and_switches(rules, told):
    rng, served = random.Random(3), []
    chats = [[say("system", 3_000, "shared")] for _ in range(3)]
    async with rigged(strata(told, **rules)) as rig:
        for step in range(70):
            luck = rng.random()
            if luck < 0.1:
                rng.shuffle(chats)
            elif luck < 0.2:
                del chats[0][1 + 2 * rng.randint(0, len(chats[0]) // 2) :]
            chats[0].append(say("user", rng.randint(300, 1_500), step))
            served += [await rig.chat(chats[0]) for _ in range(1 + (luck > 0.9))]
            chats[0].append(ANSWER)
    assert [each for each in served if each.error > 0.02] == []


@pytest.mark.parametrize(("steer", "reused"), [("off", 3_000), ("hints", 13_011)])
async def test_a_pin_holds_the_middle_of_a_growing_conversation(steer, reused):
    async with rigged(strata(), steer=steer) as rig:
        for messages in TURNS:
            await rig.chat(messages)
        branch = await rig.chat(edit(13))
    assert branch.reused == reused
    assert branch.error < 0.01


async def test_a_long_history_that_arrives_at_once_is_pinned_in_its_middle_by_message():
    async with rigged(backend := strata()) as rig:
        await rig.chat(TURNS[-1])
        assert backend[0].cache.live.pin == 13_000
    assert hints(backend[0]) == {"strata_prefix": {"messages": 20}}


async def test_a_strata_hint_disturbs_no_other_byte_of_the_body():
    body = b'{ "messages" :' + json.dumps(TURNS[0]).encode() + b', "temperature":1.0e0,"x":"\\u00e9" }\n'
    async with rigged(backend := strata()) as rig:
        await rig.http.post(f"{rig.proxy.url}/v1/chat/completions", data=body, headers=SIDE)
    assert backend[0].last_body == body[:-2] + b',"strata_checkpoint":false}\n'


@pytest.mark.parametrize(("headers", "reused"), [(SIDE, 4_008), ({}, 0)])
async def test_marked_side_requests_do_not_push_a_conversation_out_of_strata_s_conversation_cache(headers, reused):
    async with rigged(strata(CONVERSATION_CACHE, parked=2)) as rig:
        await rig.chat(TURNS[0])
        for number in range(4):
            await rig.chat(conversation(100, [300], number)[0], headers)
        after = await rig.chat(TURNS[1])
    assert after.reused == reused
    assert after.error < 0.01


async def test_a_clients_hints_win_now_and_for_as_long_as_its_pin_lasts():
    async with rigged(backend := strata()) as rig:
        await rig.chat(TURNS[0], SIDE, strata_checkpoint=True)
        assert hints(backend[0]) == {"strata_checkpoint": True}
        await rig.chat(TURNS[1], strata_prefix={"messages": 3})
        for messages in TURNS[2:]:
            await rig.chat(messages)
            assert hints(backend[0]) == {}
        branch = await rig.chat(edit(9))
    assert branch.reused == 4_011
    assert branch.error < 0.01


@pytest.mark.parametrize("told", [CONVERSATION_CACHE, {"prompt_cache_policy": "log"}, {"prompt_cache": 3}])
async def test_nothing_is_pinned_where_a_pin_could_cost_more_than_it_saves(told):
    async with rigged(backend := strata(told)) as rig:
        await rig.chat(TURNS[-1])
    assert hints(backend[0]) == {}


async def test_unloading_strata_s_model_clears_the_mirror():
    async with rigged(backend := strata()) as rig:
        await rig.chat(TURNS[0])
        backend[0].unload()
        await rig.probe()
        assert (await rig.chat(TURNS[1])).predicted == 0
