"""`milepost run -- ollama serve`: on the real Ollama, and on real llama-servers under a stand-in for a later one."""

import json
import os
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from milepost.store.upkeep import maintenance
from rig.dialogues import dialogue
from rig.ollama_server import StandIn
from rig.run_server import engines_under
from rig.same_answers import LEAST_NOISE, MARGIN, difference
from tests.support.client import client_of, until
from tests.support.supervised import supervised

pytestmark = pytest.mark.real

STORE = {"steer": "store"}


@pytest.fixture(autouse=True)
def clean_surroundings(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("MILEPOST_", "OLLAMA_", "LLAMA_")):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)


@asynccontextmanager
async def running(stand_in, **variables):
    async with supervised(stand_in.command, STORE, "ollama", **stand_in.variables, **variables) as run:
        await run.ready()
        yield run


@dataclass
class Chat:
    """A conversation, which keeps each request with its answer."""

    model: str
    stand_in: StandIn
    seed: int = 1
    options: dict = field(default_factory=dict)
    turns: list = field(default_factory=list)

    async def turn(self, run, **fields):
        """Send the next turn, and return the share of its prompt that the runner reused."""
        messages = dialogue(200, 900, 1, self.seed)
        if self.turns:
            request, answer = self.turns[-1]
            messages = [*request["messages"], answer["message"], {"role": "user", "content": "Go on."}]
        options = {"temperature": 0, **self.options}
        request = {"model": self.model, "messages": messages, "options": options, "top_logprobs": 8}
        self.turns.append((request, await post(run.client, request | fields)))
        latest = self.stand_in.runs[-1]
        return latest["cached"] / latest["tokens"]


async def post(client, body, path="/api/chat"):
    result = await client.post(body, path)
    assert result.status == 200, result.body
    return json.loads(result.body)


async def stop(client, model):
    await post(client, {"model": model}, "/api/show")
    await post(client, {"model": model, "keep_alive": "0s"}, "/api/generate")


async def findings(run):
    return [finding["title"] for finding in json.loads((await run.client.get("/admin/stats")).body)["findings"]]


def behind(run):
    """Return a client that reaches Ollama without Milepost."""
    return client_of(f"http://127.0.0.1:{run.sidecar.port}")


def likeliest(answer):
    return {top["id"]: top["logprob"] for top in answer["logprobs"][0]["top_logprobs"]}


@pytest.mark.parametrize(("kind", "name"), [("hybrid", "tiny"), ("attention", "native")])
async def test_a_conversation_outlives_a_side_request_an_unload_a_swap_and_a_restart(tmp_path, kind, name):
    stand_in = StandIn(tmp_path, {name: kind, "other": "window"})
    chat = Chat(name, stand_in, options={"num_ctx": 2048})
    reused = {}
    async with running(stand_in, OLLAMA_MAX_LOADED_MODELS="1") as run:
        await chat.turn(run)
        await post(run.client, {"model": name, "prompt": "A title, please.", "options": chat.options}, "/api/generate")
        await stop(run.client, name)
        assert not run.engines
        reused["unload"] = await chat.turn(run)
        await post(run.client, {"model": "other", "messages": dialogue(20, 50, 1)}, "/v1/chat/completions")
        reused["swap"] = await chat.turn(run)
        assert await run.client.metric("failures_total") == 0
    async with running(stand_in) as run:
        reused["restart"] = await chat.turn(run)
        assert await findings(run) == []
        print(reused, stand_in.runs)  # shown by pytest -s
        assert min(reused.values()) >= 0.95
        assert len({run["runner"] for run in stand_in.runs}) == 5

        async with behind(run) as direct:
            for request, answer in chat.turns[1:]:
                await stop(direct, name)
                cold = await post(direct, request)
                assert stand_in.runs[-1]["cached"] == 0
                assert answer["message"] == cold["message"]
                assert difference(likeliest(answer), likeliest(cold)) <= MARGIN * LEAST_NOISE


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

        failed = await run.client.post({**shared.turns[0][0], "options": {"num_ctx": "many"}}, "/api/chat")
        assert (failed.status, failed.error) == (500, "llama-server process has terminated")


async def test_a_runners_own_port_reaches_no_saved_conversation(tmp_path):
    stand_in = StandIn(tmp_path, {"tiny": "attention"})
    async with running(stand_in) as run:
        for seed in range(2):
            await Chat("tiny", stand_in, seed).turn(run)
        context = run.proxy.context
        names = list(context.state.ledger.store.catalogue.files)
        assert names
        (runner,) = engines_under(os.getpid())
        words = runner.cmdline()
        gate = Path(runner.environ()["LLAMA_ARG_SLOT_SAVE_PATH"])
        async with client_of(f"http://127.0.0.1:{words[words.index('--port') + 1]}") as neighbour:
            await neighbour.post({"filename": "mine.bin"}, "/slots/0?action=save")  # it works only as root
            await context.monitor.check(context.fleet.backends["ollama"])
            assert not (gate / "mine.bin").exists()
            for name in (*names, "mine.bin"):
                assert (await neighbour.post({"filename": name}, "/slots/0?action=restore")).status == 400


async def test_a_runner_that_takes_no_folder_is_left_to_ollama_and_the_user_is_told(tmp_path, log):
    stand_in = StandIn(tmp_path, {"tiny": "attention"}, old=True)
    chat = Chat("tiny", stand_in)
    async with running(stand_in) as run:
        await chat.turn(run)
        assert await chat.turn(run) >= 0.95
        assert list(await run.client.health()) == ["ollama"]
        (title,) = await findings(run)
    assert "too old to be given a folder" in title
    assert [record["event"] for record in log].count(title) == 1
