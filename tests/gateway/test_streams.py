"""llama.cpp's resumable streams, on the real engine."""

import asyncio
import json
from types import SimpleNamespace

from milepost.app import serving
from milepost.config import BackendSettings, Settings
from milepost.engines.client import BackendClient
from tests.support.client import client_of

FLAGS = ("--tenant", "ann=key-a", "--tenant", "bob=key-b")
ANN, BOB = {"x-api-key": "key-a"}, {"x-api-key": "key-b"}
NAMED, STREAM = {"X-Conversation-Id": "c::tiny"}, "/v1/stream?conv_id=c::tiny"
LOOKUP = "/v1/streams/lookup"


def story(tokens):
    messages = [{"role": "user", "content": "Tell a story."}]
    return {"model": "tiny", "messages": messages, "stream": True, "max_tokens": tokens, "ignore_eos": True}


async def looked_up(milepost, headers=None):
    result = await milepost.post({"conversation_ids": ["c"]}, LOOKUP, headers=headers)
    return {each["conversation_id"]: each["is_done"] for each in json.loads(result.body)}


async def test_a_stream_is_its_tenant_s_alone_through_any_milepost(llama, milepost_process):
    engines = [await llama("attention") for _ in range(2)]
    one, other = await milepost_process(*engines, *FLAGS), await milepost_process(*reversed(engines), *FLAGS)
    async with client_of(one.url) as first, client_of(other.url) as second:
        told = await first.post(story(8), headers=ANN | NAMED)
        for milepost in (first, second):
            assert (await milepost.get(STREAM, headers=BOB)).status == 404
            assert (await milepost.post(None, STREAM, "DELETE", headers=BOB)).status == 404
            assert await looked_up(milepost, BOB) == {}
        await first.post(story(2), headers=BOB | NAMED)  # and the same id replaces nothing of hers
        assert await looked_up(second, ANN) == {"c::tiny": True}
        assert (await second.get(STREAM, headers=ANN)).body == told.body
        assert (await second.get(f"{STREAM}&from=10", headers=ANN)).body == told.body[10:]


async def test_a_stream_that_outlives_its_client_counts_as_running_until_it_is_stopped(llama, milepost_process):
    engine = await llama("attention", "-np", "1", "-c", "65536")
    async with client_of((await milepost_process(engine)).url) as milepost, client_of(engine.url) as direct:
        async with milepost.open(story(60_000), headers=NAMED) as response:
            await response.content.readany()
            response.close()
        await asyncio.sleep(0.5)
        assert await looked_up(milepost) == {"c::tiny": False}
        assert await milepost.metric("in_flight") == 1
        assert (await milepost.post(None, STREAM, "DELETE")).status == 204
        await milepost.metric_reaches("in_flight", 0)
        assert (await milepost.post(story(2))).status == 200
        assert not json.loads((await direct.get("/slots")).body)[0]["is_processing"]


async def test_an_id_that_is_no_string_is_passed_over_whether_a_client_or_a_backend_gives_it(llama, monkeypatch):
    odd = [7, None, ["c"], {"c": 1}]
    listed = [{"conversation_id": name} for name in odd]
    listed += [{"conversation_id": "c", "started_at": "now"}, {"conversation_id": "d", "started_at": 1}]
    asked = []
    call = BackendClient.call

    async def answer(client, path, body=None, **options):
        if path != LOOKUP:
            return await call(client, path, body, **options)
        asked.append(body["conversation_ids"])
        return SimpleNamespace(body=listed)

    monkeypatch.setattr(BackendClient, "call", answer)
    engine = await llama("attention", "-c", 512)
    async with serving(Settings((BackendSettings(engine.url, "A"),), port=0)) as proxy, client_of(proxy.url) as client:
        await proxy.ready()
        result = await client.post({"conversation_ids": [*odd, "c", "d"]}, LOOKUP)
    assert (result.status, asked) == (200, [["c", "d"]])
    assert [found["conversation_id"] for found in json.loads(result.body)] == ["c", "d"]
