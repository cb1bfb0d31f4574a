"""Run more agents than two real vLLMs' caches hold, through several routers, and report the prefill and the waits.

    python -m benchmarks.crowd
    python -m benchmarks.crowd milepost --at-once 0
    python -m benchmarks.crowd milepost smg-tuned --seeds 1 2 3 4 --at-once 7 0
    python -m benchmarks.crowd 'milepost --steer off' --engine URL --engine URL

Every agent starts at the same moment, and sends its next turn after a short pause, as for a tool call.
Until --seconds have passed, one that has finished is followed by a new one.
Meanwhile three people each send a document, with a timeout of 30 s and two retries. The load outlasts that timeout.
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
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from itertools import count, product
from operator import itemgetter
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

import aiohttp

from benchmarks.reference import Fleet
from benchmarks.report import Row, print_json, print_table
from benchmarks.routers import ROUTERS, router_server
from rig.agents import Tally, agent, ask, say
from rig.vllm_server import VllmServer, reset_prefix_cache, tokens_read

AGENTS, TURNS, PAST_TURNS = 20, 12, 10
SYSTEM_TOKENS, TURN_TOKENS = 600, 200
PAUSE_SECONDS = 0.1
NEWCOMERS_AT = (4.0, 7.0, 10.0)  # seconds from the start
DOCUMENT_TOKENS, NEWCOMER_TIMEOUT, NEWCOMER_TRIES = 3000, 30.0, 3
SECONDS = max(NEWCOMERS_AT) + NEWCOMER_TIMEOUT
DEFAULT_ROUTERS = ("milepost", "smg", "smg-tuned", "vllm-router", "vllm-router-tuned")
AVERAGED = ("read_over_floor", "mean_s", "median_s", "p95_s", "longest_s", "requests_per_s")
SUMMED = ("errors", "newcomers", "newcomers_served", "newcomer_timeouts")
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
    "Requests a second": "{requests_per_s:.1f}",
    "Newcomers served": "{newcomers_served} of {newcomers}",
    "Their timeouts": "{newcomer_timeouts}",
    "Their longest (s)": "{newcomer_longest_s:.1f}",
    "Errors": "{errors}",
}


class Visit(NamedTuple):
    """What became of one newcomer."""

    served: bool
    timeouts: int
    seconds: float  # from the first try


async def visit(url: str, tally: Tally, *, at: float, seed: int) -> Visit:
    """Send a person's document `at` seconds from now, and again after each timeout, as an SDK would."""
    document = say("user", DOCUMENT_TOKENS, random.Random(f"{seed}/newcomer/{at}"))
    await asyncio.sleep(at)
    started, own = time.perf_counter(), Tally(reword_replies=False)
    tally.count_new_tokens([document])
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=NEWCOMER_TIMEOUT)) as http:
        for timeouts in range(NEWCOMER_TRIES):
            with suppress(TimeoutError):
                await ask(http, url, "tiny", [document], own)
                return Visit(not own.errors, timeouts, time.perf_counter() - started)
    return Visit(served=False, timeouts=NEWCOMER_TRIES, seconds=time.perf_counter() - started)


async def play(url: str, engines: list[str], *, seed: int, at_once: int, seconds: float) -> Row:
    """Play agents to their ends, `at_once` at a time, beside the newcomers, and return what that cost."""
    tally, system = Tally(reword_replies=False), say("system", SYSTEM_TOKENS, random.Random(seed))
    numbers, started = count(), time.perf_counter()

    async def work(http: aiohttp.ClientSession) -> float:
        while (number := next(numbers)) < AGENTS or time.perf_counter() - started < seconds:
            for messages in agent(system, TURNS, TURN_TOKENS, random.Random(f"{seed}/{number}"), past=PAST_TURNS):
                await ask(http, url, "tiny", messages, tally)
                await asyncio.sleep(PAUSE_SECONDS)
        return time.perf_counter() - started

    before = await tokens_read(*engines)
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=600)) as http:
        agents = asyncio.gather(*(work(http) for _ in range(at_once)))
        newcomers = asyncio.gather(*(visit(url, tally, at=at, seed=seed) for at in NEWCOMERS_AT))
        ends, visits = await asyncio.gather(agents, newcomers)
    report = tally.report(await tokens_read(*engines) - before)
    del report["least_reuse"]  # it comes from llama.cpp's timings
    latencies = tally.seconds or [0.0]
    figures = {
        "median_s": median(latencies),
        "longest_s": max(latencies),
        "wall_s": max(ends),
        "requests_per_s": len(tally.seconds) / max(ends),
        "newcomers": len(visits),
        "newcomers_served": sum(newcomer.served for newcomer in visits),
        "newcomer_timeouts": sum(newcomer.timeouts for newcomer in visits),
        "newcomer_longest_s": max(newcomer.seconds for newcomer in visits),
    }
    return report | {name: round(figure, 3) for name, figure in figures.items()}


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


async def contest(router: str, fleet: Fleet, *, seed: int, at_once: int, seconds: float) -> Row:
    name, *flags = shlex.split(router)
    await asyncio.gather(*map(reset_prefix_cache, fleet.urls))
    # A folder for each run keeps Milepost from resuming the state of the run before.
    folder = Path(tempfile.mkdtemp(prefix=f"{name}-{seed}-{at_once}-", dir=fleet.folder))
    async with router_server(name, flags, Fleet(fleet.urls, folder, slot_folder=None)) as server:
        result = await play(server.url, fleet.urls, seed=seed, at_once=at_once, seconds=seconds)
    return {"router": router, "seed": seed, "at_once": at_once, **result}


def over_seeds(rows: list[Row]) -> list[Row]:
    """Return a row for each load and router, with the means of its figures and the sums of its counts."""
    groups: dict[tuple[int, str], list[Row]] = {}
    for row in rows:
        groups.setdefault((row["at_once"], row["router"]), []).append(row)
    return [
        {"router": router, "at_once": at_once, "seeds": len(runs)}
        | {name: sum(run[name] for run in runs) for name in SUMMED}
        | {"newcomer_longest_s": max(run["newcomer_longest_s"] for run in runs)}
        | {name: fmean(run[name] for run in runs) for name in AVERAGED}
        | {"least_read": min(map(READ, runs)), "most_read": max(map(READ, runs))}
        for (at_once, router), runs in groups.items()
    ]


async def measure(options: argparse.Namespace) -> list[Row]:
    """Run the routers in turn within each seed, so that a machine's changing speed falls on all alike."""
    rows = []
    async with vllm_fleet(options) as fleet:
        for seed, at_once, router in product(options.seeds, options.at_once, options.routers):
            rows.append(await contest(router, fleet, seed=seed, at_once=at_once or AGENTS, seconds=options.seconds))
            print_json(rows[-1])
    return rows


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("routers", nargs="*", metavar="ROUTER", default=DEFAULT_ROUTERS, help=f"default: {' '.join(DEFAULT_ROUTERS)}")
    add("--seeds", nargs="+", type=int, default=[1], metavar="N")
    add("--at-once", nargs="+", type=int, default=[7, 0], metavar="N", help="default: 7 0")
    add("--seconds", type=float, default=SECONDS, help=f"for which new agents start; default: {SECONDS:g}")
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
