"""Ollamas behind `milepost serve`."""

import asyncio
import json

import ollama
import openai
import pytest

from milepost.app import serving
from milepost.config import BackendSettings, Settings
from milepost.dialects import ROUTED, ReplyWatcher, Uninterpretable
from rig.dialogues import dialogue, extended
from rig.engines import OllamaEngine
from rig.ollama_server import OllamaServer, StandIn, StandInServer, ollama_command
from rig.simulated import conversation, rigged
from tests.support.client import client_of

TURNS = conversation(500, [200] * 3, "agent")


@pytest.mark.real
async def test_the_official_client_works_through_milepost_and_conversations_keep_to_their_backend(
    launch, tmp_path, milepost_process
):
    servers = await asyncio.gather(*(launch(OllamaServer(tmp_path)) for _ in range(2)))
    for server in servers:
        await server.add("tiny", "attention")
        async with ollama.AsyncClient(server.url) as direct:
            await direct.generate("tiny")  # loads it
    await servers[1].add("other", "attention")
    proxy = await milepost_process(*servers)
    backends = []

    async def note(response):
        backends.append(response.headers.get("x-milepost-backend"))

    async with ollama.AsyncClient(proxy.url, event_hooks={"response": [note]}) as client:
        chats, homes = [conversation(150, [50], name)[0] for name in "xy"], [set(), set()]
        for turn in range(3):
            for chat, home in zip(chats, homes, strict=True):
                parts = [part async for part in await client.chat("tiny", chat, stream=True)]
                assert parts[-1].done
                answer = "".join(part.message.content for part in parts)
                chat += [{"role": "assistant", "content": answer}, {"role": "user", "content": f"Go on, part {turn}."}]
                home.add(backends[-1])
        assert sorted(map(sorted, homes)) == sorted([server.name] for server in servers)

        async with openai.AsyncOpenAI(base_url=f"{proxy.url}/v1", api_key="-") as sdk:
            raw = await sdk.chat.completions.with_raw_response.create(model="tiny", messages=chats[1], max_tokens=2)
        assert {raw.headers["x-milepost-backend"]} == homes[1]
        assert int(raw.headers["x-milepost-predicted-reuse"]) > 0.8 * json.loads(raw.content)["usage"]["prompt_tokens"]

        assert {model.model for model in (await client.list()).models} == {"tiny:latest", "other:latest"}
        assert [model.model for model in (await client.ps()).models] == ["tiny:latest"]
        assert (await client.show("other")).details.family == "llama"
        assert (await client.generate("other", "Once upon a time")).done
        assert backends[-1] == servers[1].name
        with pytest.raises(ollama.ResponseError, match="not served here"):
            await client.chat("absent", chats[0])
    async with client_of(proxy.url) as plain:
        assert await plain.metric("failures_total") == 0

    for name in ("tiny", "other"):  # they have the same weights, so either may be what a server lists
        await ollama_command(proxy.url, tmp_path / "client", "stop", name)
    for server in servers:
        async with ollama.AsyncClient(server.url) as direct:
            while (await direct.ps()).models:  # noqa: ASYNC110 - it unloads after it has answered
                await asyncio.sleep(0.05)


@pytest.mark.parametrize(("path", "keep_alive"), [("/api/generate", "0s"), ("/api/chat", 0)])
async def test_a_model_is_unloaded_wherever_it_is_and_no_other_is(path, keep_alive):
    engines = [OllamaEngine(["sim:latest", "other:latest"]) for _ in range(3)]
    for engine in engines:
        engine.runners.loaded |= {"sim:latest": (), "other:latest": ()}
    async with rigged(*engines) as rig, client_of(rig.proxy.url) as client:
        await rig.chat(TURNS[0], path="/api/chat", keep_alive=0)  # a prompt is for one of them
        assert sum(len(engine.served) for engine in engines) == 1
        answer = await client.post({"model": "sim", "keep_alive": keep_alive}, path)
        assert json.loads(answer.body)["done_reason"] == "unload"
        assert [list(engine.runners.loaded) for engine in engines] == [["other:latest"]] * 3


@pytest.mark.real
async def test_hits_in_the_prompt_cache_of_a_llama_server_runner_are_predicted(launch, tmp_path):
    stand_in = StandIn(tmp_path, {"tiny": "attention"})
    server = await launch(StandInServer(stand_in, tmp_path))
    settings = Settings((BackendSettings(server.url, name="A"),), port=0, drain_timeout=0)
    chats = [dialogue(100, 400, 1, seed) for seed in range(4)]
    predicted = []
    async with serving(settings) as proxy, client_of(proxy.url) as client:
        await proxy.ready()
        for _ in range(3):
            for chat in chats:
                answer = await client.post({"model": "tiny", "messages": chat}, "/api/chat")
                predicted.append(answer.predicted)
            chats = [extended(chat, 60) for chat in chats]
    assert [run["cached"] > 300 for run in stand_in.runs] == [False] * 4 + [True] * 8
    assert predicted == [pytest.approx(run["cached"], abs=0.1 * run["tokens"]) for run in stand_in.runs]


async def test_an_older_runner_is_expected_to_keep_one_conversation():
    async with rigged(OllamaEngine()) as rig:
        await rig.chat(TURNS[0], path="/api/chat")
        await rig.chat(conversation(500, [200], "another")[0], path="/api/chat")
        assert (await rig.chat(TURNS[1], path="/api/chat")).predicted < 10


async def test_a_backend_with_the_model_in_memory_is_preferred():
    cold, warm = OllamaEngine(), OllamaEngine()
    warm.runners.loaded["sim:latest"] = ()
    async with rigged(cold, warm) as rig:
        assert (await rig.chat(TURNS[0], path="/api/chat")).backend == "B"


async def test_an_unload_clears_that_models_mirror_and_no_other():
    async with rigged(engine := OllamaEngine(["one:latest", "two:8b"])) as rig:
        for model in ("one", "two:8b"):
            await rig.chat(TURNS[0], model=model, path="/api/chat")
        del engine.runners.loaded["one:latest"]
        await rig.probe()
        gone, kept, back = [await rig.chat(TURNS[1], model=model) for model in ("one", "two:8b", "one")]
        assert (gone.predicted, gone.reused) == (0, 0)
        assert min(kept.predicted, back.predicted) >= 700

        engine.wipe()
        await rig.probe()
        assert not list(rig.proxy.context.state.ledger.backends["A"].mirror.entries())


@pytest.mark.parametrize("path", ["/api/pull", "/api/create", "/api/push", "/api/copy"])
async def test_routes_that_manage_models_are_refused_in_ollamas_words(path):
    async with rigged(OllamaEngine()) as rig, rig.http.post(rig.proxy.url + path, json={}) as response:
        assert response.status == 403
        assert "--pass" in (await response.json())["error"]


def test_images_thinking_and_tool_calls_are_part_of_the_prompt():
    read = ROUTED["/api/chat"].read
    call = {"function": {"name": "f", "arguments": {"a": 1}}}
    variants = [{}, {"images": ["YQ=="]}, {"images": ["Yg=="]}, {"thinking": "hmm"}, {"tool_calls": [call]}]
    chats = [read({"messages": [{"role": "assistant", "content": "x", **variant}]}) for variant in variants]
    assert len({repr(chat.messages) for chat in chats}) == len(variants)
    assert [chat.media for chat in chats] == [False, True, True, False, False]


def test_generate_is_a_chat_unless_it_is_raw_or_continues_a_context():
    read = ROUTED["/api/generate"].read
    assert [message["role"] for message in read({"system": "s", "prompt": "p"}).messages] == ["system", "user"]
    assert read({"prompt": "p", "raw": True}).parts == ["p"]
    assert read({"prompt": "p", "context": [1, 2]}).parts == [[1, 2], "p"]
    with pytest.raises(Uninterpretable):
        read({"keep_alive": 0})


@pytest.mark.parametrize("context", [3, 300_000])
def test_the_last_line_gives_the_counts_however_long_it_is(context):
    watcher = ReplyWatcher(ROUTED["/api/generate"], streamed=True)
    watcher.feed(b'{"response":"a","done":false}\n')
    assert not watcher.reply.finished
    last = {"done": True, "context": [7] * context, "prompt_eval_count": 9, "prompt_eval_duration": 5 * 10**9}
    watcher.feed(json.dumps(last).encode() + b"\n")
    reply = watcher.close()
    assert (reply.finished, reply.prompt_tokens, reply.cached_tokens, reply.prefill_seconds) == (True, 9, None, 5.0)
