"""llama.cpp's router mode, on the real server."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest

from milepost.admin.checkup import checkup
from milepost.app import serving
from milepost.config import BackendSettings, Settings
from milepost.engines.llamacpp.probe import LONG
from rig.router import Conversation, LlamaRouter
from tests.support.client import client_of, until
from tests.support.wire import chat

pytestmark = pytest.mark.real

FLAGS = ("-c", 4096, "-np", 1, "--cache-ram", 0, "--ctx-checkpoints", 7)


def settings_for(router, **more):
    given = {"steer": "store", "checkpoint_dir": router.slots, "probe_interval": 0.2, **more}
    return Settings((BackendSettings(router.url, "R"),), port=0, drain_timeout=0, **given)


@asynccontextmanager
async def in_front_of(router, **more):
    async with serving(settings_for(router, **more)) as proxy, client_of(proxy.url) as milepost:
        await proxy.ready()
        milepost.backends = proxy.context.fleet.backends
        yield milepost


async def resumes(conversation, milepost):
    earlier = conversation.tokens
    await conversation.turn(milepost.url, 200)
    return conversation.cached > 0.95 * earlier


async def test_conversations_outlast_swaps_and_unloads_and_nothing_but_a_request_loads_a_model(launch, tmp_path):
    router = await launch(LlamaRouter({"a": "hybrid", "b": "attention"}, "--models-max", 1, *FLAGS, folder=tmp_path))
    a, b = Conversation.begin("a", 1500), Conversation.begin("b", 1500)
    kept = {"state_dir": tmp_path / "state", "aliases": (("claude-*", "b"),)}
    async with in_front_of(router, passes=("/models/unload",), **kept) as milepost:
        assert await milepost.health() == {"R": "up", "R/a": "unloaded", "R/b": "unloaded"}
        assert (await milepost.post(chat(model="c"))).status == 404
        assert (await milepost.post(chat(model="a"), params={"autoload": "false"})).status == 400
        assert await router.loaded() == []

        b.model = "claude-haiku"
        for conversation in (a, b):
            await conversation.turn(milepost.url, 200)
        assert await resumes(a, milepost)
        assert await router.tokens_read("a") - (a.tokens - a.cached) < len(LONG) / 10
        options = milepost.backends["R/a"].engine.options
        assert (options.cache_ram, options.ctx_checkpoints, options.kv_unified) == (0, 7, False)
        assert await resumes(b, milepost)

        assert (await milepost.post({"model": "b"}, "/models/unload")).status == 200
        await until(lambda: milepost.backends["R/b"].unloaded)
        assert await resumes(b, milepost)

    async with in_front_of(router, **kept) as milepost:
        assert await resumes(a, milepost)
        assert await router.tokens_read("a") - (a.tokens - a.cached) < len(LONG) / 10
        await milepost.post(chat(model="b", max_tokens=1))

    checks = {each.subject: each.message async for each in checkup(settings_for(router, steer="hints"), trial=False)}
    assert "is not loaded" in checks["R/a"]
    assert checks["R/b"] == "can save checkpoints"
    assert checks["tokenizer for b"] == "engine, exact"
    assert await router.loaded() == ["b"]


async def test_a_swap_waits_for_the_other_models_reply_and_a_burst_for_both_models_is_served(launch, tmp_path):
    router = await launch(LlamaRouter({"a": "hybrid", "b": "attention"}, "--models-max", 1, *FLAGS, folder=tmp_path))
    long = chat(model="a", stream=True, max_tokens=100, grammar='root ::= "a"{1000}')
    async with in_front_of(router) as milepost:
        async with milepost.open(long) as running:
            assert (await running.content.readline()).startswith(b"data: ")
            waiting = [milepost.start(chat(f"{n}", model=model, max_tokens=1)) for n, model in enumerate("babab")]
            events = (await running.read()).split(b"data: ")
        assert json.loads(events[-2])["timings"]["predicted_n"] == 100
        assert [result.backend[-1] for result in await asyncio.gather(*waiting) if result.status == 200] == [*"babab"]


async def test_saving_the_least_recently_used_model_does_not_get_another_evicted(launch, tmp_path):
    router = await launch(LlamaRouter(dict.fromkeys("abc", "attention"), "--models-max", 2, *FLAGS, folder=tmp_path))
    a = Conversation.begin("a", 1500)
    async with in_front_of(router) as milepost:
        await a.turn(milepost.url, 200)
        await milepost.post(chat(model="b", max_tokens=1))
        await a.turn(milepost.url, 200)  # too little for a save while it is idle
        for model in "bc":
            await milepost.post(chat(model=model, max_tokens=1))
        assert await router.loaded() == ["b", "c"]
        assert await resumes(a, milepost)


@pytest.mark.parametrize(
    ("flags", "variables"),
    [(["--override-kv", "gemma3.attention.sliding_window=int:500"], {}), ([], {"LLAMA_ARG_ROPE_FREQ_SCALE": "0.99"})],
)
async def test_a_model_that_comes_back_with_other_settings_gets_no_earlier_file(launch, tmp_path, flags, variables):
    router = await launch(LlamaRouter({"a": "window"}, *FLAGS, "--batch-size", 512, folder=tmp_path))
    a = Conversation.begin("a", 1500)
    async with in_front_of(router, state_dir=tmp_path / "state") as milepost:
        await a.turn(milepost.url, 200)
    assert any("marker" not in path.name for path in router.slots.rglob("milepost-*.bin"))
    router.command += flags
    router.env |= variables
    await router.restart()
    async with in_front_of(router, state_dir=tmp_path / "state") as milepost:
        await a.turn(milepost.url, 200)
    assert a.cached == 0


async def test_a_model_that_cannot_be_loaded_gets_the_routers_error(launch, tmp_path):
    router = LlamaRouter({}, folder=tmp_path)
    (tmp_path / "models" / "broken.gguf").write_bytes(b"GGUF")
    async with in_front_of(await launch(router)) as milepost:
        result = await milepost.post(chat(model="broken"))
    assert (result.status, result.error["code"]) == (500, "model_not_loaded")
    assert "failed to load" in result.error["message"]
