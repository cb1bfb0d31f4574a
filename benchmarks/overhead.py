"""What a router itself costs, in front of two backends that answer at once. Linux only: it reads /proc.

    python -m benchmarks.overhead [--routers milepost smg] [--workloads agent short stream]
    python -m benchmarks.overhead --routers milepost --workloads huge crowd distinct

agent     8 agents take 20 turns each, growing from 180 messages to 220: 100,000 tokens on average
short     1,000 short chats, one at a time
stream    500 streams of 100 events, 50 at a time
huge      new conversations of 100,000 and 1,000,000 tokens, beside streams whose delay is watched
crowd     1,000 streams, all open together
distinct  200,000 different prompts, and the router's resident memory along the way

Added latency is the median through the router, less the median straight to a backend. Every router has its default
settings and logging. `milepost-hf` and `milepost-engine` count tokens exactly, the second with a real llama-server's
template and tokenize routes, whose time shows in the latency but not in the CPU.
"""

import argparse
import asyncio
import os
import re
import resource
import shlex
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from statistics import median

import aiohttp
import uvloop

from benchmarks import traffic
from benchmarks.instant import DONE
from benchmarks.reference import Fleet
from benchmarks.report import Row, grouped, print_json, print_table
from benchmarks.routers import router_server
from rig.make_models import write_hf_tokenizer
from rig.redis_servers import RedisServer
from rig.servers import LlamaServer, Server
from rig.tools import ROOT

ROUTERS = ("milepost", "milepost-hf", "milepost-engine", "milepost-redis", "smg", "vllm-router")
COSTS = ("agent", "short", "stream")
ROUNDS = 3  # of those, the median is given
FRESH = count()  # so that no round repeats another's prompts
SENT_AT = re.compile(rb'"@(\d+\.\d{6})"')


@dataclass(frozen=True, slots=True)
class Bench:
    http: aiohttp.ClientSession
    router: Server
    backend: Server

    def cpu_seconds(self) -> float:
        fields = self._proc("stat").rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def resident_mb(self) -> int:
        return round(int(self._proc("statm").split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6)

    def post(self, body: bytes, direct: bool = False) -> "aiohttp.client._RequestContextManager":
        url = f"{(self.backend if direct else self.router).url}/v1/chat/completions"
        return self.http.post(url, data=body, headers={"Content-Type": "application/json"})

    async def send(self, bodies: Iterable[bytes], at_once: int = 1, direct: bool = False) -> list[float]:
        """How long each took. A failure ends the run, since it would pass for speed."""
        pending, seconds = iter(bodies), []

        async def client() -> None:
            for body in pending:
                started = time.perf_counter()
                async with self.post(body, direct) as response:
                    answer = await response.read()
                seconds.append(time.perf_counter() - started)
                if response.status != 200 or b'"usage"' not in answer:
                    raise RuntimeError(f"{response.status} {answer[:300]!r}\n{self.router.log()[-1000:]}")

        await asyncio.gather(*(client() for _ in range(at_once)))
        return seconds

    async def cost(self, bodies: list[bytes], at_once: int = 1) -> Row:
        direct = await self.send(bodies, at_once, direct=True)
        before = self.cpu_seconds()
        routed = await self.send(bodies, at_once)
        cpu = (self.cpu_seconds() - before) / len(bodies)
        return {"cpu_ms": round(1000 * cpu, 3), "added_ms": round(1000 * (median(routed) - median(direct)), 2)}

    def _proc(self, name: str) -> str:
        assert self.router.process
        return Path(f"/proc/{self.router.process.pid}/{name}").read_text()


async def agent(bench: Bench) -> Row:
    agents = [traffic.agent(f"agent {next(FRESH)}", 180) for _ in range(8)]
    await bench.send(each.body() for each in agents)  # what a first request costs is in `huge`
    first = agents[0].tokens
    cost = await bench.cost(list(traffic.agent_turns(agents, 20)))
    return cost | {"tokens": [first, agents[0].tokens]}


async def short(bench: Bench) -> Row:
    return await bench.cost([traffic.short_chat(f"short {next(FRESH)}") for _ in range(1000)])


async def stream(bench: Bench) -> Row:
    return await bench.cost([traffic.short_chat(f"stream {next(FRESH)}", events=100) for _ in range(500)], 50)


async def huge(bench: Bench) -> Row:
    def new(name: str, messages: int, many: int) -> list[bytes]:
        return [traffic.agent(f"{name} {number}", messages).body() for number in range(many)]

    tenth, whole = await bench.cost(new("tenth", 200, 30)), await bench.cost(new("whole", 2000, 3))
    one_message = traffic.Conversation("one message").add("user", 930_000).body()
    return {
        "cpu_ms_100k": tenth["cpu_ms"],
        "cpu_ms_1m": whole["cpu_ms"],
        "ratio": round(whole["cpu_ms"] / tenth["cpu_ms"], 1),
        "idle_delay_ms": await worst_delay(bench, []),
        "delay_ms": await worst_delay(bench, new("watched", 2000, 3)),
        "one_message_delay_ms": await worst_delay(bench, [one_message]),
    }


async def worst_delay(bench: Bench, bodies: list[bytes]) -> float:
    """The longest that an event of another client took from the backend, while these were served."""
    delays: list[float] = []

    async def watch(number: int) -> None:
        async with bench.post(traffic.short_chat(f"watcher {number}", 100_000, pause=0.01)) as response:
            async for data in response.content.iter_any():
                delays.extend(time.monotonic() - float(sent) for sent in SENT_AT.findall(data))

    watchers = [asyncio.create_task(watch(number)) for number in range(10)]
    await asyncio.sleep(0.5)
    delays.clear()
    await bench.send(bodies)
    await asyncio.sleep(0.5)
    for watcher in watchers:
        watcher.cancel()
    await asyncio.wait(watchers)
    return round(1000 * max(delays), 1)


async def crowd(bench: Bench) -> Row:
    streams, events = 1000, 20
    opened = most = 0

    async def listen(body: bytes) -> bool:
        nonlocal opened, most
        async with bench.post(body) as response:
            opened += 1
            most = max(most, opened)
            answer = await response.read()
            opened -= 1
        return len(SENT_AT.findall(answer)) == events and answer.endswith(DONE)

    bodies = [traffic.short_chat(f"crowd {number}", events, pause=0.5) for number in range(streams)]
    results = await asyncio.gather(*map(listen, bodies), return_exceptions=True)
    return {"streams": streams, "most_open": most, "errors": streams - results.count(True)}


async def distinct(bench: Bench) -> Row:
    prompts, stages = 200_000, 10
    bodies, resident = traffic.distinct_chats(prompts), []
    for _ in range(stages):
        await bench.send((next(bodies) for _ in range(prompts // stages)), 16)
        resident.append(bench.resident_mb())
    return {"prompts": prompts, "resident_mb": resident}


WORKLOADS: dict[str, Callable[[Bench], Awaitable[Row]]] = {
    each.__name__: each for each in (agent, short, stream, huge, crowd, distinct)
}
COST_CELL = "{cpu_ms:.2f} ms, {against_smg}, +{added_ms:.2f} ms"
MEASURES = {
    "cpu_ms_100k": "CPU for 100,000 new tokens (ms)",
    "cpu_ms_1m": "CPU for 1,000,000 (ms)",
    "ratio": "Their ratio",
    "idle_delay_ms": "Worst delay, with nothing else (ms)",
    "delay_ms": "Beside 1,000,000 tokens (ms)",
    "one_message_delay_ms": "Beside as many in one message (ms)",
    "streams": "Streams",
    "most_open": "Most open at once",
    "errors": "Errors",
    "prompts": "Prompts",
    "resident_mb": "Resident memory (MB)",
}


@asynccontextmanager
async def running(name: str, milepost_flags: list[str]) -> AsyncIterator[Bench]:
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="milepost-")))
        command, flags = [sys.executable, str(ROOT / "benchmarks" / "instant.py")], []
        if name == "milepost-engine":
            command += ["--llama", (await stack.enter_async_context(LlamaServer("hybrid", folder=folder))).url]
            flags = ["--tokenizer", "engine"]
        elif name == "milepost-hf":
            flags = ["--tokenizer", f"hf:{write_hf_tokenizer(folder / 'tokenizer')}"]
        elif name == "milepost-redis":
            flags = ["--redis", (await stack.enter_async_context(RedisServer(folder=folder))).url]
        if name.startswith("milepost"):
            name, flags = "milepost", flags + milepost_flags
        backends = [await stack.enter_async_context(Server(command, folder, label="instant")) for _ in range(2)]
        fleet = Fleet([backend.url for backend in backends], folder, None)
        router = await stack.enter_async_context(router_server(name, flags, fleet))
        http = await stack.enter_async_context(aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)))
        bench = Bench(http, router, backends[0])
        await bench.send(traffic.short_chat(f"warming {number}") for number in range(100))
        yield bench
        # A part that gave up would be measured as a fast one.
        if trouble := re.search(
            r".*(could not (load the tokenizer|tokenise)|token counts disagree|phase failed|Redis cannot).*",
            router.log(),
        ):
            raise RuntimeError(f"the router logged: {trouble[0]}")


async def measure(options: argparse.Namespace) -> list[Row]:
    """The routers take turns at each round, so that a noisy minute falls on all of them."""
    rows = []
    async with AsyncExitStack() as stack:
        benches = {
            name: await stack.enter_async_context(running(name, options.milepost_flags)) for name in options.routers
        }
        for workload in options.workloads:
            rounds = [
                {name: await WORKLOADS[workload](bench) for name, bench in benches.items()}
                for _ in range(ROUNDS if workload in COSTS else 1)
            ]
            for name in benches:
                middle = sorted((each[name] for each in rounds), key=lambda row: row.get("cpu_ms", 0))[len(rounds) // 2]
                rows.append({"router": name, "workload": workload, **middle})
                print_json(rows[-1])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--routers", nargs="+", choices=ROUTERS, default=ROUTERS)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=COSTS)
    parser.add_argument("--milepost-flags", type=shlex.split, default=[], metavar="'FLAGS'", help="for each Milepost")
    options = parser.parse_args()
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 16_384), hard))  # the servers inherit it
    rows = uvloop.run(measure(options))
    costs = [row for row in rows if "cpu_ms" in row]
    smg = {row["workload"]: row["cpu_ms"] for row in costs if row["router"] == "smg"}
    for row in costs:
        row["against_smg"] = f"{row['cpu_ms'] / smg[row['workload']]:.2f}x" if smg else "no ratio"
    table = []
    for router, results in grouped(rows, "router").items():
        cells = {"Router": router}
        for row in results:
            if "cpu_ms" in row:
                cells[row["workload"]] = COST_CELL.format_map(row)
            cells |= {heading: row[key] for key, heading in MEASURES.items() if key in row and "cpu_ms" not in row}
        table.append(cells)
    print_table(table, {heading: f"{{{heading}}}" for heading in table[0]})


if __name__ == "__main__":
    main()
