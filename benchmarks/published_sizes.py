"""Play SwiftLM's and Strata's published experiments at their full lengths, on a paced llama-server.

    python -m benchmarks.published_sizes
    python -m benchmarks.published_sizes compaction --arms run --engine-flags='--checkpoint-min-step 512'

The prompts are those of `rig.published`, in words of one token each, and Milepost gets the policy and the capacity of
the best published run. A request has reused its prompt, less the growth of the engine's own counter, so whatever
Milepost has the engine prefill meanwhile counts against it. The status is 1 if `milepost run` reuses less than the
published figure, or less than 99% on the return to the whole document.
"""

import argparse
import asyncio
import shlex
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

import aiohttp

from benchmarks.report import Row, print_json, print_table
from rig import published
from rig.agents import Message, one_token_words
from rig.desk_servers import Arm, Setup
from rig.make_models import KINDS
from rig.one_server import probed
from rig.paced import Pace
from rig.run_server import RunServer, tokens_read
from rig.servers import LlamaServer, Server
from rig.simulated import ANSWER_TOKENS, MARKUP

CONTEXT = 262_144
REPLY_TOKENS = ANSWER_TOKENS - MARKUP - 1  # the real tokenizer has two tokens for "assistant"
MIN_REUSE_ON_RETURN = 0.99
COLUMNS = {
    "Request": "{request}",
    "Arm": "{arm}",
    "Prompt": "{prompt:,}",
    "Reused": "{reused:,}",
    "Of the prompt": "{share:.1%}",
    "Published": "{published:,}",
    "Prefilled in the experiment": "{prefilled_in_all:,}",
}


class Experiment(NamedTuple):
    script: Callable[[], published.Script]
    reused: Mapping[str, int]  # by each of its last requests, in the best published run
    flags: str  # Milepost's, as in that run


EXPERIMENTS = {
    "side-request": Experiment(published.side_request, {"after a side request": 12_681}, "--prompt-cache-entries 4"),
    "document": Experiment(
        published.long_document,
        {"retry": 165_035, "branch": 66_731, "return": 83_115},
        "--prompt-cache-policy log --prompt-cache 6",
    ),
    "compaction": Experiment(
        published.many_turns, {"compaction": 83_387}, "--prompt-cache-policy spread --prompt-cache 14"
    ),
}


def in_real_tokens(message: Mapping[str, str], reply: str) -> Message:
    """Return a simulated message with a real token for each of its words, or the engine's `reply` for an answer."""
    if message["role"] == "assistant":
        return {"role": "assistant", "content": reply}
    vocabulary = one_token_words()
    words = (vocabulary[crc32(word.encode()) % len(vocabulary)] for word in message["content"].split())
    return {"role": message["role"], "content": "".join(f" {word}" for word in words)}


async def engine_counter(server: Server) -> int:
    if isinstance(server, RunServer):
        return await tokens_read(server.engines[0])
    assert isinstance(server, LlamaServer)
    return await server.tokens_read()


async def play(experiment: Experiment, arm: Arm, pause: float) -> list[Row]:
    """Return a row for each request that has a published figure."""
    engine = arm.servers[0]
    reply = ""  # the paced engine's is always the same
    counts = []
    async with arm.running(), aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(), raise_for_status=True) as http:
        if not isinstance(arm.servers[-1], LlamaServer):
            await probed(arm.servers[-1])
        for script_messages in experiment.script():
            await asyncio.sleep(pause)
            messages = [in_real_tokens(message, reply) for message in script_messages]
            body = {"model": "tiny", "messages": messages, "max_tokens": REPLY_TOKENS, "temperature": 0}
            before = await engine_counter(engine)
            async with http.post(f"{arm.url}/v1/chat/completions", json=body) as response:
                answer = await response.json()
            prefilled = await engine_counter(engine) - before
            reply = answer["choices"][0]["message"]["content"]
            prompt = answer["usage"]["prompt_tokens"]
            counts.append({"prompt": prompt, "reused": prompt - prefilled, "share": round(1 - prefilled / prompt, 4)})
        in_all = await engine_counter(engine)
    last = counts[-len(experiment.reused) :]
    return [
        {"request": request, **counted, "published": figure, "prefilled_in_all": in_all}
        for (request, figure), counted in zip(experiment.reused.items(), last, strict=True)
    ]


def falls_short(row: Row) -> bool:
    if row["request"] == "return":
        return bool(row["share"] < MIN_REUSE_ON_RETURN)
    return bool(row["reused"] < row["published"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("experiments", nargs="*", metavar="EXPERIMENT", default=[*EXPERIMENTS], help=" ".join(EXPERIMENTS))
    add("--arms", nargs="+", choices=("direct", "run", "serve"), default=["direct", "run"])
    add("--model", choices=KINDS, default="hybrid-scale", metavar="KIND", help="thin-35b has a cache of real size")
    add("--prefill", type=float, default=20_000, help="tokens a second, at the start of a prompt")
    add("--pause", type=float, default=0.5, help="seconds before each request")
    add("--engine-flags", type=shlex.split, default=[], metavar="WORDS")
    add("--milepost-flags", type=shlex.split, default=[], metavar="WORDS")
    options = parser.parse_args()
    if unknown := set(options.experiments) - set(EXPERIMENTS):
        parser.error(f"no such experiment: {', '.join(sorted(unknown))}")

    rows = []
    for name in options.experiments:
        milepost_flags = [*EXPERIMENTS[name].flags.split(), *options.milepost_flags]
        setup = Setup(options.model, Pace(options.prefill), options.engine_flags, milepost_flags)
        for arm_name in options.arms:
            with tempfile.TemporaryDirectory(prefix="milepost-") as folder:
                arm = Arm(arm_name, setup, CONTEXT, Path(folder))
                for row in asyncio.run(play(EXPERIMENTS[name], arm, options.pause)):
                    rows.append({"arm": arm_name, **row})
                    print_json(rows[-1])
    print_table(rows, COLUMNS)
    if short := [row["request"] for row in rows if row["arm"] == "run" and falls_short(row)]:
        raise SystemExit(f"milepost run reused too little: {', '.join(short)}")


if __name__ == "__main__":
    main()
