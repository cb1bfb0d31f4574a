"""Run more agents than two real vLLMs' caches hold, through several routers, and report the prefill and the waits.

    python -m benchmarks.crowd
    python -m benchmarks.crowd milepost smg-tuned --seeds 1 2 3 4 --at-once 7 0
    python -m benchmarks.crowd 'milepost --steer off' --engine URL --engine URL

Every agent starts at the same moment, and sends its next turn after a short pause, as for a tool call.
--at-once N holds all but N agents back in the client: 7 fit the caches, and 0 holds none back.
A router is a name, optionally followed by its own flags. Each run has a new router and empty caches.
`make vllm` installs vLLM. An --engine must serve a model named "tiny", with VLLM_SERVER_DEV_MODE=1.
Without bfloat16 in the CPU, --engine-flags='--dtype=float32 --kv-cache-memory-bytes=20M' holds as many tokens
and prefills about twice as fast.
"""

import argparse
import asyncio
import random
import shlex
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import product
from operator import itemgetter
from pathlib import Path
from statistics import fmean, median

import aiohttp

from benchmarks.reference import Fleet
from benchmarks.report import Row, print_json, print_table
from benchmarks.routers import ROUTERS, router_server
from rig.agents import Tally, agent, ask, say
from rig.vllm_server import VllmServer, reset_prefix_cache, tokens_read

AGENTS, TURNS, PAST_TURNS = 20, 12, 10
SYSTEM_TOKENS, TURN_TOKENS = 600, 200
PAUSE_SECONDS = 0.1
DEFAULT_ROUTERS = ("milepost", "smg", "smg-tuned", "vllm-router", "vllm-router-tuned")
AVERAGED = ("read_over_floor", "mean_s", "median_s", "p95_s", "longest_s", "wall_s")
READ = itemgetter("read_over_floor")
COLUMNS = {
    "Router": "{router}",
    "At once": "{at_once}",
    "Seeds": "{seeds}",
    "Prefilled / floor": "{read_over_floor:.2f}",
    "Range": "{least_read:.2f} to {most_read:.2f}",
    "Mean (s)": "{mean_s:.3f}",
    "Median (s)": "{median_s:.2f}",
    "p95 (s)": "{p95_s:.2f}",
    "Longest (s)": "{longest_s:.1f}",
    "Wall (s)": "{wall_s:.1f}",
    "Errors": "{errors}",
}


async def play(url: str, engines: list[str], *, seed: int, at_once: int) -> Row:
    """Play every agent to its end, `at_once` at a time, and return what that cost."""
    tally, system = Tally(reword_replies=False), say("system", SYSTEM_TOKENS, random.Random(seed))
    admitted, started = asyncio.Semaphore(at_once), time.perf_counter()

    async def work(http: aiohttp.ClientSession, number: int) -> float:
        async with admitted:
            for messages in agent(system, TURNS, TURN_TOKENS, random.Random(f"{seed}/{number}"), past=PAST_TURNS):
                await ask(http, url, "tiny", messages, tally)
                await asyncio.sleep(PAUSE_SECONDS)
        return time.perf_counter() - started

    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=600)) as http:
        before = await tokens_read(*engines)
        ends = await asyncio.gather(*(work(http, number) for number in range(AGENTS)))
    report = tally.report(await tokens_read(*engines) - before)
    del report["least_reuse"]  # it comes from llama.cpp's timings
    latencies = tally.seconds or [0.0]
    timing = {
        "median_s": median(latencies),
        "longest_s": max(latencies),
        "mean_finish_s": fmean(ends),
        "wall_s": max(ends),
    }
    return report | {name: round(seconds, 3) for name, seconds in timing.items()}


@asynccontextmanager
async def vllm_fleet(options: argparse.Namespace) -> AsyncIterator[Fleet]:
    """Yield the engines that `--engine` names, or else start two."""
    async with AsyncExitStack() as stack:
        folder = options.logs or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="milepost-")))
        folder.mkdir(parents=True, exist_ok=True)
        urls = options.engines
        if not urls:
            started = time.perf_counter()
            engines = [
                VllmServer("attention", *options.engine_flags, folder=folder, events=options.events) for _ in range(2)
            ]
            async with asyncio.TaskGroup() as starting:
                for engine in engines:
                    stack.push_async_callback(engine.stop)
                    starting.create_task(engine.start())
            print(f"Two vLLMs started in {time.perf_counter() - started:.0f} s", file=sys.stderr)
            urls = [engine.url for engine in engines]
        await asyncio.gather(*map(warm_up, urls))
        yield Fleet(urls, folder, slot_folder=None)


async def warm_up(engine: str) -> None:
    """Send one request, so that the first router does not pay for what vLLM sets up on first use."""
    async with aiohttp.ClientSession(raise_for_status=True) as http:
        await ask(http, engine, "tiny", [say("user", SYSTEM_TOKENS, random.Random(0))], Tally(reword_replies=False))


async def contest(router: str, fleet: Fleet, *, seed: int, at_once: int) -> Row:
    name, *flags = shlex.split(router)
    await asyncio.gather(*map(reset_prefix_cache, fleet.urls))
    # A folder for each run keeps Milepost from resuming the state of the run before.
    folder = Path(tempfile.mkdtemp(prefix=f"{name}-{seed}-{at_once}-", dir=fleet.folder))
    async with router_server(name, flags, Fleet(fleet.urls, folder, slot_folder=None)) as server:
        result = await play(server.url, fleet.urls, seed=seed, at_once=at_once)
    return {"router": router, "seed": seed, "at_once": at_once, **result}


def over_seeds(rows: list[Row]) -> list[Row]:
    """Return a row for each load and router, with the means of its figures and the sum of its errors."""
    groups: dict[tuple[int, str], list[Row]] = {}
    for row in rows:
        groups.setdefault((row["at_once"], row["router"]), []).append(row)
    return [
        {"router": router, "at_once": at_once, "seeds": len(runs), "errors": sum(run["errors"] for run in runs)}
        | {name: fmean(run[name] for run in runs) for name in AVERAGED}
        | {"least_read": min(map(READ, runs)), "most_read": max(map(READ, runs))}
        for (at_once, router), runs in groups.items()
    ]


async def measure(options: argparse.Namespace) -> list[Row]:
    """Run the routers in turn within each seed, so that a machine's changing speed falls on all alike."""
    rows = []
    async with vllm_fleet(options) as fleet:
        for seed, at_once, router in product(options.seeds, options.at_once, options.routers):
            rows.append(await contest(router, fleet, seed=seed, at_once=at_once or AGENTS))
            print_json(rows[-1])
    return rows


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("routers", nargs="*", metavar="ROUTER", default=DEFAULT_ROUTERS, help=f"default: {' '.join(DEFAULT_ROUTERS)}")
    add("--seeds", nargs="+", type=int, default=[1], metavar="N")
    add("--at-once", nargs="+", type=int, default=[7, 0], metavar="N", help="default: 7 0")
    add("--engine", dest="engines", action="append", metavar="URL", help="use this vLLM, and empty its cache")
    add("--events", action="store_true", help="the vLLMs that are started publish KV events")
    add("--engine-flags", type=shlex.split, default=[], metavar="'FLAGS'", help="give them these too")
    add("--logs", type=lambda path: Path(path).absolute(), metavar="DIR", help="keep every server's log here")
    options = parser.parse_args(arguments)
    for router in options.routers:
        if router.partition(" ")[0] not in ROUTERS:
            parser.error(f"unknown router {router!r}: choose from {', '.join(ROUTERS)}")
    if min(options.at_once) < 0:
        parser.error("--at-once cannot be negative")
    return options


def main() -> None:
    print_table(over_seeds(asyncio.run(measure(parse_options()))), COLUMNS)


if __name__ == "__main__":
    main()
