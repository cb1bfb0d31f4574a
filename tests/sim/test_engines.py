import asyncio
import json

import aiohttp
import openai
import pytest

from milepost.sim.model import REPLY, tokenize
from milepost.sim.server import LlamaServer
from rig.engines import EntryCache, LlamaEngine, PagedCache, PlainEngine, SlotCache, Speed
from rig.engines.template import render

HELLO = [{"role": "user", "content": "one two three"}]


@pytest.fixture
async def http():
    async with aiohttp.ClientSession() as session:
        yield session


async def post(http, url, **body):
    async with http.post(url, json=body) as response:
        return await response.json()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the SDK frowns on completions
async def test_the_openai_sdk_chats_and_completes_streamed_and_not():
    async with PlainEngine(EntryCache()) as engine, openai.AsyncOpenAI(base_url=f"{engine.url}/v1", api_key="-") as sdk:
        whole = await sdk.chat.completions.create(model="sim", messages=HELLO)
        streaming = {"model": "sim", "stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = [chunk async for chunk in await sdk.chat.completions.create(messages=HELLO, **streaming)]
        short = await sdk.completions.create(model="sim", prompt="a b c", max_tokens=2)
        *parts, _ = [part async for part in await sdk.completions.create(prompt="a b c d", **streaming)]

    assert whole.choices[0].message.content == REPLY
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == REPLY
    assert "".join(part.choices[0].text for part in parts) == REPLY
    assert (short.choices[0].text, short.choices[0].finish_reason) == ("This is", "length")
    assert last.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1
    assert engine.tokens_read == whole.usage.prompt_tokens + 1 + 3 + 1


async def test_template_and_tokenize_routes_give_the_count_that_chat_reports(http):
    async with LlamaEngine(SlotCache()) as engine:
        prompt = (await post(http, f"{engine.url}/apply-template", messages=HELLO))["prompt"]
        tokens = (await post(http, f"{engine.url}/tokenize", content=prompt, with_pieces=True))["tokens"]
        completion = await post(http, f"{engine.url}/v1/chat/completions", messages=HELLO)
        metrics = await (await http.get(f"{engine.url}/metrics")).text()
    assert "".join(token["piece"] for token in tokens) == prompt
    assert completion["usage"]["prompt_tokens"] == completion["timings"]["prompt_n"] == len(tokens) == 11
    assert "llamacpp:prompt_tokens_total 11\n" in metrics


async def test_a_request_waits_for_its_busy_slot_until_the_holder_hangs_up(http):
    async with LlamaEngine(SlotCache(2), speed=Speed(prefill=0.001)) as engine:
        url = f"{engine.url}/v1/completions"
        first, second = (asyncio.create_task(post(http, url, prompt="a", id_slot=1)) for _ in range(2))
        while not engine.model.waiting:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        slots = await (await http.get(f"{engine.url}/slots")).json()
        assert [slot["is_processing"] for slot in slots] == [False, True]
        engine.model.speed = Speed()
        first.cancel()
        assert (await second)["choices"][0]["text"] == REPLY


async def test_a_simulated_engine_s_restart_keeps_the_port_and_loses_the_cache(http):
    engine, urls = PlainEngine(PagedCache(block_size=1)), set()
    for _ in range(2):
        async with engine:
            urls.add(engine.url)
            await post(http, f"{engine.url}/v1/chat/completions", messages=HELLO)
    assert len(urls) == 1
    assert [run.cached_tokens for run in engine.served] == [0, 0]


async def test_llama_cpp_restarted_with_a_smaller_prompt_cache_keeps_less(http):
    async def reuse_after_a_side_request():
        for prompt in ([7] * 100, [8], [7] * 101):
            completion = await post(http, f"{engine.url}/completion", prompt=prompt, n_predict=0)
        return completion["timings"]["cache_n"]

    async with LlamaEngine(SlotCache(host_tokens=1000)) as engine:
        assert await reuse_after_a_side_request() == 100
        await engine.restart(SlotCache(host_tokens=50))
        assert await reuse_after_a_side_request() == 0


async def test_llama_cpp_checkpoints_a_user_message_only_on_its_chat_route(http):
    chats = [
        [{"role": "system", "content": "rule " * 50}, {"role": "user", "content": word * 20}] for word in ("a ", "b ")
    ]
    async with LlamaEngine(SlotCache(2, hybrid=True)) as engine:
        for messages in chats:
            chat = await post(http, f"{engine.url}/v1/chat/completions", messages=messages, id_slot=0)
            raw = await post(http, f"{engine.url}/completion", prompt=render({"messages": messages}), id_slot=1)
    assert chat["timings"]["cache_n"] == len(
        tokenize(render({"messages": chats[0][:1], "add_generation_prompt": False}))
    )
    assert raw["timings"]["cache_n"] == 0


@pytest.mark.parametrize("body", ["{", "[]", "{}", '{"messages": [1]}', json.dumps({"messages": HELLO * 9})])
async def test_a_malformed_or_overlong_request_gets_400(http, body):
    async with PlainEngine(EntryCache(), context=50) as engine:
        response = await http.post(f"{engine.url}/v1/chat/completions", data=body)
        assert (await response.json())["error"]["code"] == response.status == 400


def test_reasoning_is_dropped_once_the_user_speaks_again():
    loop = [*HELLO, {"role": "assistant", "content": None, "reasoning_content": "hmm"}]
    assert "hmm" in render({"messages": loop})
    assert "hmm" not in render({"messages": loop + HELLO})
    assert "hmm" in render({"messages": loop + HELLO, "chat_template_kwargs": {"preserve_thinking": True}})


async def test_the_demos_server_chats_streamed_and_not_and_reuses_its_output(http):
    server = LlamaServer(SlotCache(hybrid=True), name="sim")
    async with server.listening() as url, openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="-") as sdk:
        whole = await sdk.chat.completions.create(model="sim", messages=HELLO)
        second = [*HELLO, {"role": "assistant", "content": whole.choices[0].message.content}, *HELLO]
        (chunk,) = [each async for each in await sdk.chat.completions.create(model="sim", messages=second, stream=True)]
        refusal = await post(http, f"{url}/v1/chat/completions", messages=[1])
    assert chunk.choices[0].delta.content == REPLY
    assert chunk.timings["cache_n"] == whole.usage.total_tokens - 1
    assert server.prefilled == whole.usage.prompt_tokens + chunk.timings["prompt_n"]
    assert refusal["error"]["code"] == 400
