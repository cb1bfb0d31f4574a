"""One of three llama-servers goes wrong while clients, which never retry, send conversations to all of them.

    python -m benchmarks.failing_backend
    python -m benchmarks.failing_backend --faults frozen --requests 400

| Fault | The first server |
|---|---|
| none | is sound. |
| errors | answers its probes, and every request with 500, as after a lost GPU. |
| frozen | is stopped with SIGSTOP. |
| killed | is ended with SIGKILL. |

The fault begins once a tenth of the requests have been answered. A request fails if it has no whole answer within the
client's timeout. For `errors` a relay stands before the server, and gives the 500s in its place.
"""

import argparse
import asyncio
import json
import signal
import tempfile
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import aiohttp
from aiohttp import web

from benchmarks.report import Row, print_json, print_table
from rig.servers import LOOPBACK, LlamaServer, MilepostServer, free_port

FAULTS = ("none", "errors", "frozen", "killed")
CHAT = "/v1/chat/completions"
TURNS = 4  # of each conversation
SIGNALS = {"frozen": signal.SIGSTOP, "killed": signal.SIGKILL}
COMPUTE_ERROR = {"error": {"code": 500, "message": "Compute error.", "type": "server_error"}}


class Relay:
    """Passes everything on to a server, but for chat requests once it is `failing`."""

    def __init__(self, target: str) -> None:
        self._target = target
        self._port = free_port()
        self.url = f"http://{LOOPBACK}:{self._port}"
        self.failing = False

    async def __aenter__(self) -> Self:
        self._http = aiohttp.ClientSession()
        self._runner = web.ServerRunner(web.Server(self._handle, access_log=None))
        await self._runner.setup()
        await web.TCPSite(self._runner, LOOPBACK, self._port).start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._runner.cleanup()
        await self._http.close()

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        body = await request.read()
        if self.failing and request.path == CHAT:
            return web.json_response(COMPUTE_ERROR, status=500)
        async with self._http.request(request.method, self._target + request.path_qs, data=body or None) as answer:
            return web.Response(status=answer.status, body=await answer.read(), content_type=answer.content_type)


@dataclass
class Crowd:
    """The clients, and what they have got."""

    http: aiohttp.ClientSession
    url: str
    requests: int
    begin_fault: Callable[[], None]
    sent: int = 0
    failed: int = 0
    seconds: list[float] = field(default_factory=list)

    async def converse(self) -> None:
        """Be one client. Every other conversation is streamed."""
        while self.sent < self.requests:
            number = self.sent
            messages = [{"role": "system", "content": f"This is conversation {number}. " * 40}]
            for turn in range(TURNS):
                if self.sent < self.requests:
                    messages.append({"role": "user", "content": f"This is turn {turn}. " * 10})
                    await self._send(messages, stream=number % 2 == 0)
                    messages.append({"role": "assistant", "content": "Go on."})

    async def _send(self, messages: list[dict[str, str]], stream: bool) -> None:
        self.sent += 1
        request = {"model": "tiny", "messages": messages, "stream": stream, "max_tokens": 4}
        started, is_served = time.perf_counter(), False
        with suppress(aiohttp.ClientError, TimeoutError):
            async with self.http.post(self.url + CHAT, json=request) as response:
                body = await response.read()
            is_served = response.status == 200 and b'"error"' not in body
        self.failed += not is_served
        self.seconds.append(time.perf_counter() - started)
        if len(self.seconds) == self.requests // 10:
            self.begin_fault()


async def run(fault: str, options: argparse.Namespace, folder: Path) -> Row:
    async with AsyncExitStack() as stack:
        servers = [LlamaServer("attention", "-np", 2, "-c", 8192, folder=folder) for _ in range(3)]
        for server in servers:
            await stack.enter_async_context(server)
        urls, victim, relay = [server.url for server in servers], servers[0].process, Relay(servers[0].url)
        assert victim is not None
        stack.callback(victim.send_signal, signal.SIGCONT)
        if fault == "errors":
            urls[0] = (await stack.enter_async_context(relay)).url
        milepost = await stack.enter_async_context(MilepostServer(urls, folder=folder))

        def begin_fault() -> None:
            relay.failing = True
            if fault in SIGNALS:
                victim.send_signal(SIGNALS[fault])

        timeout = aiohttp.ClientTimeout(total=options.timeout)
        http = await stack.enter_async_context(aiohttp.ClientSession(timeout=timeout))
        crowd = Crowd(http, milepost.url, options.requests, begin_fault)
        await asyncio.gather(*(crowd.converse() for _ in range(options.clients)))
        async with http.get(f"{milepost.url}/admin/stats") as response:
            findings = json.loads(await response.read())["findings"]
    titles = [finding["title"] for finding in findings if finding["kind"].startswith("backend_")]
    return {
        "fault": fault,
        "requests": crowd.sent,
        "failed": crowd.failed,
        "slowest": max(crowd.seconds),
        "finding": "; ".join(titles) or "none",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=FAULTS)
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--clients", type=int, default=6)
    parser.add_argument("--timeout", type=float, default=30, metavar="SECONDS", help="each client's")
    options = parser.parse_args()
    rows = []
    for fault in options.faults:
        with tempfile.TemporaryDirectory(prefix="milepost-") as folder:
            rows.append(asyncio.run(run(fault, options, Path(folder))))
        print_json(rows[-1])
    columns = {"Fault": "{fault}", "Requests": "{requests}", "Failed": "{failed}", "Slowest, s": "{slowest:.1f}"}
    print_table(rows, columns | {"Finding": "{finding}"})


if __name__ == "__main__":
    main()
