"""`milepost run` before a stand-in for Ollama, and conversations through it."""

import json
import random
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from rig.agents import say
from rig.dialogues import dialogue
from rig.ollama_server import StandIn
from rig.same_answers import LEAST_NOISE, MARGIN, difference
from tests.support.client import client_of
from tests.support.supervised import supervised

STORE = {"steer": "store"}
TURN_TOKENS = 26  # with its reply, enough that a turn which was not saved would show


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
        messages = dialogue(200, 1200, 1, self.seed)
        if self.turns:
            request, answer = self.turns[-1]
            messages = [
                *request["messages"],
                answer["message"],
                say("user", TURN_TOKENS, random.Random(len(self.turns))),
            ]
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
    """List the titles of the findings that say why nothing is saved."""
    stats = json.loads((await run.client.get("/admin/stats")).body)
    return [finding["title"] for finding in stats["findings"] if "saves no" in finding["title"]]


def behind(run):
    """Return a client that reaches Ollama without Milepost."""
    return client_of(f"http://127.0.0.1:{run.sidecar.port}")


def likeliest(answer):
    return {top["id"]: top["logprob"] for top in answer["logprobs"][0]["top_logprobs"]}


async def outlive_everything(folder, kind, name):
    """Check that a conversation outlives a side request and an unload, a swap, and a restart, with cold answers."""
    stand_in = StandIn(folder, {name: kind, "other": "window"})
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
