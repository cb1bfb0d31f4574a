"""llama.cpp's resumable streams, on the real engine."""

import asyncio
import json

from tests.support.client import client_of

FLAGS = ("--tenant", "ann=key-a", "--tenant", "bob=key-b")
ANN, BOB = {"x-api-key": "key-a"}, {"x-api-key": "key-b"}
NAMED, STREAM = {"X-Conversation-Id": "c::tiny"}, "/v1/stream?conv_id=c::tiny"


def story(tokens):
    messages = [{"role": "user", "content": "Tell a story."}]
    return {"model": "tiny", "messages": messages, "stream": True, "max_tokens": tokens, "ignore_eos": True}


async def looked_up(milepost, headers=None):
    result = await milepost.post({"conversation_ids": ["c"]}, "/v1/streams/lookup", headers=headers)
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
