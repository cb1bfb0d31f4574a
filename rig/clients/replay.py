"""Replays a recording on a fresh llama-server, directly or through Milepost, and counts the tokens that it reads."""

import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import aiohttp

from rig.clients.programs import MODEL, SLOT_CONTEXT
from rig.clients.recording import Request
from rig.clients.streams import Json
from rig.make_models import model_path
from rig.one_server import probed
from rig.run_server import RunServer, llama_command, tokens_read
from rig.servers import Argument, LlamaServer, MilepostServer
from rig.tools import chat_template

ENGINE_FLAGS: tuple[Argument, ...] = ("-np", 2, "-c", 2 * SLOT_CONTEXT)
OUTPUT_TOKENS = 4
REFUSAL = "{{- raise_exception('System message must be at the beginning.') }}"
SYSTEM_TURN = r"{{- '<|im_start|>system\n' + content + '<|im_end|>\n' }}"


@dataclass(frozen=True, slots=True)
class Arm:
    """One way to reach the engine. In its flags, {slots} stands for the folder of slot files."""

    title: str
    engine_flags: tuple[str, ...] = ()
    milepost_flags: tuple[str, ...] | None = None  # None is a direct connection.
    under_run: bool = False  # Milepost starts the engine itself.


ARMS = {
    "direct": Arm("Direct"),
    "sps0": Arm("Direct, `-sps 0`", engine_flags=("-sps", "0")),
    "milepost": Arm("`milepost serve`", milepost_flags=()),
    "store": Arm(
        "With the store",
        engine_flags=("--slot-save-path", "{slots}"),
        milepost_flags=("--steer", "store", "--checkpoint-dir", "{slots}"),
    ),
    "run": Arm("`milepost run`", milepost_flags=(), under_run=True),
}


@dataclass(frozen=True, slots=True)
class Served:
    """What one request cost. `read` is by the engine's counter, so it includes any request that Milepost added."""

    prompt: int
    read: int
    seconds: float
    claimed: int = 0  # the gain that Milepost claims for it


async def replay(requests: Sequence[Request], arm: Arm, folder: Path) -> list[Served]:
    """Sends the requests one at a time. The servers keep their logs and files in `folder`, which must be empty."""
    served = []
    async with (
        _serving(arm, folder) as (url, count_read),
        aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout(total=None)) as http,
    ):
        # Milepost tries an engine's tokenizer on its first request. Every arm gets this one, and none is charged.
        hello = {"model": MODEL, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
        await _post(http, "/v1/chat/completions", body=hello, headers={})
        total = await count_read()
        for request in requests:
            limit = "max_output_tokens" if "input" in request.body else "max_tokens"
            before, started = total, time.perf_counter()
            stream = await _post(
                http, request.path, body=request.body | {limit: OUTPUT_TOKENS}, headers=request.headers
            )
            seconds = time.perf_counter() - started
            total = await count_read()
            served.append(Served(_prompt_tokens(stream), total - before, seconds))
        if arm.milepost_flags is not None:
            served = [replace(cost, claimed=gain) for cost, gain in zip(served, await _gains(http), strict=True)]
    return served


def ratios(read: Mapping[str, int]) -> dict[str, float]:
    """Divides what each arm through Milepost read by what the better of the direct arms in `read` did."""
    direct = [tokens for arm, tokens in read.items() if ARMS[arm].milepost_flags is None]
    if not direct:
        return {}
    return {arm: tokens / min(direct) for arm, tokens in read.items() if ARMS[arm].milepost_flags is not None}


@asynccontextmanager
async def _serving(arm: Arm, folder: Path) -> AsyncIterator[tuple[str, Callable[[], Awaitable[int]]]]:
    """Starts the arm's servers, and gives the URL for clients and the engine's count of tokens."""
    slots = folder / "slots"
    slots.mkdir()
    template = stock = chat_template("Qwen3.5-4B")
    if arm.milepost_flags is None:
        # The template refuses a system message after the first, so Claude Code and Codex would get no answer directly.
        template = folder / "template.jinja"
        template.write_text(stock.read_text().replace(REFUSAL, SYSTEM_TURN))

    flags = [*ENGINE_FLAGS, "--chat-template-file", template, *(flag.format(slots=slots) for flag in arm.engine_flags)]
    if arm.under_run:
        async with RunServer(llama_command("-m", model_path("hybrid"), "-a", MODEL, *flags), folder=folder) as run:
            await probed(run)
            yield run.url, partial(tokens_read, run.engines[0])
        return
    async with AsyncExitStack() as stack:
        engine = await stack.enter_async_context(LlamaServer("hybrid", *flags, folder=folder))
        url = engine.url
        if arm.milepost_flags is not None:
            flags = [flag.format(slots=slots) for flag in arm.milepost_flags]
            proxy = await stack.enter_async_context(MilepostServer([engine.url], *flags, folder=folder))
            url = proxy.url
            if "store" in flags:
                await probed(proxy)
        yield url, engine.tokens_read


async def _post(http: aiohttp.ClientSession, path: str, *, body: Json, headers: Mapping[str, str]) -> str:
    async with http.post(path, json=body, headers=headers) as response:
        text = await response.text()
    if response.status != 200:
        raise RuntimeError(f"{path} gave {response.status}: {text[:1000]}")
    return text


async def _gains(http: aiohttp.ClientSession) -> list[int]:
    """Returns the gain that Milepost claims for each request after the greeting."""
    async with http.get("/admin/requests?limit=1000", raise_for_status=True) as response:
        newest_first = (await response.json())["items"]
    return [request["tokens_saved"] for request in reversed(newest_first)][1:]


def _prompt_tokens(stream: str) -> int:
    """Returns the prompt's length from a stream's usage. A stream without one has failed after its status line."""
    for line in stream.splitlines():
        event = json.loads(line.removeprefix("data:")) if line.startswith("data: {") else {}
        usage = (event.get("message") or event.get("response") or event).get("usage") or {}
        # Messages leaves the cached tokens out of `input_tokens`.
        tokens = sum(usage.get(field, 0) for field in ("prompt_tokens", "input_tokens", "cache_read_input_tokens"))
        if tokens:
            return int(tokens)
    raise RuntimeError(f"the stream has no usage: {stream[-1000:]}")
