"""The real vLLM's counts, events and ranks, against Milepost and against the simulated vLLM."""

import asyncio
import random

import aiohttp
import pytest

from rig.agents import say
from rig.engines import PagedCache, VllmEngine
from rig.servers import counter
from rig.vllm_server import VllmServer
from tests.support.admin import admin

BLOCK, CAPACITY = 128, 5_120 - 128  # one block is never handed out
SCHEMA = {"type": "object", "properties": {}}
TEXT = say("user", 400, random.Random(1))["content"]
BLOCKS = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
REQUESTS = {
    "/v1/chat/completions": {
        "messages": [{"role": "user", "content": TEXT}],
        "tools": [{"type": "function", "function": {"name": "ls", "parameters": SCHEMA, "strict": False}}],
        "max_tokens": 1,
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": "x-anthropic-billing-header: cc_version=1.a; cch=12345;"}, *BLOCKS],
        "messages": [
            {"role": "user", "content": TEXT},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "ls", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": BLOCKS}]},
        ],
        "tools": [{"name": "ls", "input_schema": SCHEMA}],
        "max_tokens": 1,
    },
    "/v1/responses": {
        "input": TEXT,
        "tools": [{"type": "function", "name": "ls", "parameters": SCHEMA, "strict": False}],
        "max_output_tokens": 1,
    },
}


async def post(server, path, body, **headers):
    async with aiohttp.ClientSession(raise_for_status=True) as http:
        response = await http.post(server.url + path, json={"model": "tiny", "temperature": 0, **body}, headers=headers)
        return (await response.json())["usage"], response.headers


async def complete(server, prompt):
    """Gives the cached tokens, and Milepost's prediction of them."""
    usage, headers = await post(server, "/v1/completions", {"prompt": prompt, "max_tokens": 1})
    return usage["prompt_tokens_details"]["cached_tokens"], int(headers.get("x-milepost-predicted-reuse", 0))


async def following(proxy):
    async with asyncio.timeout(10):
        while "kv_events" not in (await admin(proxy, "GET", "backends"))["items"][-1]["abilities"]:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    return proxy


def ids(seed, length):
    return random.Random(seed).choices(range(100, 40_000), k=length)


async def test_each_dialects_request_is_counted_as_the_client_sent_it(vllm, milepost_process):
    proxy = await milepost_process(vllm)
    for path, body in REQUESTS.items():
        explained = await admin(proxy, "POST", f"explain?path={path}", {"model": "tiny", **body})
        usage, _ = await post(proxy, path, body)
        _, again = await post(proxy, path, body)
        names = ("prompt_tokens", "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
        tokens = sum(usage.get(name, 0) for name in names)
        assert (explained["prompt_tokens"], int(again["x-milepost-prompt-tokens"])) == (tokens, tokens), path


async def test_milepost_and_the_simulation_follow_it_through_greedy_retries_and_eviction(vllm, milepost_process):
    proxy, kept = await following(await milepost_process(vllm)), ids("kept", 20 * BLOCK)
    prompts = [kept[: 7 * BLOCK], kept[: 7 * BLOCK]]
    for number in range(1, 4):
        prompts += [ids(number, 14 * BLOCK + 5), kept[: (7 + number) * BLOCK + 5]]
    prompts += [ids("flood", 31 * BLOCK + 5), kept]
    async with VllmEngine(PagedCache(CAPACITY - BLOCK, block_size=BLOCK)) as sim:  # it has no part-filled block
        rows = [(*await complete(proxy, prompt), (await complete(sim, prompt))[0]) for prompt in prompts]
    assert [row for row in rows if len(set(row)) > 1] == []
    assert 0 < rows[-1][0] < 10 * BLOCK


@pytest.mark.timeout(240)
async def test_a_conversation_keeps_its_data_parallel_rank(launch, milepost_process, tmp_path):
    flags = ("--data-parallel-size=2", "--api-server-count=1", "--data-parallel-address=127.0.0.1")
    server = await launch(VllmServer("attention", *flags, folder=tmp_path, events=True))
    proxy, prompt = await following(await milepost_process(server)), ids("agent", 8 * BLOCK + 5)
    rows = [await complete(proxy, prompt[: turn * BLOCK + 5]) for turn in range(3, 8)]
    assert rows == [(0, 0), *((turn * BLOCK,) * 2 for turn in range(3, 7))]

    def served():
        return asyncio.gather(*(counter(server.url, "vllm:request_success_total", engine=rank) for rank in "01"))

    assert await served() == [5, 0]
    _, headers = await post(
        proxy, "/v1/completions", {"prompt": prompt, "max_tokens": 1}, **{"X-data-parallel-rank": "1"}
    )
    assert (headers["x-milepost-backend"], await served()) == (f"{server.name}/1", [5, 1])
