"""The further ways in which Ollama ends a runner. `make ollama` runs these, and `make test` does not."""

import asyncio

import pytest

from milepost.config import Tenant
from milepost.store.upkeep import maintenance
from rig.dialogues import dialogue
from rig.ollama_server import StandIn
from tests.support.client import until
from tests.support.ollama import Chat, behind, outlive_everything, running, stop

pytestmark = pytest.mark.real


async def test_an_attention_model_with_its_own_template_outlives_an_unload_a_swap_and_a_restart(tmp_path):
    await outlive_everything(tmp_path, "attention", "native")


async def test_a_conversation_outlives_whatever_else_ends_or_takes_its_runner(tmp_path, monkeypatch):
    monkeypatch.setattr(maintenance, "IDLE_SECONDS", 0.0)
    stand_in = StandIn(tmp_path, {"tiny": "hybrid", "copy": "hybrid"})
    timed, resized, shared = (Chat("tiny", stand_in, seed) for seed in range(3))
    async with running(stand_in, OLLAMA_NUM_PARALLEL="2") as run, behind(run) as direct:
        await timed.turn(run)
        await until(lambda: run.proxy.context.state.ledger.store.catalogue.files)
        await stop(direct, "tiny")  # as its own timer does, of which Milepost hears nothing
        assert await timed.turn(run) >= 0.95

        monkeypatch.setattr(maintenance, "IDLE_SECONDS", 1e9)
        await resized.turn(run)
        await Chat("tiny", stand_in, seed=9, options={"num_ctx": 2048}).turn(run)
        assert await resized.turn(run) >= 0.95

        await shared.turn(run)
        await Chat("copy", stand_in, seed=9).turn(run)
        assert stand_in.runs[-1]["runner"] == stand_in.runs[-2]["runner"]
        await stop(direct, "tiny")
        assert await shared.turn(run, keep_alive=0) >= 0.95

        for _ in range(2):  # a stream has no counts, so nothing corrects the estimate of its length
            streamed = {"model": "tiny", "messages": dialogue(200, 1200, 1, seed=7), "stream": True}
            assert (await run.client.post(streamed)).status == 200
            await stop(run.client, "tiny")
        assert stand_in.runs[-1]["cached"] >= 0.95 * stand_in.runs[-1]["tokens"]
        assert await run.client.metric("failures_total") == 0

        failed = await run.client.post({**shared.turns[0][0], "options": {"num_ctx": "many"}}, "/api/chat")
        assert (failed.status, failed.error) == (500, "llama-server process has terminated")


async def test_the_first_tenant_of_a_reload_waits_until_ollama_has_started_again(tmp_path, monkeypatch):
    stand_in = StandIn(tmp_path, {"tiny": "hybrid", "copy": "hybrid"})
    async with running(stand_in) as run:
        await Chat("tiny", stand_in).turn(run)
        monkeypatch.setattr(type(run.sidecar), "lacks_tenants_flags", lambda *_: False)  # as while it is busy
        run.proxy.update(tenants=(Tenant("ann", "hers"),))
        body = {"model": "copy", "messages": dialogue(200, 1200, 1), "max_tokens": 1}
        answer = asyncio.create_task(run.client.post(body, headers={"x-api-key": "hers"}))
        await asyncio.wait([answer], timeout=3)
        assert not answer.done()  # `copy` would run in the runner that holds the others' prompts
        monkeypatch.undo()
        assert (await answer).status == 200
