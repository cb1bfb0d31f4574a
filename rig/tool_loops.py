"""A tool loop in each dialect, played on a real chat template with a side request between its steps.

A step's *excess* is what the engine prefilled, less the tokens by which the prompt grew.
"""

import asyncio
import json
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp

from rig.agents import say
from rig.one_server import ONE_SLOT, STORE, Rig, rig
from rig.tools import chat_template

ALLOWED = 516
SYSTEM_TOKENS, RESULT_TOKENS = 1500, 600
TASK_TOKENS = 100

# The engine answers 500 when gpt-oss's output names no channel, as random words do not. This ends each reply at once.
_NO_OUTPUT = ("--logit-bias", "2+100")

_SCHEMA = {"type": "object", "properties": {"path": {"type": "string", "description": "A file."}}, "required": ["path"]}
_READ = {"name": "read_file", "description": "Reads a file."}
_DELETE = {"name": "delete_file", "description": "Deletes a file.", "defer_loading": True}  # as Claude Code sends one

Fields = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Step:
    """One call of a tool: the reasoning that led to it, and its result."""

    call_id: str
    thought: str
    arguments: dict[str, str]
    result: str


@dataclass(frozen=True, slots=True)
class Loop:
    system: str
    task: str
    steps: Sequence[Step]

    @classmethod
    def made_up(cls, steps: int, seed: str, system: int = SYSTEM_TOKENS, result: int = RESULT_TOKENS) -> "Loop":
        """Returns a loop of random words, whose system prompt and results have these numbers of tokens."""
        rng = random.Random(seed)

        def words(tokens: int) -> str:
            return say("user", tokens, rng)["content"].strip()

        made = [Step(f"call{index:05}", words(20), {"path": words(1)}, words(result)) for index in range(steps)]
        return cls(words(system), words(TASK_TOKENS), made)

    def body(self, dialect: str, done: int) -> Fields:
        """Returns the prompt's fields in the request that follows `done` steps."""
        return _WORDINGS[dialect](self, self.steps[:done])


def _in_chat(loop: Loop, steps: Sequence[Step]) -> Fields:
    messages: list[Fields] = [{"role": "system", "content": loop.system}, {"role": "user", "content": loop.task}]
    for step in steps:
        function = {"name": _READ["name"], "arguments": json.dumps(step.arguments)}
        call = {"id": step.call_id, "type": "function", "function": function}
        messages += [
            {"role": "assistant", "content": None, "reasoning_content": step.thought, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": step.call_id, "content": step.result},
        ]
    return {"messages": messages, "tools": [{"type": "function", "function": {**_READ, "parameters": _SCHEMA}}]}


def _in_messages(loop: Loop, steps: Sequence[Step]) -> Fields:
    messages: list[Fields] = [{"role": "user", "content": loop.task}]
    for step in steps:
        thought = {"type": "thinking", "thinking": step.thought, "signature": ""}
        call = {"type": "tool_use", "id": step.call_id, "name": _READ["name"], "input": step.arguments}
        result = {"type": "tool_result", "tool_use_id": step.call_id, "content": step.result}
        messages += [{"role": "assistant", "content": [thought, call]}, {"role": "user", "content": [result]}]
    tools = [{**_READ, "input_schema": _SCHEMA}, {**_DELETE, "input_schema": _SCHEMA}]
    return {"system": loop.system, "messages": messages, "tools": tools}


def _in_responses(loop: Loop, steps: Sequence[Step]) -> Fields:
    items: list[Fields] = [{"type": "message", "role": "user", "content": loop.task}]
    for step in steps:
        arguments = json.dumps(step.arguments)
        items += [
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": step.thought}]},
            {"type": "function_call", "call_id": step.call_id, "name": _READ["name"], "arguments": arguments},
            {"type": "function_call_output", "call_id": step.call_id, "output": step.result},
        ]
    tools = [{"type": "function", **_READ, "parameters": _SCHEMA, "strict": False}]
    return {"instructions": loop.system, "input": items, "tools": tools}


_WORDINGS: dict[str, Callable[[Loop, Sequence[Step]], Fields]] = {
    "chat": _in_chat,
    "messages": _in_messages,
    "responses": _in_responses,
}


async def _excesses(bench: Rig, dialect: str, loop: Loop, direct: bool) -> list[int]:
    """Plays the loop, and returns what each request read beyond its new tokens."""
    bench.route, rng = dialect, random.Random(loop.task)
    excesses, before = [], 0
    for done in range(len(loop.steps) + 1):
        hidden = 0  # what is read during a side request, beyond that request, is charged to the step
        if not direct:
            side = await bench.send([say("system", 60, rng), say("user", 200, rng)])
            hidden = max(side.read - side.prompt, 0)
        fields = loop.body(dialect, done)
        served = await bench.send(fields.pop("messages", None) or fields["input"][:1], direct=direct, **fields)
        excesses.append(hidden + served.read - (served.prompt - before))
        before = served.prompt
    return excesses


async def measure(template: str, dialects: Sequence[str], steps: int, folder: Path) -> list[dict[str, Any]]:
    """Returns a row for each dialect. A run that got an error has its status in place of the excess."""
    path = chat_template(template)
    engine_flags = (*ONE_SLOT, "--chat-template-file", path)
    if "<|channel|>" in await asyncio.to_thread(path.read_text):
        engine_flags += _NO_OUTPUT
    rows: list[dict[str, Any]] = [{"template": template, "dialect": dialect} for dialect in dialects]
    async with rig("hybrid", folder, engine_flags, (*STORE, "--checkpoint-dir", "{slots}")) as bench:
        for name in ("excess", "direct"):  # the direct runs come last, since they change the slot unseen by Milepost
            for row in rows:
                loop = Loop.made_up(steps, f"{name} {row['dialect']}")
                try:
                    row[f"{name}_by_step"] = await _excesses(bench, row["dialect"], loop, direct=name == "direct")
                    row[name] = max(row[f"{name}_by_step"])
                except aiohttp.ClientResponseError as error:
                    row[name] = f"HTTP {error.status}"
    return [row | {"verdict": verdict(row["excess"], row["direct"])} for row in rows]


def verdict(excess: int | str, direct: int | str) -> str:
    """Says whether a loop met the limit, and if it did not, whether the direct run shows that it could not."""
    if isinstance(direct, str):
        return "the engine refuses it"
    if isinstance(excess, str):
        return "fails"
    if excess <= ALLOWED:
        return "ok"
    if direct > ALLOWED and excess <= direct + ALLOWED:
        return "the template rewrites earlier turns"
    return "fails"
