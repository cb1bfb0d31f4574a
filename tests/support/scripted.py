"""A backend that does what a test tells it to, and Milepost in front of several named X, Y and Z.

A script is `async def script(call)`. `backend.then(script, ...)` queues scripts for the next calls;
after those, `backend.script` answers. Probes and other routes with an entry in `backend.routes` are not calls.
"""

import asyncio
import json
from collections import deque
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from aiohttp import web

from milepost.app import serving
from milepost.config import Settings
from milepost.engines.settings import backend_settings
from tests.support.client import client_of, until
from tests.support.wire import chat_events, completion_events, message_events, response_events, stored_response

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}"


@dataclass
class Call:
    backend: "Scripted"
    request: web.BaseRequest
    body: bytes
    response: web.StreamResponse | None = None
    abandoned: bool = False  # Milepost closed the connection before the script had ended
    socket: object = None

    @property
    def fields(self):
        return json.loads(self.body)

    async def reply(self, document, status=200, headers=None):
        body = document if isinstance(document, bytes) else json.dumps(document).encode()
        self.response = web.Response(
            status=status, body=body, headers={"Content-Type": "application/json", **(headers or {})}
        )

    async def send(self, *chunks):
        """Starts a stream of events, unless it has started."""
        if self.response is None:
            self.response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await self.response.prepare(self.request)
        for chunk in chunks:
            await self.response.write(chunk)

    def drop(self):
        self.request.transport.close()


async def answer(call):
    """Says the backend's name, in the dialect of the route, with no counts."""
    name, path = call.backend.name, call.request.path
    stream = call.body.startswith(b"{") and call.fields.get("stream")
    if path == "/v1/responses":
        stored = f"resp_{name}{len(call.backend.calls)}"
        await (call.send(*response_events(name, stored)) if stream else call.reply(stored_response(name, stored)))
    elif stream:
        await call.send(
            *{"/v1/messages": message_events, "/v1/completions": completion_events}.get(path, chat_events)(name)
        )
    else:
        await call.reply({"choices": [{"message": {"role": "assistant", "content": name}, "finish_reason": "stop"}]})


def replying(document, status=200, headers=None):
    return lambda call: call.reply(document, status, headers)


def sending(*steps):
    """Bytes are sent, an `asyncio.Event` is waited for, and a script is run."""

    async def script(call):
        for step in steps:
            if isinstance(step, bytes):
                await call.send(step)
            else:
                await (step.wait() if isinstance(step, asyncio.Event) else step(call))

    return script


async def hang(_call):
    await asyncio.Event().wait()


async def die(call):
    call.drop()


async def crash(call):
    """Closes the port and every connection, as the end of the process would."""
    for site in list(call.backend._runner.sites):
        await site.stop()
    for connection in call.backend._runner.server.connections:
        connection.force_close()


async def headers_only(call):
    await call.send()


class Scripted:
    """`told` is what its operator would write in its [[backend]] table."""

    def __init__(self, model="mock", tls=None, **told):
        self.name, self.told, self.tls, self.port = "X", told, tls, 0
        self.script, self._scripts = answer, deque()
        self.calls, self.probes = [], []
        self.routes = {
            "/health": replying({"status": "ok"}),
            "/v1/models": replying({"object": "list", "data": [{"id": model, "object": "model"}]}),
        }
        self._runner = None

    @property
    def url(self):
        return f"{'https' if self.tls else 'http'}://127.0.0.1:{self.port}"

    def then(self, *scripts):
        self._scripts.extend(scripts)

    async def start(self):
        server = web.Server(
            self._handle, handler_cancellation=True, access_log=None, auto_decompress=False, max_field_size=2**16
        )
        self._runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, ssl_context=self.tls, backlog=1024).start()
        self.port = self._runner.addresses[0][1]
        return self

    async def stop(self, *_):
        runner, self._runner = self._runner, None
        if runner:
            await runner.cleanup()

    __aenter__, __aexit__ = start, stop

    async def _handle(self, request):
        call = Call(self, request, await request.content.read(), socket=request.transport)
        if script := self.routes.get(request.path):
            self.probes.append(call)
        else:
            self.calls.append(call)
            script = self._scripts.popleft() if self._scripts else self.script
        try:
            await script(call)
        except (asyncio.CancelledError, ConnectionError):
            call.abandoned = True
            raise
        return web.Response() if call.response is None else call.response


@asynccontextmanager
async def proxying(*backends, **settings):
    """Starts the backends that have never run. Of equal backends, Milepost chooses the first."""
    async with AsyncExitStack() as stack:
        for name, backend in zip("XYZ", backends, strict=False):
            backend.name = name
            stack.push_async_callback(backend.stop)
            if not backend.port:
                await backend.start()
        tables = tuple(backend_settings(url=backend.url, name=backend.name, **backend.told) for backend in backends)
        settings = {"port": 0, "tokenizer": "estimate", "drain_timeout": 0, **settings}
        proxy = await stack.enter_async_context(serving(Settings(tables, **settings)))
        await proxy.ready()
        client = await stack.enter_async_context(client_of(proxy.url))
        client.proxy = proxy
        yield client


async def loop_time_passes(milepost, seconds):
    """Waits on the clock by which Milepost judges its backends, which a busy machine slows down."""
    clock = next(iter(milepost.proxy.context.fleet.backends.values())).client.clock
    end = clock.now + seconds
    await until(lambda: clock.now >= end)


def like_llama(backend, template=TEMPLATE, slots=1, preamble=""):
    """Adds llama.cpp's describing routes, and a tokenizer with one token for each byte.

    Whatever `template` it shows, it renders `preamble` and then as TEMPLATE does.
    """

    async def apply_template(call):
        messages = call.fields["messages"]
        await call.reply({"prompt": preamble + "".join(f"<{each['role']}>{each['content']}\n" for each in messages)})

    async def tokenize(call):
        content = call.fields["content"]
        parts = content if isinstance(content, list) else [content]
        await call.reply(
            {"tokens": [i for part in parts for i in (part.encode() if isinstance(part, str) else [part])]}
        )

    props = {"total_slots": slots, "chat_template": template, "model_path": "mock.gguf", "model_ftype": "F16"}
    backend.routes |= {
        "/v1/models": replying({"data": [{"id": "mock", "owned_by": "llamacpp"}]}),
        "/props": replying(props),
        "/slots/0": replying({"error": {"message": "no --slot-save-path"}}, 501),
        "/tokenize": tokenize,
        "/apply-template": apply_template,
    }
    return backend
