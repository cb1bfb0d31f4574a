"""vLLM and SGLang without events."""

import json

import pytest

from rig.engines import PagedCache, SglangEngine, VllmEngine
from rig.simulated import conversation, rigged

SIDE = {"x-claude-code-request-class": "auxiliary"}
BY_PRIORITY = {"radix_eviction_policy": "priority"}
SESSIONS = {"enable_session_radix_cache": True}
TURNS = conversation(1_000, [500] * 3, "agent")
both = pytest.mark.parametrize("kind", [VllmEngine, SglangEngine])


def hints(engine):
    return {name: value for name, value in json.loads(engine.last_body).items() if name not in ("model", "messages")}


@both
async def test_the_servers_block_size_and_tokenizer_make_predictions_exact(kind):
    async with rigged(kind(PagedCache(block_size=256))) as rig:
        served = [await rig.chat(messages) for messages in TURNS]
    assert [(each.predicted, each.reused) for each in served] == [(0, 0), (1_280, 1_280), (1_792, 1_792)]


@both
async def test_the_servers_capacity_says_when_a_conversation_has_gone(kind):
    async with rigged(kind(PagedCache(3_000))) as rig:
        await rig.chat(TURNS[0])
        await rig.chat(conversation(2_000, [990], "other")[0])
        after = await rig.chat(TURNS[1])
    assert after.predicted <= 16
    assert after.reused <= 16


@both
async def test_a_queue_that_other_clients_made_is_avoided(kind):
    busy, idle = kind(PagedCache()), kind(PagedCache())
    busy.other_load = (8, 40)
    async with rigged(busy, idle) as rig:
        assert (await rig.chat(TURNS[0])).backend == "B"


@both
async def test_a_restart_between_two_probes_clears_the_mirror(kind):
    async with rigged(engine := kind(PagedCache())) as rig:
        await rig.chat(TURNS[0])
        engine.starts += 1
        await rig.probe()
        assert (await rig.chat(TURNS[1])).predicted == 0


async def test_probes_never_make_sglang_generate():
    async with rigged(engine := SglangEngine(PagedCache())) as rig:
        await rig.probe()
    assert engine.health_checks == 0


@pytest.mark.parametrize(
    ("flags", "steer"), [(BY_PRIORITY, "hints"), (SESSIONS, "hints"), (BY_PRIORITY | SESSIONS, "off")]
)
async def test_hints_keep_a_conversation_through_a_flood_of_side_requests(flags, steer):
    async with rigged(SglangEngine(PagedCache(4_000), flags=flags), steer=steer) as rig:
        for messages in TURNS[:2]:
            await rig.chat(messages)
        for number in range(6):
            await rig.chat(conversation(100, [700], number)[0], SIDE)
        assert (await rig.chat(TURNS[2])).reused == (2_000 if steer == "hints" else 0)


@pytest.mark.parametrize(
    "flags",
    [{}, BY_PRIORITY | {"enable_priority_scheduling": True}, BY_PRIORITY | {"abort_on_priority_when_disabled": True}],
)
async def test_no_hint_is_sent_that_would_do_nothing_reorder_the_queue_or_be_refused(flags):
    async with rigged(engine := SglangEngine(PagedCache(), flags=flags)) as rig:
        for headers in (SIDE, {}):
            await rig.chat(TURNS[1], headers)
            assert hints(engine) == {}


async def test_a_clients_own_priority_and_session_win():
    async with rigged(engine := SglangEngine(PagedCache(), flags=BY_PRIORITY | SESSIONS)) as rig:
        for headers in (SIDE, {}):
            await rig.chat(TURNS[1], headers, priority=7, session_id="mine")
            assert hints(engine) == {"priority": 7, "session_id": "mine"}


async def test_a_conversation_keeps_one_session_which_is_closed_when_idle_and_at_shutdown(monkeypatch):
    engine = SglangEngine(PagedCache(), flags=SESSIONS)
    async with rigged(engine) as rig:
        backend = rig.proxy.context.fleet.backends["A"]
        for messages in TURNS:
            await rig.chat(messages)
        await backend.engine.maintain()
        assert len(engine.cache.sessions) == 1
        with monkeypatch.context() as patch:
            patch.setattr("milepost.engines.sglang.engine.SESSION_IDLE_SECONDS", 0)
            await backend.engine.maintain()
        assert not engine.cache.sessions
        await rig.chat(TURNS[2])
        engine.wipe = lambda: None  # or the engine's own exit would empty it
        assert engine.cache.sessions
    assert not engine.cache.sessions
