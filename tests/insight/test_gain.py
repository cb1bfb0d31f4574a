"""The gain that Milepost claims, beside what the same requests cost on a direct connection."""

from contextlib import AsyncExitStack

import aiohttp
import pytest

from rig.engines import LlamaEngine, PagedCache, SlotCache, VllmEngine
from rig.servers import counter
from rig.simulated import conversation, rigged, say
from tests.support.admin import admin

TARGET = 0.1  # of the measured difference


def sessions(count, turns, system=3000):
    """The turns of sessions that share a system prompt, and take turns."""
    scripts = [conversation(system, [400] * turns, number) for number in range(count)]
    return [[scripts[0][0][0], *messages[1:]] for round_ in zip(*scripts, strict=True) for messages in round_]


async def prefilled_directly(engines, requests, picks=None):
    async with AsyncExitStack() as stack, aiohttp.ClientSession(raise_for_status=True) as http:
        for engine in engines:
            await stack.enter_async_context(engine)
        for messages, pick in zip(requests, picks or [0] * len(requests), strict=True):
            body = {"model": "sim", "messages": messages}
            await (await http.post(f"{engines[pick].url}/v1/chat/completions", json=body)).read()
    return sum(engine.tokens_read for engine in engines)


async def through_milepost(engines, requests, **settings):
    """Gives the tokens that the engines prefilled, and the stats."""
    async with rigged(*engines, **settings) as rig:
        for messages in requests:
            await rig.chat(messages)
        stats, url = await admin(rig.proxy, "GET", "stats"), rig.proxy.url
        gained, lost = [await counter(url, f"milepost_{name}_tokens_total") for name in ("gained", "lost")]
    assert gained - lost == stats["tokens_saved"]
    return sum(engine.tokens_read for engine in engines), stats


@pytest.mark.parametrize(
    ("engine", "count", "steer"),
    [
        (LlamaEngine(SlotCache(2, hybrid=True)), 1, "hints"),
        (LlamaEngine(SlotCache(2)), 2, "off"),
        (VllmEngine(PagedCache()), 2, "hints"),
    ],
    ids=["one session", "steering off", "no hints"],
)
async def test_what_the_engine_would_reuse_anyway_is_no_gain(engine, count, steer):
    _, stats = await through_milepost([engine], sessions(count, 4), steer=steer)
    assert stats["tokens_reused"] > 9000
    assert (stats["tokens_saved"], stats["seconds_saved"]) == (0, 0)


@pytest.mark.parametrize("hybrid", [False, True])
async def test_a_slot_for_each_session_gains_what_a_direct_connection_prefills_besides(hybrid):
    requests = sessions(2, 8)
    direct = await prefilled_directly([LlamaEngine(SlotCache(2, hybrid=hybrid))], requests)
    prefilled, stats = await through_milepost([LlamaEngine(SlotCache(2, hybrid=hybrid))], requests)
    assert direct > prefilled
    assert stats["tokens_saved"] == pytest.approx(direct - prefilled, rel=TARGET)


async def test_a_slot_of_its_own_that_a_session_never_returns_to_is_a_loss():
    requests = sessions(1, 6)
    requests.append([requests[0][0], say("user", 400, "once")])
    direct = await prefilled_directly([LlamaEngine(SlotCache(2))], requests)
    prefilled, stats = await through_milepost([LlamaEngine(SlotCache(2))], requests)
    assert stats["tokens_saved"] == pytest.approx(direct - prefilled, rel=TARGET)
    assert stats["tokens_saved"] < 0


async def test_short_requests_count_for_the_slots_that_they_would_take():
    titles = [[say("user", 40, f"title {number}")] for number in range(8)]
    requests = [each for n, turn in enumerate(sessions(1, 4)) for each in (turn, *titles[2 * n : 2 * n + 2])]
    direct = await prefilled_directly([LlamaEngine(SlotCache(2))], requests)
    async with rigged((engine := LlamaEngine(SlotCache(2)), {"cache_ram": 0})) as rig:
        for messages in requests:
            await rig.chat(messages)
        claimed = (await admin(rig.proxy, "GET", "stats"))["tokens_saved"]
    assert 0 < claimed == pytest.approx(direct - engine.tokens_read, rel=TARGET)


async def test_placement_is_judged_against_a_balancer_that_leaves_earlier_turns_on_every_backend():
    requests = sessions(16, 4, system=300)
    every_way = [session >> turn & 1 for turn in range(4) for session in range(16)]  # as a random pick on average
    direct = await prefilled_directly([VllmEngine(PagedCache()) for _ in range(2)], requests, every_way)
    prefilled, stats = await through_milepost([VllmEngine(PagedCache()) for _ in range(2)], requests)
    assert stats["tokens_saved"] == pytest.approx(direct - prefilled, rel=TARGET)


async def test_a_client_whose_request_id_looks_like_warming_is_not_charged_for_it():
    (messages,) = sessions(1, 1)
    async with rigged(LlamaEngine(SlotCache())) as rig:
        await rig.chat(messages, {"x-request-id": "warm-0123456789abcdef"})
        assert (await admin(rig.proxy, "GET", "stats"))["tokens_saved"] == 0


async def test_warming_moves_prefill_and_gains_none():
    (messages,) = sessions(1, 1)
    async with rigged(LlamaEngine(SlotCache())) as rig:
        await admin(rig.proxy, "POST", "warm", {"messages": messages})
        assert (await admin(rig.proxy, "GET", "stats"))["tokens_saved"] < -3000
        await rig.chat(messages)
        assert -10 < (await admin(rig.proxy, "GET", "stats"))["tokens_saved"] <= 0
