"""Have two models take turns, with `milepost run` stopped and started on a new port for each swap.

    python -m benchmarks.stop_and_start
    python -m benchmarks.stop_and_start --llama-swap /usr/local/bin/llama-swap

With --llama-swap that program does the swapping, and is also measured with plain llama-server as its command. `Read` is
by each engine's own counter, so it includes Milepost's probes. The floor is the sum of each turn's new tokens.
"""

import argparse
import asyncio
import json
import random
import shlex
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path

import aiohttp

from benchmarks.report import Row, print_json, print_table
from rig.agents import say
from rig.make_models import model_path
from rig.run_server import RunServer, engines_under, llama_command, tokens_read, user_environment
from rig.servers import MILEPOST, Argument, Server

MODELS = ("hybrid", "attention")
SYSTEM_TOKENS, TURN_TOKENS = 6000, 600
COLUMNS = {
    "Swapped by": "{arm}",
    "Read": "{read:,}",
    "Floor": "{floor:,}",
    "Read / floor": "{read_over_floor:.2f}",
    "Swap and turn, median (s)": "{median_s:.2f}",
}

Serving = Callable[[str], AbstractAsyncContextManager[Server]]  # gives a server that takes a request for this model


def engine_command(model: str) -> list[Argument]:
    return llama_command("-m", model_path(model), "-c", 32768)


async def play(arm: str, serving: Serving, rounds: int) -> Row:
    rng = random.Random(1)
    histories = {model: [say("system", SYSTEM_TOKENS, rng)] for model in MODELS}
    held = dict.fromkeys(MODELS, 0)
    read, floor, seconds = 0, 0, []
    for model in MODELS * rounds:
        histories[model].append(say("user", TURN_TOKENS, rng))
        body = {"model": model, "messages": histories[model], "max_tokens": 4, "temperature": 0}
        started = time.monotonic()
        async with serving(model) as server, aiohttp.ClientSession(server.url, raise_for_status=True) as http:
            answer = await (await http.post("/v1/chat/completions", json=body)).json()
            assert server.process
            (engine,) = engines_under(server.process.pid)
            read += await tokens_read(engine)
        seconds.append(time.monotonic() - started)
        histories[model].append({"role": "assistant", "content": answer["choices"][0]["message"]["content"]})
        floor += answer["usage"]["prompt_tokens"] - held[model]
        held[model] = answer["usage"]["total_tokens"] - 1  # the last token of the output is never prefilled
    median = statistics.median(seconds)
    return {"arm": arm, "read": read, "floor": floor, "read_over_floor": read / floor, "median_s": median}


async def through_llama_swap(program: Path, folder: Path, rounds: int, *, sidecar: bool) -> Row:
    prefix: list[Argument] = [MILEPOST, "run", "--"] if sidecar else []
    commands = {model: shlex.join(map(str, [*prefix, *engine_command(model)])) for model in MODELS}
    models = {model: {"cmd": command + " --port ${PORT}"} for model, command in commands.items()}
    swap = Server([], folder, label="llama-swap", env=user_environment(folder))
    (folder / "config.yaml").write_text(json.dumps({"models": models}))
    swap.command = [str(program), "-config", "config.yaml", "-listen", swap.name]

    @asynccontextmanager
    async def serving(model: str) -> AsyncIterator[Server]:
        yield swap

    async with swap:
        return await play(f"llama-swap, {'with' if sidecar else 'without'} `milepost run`", serving, rounds)


async def measure(folder: Path, options: argparse.Namespace) -> list[Row]:
    (folder / "swap").mkdir()
    rows = [await play("SIGTERM", lambda model: RunServer(engine_command(model), folder=folder), options.rounds)]
    print_json(rows[-1])
    for sidecar in (True, False) if options.llama_swap else ():
        rows.append(await through_llama_swap(options.llama_swap, folder / "swap", options.rounds, sidecar=sidecar))
        print_json(rows[-1])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=10, metavar="N")
    parser.add_argument("--llama-swap", type=Path, metavar="PROGRAM")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="milepost-") as folder:
        print_table(asyncio.run(measure(Path(folder), options)), COLUMNS)


if __name__ == "__main__":
    main()
