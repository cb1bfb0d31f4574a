"""A backend that answers at once, so that what is measured in front of it is the router.

It parses no JSON. A request's `user` field gives its orders: "PROMPT_TOKENS EVENTS SECONDS_BETWEEN_EVENTS".
With --llama it passes for llama.cpp, and leaves the template and tokenize routes to that real server.
With --slots it passes for llama.cpp by itself, without those routes.
"""

import argparse
import asyncio
import re
import time
from collections.abc import AsyncIterator

import aiohttp
import uvloop
from aiohttp import web

MODEL = "tiny"
DONE = b"data: [DONE]\n\n"
CONTEXT = 2_000_000  # never the limit

_OWNER = web.AppKey("owner", str)
_ORDERS = re.compile(rb'"user": ?"(\d+) (\d+) ([\d.]+)"')
_HEAD = b'{"id":"chatcmpl-1","object":"chat.completion%s","created":1,"model":"tiny",'
_USAGE = b'"usage":{"prompt_tokens":%d,"completion_tokens":%d,"total_tokens":%d}}'
_REPLY = (
    _HEAD % b"" + b'"choices":[{"index":0,"message":{"role":"assistant","content":"Yes."},"finish_reason":"stop"}],'
)
_EVENT = (
    b"data: " + _HEAD % b".chunk" + b'"choices":[{"index":0,"delta":{"content":"@%.6f"},"finish_reason":null}]}\n\n'
)
_LAST = b"data: " + _HEAD % b".chunk" + b'"choices":[{"index":0,"delta":{},"finish_reason":"stop"}],'


async def chat(request: web.Request) -> web.StreamResponse:
    body = await request.read()
    orders = _ORDERS.search(body, max(len(body) - 200, 0)) or _ORDERS.search(body)  # a router may reorder fields
    if orders is None:
        raise web.HTTPBadRequest(text="the user field gives no orders")
    tokens, events, pause = int(orders[1]), int(orders[2]), float(orders[3])
    usage = _USAGE % (tokens, events or 1, tokens + (events or 1))
    if not events:
        return web.Response(body=_REPLY + usage, content_type="application/json")
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for _ in range(events):
        await response.write(_EVENT % time.monotonic())  # its text is the time, for the client to see the delay
        await asyncio.sleep(pause)
    await response.write_eof(_LAST + usage + b"\n\n" + DONE)
    return response


async def models(request: web.Request) -> web.Response:
    return web.json_response(
        {"object": "list", "data": [{"id": MODEL, "object": "model", "owned_by": request.app[_OWNER]}]}
    )


async def health(_: web.Request) -> web.Response:
    return web.json_response({"status": "ok"})


def pass_for_llama(app: web.Application, llama: str) -> None:
    client = web.AppKey("client", aiohttp.ClientSession)

    async def connect(app: web.Application) -> AsyncIterator[None]:
        async with aiohttp.ClientSession(llama) as app[client]:
            yield

    async def props(_: web.Request) -> web.Response:
        async with app[client].get("/props") as response:
            real = await response.json()
        return web.json_response(real | {"default_generation_settings": {"n_ctx": CONTEXT}})

    async def relay(request: web.Request) -> web.Response:
        async with app[client].post(request.path, data=await request.read()) as response:
            return web.Response(body=await response.read(), status=response.status, content_type="application/json")

    app.cleanup_ctx.append(connect)
    app.add_routes([web.get("/props", props), web.post("/tokenize", relay), web.post("/apply-template", relay)])


def show_slots(app: web.Application, slots: int) -> None:
    async def props(_: web.Request) -> web.Response:
        return web.json_response(
            {"total_slots": slots, "model_ftype": "F16", "default_generation_settings": {"n_ctx": CONTEXT}}
        )

    app.add_routes([web.get("/props", props)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--host", required=True)
    parser.add_argument("--port", type=int, required=True)
    engine = parser.add_mutually_exclusive_group()
    engine.add_argument("--llama", metavar="URL")
    engine.add_argument("--slots", type=int)
    options = parser.parse_args()
    app = web.Application(client_max_size=1 << 30)
    app.add_routes([web.get("/health", health), web.get("/v1/models", models), web.post("/v1/chat/completions", chat)])
    app[_OWNER] = "llamacpp" if options.llama or options.slots else "benchmark"
    if options.llama:
        pass_for_llama(app, options.llama)
    elif options.slots:
        show_slots(app, options.slots)
    web.run_app(app, host=options.host, port=options.port, access_log=None, backlog=4096, loop=uvloop.new_event_loop())


if __name__ == "__main__":
    main()
