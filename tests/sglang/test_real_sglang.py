"""A real SGLang: its key under `milepost run`, its counts and its KV events, and the simulation beside it."""

import asyncio
import json
import random
from pathlib import Path

import aiohttp
import msgspec
import psutil
import pytest

from milepost.admin.checkup import checkup
from milepost.config import BackendSettings, Settings
from rig.agents import say
from rig.engines import PagedCache, SglangEngine
from rig.servers import LOOPBACK
from rig.sglang_server import SglangRun, SglangServer, shared_memory_files
from tests.support.admin import admin
from tests.support.client import CHAT

pytestmark = pytest.mark.timeout(1200)
STREAM = {"stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    server = SglangRun("--probe-timeout=60", folder=tmp_path_factory.mktemp("sglang"))
    asyncio.run(server.start())
    yield server
    left_behind = shared_memory_files(Engine(server).process)
    asyncio.run(server.stop())
    for path in left_behind:
        path.unlink(missing_ok=True)


class Engine:
    """The server behind Milepost, reached as its owner could."""

    def __init__(self, run):
        (self.process,) = [child for child in psutil.Process(run.process.pid).children() if "--port" in child.cmdline()]
        words = self.process.cmdline()
        self.url = f"http://{LOOPBACK}:{words[words.index('--port') + 1]}"
        self.key = msgspec.yaml.decode(Path(words[words.index("--config") + 1]).read_bytes())["api-key"]
        self.headers = {"Authorization": f"Bearer {self.key}"}


def conversation(seed, tokens=600):
    return [say("user", tokens, random.Random(seed))]


async def post(url, body, headers=None):
    """Return the status, the headers, and the answer's JSON documents."""
    async with aiohttp.request("POST", url, json={"model": "tiny", **body}, headers=headers) as response:
        text = await response.text()
    lines = [line.removeprefix("data: ") for line in text.splitlines()]
    return response.status, response.headers, [json.loads(line) for line in lines if line.startswith("{")]


async def turn(proxy, messages):
    """Stream a chat, and return Milepost's prediction of its cached tokens and the engine's count."""
    _, headers, events = await post(proxy.url + CHAT, {"messages": messages, "max_tokens": 2, **STREAM})
    details = events[-1]["usage"]["prompt_tokens_details"] or {}
    return int(headers["x-milepost-predicted-reuse"]), details.get("cached_tokens", 0)


async def predicts(proxy, messages, condition):
    """Wait until what Milepost would predict for a chat meets a condition."""
    async with asyncio.timeout(120):
        while True:
            explained = await admin(proxy, "POST", "explain", {"model": "tiny", "messages": messages})
            if condition(explained["backends"][0]["reuse"]):
                return
            await asyncio.sleep(0.2)


async def test_it_is_reached_only_on_loopback_and_only_with_the_private_key(run):
    engine = Engine(run)
    family = [engine.process, *engine.process.children(recursive=True)]
    sockets = [socket for process in family for socket in process.net_connections() if socket.status == "LISTEN"]
    assert {socket.laddr.ip for socket in sockets} == {LOOPBACK}
    assert engine.key not in " ".join(engine.process.cmdline()) + run.log()
    assert await turn(run, conversation("first")) == (0, 0)

    settings = Settings((BackendSettings(engine.url, "A"),), tokenizer="estimate", probe_timeout=60)
    assert "wants a key" in [check.message async for check in checkup(settings, trial=False)]


async def test_the_events_show_a_flush_between_two_streamed_turns(launch, milepost_process, tmp_path):
    engine = await launch(SglangServer(folder=tmp_path, events=True))
    proxy, messages = await milepost_process(engine, "--probe-timeout=60"), conversation("agent")

    async def next_turn():
        messages.extend([{"role": "assistant", "content": "Go on."}, *conversation(len(messages), 50)])
        return await turn(proxy, messages)

    await turn(proxy, messages)
    predicted, cached = await next_turn()
    assert cached > 500
    assert predicted == pytest.approx(cached, abs=32)
    assert "kv_events" in (await admin(proxy, "GET", f"backends/{engine.name}"))["abilities"]

    await predicts(proxy, messages, lambda reuse: reuse > 500)
    await engine.reset_prefix_cache()
    await predicts(proxy, messages, lambda reuse: reuse == 0)
    assert await next_turn() == (0, 0)


async def test_the_simulation_answers_as_it_does(run):
    engine = Engine(run)

    async def behaviour(url):
        chat = {"messages": conversation("compared", 100), "max_tokens": 2, "cache_salt": "compared"}
        seen = {"no key": (await post(url + CHAT, chat))[0]}
        seen["tokenize a stream"] = (await post(f"{url}/tokenize", chat | STREAM, engine.headers))[0]
        for name in ("miss", "hit"):
            _, _, events = await post(f"{url}/v1/messages", chat | {"stream": True}, engine.headers)
            kinds = list(dict.fromkeys(event["type"] for event in events))
            seen[name] = (kinds, "cache_read_input_tokens" in json.dumps(events))
        body = {"input": "Hello", "max_output_tokens": 2, "stream": True}
        _, _, events = await post(f"{url}/v1/responses", body, engine.headers)
        seen["responses"] = [event["type"] for event in events[:3]]
        return seen

    async with SglangEngine(PagedCache(block_size=1), key=engine.key, name="tiny") as simulated:
        assert await behaviour(simulated.url) == await behaviour(engine.url)
