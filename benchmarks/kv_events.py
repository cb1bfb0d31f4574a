"""Run Milepost with and without KV events before two real engines, and report what the engines had to prefill.

    python -m benchmarks.kv_events
    python -m benchmarks.kv_events evicting two-routers --engine sglang --seeds 1 2

Six agents take turns in a random order, one request at a time, and come to fill about two thirds of the caches.

    alone        Every request goes through one Milepost.
    evicting     After each request, a batch job sends a new document straight to the first engine.
    warming      Half of the agents send their first turn straight to the second engine.
    two-routers  Each request goes to either of two Mileposts that share no Redis.
    flush        The first engine's cache is emptied halfway through.

The engines always publish events, and an arm follows them or has `kv-events = false`. Events name tokens, so each arm
is run with the default tokenizer, which learns a prompt's tokens after it is served, and with the model's own.
Each run has new routers and empty caches. The batch job's own prefill is not counted.
`make vllm` and `make sglang` install the engines.
"""

import argparse
import asyncio
import random
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import aiohttp
import psutil

from benchmarks.paged_fleet import PAGED_ENGINES, PagedServer, empty_caches, paged_fleet, tokens_read
from benchmarks.report import Row, grouped, print_json, print_table, span
from rig.agents import Message, Tally, agent, ask, say
from rig.hf_models import hf_model_path
from rig.servers import MilepostServer

SCENES = ("alone", "evicting", "warming", "two-routers", "flush")
AGENTS, TURNS, PAST_TURNS = 6, 7, 4
SYSTEM_TOKENS, TURN_TOKENS = 400, 150
DOCUMENT_TOKENS = 800
ENGINES, CACHE_TOKENS = 2, 8192
ENGINE_FLAGS = {"vllm": ["--max-model-len=4096"], "sglang": []}
PAUSE_SECONDS = 0.03  # in which the events and the tokens of a request arrive
MARKER_TOKENS = 150
POLL_SECONDS, START_TIMEOUT = 0.3, 120
MAX_SEEDS = 10  # a new router needs a replay of all events so far, and an engine keeps 10,000 batches
CALL_FOR_TOKENS = re.compile(r'"POST \S*/(?:tokenize|render) ')  # in an engine's log


class Arm(NamedTuple):
    """One way to set Milepost up."""

    name: str
    events: bool
    own_tokenizer: bool


class Marker(NamedTuple):
    """A prompt that is sent straight to the engines, so that a router can know of it only by their events."""

    message: Message
    tokens: int


ARMS = (
    Arm("No events", events=False, own_tokenizer=False),
    Arm("Events", events=True, own_tokenizer=False),
    Arm("`hf`, no events", events=False, own_tokenizer=True),
    Arm("`hf`, events", events=True, own_tokenizer=True),
)
COST_COLUMNS = {
    "Arm": "{arm}",
    "Requests": "{requests:,}",
    "Errors": "{errors}",
    "Prediction error": "{prediction_error:.1%}",
    "Milepost's CPU a request (ms)": "{cpu_ms:.1f}",
    "Calls for tokens a request": "{calls:.2f}",
}


def requests_in_order(seed: int) -> Iterator[tuple[int, list[Message]]]:
    """Yield each request after its agent's number. The caller appends the reply before it asks for the next."""
    order = random.Random(seed)
    system = say("system", SYSTEM_TOKENS, order)
    scripts = {
        number: agent(system, TURNS, TURN_TOKENS, random.Random(f"{seed}/{number}"), past=PAST_TURNS)
        for number in range(AGENTS)
    }
    while scripts:
        number = order.choice(list(scripts))
        if messages := next(scripts[number], None):
            yield number, messages
        else:
            del scripts[number]


async def play(scene: str, routers: Sequence[MilepostServer], engines: Sequence[PagedServer], seed: int) -> Row:
    """Play a scene to its end, and return what the agents' requests made the engines prefill."""
    agents, batch_job = Tally(reword_replies=False), Tally(reword_replies=False)
    luck = random.Random(f"{seed}/scene")
    starting_directly = set(luck.sample(range(AGENTS), AGENTS // 2)) if scene == "warming" else set()
    batch_prefill = 0
    before = await tokens_read(engines)
    async with aiohttp.ClientSession() as http:
        for position, (number, messages) in enumerate(requests_in_order(seed)):
            url = luck.choice(routers).url
            if number in starting_directly:
                starting_directly.remove(number)
                url = engines[-1].url
            await ask(http, url, "tiny", messages, agents)
            if scene == "evicting":
                await ask(http, engines[0].url, "tiny", [say("user", DOCUMENT_TOKENS, luck)], batch_job)
                batch_prefill = batch_job.prompt
            if scene == "flush" and position == AGENTS * TURNS // 2:
                await engines[0].reset_prefix_cache()
            await asyncio.sleep(PAUSE_SECONDS)
    read = await tokens_read(engines) - before - batch_prefill
    return {
        "requests": len(agents.seconds),
        "errors": agents.errors + batch_job.errors,
        "read": read,
        "read_over_floor": round(read / agents.floor, 3),
    }


def router_for(arm: Arm, engines: Sequence[PagedServer], folder: Path) -> MilepostServer:
    """Return a Milepost in a folder of its own, so that it resumes no other run's state."""
    folder = Path(tempfile.mkdtemp(prefix="router-", dir=folder))
    config = folder / "milepost.toml"
    tables = [f'[[backend]]\nurl = "{engine.url}"\nkv-events = {str(arm.events).lower()}\n' for engine in engines]
    config.write_text("".join(tables))
    flags = [f"--config={config}", "--probe-timeout=60"]
    if arm.own_tokenizer:
        flags.append(f"--tokenizer=hf:{hf_model_path('attention')}")
    return MilepostServer([], *flags, folder=folder)


async def admin_call(router: MilepostServer, name: str, body: object = None) -> Any:
    method = "GET" if body is None else "POST"
    async with aiohttp.request(method, f"{router.url}/admin/{name}", json=body, raise_for_status=True) as response:
        return await response.json()


def cpu_seconds(routers: Sequence[MilepostServer]) -> float:
    processes = [psutil.Process(router.process.pid) for router in routers if router.process]
    return float(sum(sum(process.cpu_times()[:2]) for process in processes))


def calls_for_tokens(engines: Sequence[PagedServer]) -> int:
    return sum(len(CALL_FOR_TOKENS.findall(engine.log())) for engine in engines)


async def start_afresh(engines: Sequence[PagedServer]) -> Marker:
    """Leave a new marker alone in each cache. An idle vLLM would not publish the flush without a request after it."""
    await empty_caches(engines)
    message, tally = say("user", MARKER_TOKENS, random.Random()), Tally(reword_replies=False)
    async with aiohttp.ClientSession(raise_for_status=True) as http:
        for engine in engines:
            await ask(http, engine.url, "tiny", [message], tally)
    return Marker(message, tally.prompt // len(engines))


async def start_and_catch_up(router: MilepostServer, arm: Arm, marker: Marker) -> None:
    """Start a router, and wait until it counts the marker's tokens and, if it follows events, finds it cached."""
    await router.start()
    async with asyncio.timeout(START_TIMEOUT):
        while True:
            explained = await admin_call(router, "explain", {"model": "tiny", "messages": [marker.message]})
            found = [backend["reuse"] > 0 for backend in explained["backends"]]
            if explained["prompt_tokens"] == marker.tokens and found == [arm.events] * ENGINES:
                return
            await asyncio.sleep(POLL_SECONDS)


async def contest(scene: str, arm: Arm, engines: Sequence[PagedServer], *, seed: int, folder: Path) -> Row:
    """Play a scene through new routers on empty caches, and return its prefill and the routers' costs."""
    marker = await start_afresh(engines)
    routers = [router_for(arm, engines, folder) for _ in range(2 if scene == "two-routers" else 1)]
    async with AsyncExitStack() as stack:
        async with asyncio.TaskGroup() as starting:
            for router in routers:
                stack.push_async_callback(router.stop)
                starting.create_task(start_and_catch_up(router, arm, marker))
        cpu_before, calls_before = cpu_seconds(routers), calls_for_tokens(engines)
        result = await play(scene, routers, engines, seed)
        costs = {
            "cpu_ms": 1000 * (cpu_seconds(routers) - cpu_before) / result["requests"],
            "calls": (calls_for_tokens(engines) - calls_before) / result["requests"],
            "prediction_error": fmean([(await admin_call(router, "stats"))["prediction_error"] for router in routers]),
        }
    return {"scene": scene, "arm": arm.name, "seed": seed} | result | {name: round(costs[name], 3) for name in costs}


def print_tables(rows: list[Row]) -> None:
    """Print each arm's prefill over the floor in each scene, with its range over the seeds, and then its costs."""
    prefill = []
    for scene, scene_rows in grouped(rows, "scene").items():
        cells = {"Scene": scene}
        for arm, runs in grouped(scene_rows, "arm").items():
            cells[arm] = f"{fmean(run['read_over_floor'] for run in runs):.2f} ({span(runs, 'read_over_floor', '.2f')})"
        prefill.append(cells)
    print_table(prefill, {heading: f"{{{heading}}}" for heading in prefill[0]})

    costs = [
        {"arm": arm}
        | {name: sum(run[name] for run in runs) for name in ("requests", "errors")}
        | {name: fmean(run[name] for run in runs) for name in ("prediction_error", "cpu_ms", "calls")}
        for arm, runs in grouped(rows, "arm").items()
    ]
    print_table(costs, COST_COLUMNS)


async def measure(options: argparse.Namespace) -> list[Row]:
    """Run the arms in turn within each seed and scene, so that a machine's changing speed falls on all alike."""
    rows = []
    with tempfile.TemporaryDirectory(prefix="milepost-") as name:
        folder, flags = Path(name), ENGINE_FLAGS[options.engine]
        fleet = paged_fleet(options.engine, *flags, folder=folder, size=ENGINES, cache_tokens=CACHE_TOKENS, events=True)
        async with fleet as engines:
            for seed, scene, arm in product(options.seeds, options.scenes, ARMS):
                rows.append(await contest(scene, arm, engines, seed=seed, folder=folder))
                print_json(rows[-1])
    return rows


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenes", nargs="*", metavar="SCENE", default=SCENES, help="default: all")
    parser.add_argument("--engine", choices=PAGED_ENGINES, default="vllm")
    parser.add_argument("--seeds", nargs="+", type=int, default=range(1, 6), metavar="N", help="default: 1 to 5")
    options = parser.parse_args(arguments)
    for scene in options.scenes:
        if scene not in SCENES:
            parser.error(f"unknown scene {scene!r}: choose from {', '.join(SCENES)}")
    if len(options.seeds) > MAX_SEEDS:
        parser.error(f"give at most {MAX_SEEDS} seeds")
    return options


def main() -> None:
    print_tables(asyncio.run(measure(parse_options())))


if __name__ == "__main__":
    main()
