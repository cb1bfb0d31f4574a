"""Run more agents than two real engines' caches hold, through several routers, and report the prefill and the waits.

    python -m benchmarks.crowd
    python -m benchmarks.crowd milepost --at-once 0
    python -m benchmarks.crowd milepost smg-tuned --seeds 1 2 3 4 --at-once 7 0
    python -m benchmarks.crowd 'milepost --steer off' --engine sglang

Every agent starts at the same moment, and sends its next turn after a short pause, as for a tool call.
Until --seconds have passed, one that has finished is followed by a new one.
Meanwhile three people each send a document, with a timeout of 30 s and two retries. The load outlasts that timeout.
--at-once N holds all but N agents back in the client: 7 fit the caches, and 0 holds none back.
A router is a name, optionally followed by its own flags. Each run has a new router and empty caches.
`make vllm` and `make sglang` install the engines.
Without bfloat16 in the CPU, vLLM with --engine-flags='--dtype=float32 --kv-cache-memory-bytes=20M' holds as many
tokens and prefills about twice as fast.
"""

import argparse
import asyncio
import random
import shlex
import tempfile
import time
from contextlib import suppress
from itertools import count, product
from operator import itemgetter
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

import aiohttp

from benchmarks.paged_fleet import PAGED_ENGINES, PagedServer, empty_caches, paged_fleet, tokens_read
from benchmarks.reference import Fleet
from benchmarks.report import Row, print_json, print_table
from benchmarks.routers import ROUTERS, router_server
from rig.agents import Tally, agent, ask, say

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


class Load(NamedTuple):
    """One run's workload."""

    seed: int
    at_once: int  # agents
    seconds: float  # for which new agents start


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


async def play(url: str, engines: list[PagedServer], load: Load) -> Row:
    """Play agents to their ends beside the newcomers, and return what that cost."""
    seed, at_once, seconds = load
    tally, system = Tally(reword_replies=False), say("system", SYSTEM_TOKENS, random.Random(seed))
    numbers, started = count(), time.perf_counter()

    async def work(http: aiohttp.ClientSession) -> float:
        while (number := next(numbers)) < AGENTS or time.perf_counter() - started < seconds:
            for messages in agent(system, TURNS, TURN_TOKENS, random.Random(f"{seed}/{number}"), past=PAST_TURNS):
                await ask(http, url, "tiny", messages, tally)
                await asyncio.sleep(PAUSE_SECONDS)
        return time.perf_counter() - started

    before = await tokens_read(engines)
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=600)) as http:
        agents = asyncio.gather(*(work(http) for _ in range(at_once)))
        newcomers = asyncio.gather(*(visit(url, tally, at=at, seed=seed) for at in NEWCOMERS_AT))
        ends, visits = await asyncio.gather(agents, newcomers)
    report = tally.report(await tokens_read(engines) - before)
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


async def contest(router: str, engines: list[PagedServer], folder: Path, load: Load) -> Row:
    name, *flags = shlex.split(router)
    await empty_caches(engines)
    # A folder for each run keeps Milepost from resuming the state of the run before.
    folder = Path(tempfile.mkdtemp(prefix=f"{name}-{load.seed}-{load.at_once}-", dir=folder))
    fleet = Fleet([engine.url for engine in engines], folder, slot_folder=None)
    async with router_server(name, flags, fleet) as server:
        result = await play(server.url, engines, load)
    return {"router": router, "seed": load.seed, "at_once": load.at_once, **result}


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
    with tempfile.TemporaryDirectory(prefix="milepost-") as scratch:
        folder = options.logs or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        async with paged_fleet(options.engine, *options.engine_flags, folder=folder, events=options.events) as engines:
            for seed, at_once, router in product(options.seeds, options.at_once, options.routers):
                load = Load(seed, at_once or AGENTS, options.seconds)
                rows.append(await contest(router, engines, folder, load))
                print_json(rows[-1])
    return rows


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("routers", nargs="*", metavar="ROUTER", default=DEFAULT_ROUTERS, help=f"default: {' '.join(DEFAULT_ROUTERS)}")
    add("--seeds", nargs="+", type=int, default=[1], metavar="N")
    add("--at-once", nargs="+", type=int, default=[7, 0], metavar="N", help="default: 7 0")
    add("--seconds", type=float, default=SECONDS, help=f"for which new agents start; default: {SECONDS:g}")
    add("--engine", choices=PAGED_ENGINES, default="vllm", help="default: vllm")
    add("--events", action="store_true", help="the engines publish KV events")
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
