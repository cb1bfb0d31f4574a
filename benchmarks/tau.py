"""Replay tau-bench's airline conversations through the openai SDK and Milepost, and check its counts and predictions.

    python -m benchmarks.tau FOLDER [--models attention hybrid] [--tokenizers engine hf tiktoken]

tau-bench is by Sierra (Yao et al., 2024; github.com/sierra-research/tau-bench, MIT). FOLDER holds its
historical_trajectories/gpt-4o-airline.json, and airline_tools.json: the airline tools' schemas as an OpenAI `tools`
array. Each recorded assistant message stands for one request, made of the messages before it. The conversations
take turns in a seeded order. `tiktoken` needs o200k_base, from the network or from $TIKTOKEN_CACHE_DIR.
"""

import argparse
import asyncio
import json
import random
import shlex
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import openai

from benchmarks.reference import add_fleet_options, fresh_fleet
from benchmarks.report import Row, print_json, print_table
from rig.accuracy import summarise
from rig.make_models import ARCHITECTURES, write_hf_tokenizer
from rig.servers import MilepostServer, tokens_read

Messages = list[Any]

CONVERSATIONS_FILE, TOOLS_FILE = "gpt-4o-airline.json", "airline_tools.json"
COLUMNS = {
    "Model": "{model}",
    "Tokenizer": "{tokenizer}",
    "Requests": "{requests}",
    "Errors": "{errors}",
    "First backend's share": "{shares[0]:.0%}",
    "Exact count": "{exact_count:.1%}",
    "Median count error": "{median_count_error:.2%}",
    "Reuse within 2%": "{reuse_predicted:.1%}",
    "Prompt tokens": "{prompt:,}",
    "Prefilled": "{read:,}",
}


def prompts(conversation: Messages) -> Iterator[Messages]:
    return (conversation[:index] for index, message in enumerate(conversation) if message["role"] == "assistant")


def shortened(conversation: Messages, turns: int | None) -> Messages:
    return conversation[: len(list(prompts(conversation))[:turns][-1]) + 1]


async def ask(client: openai.AsyncOpenAI, messages: Messages, tools: list[Any]) -> Row:
    """What Milepost said of one request, beside what the engine said."""
    try:
        response = await client.chat.completions.with_raw_response.create(
            model="tiny", messages=messages, tools=tools, max_tokens=4, temperature=0
        )
    except openai.APIError as error:
        return {"error": str(error)}
    usage = response.parse().usage
    if not usage or not usage.prompt_tokens_details:
        return {"error": "the reply reports no cached tokens"}

    def number(header: str) -> int | None:
        return int(response.headers[header]) if header in response.headers else None

    return {
        "request_id": response.headers["x-request-id"],
        "backend": response.headers["x-milepost-backend"],
        "prompt": usage.prompt_tokens,
        "counted": number("x-milepost-prompt-tokens"),
        "cached": usage.prompt_tokens_details.cached_tokens,
        "predicted": number("x-milepost-predicted-reuse"),
    }


async def replay(url: str, conversations: list[Messages], tools: list[Any], concurrency: int, seed: int) -> list[Row]:
    rng = random.Random(seed)
    idle = list(enumerate(map(prompts, conversations)))
    rows: list[Row] = []

    async def worker(client: openai.AsyncOpenAI) -> None:
        while idle:
            number, script = idle.pop(rng.randrange(len(idle)))
            if (messages := next(script, None)) is not None:
                rows.append({"conversation": number, "messages": len(messages), **await ask(client, messages, tools)})
                idle.append((number, script))

    # A retry by the SDK would hide an error.
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        await asyncio.gather(*(worker(client) for _ in range(concurrency)))
    return rows


def tokenizer_setting(tokenizer: str, folder: Path) -> str:
    if tokenizer == "hf":
        return f"hf:{write_hf_tokenizer(folder / 'tokenizer')}"
    return "tiktoken:o200k_base" if tokenizer == "tiktoken" else tokenizer


async def measure(
    kind: str, tokenizer: str, conversations: list[Messages], tools: list[Any], options: argparse.Namespace
) -> tuple[Row, list[Row]]:
    async with fresh_fleet(kind, options) as fleet:
        flags = ["--tokenizer", tokenizer_setting(tokenizer, fleet.folder), *options.milepost_flags]
        async with MilepostServer(fleet.urls, *flags, folder=fleet.folder) as milepost:
            rows = await replay(milepost.url, conversations, tools, options.concurrency, options.seed)
        read = await tokens_read(*fleet.urls)
    run = {"model": kind, "tokenizer": tokenizer}
    summary = summarise(rows, [url.removeprefix("http://") for url in fleet.urls])
    return {**run, **summary, "read": read}, [run | row for row in rows]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--models", nargs="+", choices=ARCHITECTURES, default=["attention", "hybrid"])
    tokenizers = ["engine", "hf", "tiktoken"]
    parser.add_argument("--tokenizers", nargs="+", choices=[*tokenizers, "estimate"], default=tokenizers)
    parser.add_argument("--conversations", type=int, default=24, metavar="N", help="the file's first N (default: 24)")
    parser.add_argument("--turns", type=int, metavar="N", help="only each one's first N requests, for a quick run")
    parser.add_argument("--concurrency", type=int, default=2, metavar="N", help="requests in flight (default: 2)")
    parser.add_argument("--seed", type=int, default=1, metavar="N")
    parser.add_argument("--milepost-flags", type=shlex.split, default=[], metavar="'FLAGS'")
    parser.add_argument("--rows", type=Path, metavar="FILE", help="write a JSON line for each request")
    add_fleet_options(parser)
    options = parser.parse_args()
    for name in (CONVERSATIONS_FILE, TOOLS_FILE):
        if not (options.folder / name).is_file():
            parser.error(f"{options.folder} holds no {name}")
    return options


def main() -> None:
    options = parse_options()
    records = json.loads((options.folder / CONVERSATIONS_FILE).read_bytes())
    conversations = [shortened(record["traj"], options.turns) for record in records[: options.conversations]]
    tools = json.loads((options.folder / TOOLS_FILE).read_bytes())
    summaries, requests = [], []
    for kind, tokenizer in product(options.models, options.tokenizers):
        summary, rows = asyncio.run(measure(kind, tokenizer, conversations, tools, options))
        print_json(summary)
        summaries.append(summary)
        requests += rows
        if options.rows:
            options.rows.write_text("".join(f"{json.dumps(row)}\n" for row in requests))
    print_table(summaries, COLUMNS)


if __name__ == "__main__":
    main()
