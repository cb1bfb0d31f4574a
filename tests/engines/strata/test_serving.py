"""Strata after a crash, its pages, and its streams that open before the prefill."""

import asyncio

import pytest

from rig.engines import ChainCache, Speed, StrataEngine
from rig.simulated import conversation, rigged
from tests.support.client import until

TURNS = conversation(3_000, [1_000] * 2, "agent")
HISTORY_FIELDS = {"/v1/chat/completions": "messages", "/v1/messages": "messages", "/v1/responses": "input"}


@pytest.mark.parametrize("before_the_start", [False, True])
async def test_a_crashed_strata_keeps_its_model_and_is_woken_by_the_next_request(before_the_start):
    engine = StrataEngine(ChainCache())
    if before_the_start:
        engine.crash()
    async with rigged(engine) as rig:
        if not before_the_start:
            await rig.chat(TURNS[0])
            engine.crash()
        await rig.probe()
        backend = rig.proxy.context.fleet.backends["A"]
        assert (backend.engine.name, backend.models) == ("strata", ["sim"])
        served = await rig.chat(TURNS[1], path="/v1/messages")
    assert (served.predicted, served.reused, engine.crashed) == (0, 0, False)


async def test_stratas_pages_are_served_and_its_other_reads_are_not():
    expected = dict.fromkeys(("/", "/web/app.js", "/web/icons.svg", "/fonts/outfit-latin.woff2"), 200)
    expected |= dict.fromkeys(("/status", "/config", "/web/a/b.js", "/web/settings.json"), 403)
    async with rigged(StrataEngine(ChainCache())) as rig:
        assert {path: (await rig.http.get(rig.proxy.url + path)).status for path in expected} == expected


@pytest.mark.parametrize("path", HISTORY_FIELDS)
async def test_a_stream_that_strata_opens_before_it_prefills_is_timed_to_its_output(path):
    async with rigged(engine := StrataEngine(ChainCache(), speed=Speed(prefill=100_000))) as rig:
        ledger = rig.proxy.context.state.ledger
        for messages in TURNS:
            body = {"model": "sim", HISTORY_FIELDS[path]: messages, "stream": True}
            engine.model.parallel = 0  # so that it waits in the engine's queue
            async with rig.http.post(rig.proxy.url + path, json=body) as response:
                assert await response.content.readany()
                await until(lambda: engine.model.waiting)
                engine.model.parallel = 1
                engine.model._freed.set()
                await asyncio.wait_for(response.read(), 60)
        await until(lambda: len(ledger.history.records) == len(TURNS))
    # A slow machine only lengthens these times.
    for record, run in zip(ledger.history.records, engine.served, strict=True):
        assert record.first_token >= run.prefill_seconds / 2
    assert engine.served[-1].cached_tokens > 3_900
