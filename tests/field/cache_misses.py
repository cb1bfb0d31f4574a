"""Milepost in front of simulated engines named X, Y and Z, seen only as a client and the engines see it."""

import random
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import aiohttp

from milepost.app import serving
from milepost.config import Settings
from milepost.engines.settings import backend_settings
from milepost.sim.workload import words
from rig.engines import ChainCache, EntryCache, LlamaEngine, PagedCache, PlainEngine, SlotCache, Speed

SPEED = Speed(prefill=1_000_000)


def text(tokens, topic):
    """The same topic gives the same words, so a shorter text is a prefix of a longer one."""
    return words(tokens, random.Random(topic))


def say(role, tokens, topic):
    return {"role": role, "content": text(tokens, topic)}


def tool_round(tokens, topic, **assistant_fields):
    call = {"id": f"call {topic}", "type": "function", "function": {"name": "read", "arguments": '{"path": "a.py"}'}}
    return [
        {"role": "assistant", "content": None, "tool_calls": [call], **assistant_fields},
        {**say("tool", tokens, topic), "tool_call_id": call["id"]},
    ]


# Each of these gives an engine, and what its operator would write in its [[backend]] table.


def llama(kind="attention", slots=1):
    cache = SlotCache(slots, hybrid=kind == "hybrid")
    told = {"model_kind": kind, "cache_ram": 0}
    return LlamaEngine(cache, speed=SPEED), told


def entries(count=1):
    told = {"cache": "entries", "prompt_cache_entries": count, "slots": 1, "model_kind": "attention"}
    return PlainEngine(EntryCache(count), speed=SPEED), told


def chain(checkpoints, policy):
    told = {"cache": "chain", "prompt_cache": checkpoints, "prompt_cache_policy": policy, "slots": 1}
    return PlainEngine(ChainCache(checkpoints, policy=policy), speed=SPEED), told


def paged(tokens=1_000_000):
    return PlainEngine(PagedCache(tokens), parallel=64, speed=SPEED), {"cache": "paged", "cache_tokens": tokens}


@dataclass
class Answer:
    backend: str
    predicted: int  # by Milepost
    cached: int  # by the engine
    length: int  # by the engine
    message: dict

    @property
    def foreseen(self):
        return abs(self.predicted - self.cached) <= 0.02 * self.length

    def reuses(self, earlier):
        """All of an earlier prompt was found where it was left, as Milepost said it would be."""
        # Paged caches round down to a block, and checkpoints stop a few tokens short.
        return self.backend == earlier.backend and self.cached >= earlier.length - 16 and self.foreseen


class Fleet:
    def __init__(self, http, url, engines):
        self.http, self.url, self.engines = http, url, engines

    async def send(self, prompt, headers=None, **fields):
        """Messages go to chat, and a string to completions."""
        route, field = ("completions", "prompt") if isinstance(prompt, str) else ("chat/completions", "messages")
        body = {"model": "sim", field: prompt, **fields}
        async with self.http.post(f"{self.url}/v1/{route}", json=body, headers=headers) as response:
            assert response.status == 200, await response.text()
            completion = await response.json()
        backend = response.headers["x-milepost-backend"]
        run = self.engines[backend].served[-1]
        assert run.prompt_tokens == completion["usage"]["prompt_tokens"], "the header names another backend"
        counted = int(response.headers["x-milepost-prompt-tokens"])
        if isinstance(self.engines[backend], LlamaEngine):
            assert counted == run.prompt_tokens
        # An estimate is off by a factor until it is calibrated, so the prediction is taken as a share of the prompt.
        predicted = round(int(response.headers["x-milepost-predicted-reuse"]) * run.prompt_tokens / counted)
        return Answer(backend, predicted, run.cached_tokens, run.prompt_tokens, completion["choices"][0].get("message"))

    def chat(self, topic, *first_messages, headers=None):
        return Chat(self, topic, list(first_messages), headers)

    @property
    def tokens_read(self):
        return sum(engine.tokens_read for engine in self.engines.values())


@dataclass
class Chat:
    fleet: Fleet
    topic: str
    messages: list
    headers: dict | None
    last: Answer | None = None

    async def turn(self, tokens=200):
        self.messages.append(say("user", tokens, f"{self.topic} {len(self.messages)}"))
        self.last = await self.fleet.send(self.messages, self.headers)
        self.messages.append(self.last.message)
        return self.last

    async def continues_warm(self, tokens=200):
        before = self.last
        after = await self.turn(tokens)
        assert after.reuses(before), f"{self.topic}: {before}, then {after}"


@asynccontextmanager
async def milepost(*backends, **settings):
    async with AsyncExitStack() as stack:
        engines, tables = {}, []
        for name, (engine, told) in zip("XYZ", backends, strict=False):
            engines[name] = await stack.enter_async_context(engine)
            tables.append(backend_settings(url=engine.url, name=name, **told))
        # Not `auto`, whose choice depends on the files that this machine happens to have.
        tokenizer = "engine" if isinstance(engines["X"], LlamaEngine) else "estimate"
        proxy = await stack.enter_async_context(
            serving(Settings(tuple(tables), port=0, tokenizer=tokenizer, **settings))
        )
        await proxy.ready()
        yield Fleet(await stack.enter_async_context(aiohttp.ClientSession()), proxy.url, engines)
