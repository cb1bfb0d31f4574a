"""A user who gives an agent one task after another, and pauses after each answer.

The tool loops are made up, and are played under Qwen3.5's own template, which drops a loop's reasoning once the user
speaks again. The answer that ends a loop is the engine's own, and is sent back as it came.
"""

import asyncio
import json
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp

from rig.agents import say
from rig.make_models import model_path
from rig.one_server import ROUTES, probed, prompt_tokens
from rig.paced import Pace
from rig.run_server import RunServer, llama_command, tokens_read
from rig.servers import Argument, LlamaServer
from rig.tool_loops import TASK_TOKENS, Fields, Loop
from rig.tools import chat_template

ALLOWED = 520  # tokens that the user may wait for, besides the answer and the new message
CONTEXT = 65536
# The paced engine's one word, 260, loses a point each time it is used, until the end of the turn, 2, beats it.
ENDING = ("-l", "260+100", "-l", "2+85", "--frequency-penalty", "1", "--repeat-last-n", "32", "--reasoning", "off")
MAX_ANSWER_TOKENS = 200


def engine_flags() -> list[Argument]:
    """Return the flags under which the paced engine has Qwen3.5's template, and ends each reply in about 30 words."""
    return ["-c", CONTEXT, "--chat-template-file", chat_template("Qwen3.5-4B"), *ENDING]


@dataclass(frozen=True, slots=True)
class Served:
    """One request, by the engine's account."""

    prompt: int
    prefilled: int  # while the client waited
    output: int
    text: str


@dataclass
class Agent:
    """One conversation. It sends its reasoning back, as coding agents do."""

    url: str
    dialect: str = "chat"
    stream: bool = False
    seed: str = ""
    steps: int = 3
    result_tokens: int = 600
    headers: Mapping[str, str] = field(default_factory=dict)
    fields: Fields = field(default_factory=dict)  # added to each request
    history: list[Fields] = field(default_factory=list)
    _tasks: int = 0

    async def do_task(self) -> tuple[Served, Served]:
        """Play a task's loop, and return its first request and its last."""
        loop = Loop.made_up(self.steps, f"{self.seed}/{self._tasks}", system=0, result=self.result_tokens)
        self._tasks += 1
        served = []
        for done in range(self.steps + 1):
            items = [item for item in self._items(loop, done) if item.get("role") != "system"]
            limit = MAX_ANSWER_TOKENS if done == self.steps else 1  # the made-up call stands for the other replies
            served.append(await self.send([*self.history, *items], limit))
        self.history += [*items, self._answer(served[-1].text)]
        return served[0], served[-1]

    def body(self, items: list[Fields], limit: int = MAX_ANSWER_TOKENS) -> Fields:
        """Return a request with these items of history, behind the agent's system prompt and tools."""
        opening = Loop.made_up(0, self.seed)
        system = [item for item in self._items(opening, 0) if item.get("role") == "system"]
        limit_field = "max_output_tokens" if self.dialect == "responses" else "max_tokens"
        body = opening.body(self.dialect, 0) | {self._history_field: [*system, *items], limit_field: limit}
        return body | {"model": "tiny", "temperature": 0, "stream": self.stream} | self.fields

    async def send(self, items: list[Fields], limit: int = MAX_ANSWER_TOKENS) -> Served:
        body = self.body(items, limit)
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=None), raise_for_status=True) as http,
            http.post(self.url + ROUTES[self.dialect], json=body, headers=self.headers) as response,
        ):
            texts = [await response.text()]
        if self.stream:
            texts = [line.removeprefix("data:") for line in texts[0].splitlines() if line.startswith("data: {")]
        return _served([json.loads(text) for text in texts])

    def with_question(self, tokens: int = TASK_TOKENS) -> list[Fields]:
        """Return the history with a new message of the user's."""
        message: Fields = say("user", tokens, random.Random(f"{self.seed}/{len(self.history)}"))
        if self.dialect == "responses":
            message["type"] = "message"
        return [*self.history, message]

    @property
    def _history_field(self) -> str:
        return "input" if self.dialect == "responses" else "messages"

    def _items(self, loop: Loop, done: int) -> list[Fields]:
        items: list[Fields] = loop.body(self.dialect, done)[self._history_field]
        return items

    def _answer(self, text: str) -> Fields:
        if self.dialect == "responses":
            return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
        if self.dialect == "messages":
            return {"role": "assistant", "content": [{"type": "text", "text": text}]}
        return {"role": "assistant", "content": text}


def _served(documents: list[dict[str, Any]]) -> Served:
    """Read a response or its events, in any dialect."""
    text, cached, output = "", 0, 0
    for document in documents:
        whole = document.get("message") or document.get("response") or document
        usage, timings = whole.get("usage") or {}, document.get("timings", {})
        details = usage.get("input_tokens_details", {})
        cached += timings.get("cache_n") or usage.get("cache_read_input_tokens") or details.get("cached_tokens", 0)
        output = timings.get("predicted_n") or usage.get("output_tokens") or output
        for choice in document.get("choices", ()):
            text += (choice.get("delta") or choice.get("message") or {}).get("content") or ""
        parts = [*whole.get("content", ()), *(part for item in whole.get("output", ()) for part in item["content"])]
        if document.get("type") == "content_block_delta":
            parts.append(document["delta"])
        text += "".join(part.get("text", "") for part in parts)
    prompt = max(map(prompt_tokens, documents))
    return Served(prompt, prompt - cached, output, text)


@dataclass(frozen=True, slots=True)
class Bench:
    """The paced hybrid model, and its own count of all the tokens that it has prefilled."""

    url: str
    tokens_read: Callable[[], Awaitable[int]]


@asynccontextmanager
async def bench(folder: Path, pace: Pace, *, direct: bool) -> AsyncIterator[Bench]:
    """Start the engine, alone or under `milepost run` with no flags."""
    if direct:
        async with LlamaServer("hybrid", *engine_flags(), folder=folder, pace=pace) as engine:
            yield Bench(engine.url, engine.tokens_read)
        return
    command = llama_command("-m", model_path("hybrid"), "-a", "tiny", *engine_flags())
    async with RunServer(command, folder=folder, env=pace.environment()) as run:
        await probed(run)
        yield Bench(run.url, partial(tokens_read, run.engines[0]))


@dataclass(frozen=True, slots=True)
class Wait:
    """What a user waited for at the start of a task."""

    prompt: int
    prefilled: int
    allowed: int


async def play(agent: Agent, tasks: int, pause: float) -> list[Wait]:
    """Play some tasks with a pause of so many seconds between them, and return the waits from the second on."""
    waits = []
    _, last = await agent.do_task()
    for _ in range(tasks - 1):
        await asyncio.sleep(pause)
        first, next_last = await agent.do_task()
        waits.append(Wait(first.prompt, first.prefilled, last.output + TASK_TOKENS + ALLOWED))
        last = next_last
    return waits
