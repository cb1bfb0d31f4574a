"""Check that Milepost, with default settings, lets a slow stream run past aiohttp's five-minute default timeout.

    python -m benchmarks.long_stream [--seconds 330]

A mock backend sends one token a second. The exit status is 0 only if every byte arrived and the stream ended cleanly.
"""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer

from benchmarks.report import Row, print_json
from rig.servers import LOOPBACK, MilepostServer

DONE = b"data: [DONE]\n\n"


def event(number: int) -> bytes:
    chunk = {"object": "chat.completion.chunk", "choices": [{"index": 0, "delta": {"content": f" {number}"}}]}
    return f"data: {json.dumps(chunk)}\n\n".encode()


def slow_backend(events: list[bytes]) -> web.Application:
    async def models(_: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [{"id": "slow", "object": "model"}]})

    async def chat(request: web.Request) -> web.StreamResponse:
        await request.read()
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for data in events:
            await asyncio.sleep(1)
            await response.write(data)
        await response.write_eof(DONE)
        return response

    app = web.Application()
    app.add_routes([web.get("/v1/models", models), web.post("/v1/chat/completions", chat)])
    return app


async def listen(url: str, expected: bytes) -> Row:
    body = {"model": "slow", "messages": [{"role": "user", "content": "Count slowly."}], "stream": True}
    received, error, started = b"", None, time.monotonic()
    # This client must not have the total timeout that it is looking for.
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=None, sock_read=30)) as http:
        try:
            async with http.post(f"{url}/v1/chat/completions", json=body, raise_for_status=True) as response:
                async for data in response.content.iter_any():
                    received += data
        except aiohttp.ClientError as failure:
            error = repr(failure)
    return {
        "complete": received == expected and error is None,
        "tokens": received.count(b'"delta"'),
        "seconds": round(time.monotonic() - started, 1),
        "error": error,
    }


async def measure(seconds: int, folder: Path) -> Row:
    events = [event(number) for number in range(seconds)]
    async with (
        TestServer(slow_backend(events), host=LOOPBACK) as backend,
        MilepostServer([str(backend.make_url("/"))], folder=folder) as milepost,
    ):
        return await listen(milepost.url, b"".join([*events, DONE]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=int, default=330)
    seconds = parser.parse_args().seconds
    with tempfile.TemporaryDirectory(prefix="milepost-") as folder:
        result = asyncio.run(measure(seconds, Path(folder)))
    print_json(result)
    sys.exit(0 if result["complete"] else 1)


if __name__ == "__main__":
    main()
