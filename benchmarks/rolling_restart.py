"""Restart two replicas in turn behind real HAProxy, with its default checks, while agents stream their turns.

    python -m benchmarks.rolling_restart                    # needs: apt-get install haproxy
    python -m benchmarks.rolling_restart --check tcp
    python -m benchmarks.rolling_restart --drain-delay 0 --drain-timeout 25

Flags that are not listed here go to Milepost. One reply lasts a minute, on the replica that is stopped first. The
agents keep their connections open, never retry, and go on until both replicas are back and 500 requests have been sent.
The engine is a paced llama-server. The status is 1 if a request fails.
"""

import argparse
import asyncio
import csv
import random
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp

from benchmarks.report import Row, print_json, print_table
from rig.agents import Message, say
from rig.paced import Pace
from rig.redis_servers import RedisServer, until
from rig.servers import LlamaServer, MilepostServer, Server
from rig.tools import find_program

AGENTS = 6
TURNS = 12  # of a conversation, after which its agent starts another
PACE = Pace(step_ms=50)
KILL_TIMEOUT = 350  # seconds, as the docs ask of a supervisor
CHECKS = {"http": "option httpchk GET /readyz", "tcp": "option redispatch"}
CONFIG = """\
defaults
    mode http
    timeout connect 5s
    timeout client 10m
    timeout server 10m

listen milepost
    bind {address}
    stats uri /haproxy
    http-response set-header x-replica %s
    {check}
"""
COLUMNS = {
    "Requests": "{requests}",
    "Failed": "{failed}",
    "Long reply (s)": "{long_reply_seconds:.0f}",
    "Each replica's stop (s)": "{stop_seconds}",
}


class Haproxy(Server):
    """HAProxy before some replicas, each of which it knows by its port."""

    def __init__(self, replicas: Sequence[Server], check: str, folder: Path) -> None:
        super().__init__([], folder, label="haproxy", ready_path="/readyz")
        servers = "".join(f"    server {replica.port} {replica.name} check\n" for replica in replicas)
        config = folder / "haproxy.cfg"
        config.write_text(CONFIG.format(address=self.name, check=CHECKS[check]) + servers)
        self.command = [find_program("haproxy"), "-db", "-f", str(config)]

    async def uses(self, replica: Server) -> bool:
        async with aiohttp.ClientSession() as http, http.get(f"{self.url}/haproxy;csv") as response:
            rows = csv.DictReader((await response.text()).splitlines())
        return any(row["svname"] == str(replica.port) and row["status"] == "UP" for row in rows)


class Agents:
    """Clients of one URL, and how their requests have ended."""

    def __init__(self, http: aiohttp.ClientSession, url: str) -> None:
        self.http = http
        self.url = url
        self.outcomes: Counter[str] = Counter()
        self.may_stop = False

    async def stream(self, messages: list[Message], tokens: int, replica: asyncio.Future[str] | None = None) -> float:
        """Stream one reply, and return how long it took. `replica` is told who serves it."""
        body = {"model": "tiny", "messages": messages, "stream": True, "max_tokens": tokens, "ignore_eos": True}
        started = time.monotonic()
        try:
            async with self.http.post(f"{self.url}/v1/chat/completions", json=body) as response:
                if replica:
                    replica.set_result(response.headers["x-replica"])
                events = await response.read()
            outcome = f"status {response.status}"
            if response.status == 200:
                is_whole = b'"finish_reason":"length"' in events and events.endswith(b"data: [DONE]\n\n")
                outcome = "served" if is_whole else "cut short"
        except aiohttp.ClientError as error:
            outcome = type(error).__name__
        self.outcomes[outcome] += 1
        return time.monotonic() - started

    async def work(self, number: int, min_requests: int) -> None:
        rng = random.Random(number)
        system = say("system", 200, random.Random("system"))
        messages = [system]
        while not self.may_stop or self.outcomes.total() < min_requests:
            if len(messages) > 2 * TURNS:
                messages = [system]
            messages.append(say("user", 20, rng))
            await self.stream(messages, tokens=rng.randint(10, 30))
            messages.append(say("assistant", 10, rng))


async def restart(replica: Server, balancer: Haproxy) -> float:
    """Restart a replica as a supervisor would, wait until it is used again, and return how long it took to stop."""
    assert replica.process is not None
    started = time.monotonic()
    replica.process.send_signal(signal.SIGTERM)
    if status := await asyncio.to_thread(replica.process.wait, KILL_TIMEOUT):
        raise RuntimeError(f"a replica ended with status {status}:\n{replica.log()[-2000:]}")
    seconds = time.monotonic() - started
    await replica.start()
    await until(lambda: balancer.uses(replica))
    return seconds


async def measure(options: argparse.Namespace, flags: Sequence[str], folder: Path) -> Row:
    find_program("haproxy")  # before anything is started
    long_tokens = round(options.long_reply * 1000 / PACE.step_ms)
    async with AsyncExitStack() as stack:
        engine = LlamaServer("attention", "-np", AGENTS + 1, folder=folder, pace=PACE)
        redis = RedisServer(folder=folder)
        replicas = [MilepostServer([engine.url], "--redis", redis.url, *flags, folder=folder) for _ in range(2)]
        for replica in replicas:
            del replica.env["MILEPOST_DRAIN_DELAY"]
        balancer = Haproxy(replicas, options.check, folder)
        for server in (engine, redis, *replicas, balancer):
            await stack.enter_async_context(server)
        for replica in replicas:
            stack.push_async_callback(replica.stop, signal.SIGINT)
        http = await stack.enter_async_context(aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()))

        agents = Agents(http, balancer.url)
        async with asyncio.TaskGroup() as tasks:
            for number in range(AGENTS):
                tasks.create_task(agents.work(number, options.requests))
            holder: asyncio.Future[str] = asyncio.get_running_loop().create_future()
            long_reply = tasks.create_task(agents.stream([say("user", 20, random.Random(1))], long_tokens, holder))
            first = await holder
            replicas.sort(key=lambda replica: str(replica.port) != first)
            stops = [await restart(replica, balancer) for replica in replicas]
            agents.may_stop = True
    return {
        "requests": agents.outcomes.total(),
        "failed": agents.outcomes.total() - agents.outcomes["served"],
        "outcomes": agents.outcomes,
        "long_reply_seconds": long_reply.result(),
        "stop_seconds": [round(seconds) for seconds in stops],
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--check", choices=CHECKS, default="http", help="ask /readyz; or only connect, and redispatch")
    parser.add_argument("--requests", type=int, default=500, help="the fewest to send")
    parser.add_argument("--long-reply", type=float, default=60, metavar="SECONDS")
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory(prefix="milepost-") as folder:
        row = asyncio.run(measure(options, flags, Path(folder)))
    print_json(row)
    print_table([row], COLUMNS)
    if row["failed"]:
        raise SystemExit("some requests failed")


if __name__ == "__main__":
    main()
