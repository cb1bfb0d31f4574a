"""Milepost at its limits, with default settings and two backends that answer at once. Linux only: it reads /proc.

    python -m benchmarks.load [--workloads burst streams bodies scaling]

burst    5,000 short requests at once, on backends that batch and on ones that pass for llama.cpp with four slots
streams  10,000 streams, all open together and read to their ends
bodies   the worst bodies within --max-body, each to a new Milepost whose address space is capped at 2 GB, while
         another client keeps asking; then twenty of the dearest at once
scaling  the CPU and memory that a body of 6.4 MiB takes, and one ten times its size

Milepost starts with a soft limit of 1,024 open files, as from most shells. It needs two for each stream, so under a
hard limit of less than 20,100 the last streams wait for the first to end, or fail.
"""

import argparse
import asyncio
import resource
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import psutil
import uvloop

from benchmarks.instant import DONE
from benchmarks.report import Row, print_json, print_table
from benchmarks.worst_bodies import BODIES, Body, chat
from milepost.config import Settings
from rig.servers import LlamaServer, MilepostServer, Server
from rig.tools import ROOT

MAX_BODY = Settings(backends=()).max_body
MEMORY_CAP = 2 * 10**9
USUAL_FILE_LIMIT = 1024
LONGEST_REQUEST = 300  # seconds
EVENTS, PAUSE = 10, 3.0  # of each stream, which so outlasts the opening of all the others
AT_ONCE = 20
DEAREST = ("one message with an emoji, gzip", "messages at the limit")
SHOWN = ("tiny arrays, gzip", "numbers at the limit", *DEAREST)  # one that is refused, and those that cost most
SCALED = ("parts at the limit",)  # of those tried, its CPU grew fastest with its size


@dataclass(frozen=True, slots=True)
class Bench:
    http: aiohttp.ClientSession
    milepost: Server
    process: psutil.Process

    def cpu_seconds(self) -> float:
        return float(sum(self.process.cpu_times()[:2]))

    def memory_mb(self, name: str = "VmHWM") -> int:
        """Give the peak of resident memory, or another line of the process's status."""
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return next(round(int(line.split()[1]) * 1024 / 1e6) for line in lines if line.startswith(name))

    def post(self, body: Body) -> "aiohttp.client._RequestContextManager":
        headers = {"Content-Type": "application/json", "Content-Encoding": body.encoding}
        data = aiohttp.BytesPayload(body.data)
        return self.http.post(f"{self.milepost.url}/v1/chat/completions", data=data, headers=headers)

    async def outcome(self, body: Body) -> str:
        """Give the status, or the name of the error that there was in its place."""
        try:
            async with self.post(body) as response:
                await response.read()
                return str(response.status)
        except (aiohttp.ClientError, TimeoutError) as error:
            return type(error).__name__

    def count_in_log(self, *texts: str) -> int:
        log = self.milepost.log()
        return sum(map(log.count, texts))


@asynccontextmanager
async def running(*backend_flags: str, capped: bool = False) -> AsyncIterator[Bench]:
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="milepost-")))
        command = [sys.executable, str(ROOT / "benchmarks" / "instant.py"), *backend_flags]
        backends = [await stack.enter_async_context(Server(command, folder, label="instant")) for _ in range(2)]
        milepost = MilepostServer([backend.url for backend in backends], folder=folder)
        limits = f"ulimit -Sn {USUAL_FILE_LIMIT}" + (f" && ulimit -v {MEMORY_CAP // 1024}" if capped else "")
        milepost.command = ["sh", "-c", f'{limits} && exec "$@"', "sh", *milepost.command]
        await stack.enter_async_context(milepost)
        assert milepost.process
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=LONGEST_REQUEST)
        http = await stack.enter_async_context(aiohttp.ClientSession(connector=connector, timeout=timeout))
        bench = Bench(http, milepost, psutil.Process(milepost.process.pid))
        await bench.outcome(short_chat(-1))
        yield bench


def short_chat(number: int, events: int = 0, pause: float = 0) -> Body:
    message = b'{"role":"user","content":"Question %d: how far is it to the next town?"}' % number
    body = chat(message, b'"stream":true' if events else b'"stream":false')
    return Body(body.replace(b'"10 0 0"', b'"20 %d %.3f"' % (events, pause)))


async def burst(options: argparse.Namespace) -> AsyncIterator[Row]:
    for backends, flags in (("batching", ()), ("4 slots each", ("--slots", "4"))):
        async with running(*flags) as bench:
            started, cpu = time.monotonic(), bench.cpu_seconds()
            outcomes = await asyncio.gather(*(bench.outcome(short_chat(n)) for n in range(options.requests)))
            yield {
                "backends": backends,
                "requests": options.requests,
                "outcomes": dict(Counter(outcomes)),
                "marked_down": bench.count_in_log('"down"'),
                "seconds": round(time.monotonic() - started, 1),
                "cpu_s": round(bench.cpu_seconds() - cpu, 1),
                "peak_mb": bench.memory_mb(),
            }


async def streams(options: argparse.Namespace) -> AsyncIterator[Row]:
    opened = most = 0

    async def listen(number: int) -> bool:
        nonlocal opened, most
        async with bench.post(short_chat(number, EVENTS, PAUSE)) as response:
            answer = await response.content.readuntil(b'"@')  # the first event, after any heartbeats
            opened += 1
            most = max(most, opened)
            answer += await response.read()
            opened -= 1
        return answer.count(b'"@') == EVENTS and answer.endswith(DONE)

    async with running() as bench:
        idle = bench.memory_mb("VmRSS")
        results = await asyncio.gather(*map(listen, range(options.streams)), return_exceptions=True)
        yield {
            "streams": options.streams,
            "most_open": most,
            "whole": results.count(True),
            "marked_down": bench.count_in_log('"down"'),
            "file_limit": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
            "idle_mb": idle,
            "peak_mb": bench.memory_mb(),
        }


async def cost(sent: Sequence[Body], llama: str | None = None) -> Row:
    """Send these at once to a new Milepost under the cap, while another client asks twenty times a second."""
    async with running(*(("--llama", llama) if llama else ()), capped=True) as bench:
        idle, cpu = bench.memory_mb(), bench.cpu_seconds()
        sending = asyncio.gather(*map(bench.outcome, sent))
        failed, longest = 0, 0.0
        while not sending.done():
            started = time.monotonic()
            failed += await bench.outcome(short_chat(0)) != "200"
            longest = max(longest, time.monotonic() - started)
            await asyncio.wait([sending], timeout=0.05)
        return {
            "sent_mb": round(len(sent[0].data) / 1e6, 2),
            "outcomes": dict(Counter(await sending)),
            "cpu_s": round((bench.cpu_seconds() - cpu) / len(sent), 2),
            "added_mb": bench.memory_mb() - idle,
            "others_failed": failed,
            "others_longest_s": round(longest, 2),
            "faults": bench.count_in_log("phase failed", "MemoryError"),
        }


async def bodies(options: argparse.Namespace) -> AsyncIterator[Row]:
    async with AsyncExitStack() as stack:
        llama = None
        if options.llama:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="milepost-")))
            llama = (await stack.enter_async_context(LlamaServer("hybrid", folder=folder))).url
        for name in options.bodies:
            body = BODIES[name](MAX_BODY)
            yield {"body": name, **await cost([body], llama)}
            if name in DEAREST:
                yield {"body": f"{name}, {AT_ONCE} at once", **await cost([body] * AT_ONCE, llama)}


async def scaling(_: argparse.Namespace) -> AsyncIterator[Row]:
    """Each figure is the least of three runs, since noise only adds."""
    for name in SCALED:
        row: Row = {"body": name}
        for label, size in (("small", MAX_BODY // 10), ("large", MAX_BODY)):
            body = BODIES[name](size)
            runs = [await cost([body]) for _ in range(3)]
            if any(run["outcomes"] != {"200": 1} for run in runs):
                raise RuntimeError(f"{name} was not served, which would pass for speed: {runs}")
            row |= {f"{label}_{key}": min(run[key] for run in runs) for key in ("cpu_s", "added_mb")}
        ratios = {f"{key}_ratio": row[f"large_{key}"] / row[f"small_{key}"] for key in ("cpu_s", "added_mb")}
        yield row | {key: round(ratio, 1) for key, ratio in ratios.items()}


WORKLOADS: dict[str, Callable[[argparse.Namespace], AsyncIterator[Row]]] = {
    each.__name__: each for each in (burst, streams, bodies, scaling)
}
HEADINGS = ("Load", "Outcome", "CPU", "Memory")
CELLS = {
    "burst": (
        "{requests:,} requests at once, {backends}",
        "{outcomes} in {seconds} s; {marked_down} marked down",
        "{cpu_s} s",
        "{peak_mb} MB",
    ),
    "streams": (
        "{streams:,} streams, {file_limit:,} files allowed",
        "{most_open:,} open at once; {whole:,} whole; {marked_down} marked down",
        "",
        "{idle_mb} to {peak_mb} MB",
    ),
    "bodies": (
        "{body} ({sent_mb} MB)",
        "{outcomes}; {faults} faults; others waited {others_longest_s} s, and {others_failed} failed",
        "{cpu_s} s each",
        "+{added_mb} MB",
    ),
    "scaling": ("{body}, against a tenth of its size", "", "{cpu_s_ratio}x", "{added_mb_ratio}x"),
}


async def measure(options: argparse.Namespace) -> list[Row]:
    """Print each result as it comes, and return the table's rows."""
    table = []
    for workload in options.workloads:
        async for row in WORKLOADS[workload](options):
            print_json({"workload": workload, **row})
            table.append({key: cell.format_map(row) for key, cell in zip(HEADINGS, CELLS[workload], strict=True)})
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--requests", type=int, default=5000, help="in the burst")
    parser.add_argument("--streams", type=int, default=10_000)
    parser.add_argument(
        "--bodies", nargs="+", choices=BODIES, default=SHOWN, metavar="NAME", help="any of: %(choices)s"
    )
    parser.add_argument("--llama", action="store_true", help="count the bodies' tokens with a real llama-server")
    options = parser.parse_args()
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))  # for this client and the backends
    print_table(uvloop.run(measure(options)), {heading: f"{{{heading}}}" for heading in HEADINGS})


if __name__ == "__main__":
    main()
