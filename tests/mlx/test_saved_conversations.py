"""`milepost run` before the real mlx-lm. Each test starts it several times, so `make mlx` runs these."""

import asyncio
import json
import os
import random
import shutil
from dataclasses import dataclass

import aiohttp
import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

from rig.agents import say
from rig.hf_models import hf_model_path
from rig.mlx_server import MlxServer, mlx_environment, mlx_program
from rig.run_server import RunServer
from tests.support.client import client_of

pytestmark = pytest.mark.real

KEY = {"Authorization": "Bearer secret"}


@dataclass
class Answer:
    text: str
    logprobs: list
    tokens: int
    cached: int

    @property
    def reuse(self):
        return self.cached / self.tokens


async def ask(server, messages, **fields):
    body = {"model": "default_model", "messages": messages, "max_tokens": 6, "temperature": 0, "logprobs": True}
    async with client_of(server.url) as client:
        result = await client.post(body | fields, headers=KEY)
    assert result.status == 200, result.body
    answer = json.loads(result.body)
    (choice,), usage = answer["choices"], answer["usage"]
    logprobs = [token["logprob"] for token in choice["logprobs"]["content"]]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return Answer(choice["message"]["content"], logprobs, usage["prompt_tokens"], cached)


class Chat:
    def __init__(self, seed, tokens=900, system_seed=0, **fields):
        self.rng, self.fields = random.Random(seed), fields
        self.messages = [say("system", 300, random.Random(f"system {system_seed}")), say("user", tokens, self.rng)]

    async def turn(self, server):
        self.asked = list(self.messages)
        answer = await ask(server, self.asked, **self.fields)
        self.messages += [{"role": "assistant", "content": answer.text}, say("user", 12, self.rng)]
        return answer


@pytest.fixture
def run(launch, tmp_path):
    def start(model, *flags, program=None, own_flags=(), **variables):
        command = [*(program or [mlx_program()]), "--model", model, *flags]
        env = mlx_environment(tmp_path) | variables
        return launch(RunServer(command, *own_flags, folder=tmp_path, env=env))

    return start


def engine_of(server):
    (engine,) = [
        child
        for child in psutil.Process(server.process.pid).children(recursive=True)
        if any(word.endswith("run_launcher.py") for word in child.cmdline())
    ]
    return engine


def private_url(server):
    words = engine_of(server).cmdline()
    return f"http://127.0.0.1:{words[words.index('--port') + 1]}"


def saved_files(tmp_path):
    return [path for path in (tmp_path / "cache").rglob("milepost-*.bin") if "marker" not in path.name]


def change_weights(model):
    weights = load_file(model / "model.safetensors")
    weights["model.embed_tokens.weight"] *= np.float32(1.5)
    save_file(weights, model / "model.safetensors", metadata={"format": "pt"})


@pytest.mark.parametrize("kind", ["attention", "hybrid", "window"])
async def test_the_turn_after_a_side_request_and_a_restart_is_reused_and_answers_as_a_cold_one(
    kind, run, launch, tmp_path
):
    chat = Chat(1)
    first = await run(hf_model_path(kind))
    await chat.turn(first)
    await chat.turn(first)
    await ask(first, [say("user", 200, random.Random(2))])
    await first.press_ctrl_c()
    assert {path.stat().st_mode & 0o777 for path in saved_files(tmp_path)} == {0o600}

    second = await run(hf_model_path(kind))
    restored = await chat.turn(second)
    sibling = await Chat(3, 100).turn(second)
    await second.press_ctrl_c()
    cold = await ask(await launch(MlxServer(kind, folder=tmp_path)), chat.asked)
    print(f"{kind}: {restored.cached} of {restored.tokens} reused; a new conversation reused {sibling.cached}")
    assert restored.reuse >= 0.95
    assert sibling.cached >= 300
    assert (cold.cached, cold.text) == (0, restored.text)
    assert restored.logprobs == pytest.approx(cold.logprobs, abs=1e-3)


async def test_conversations_that_push_each_other_out_come_back_from_their_files(run):
    server = await run(hf_model_path("hybrid"), "--prompt-cache-size", 4)
    chats = [Chat(seed) for seed in range(4)]
    for chat in chats:
        await chat.turn(server)
    assert [(await chat.turn(server)).reuse >= 0.95 for chat in chats] == [True] * 4
    answers = await asyncio.gather(*(chat.turn(server) for chat in chats))
    print("all at once:", [answer.cached for answer in answers])  # which wins a race for the cache is not fixed
    assert "another client" not in server.log()


async def test_a_stream_that_reports_no_usage_is_saved_too(run):
    chat = Chat(1)
    first = await run(hf_model_path("hybrid"))
    async with client_of(first.url) as client:
        await client.post({"model": "default_model", "messages": chat.messages, "max_tokens": 200, "stream": True})
    await first.press_ctrl_c()
    assert (await chat.turn(await run(hf_model_path("hybrid")))).reuse >= 0.95


async def test_a_first_reply_that_is_cancelled_is_saved_too(run):
    chat = Chat(1)
    first = await run(hf_model_path("hybrid"))
    body = {"model": "default_model", "messages": chat.messages, "max_tokens": 20_000, "stream": True}
    async with client_of(first.url) as client, client.open(body) as response:
        async for line in response.content:
            if line.startswith(b"data:"):
                break
    await first.press_ctrl_c()
    assert (await chat.turn(await run(hf_model_path("hybrid")))).reuse >= 0.95


async def test_files_serve_only_the_flags_and_weights_that_made_them(run, tmp_path):
    model = shutil.copytree(hf_model_path("attention"), tmp_path / "model")
    quantized = ("--kv-bits", 8, "--quantized-kv-start", 0)
    chat = Chat(1, 400)

    async def reuse(*flags):
        server = await run(model, *flags)
        answer = await chat.turn(server)
        await server.press_ctrl_c()
        return answer.reuse

    assert await reuse(*quantized) == 0
    assert await reuse("--draft-model", model) == 0
    assert await reuse(*quantized, "--temp", 0.5) > 0.85
    assert await reuse("--draft-model", model) > 0.85
    change_weights(model)
    assert await reuse(*quantized) == 0


async def test_a_model_that_is_swapped_in_finds_its_own_files_until_its_weights_change(run, tmp_path):
    repository = tmp_path / "hub" / "models--someone--other"
    other = shutil.copytree(hf_model_path("attention"), repository / "snapshots" / ("0" * 40))
    (other / "model.safetensors.index.json").write_text("{}")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    chats = [Chat(1), Chat(1, model="someone/other")]

    async def reuses():
        server = await run(hf_model_path("hybrid"))
        answers = [await chat.turn(server) for chat in chats]
        await server.press_ctrl_c()
        return [round(answer.reuse) for answer in answers]

    assert await reuses() == [0, 0]
    assert await reuses() == [1, 1]
    change_weights(other)
    assert await reuses() == [1, 0]


async def test_the_private_port_wants_the_key_and_no_client_reaches_the_slots(run):
    program = [mlx_program("python"), "-m", "mlx_lm.server"]
    server = await run(hf_model_path("attention"), program=program, own_flags=["--api-key", "secret"])
    await ask(server, [say("user", 20, random.Random(1))])
    async with aiohttp.ClientSession() as http:
        async with http.get(f"{private_url(server)}/v1/models") as direct:
            assert direct.status == 401
        body = {"filename": "milepost-0-0.bin"}
        async with http.post(f"{server.url}/slots/0?action=save", json=body, headers=KEY) as relayed:
            assert relayed.status in (403, 404)


UNFIT = {
    "lacks a function": "del mlx_lm.utils.hf_repo_to_path",
    "loses the values": (
        "stock = mlx_lm.models.cache.KVCache.state\n"
        "set_state = lambda self, state: stock.fset(self, (state[0], -9 * state[1], state[2]))\n"
        "mlx_lm.models.cache.KVCache.state = property(stock.fget, set_state)"
    ),
}


@pytest.mark.parametrize("fault", UNFIT)
async def test_a_version_that_does_not_fit_runs_plain_behind_the_key_and_says_so(fault, run, tmp_path):
    (tmp_path / "patches").mkdir()
    patch = "import sys\nif 'run_launcher' in sys.argv[0]:\n    import mlx_lm.server\n    exec(%r)\n"
    (tmp_path / "patches" / "sitecustomize.py").write_text(patch % UNFIT[fault])
    server = await run(hf_model_path("attention"), PYTHONPATH=f"{tmp_path / 'patches'}:{os.environ['PYTHONPATH']}")
    chat = Chat(1, 200)
    await chat.turn(server)
    assert (await chat.turn(server)).reuse > 0.9
    async with aiohttp.ClientSession() as http, http.get(f"{private_url(server)}/health") as direct:
        assert direct.status == 401
    await server.press_ctrl_c()
    assert "mlx-lm runs plain" in server.log()
    assert "no checkpoints are saved for this backend" in server.log()
    assert saved_files(tmp_path) == []
