"""Replay real clients' requests on a real vLLM, and compare Milepost's counts and predictions with the engine's.

    python -m benchmarks.exact --recordings /tmp/recordings

The clients take turns on a cache that cannot hold them all, and every fifth request is sent again, greedily. Each
request has two sets of figures. Those *at routing* are the response's headers, for which Milepost asked the engine
nothing. Those *with its tokens* come from /admin/explain just before, which waits for the engine's tokens and
remembers nothing.
"""

import argparse
import asyncio
import json
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import aiohttp

from benchmarks.clients import recording_of
from benchmarks.report import Row, print_table
from rig.clients.programs import CLIENTS
from rig.clients.recording import Request
from rig.clients.replay import REFUSAL, SYSTEM_TURN
from rig.servers import MilepostServer
from rig.tools import chat_template
from rig.vllm_server import VllmServer, reset_prefix_cache

CLOSE = 0.02  # of the prompt
RETRY_EVERY = 5
OUTPUT_TOKENS = 4
BATCH = 4  # requests that a client sends before the next has its turn
COLUMNS = {
    "Client": "{client}",
    "Requests": "{requests}",
    "Count exact, with its tokens": "{exact_told:.0%}",
    "Reuse within 2%, with its tokens": "{reuse_told:.0%}",
    "Count exact, at routing": "{exact:.0%}",
    "Count within 2%, at routing": "{count:.0%}",
    "Reuse within 2%, at routing": "{reuse:.0%}",
    "Prefilled": "{prefilled:,}",
}


class Figures(NamedTuple):
    tokens: int
    reuse: int


class Result(NamedTuple):
    client: str
    engine: Figures
    routed: Figures
    told: Figures


def schedule(recordings: dict[str, list[Request]]) -> Iterator[tuple[str, Request]]:
    """Yield each request with its client's name, in the order of the replay."""
    batches = [
        [[(name, request) for request in requests[at : at + BATCH]] for at in range(0, len(requests), BATCH)]
        for name, requests in recordings.items()
    ]
    in_turn = (each for turn in zip_longest(*batches, fillvalue=[]) for batch in turn for each in batch)
    for number, each in enumerate(in_turn, 1):
        yield from [each] * (1 if number % RETRY_EVERY else 2)


def usage_in(stream: str) -> Figures:
    """Return the last usage in a stream of any of the three dialects."""
    events = [json.loads(line.removeprefix("data:")) for line in stream.splitlines() if line.startswith("data: {")]
    usage = [found for event in events if (found := (event.get("response") or event).get("usage"))][-1]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    if details:
        return Figures(usage.get("prompt_tokens") or usage["input_tokens"], details["cached_tokens"])
    cached = usage["cache_read_input_tokens"]
    return Figures(usage["input_tokens"] + cached + usage.get("cache_creation_input_tokens", 0), cached)


async def measure(http: aiohttp.ClientSession, client: str, request: Request) -> Result:
    limit = "max_output_tokens" if "input" in request.body else "max_tokens"
    body = request.body | {limit: OUTPUT_TOKENS, "temperature": 0}
    async with http.post("/admin/explain", params={"path": request.path.partition("?")[0]}, json=body) as response:
        explained = await response.json()
    async with http.post(request.path, json=body, headers=request.headers) as response:
        stream = await response.text()
    if response.status != 200:
        raise RuntimeError(f"{request.path} gave {response.status}: {stream[:1000]}")
    routed = Figures(*(int(response.headers[f"x-milepost-{name}"]) for name in ("prompt-tokens", "predicted-reuse")))
    told = Figures(explained["prompt_tokens"], explained["backends"][0]["reuse"])
    return Result(client, usage_in(stream), routed, told)


async def replay(recordings: dict[str, list[Request]], options: argparse.Namespace) -> list[Result]:
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="milepost-")))
        url = options.engine or (await stack.enter_async_context(_vllm(folder))).url
        await reset_prefix_cache(url)
        proxy = await stack.enter_async_context(MilepostServer([url], folder=folder))
        http = await stack.enter_async_context(aiohttp.ClientSession(proxy.url))
        results = []
        for client, request in schedule(recordings):
            results.append(await measure(http, client, request))
            if options.each_request:
                figures = "  ".join(f"{each.reuse:6,} of {each.tokens:6,}" for each in results[-1][1:])
                print(f"{client:12} {request.session:8} {request.kind:8} {figures}", file=sys.stderr)
        return results


def _vllm(folder: Path) -> VllmServer:
    template = folder / "template.jinja"
    template.write_text(chat_template("Qwen3.5-4B").read_text().replace(REFUSAL, SYSTEM_TURN))
    flags = ("--dtype=float32", "--max-model-len=32768", "--chat-template", template)
    return VllmServer("attention", *flags, folder=folder, cache="36M", events=True)


def summary(client: str, results: Sequence[Result]) -> Row:
    def share(errors: Iterator[int], allowed: float) -> float:
        pairs = zip(errors, results, strict=True)
        return sum(abs(error) <= allowed * each.engine.tokens for error, each in pairs) / len(results)

    return {
        "client": client,
        "requests": len(results),
        "exact_told": share((each.told.tokens - each.engine.tokens for each in results), 0),
        "reuse_told": share((each.told.reuse - each.engine.reuse for each in results), CLOSE),
        "exact": share((each.routed.tokens - each.engine.tokens for each in results), 0),
        "count": share((each.routed.tokens - each.engine.tokens for each in results), CLOSE),
        "reuse": share((each.routed.reuse - each.engine.reuse for each in results), CLOSE),
        "prefilled": sum(each.engine.tokens - each.engine.reuse for each in results),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--recordings", type=Path, metavar="DIR", help="reuse the recordings here, and add any others")
    parser.add_argument("--short", action="store_true", help="use the short sessions that the tests use")
    parser.add_argument("--engine", metavar="URL", help="use this vLLM, whose cache is emptied, and start none")
    parser.add_argument("--each-request", action="store_true", help="print the engine's figures and both of Milepost's")
    options = parser.parse_args()
    results = asyncio.run(replay({name: recording_of(name, options) for name in CLIENTS}, options))
    rows = [summary(CLIENTS[name].title, [each for each in results if each.client == name]) for name in CLIENTS]
    print_table([*rows, summary("All", results)], COLUMNS)


if __name__ == "__main__":
    main()
