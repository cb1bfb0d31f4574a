"""A KV pool that llama.cpp's slots share, as clients see it."""

import asyncio
import random

from milepost.app import serving
from milepost.config import Settings
from milepost.engines.settings import backend_settings
from rig.agents import say
from rig.paced import Pace
from tests.support.client import client_of, until
from tests.support.scripted import Scripted, hang, like_llama, proxying, sending
from tests.support.wire import chat, delta


def words(count, **fields):
    return chat([say("user", count, random.Random(count))], model="tiny", **fields)


async def test_beside_a_long_reply_a_greeting_passes_a_prompt_that_would_overflow_the_pool(llama):
    engine = await llama("hybrid", "-c", 8192, pace=Pace(prefill=50_000, step_ms=50))
    settings = Settings((backend_settings(url=engine.url, name="X", kv_unified=True),), port=0, drain_timeout=0)
    async with serving(settings) as proxy, client_of(proxy.url) as milepost:
        await proxy.ready()
        async with milepost.open(words(6_260, stream=True, max_tokens=32_000, ignore_eos=True)) as writing:
            await writing.content.readline()
            long = milepost.start(words(3_000, max_tokens=1))
            await milepost.metric_reaches("waiting_by_reason", 1, reason="kv_pool")
            async with milepost.open(words(1, stream=True)) as greeting:
                assert (await greeting.content.readline()).startswith(b"data: ")
            assert not long.done()
        assert (await long).status == 200


async def test_the_room_of_a_cancelled_request_is_given_away_only_once_the_engine_has_dropped_it(llama):
    """With no stream to break, llama.cpp looks for a closed connection only once a second."""
    engine = await llama("hybrid", "-c", 8192, pace=Pace(prefill=50_000, step_ms=50))
    settings = Settings((backend_settings(url=engine.url, name="X", kv_unified=True),), port=0, drain_timeout=0)
    async with serving(settings) as proxy, client_of(proxy.url) as milepost:
        await proxy.ready()
        writing = milepost.start(words(6_260, max_tokens=32_000, ignore_eos=True))
        probed = proxy.context.fleet.backends["X"].engine
        while not (await probed.activity()).generating:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        long = milepost.start(words(3_000, max_tokens=1))
        await milepost.metric_reaches("waiting_by_reason", 1, reason="kv_pool")
        writing.cancel()
        assert (await long).status == 200


async def test_a_reply_takes_up_room_in_the_pool_as_it_is_streamed():
    server, go_on = like_llama(Scripted(kv_unified=True), slots=4), asyncio.Event()
    server.then(sending(delta("a"), go_on, *[delta("a")] * 600, delta("z"), hang))
    async with proxying(server, tokenizer="engine", probe_interval=600) as milepost:
        milepost.proxy.context.state.ledger.backends["X"].context = 1_000
        async with milepost.open(chat("a" * 200, stream=True)) as writing:
            assert (await milepost.post(chat("b" * 400))).status == 200
            go_on.set()
            await writing.content.readuntil(b'"z"')
            later = milepost.start(chat("c" * 400))
            await until(lambda: [row.reason for row in milepost.proxy.context.queue.waiting()] == ["kv_pool"])
        assert (await later).status == 200
