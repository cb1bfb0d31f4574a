"""What a tenant makes, a tenant owns, and no tenant's cache serves another."""

import json
import random
import re

import pytest

from milepost.config import Tenant
from rig.agents import FRAME_TOKENS, say
from rig.dialogues import dialogue, extended
from rig.one_server import MOUNTED
from tests.support.client import client_of
from tests.support.scripted import Scripted, proxying
from tests.support.wire import chat

TENANTS = (Tenant("ann", "key-a"), Tenant("bob", "key-b"))
FLAGS = ("--tenant", "ann=key-a", "--tenant", "bob=key-b")
ANN, BOB = {"x-api-key": "key-a"}, {"x-api-key": "key-b"}
RESPONSES = "/v1/responses"
SYSTEM_TOKENS = 300
SECRET = dialogue(SYSTEM_TOKENS, 1200, 2)


async def respond(milepost, headers, **fields):
    result = await milepost.post({"input": "Go on.", **fields}, RESPONSES, headers=headers)
    return re.search(rb"resp_\w+", result.body)[0].decode()


async def uses_of(milepost, name, headers):
    """The status of each way to name a stored response."""
    calls = [("GET", f"/{name}", None), ("GET", f"/{name}/input_items", None), ("POST", f"/{name}/cancel", None)]
    calls += [("DELETE", f"/{name}", None)]
    calls += [("POST", path, {"input": "More.", "previous_response_id": name}) for path in ("", "/compact")]
    calls += [("POST", "", {"input": "Mine now.", "request_id": name})]
    return {
        (await milepost.post(body, RESPONSES + path, method, headers=headers)).status for method, path, body in calls
    }


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
async def test_d1_a_stored_response_is_its_tenant_s_alone_and_stays_so_after_a_restart(tmp_path, stream):
    settings = {"tenants": TENANTS, "api_key": "key-c", "state_dir": tmp_path}
    async with Scripted(tenants=("ann", "bob")) as x:
        async with proxying(x, **settings) as milepost:
            name = await respond(milepost, ANN, stream=stream)
            assert await uses_of(milepost, name, BOB) == {404}
        await x.start()
        async with proxying(x, **settings) as milepost:
            assert await uses_of(milepost, name, BOB) == {404}
            assert await uses_of(milepost, name, {"x-api-key": "key-c"}) == {404}
            assert (await milepost.get(f"{RESPONSES}/resp_nobodys", headers=BOB)).status == 404
            assert len(x.calls) == 1
            assert await uses_of(milepost, name, ANN) == {200}


async def test_d3_an_engine_without_a_salt_serves_one_tenant_even_after_a_restart(tmp_path):
    async with Scripted() as x:
        async with proxying(x, tenants=TENANTS, state_dir=tmp_path) as milepost:
            assert (await milepost.post(chat(), headers=BOB)).status == 200
        await x.start()
        async with proxying(x, tenants=TENANTS, state_dir=tmp_path) as milepost:
            refused = await milepost.post(chat(), headers=ANN)
            embedding = await milepost.post({"input": "x"}, "/v1/embeddings", headers=ANN)
            assert (await milepost.post(chat(), headers=BOB)).status == 200
    assert (refused.status, embedding.status, refused.error["code"]) == (403, 403, "no_backend_for_tenant")
    assert "cannot keep two tenants' caches apart" in refused.error["message"]


async def test_d3_tenants_get_backends_of_their_own_and_a_table_can_name_others():
    async with proxying(Scripted(), Scripted(), Scripted(tenants=("bob",)), tenants=TENANTS) as milepost:
        used = {}
        for name, headers in (("ann", ANN), ("bob", BOB)):
            started = [milepost.start(chat(f"{name} {number}"), headers=headers) for number in range(12)]
            used[name] = {(await each).backend for each in started}
    assert used["ann"] == {"X"}
    assert used["bob"] <= {"Y", "Z"}


async def cached(milepost, headers, messages, dialect="chat", **fields):
    """How many tokens the engine says that it reused."""
    path, body = "/v1/chat/completions", {"messages": messages, "max_tokens": 4}
    if dialect == "messages":
        path, body = "/v1/messages", {"system": messages[0]["content"], "messages": messages[1:], "max_tokens": 4}
    elif dialect == "responses":
        path, body = RESPONSES, {"input": [{"type": "message", **each} for each in messages], "max_output_tokens": 4}
    result = await milepost.post({"model": "tiny", **body, **fields}, path, headers=headers)
    assert result.status == 200, result.body
    found = re.findall(r'"(?:cached_tokens|cache_read_input_tokens|cache_n)":(\d+)', result.body.decode())
    return max(map(int, found))


@pytest.mark.parametrize("engine_flags", [("-np", "1"), ("-np", "2"), ()], ids=["one slot", "two", "unified"])
async def test_d3_on_one_llama_cpp_a_tenant_matches_nothing_of_another_s(llama, milepost_process, engine_flags):
    proxy = await milepost_process(await llama("attention", *engine_flags), *FLAGS)
    forcing = {"cache_prompt": True, "extra_params": {"cache_prompt": True}}
    tries = [("chat", {}), ("chat", {"id_slot": 0}), ("chat", {"id_slot": 1}), ("chat", {"cache_prompt": True})]
    tries += [("messages", {}), ("messages", forcing), ("responses", {}), ("responses", forcing)]
    async with client_of(proxy.url) as milepost:
        for number, (route, fields) in enumerate(tries):
            secret = dialogue(200, 600, 2, seed=number)
            await cached(milepost, ANN, secret, route)
            assert await cached(milepost, BOB, secret, route, **fields) == 0


@pytest.mark.parametrize("output_tokens", [4, 1500])
async def test_d3_a_tenant_s_own_start_does_not_draw_another_s_longer_prompt_from_the_prompt_cache(
    llama, milepost_process, output_tokens
):
    proxy = await milepost_process(await llama("attention", "-np", "1"), *FLAGS)
    async with client_of(proxy.url) as milepost:
        await cached(milepost, ANN, SECRET)
        own = [SECRET[0], say("user", 900 if output_tokens == 4 else 20, random.Random(9))]
        await cached(milepost, BOB, own, max_tokens=output_tokens, ignore_eos=True)
        assert await cached(milepost, BOB, SECRET) <= SYSTEM_TOKENS + 2 * FRAME_TOKENS  # up to where the user speaks


@pytest.mark.parametrize("store", [False, True])
async def test_d3_each_tenant_of_one_llama_cpp_resumes_its_own_conversation(llama, milepost_process, tmp_path, store):
    engine = await llama("hybrid", "-np", 1 if store else 2, "--slot-save-path", tmp_path)
    proxy = await milepost_process(engine, *FLAGS, *[*MOUNTED[:-1], tmp_path] * store)
    async with client_of(proxy.url) as milepost:
        assert [await cached(milepost, who, SECRET) for who in (ANN, BOB)] == [0, 0]
        for who in (ANN, BOB):
            assert await cached(milepost, who, extended(SECRET, 100)) > 1150


async def test_a_completion_is_controlled_by_its_tenant_alone(llama, milepost_process):
    proxy = await milepost_process(await llama("attention"), *FLAGS)
    body = {"messages": SECRET[:2], "stream": True, "reasoning_control": True, "max_tokens": 4}
    async with client_of(proxy.url) as milepost:
        first = json.loads((await milepost.post(body, headers=ANN)).body.splitlines()[0].removeprefix(b"data: "))
        order = {"id": first["id"], "action": "reasoning_end"}
        answers = [await milepost.post(order, "/v1/chat/completions/control", headers=who) for who in (ANN, BOB)]
    assert [answer.status for answer in answers] == [200, 404]
