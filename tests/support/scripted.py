"""A backend that does what a test tells it to, and Milepost in front of several named X, Y and Z.

A script is `async def script(call)`. `backend.then(script, ...)` queues scripts for the next calls;
after those, `backend.script` answers. Probes and other routes with an entry in `backend.routes` are not calls.
"""

import asyncio
import json
from collections import deque
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field

import aiohttp
from aiohttp import web

from milepost.app import serving
from milepost.config import BackendSettings, Settings

PATIENCE = 20  # seconds; only a failing test waits this long
CHAT = "/v1/chat/completions"
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}"
DONE = b"data: [DONE]\n\n"


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():  # noqa: ASYNC110 - the conditions are other objects' state
            await asyncio.sleep(0.005)


def chat(content="Hello", **fields):
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
    return {"model": "mock", "messages": messages, **fields}


def prose(topic, words=2000):
    return " ".join(f"{topic}{number}" for number in range(words))


def event(document, name=None):
    return (
        f"event: {name}\n" if name else ""
    ).encode() + f"data: {json.dumps(document, ensure_ascii=False)}\n\n".encode()


def delta(text, finish=None):
    choice = {"index": 0, "delta": {"role": "assistant", "content": text}, "finish_reason": finish}
    return event({"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "choices": [choice]})


def usage(prompt, cached):
    details = None if cached is None else {"cached_tokens": cached}
    return {"prompt_tokens": prompt, "completion_tokens": 1, "prompt_tokens_details": details}


def chat_events(text, counts=None):
    closing = [event({"object": "chat.completion.chunk", "choices": [], "usage": counts})] if counts else []
    return [delta(text), delta("", "stop"), *closing, DONE]


def completion_events(text):
    return [
        event({"object": "text_completion", "choices": [{"index": 0, "text": text, "finish_reason": "stop"}]}),
        DONE,
    ]


def _named(*documents):
    return [event(document, document["type"]) for document in documents]


def message_events(text):
    counts = {"input_tokens": 5, "output_tokens": 1}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "mock", "content": [], "usage": counts}
    return _named(
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 1}},
        {"type": "message_stop"},
    )


def stored_response(text, name):
    part = {"type": "output_text", "text": text, "annotations": []}
    item = {"id": "msg_1", "type": "message", "role": "assistant", "status": "completed", "content": [part]}
    return {"id": name, "object": "response", "status": "completed", "output": [item]}


def response_events(text, name="resp_1"):
    response = stored_response(text, name)
    (item,), where = response["output"], {"item_id": "msg_1", "output_index": 0, "content_index": 0}
    return _named(
        {"type": "response.created", "response": {**response, "status": "in_progress", "output": []}},
        {"type": "response.output_item.added", "output_index": 0, "item": {**item, "content": []}},
        {"type": "response.content_part.added", **where, "part": {**item["content"][0], "text": ""}},
        {"type": "response.output_text.delta", **where, "delta": text, "logprobs": [], "sequence_number": 3},
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": response, "sequence_number": 5},
    )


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


@dataclass
class Result:
    status: int
    headers: object
    body: bytes

    @property
    def backend(self):
        return self.headers["x-milepost-backend"]

    @property
    def tokens(self):
        return int(self.headers["x-milepost-prompt-tokens"])

    @property
    def predicted(self):
        return int(self.headers["x-milepost-predicted-reuse"])

    @property
    def error(self):
        return json.loads(self.body)["error"]


@dataclass
class Client:
    """Milepost as a client sees it."""

    url: str
    http: aiohttp.ClientSession
    tasks: list = field(default_factory=list)

    def open(self, body=None, path=CHAT, method="POST", **options):
        """The response, unread."""
        payload = {"json": body} if isinstance(body, dict | list) else {"data": body}
        return self.http.request(method, self.url + path, **payload, **options)

    async def post(self, body=None, path=CHAT, method="POST", **options):
        async with self.open(body, path, method, **options) as response:
            return Result(response.status, response.headers, await response.read())

    async def get(self, path, **options):
        return await self.post(None, path, "GET", **options)

    def start(self, body, path=CHAT, **options):
        """A request in the background. Cancelling it closes its connection."""
        self.tasks.append(asyncio.create_task(self.post(body, path, **options)))
        return self.tasks[-1]

    async def metric(self, name, **labels):
        lines = (await self.get("/metrics")).body.decode().splitlines()
        found = [line for line in lines if line.startswith((f"milepost_{name} ", f"milepost_{name}{{"))]
        wanted = [f'{label}="{value}"' for label, value in labels.items()]
        return sum(float(line.split()[-1]) for line in found if all(each in line for each in wanted))

    async def metric_reaches(self, name, value, **labels):
        async with asyncio.timeout(PATIENCE):
            while await self.metric(name, **labels) != value:  # noqa: ASYNC110
                await asyncio.sleep(0.01)

    async def health(self):
        return json.loads((await self.get("/readyz")).body)["backends"]

    async def health_reaches(self, **expected):
        async with asyncio.timeout(PATIENCE):
            while not expected.items() <= (await self.health()).items():  # noqa: ASYNC110
                await asyncio.sleep(0.01)


@asynccontextmanager
async def client_of(url):
    connector = aiohttp.TCPConnector(limit=0)
    timeout = aiohttp.ClientTimeout(sock_read=PATIENCE)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout, auto_decompress=False) as http:
        client = Client(url, http)
        try:
            yield client
        finally:
            for task in client.tasks:
                task.cancel()
            await asyncio.gather(*client.tasks, return_exceptions=True)


@asynccontextmanager
async def proxying(*backends, **settings):
    """Starts the backends that have never run. Of equal backends, Milepost chooses the first."""
    async with AsyncExitStack() as stack:
        for name, backend in zip("XYZ", backends, strict=False):
            backend.name = name
            stack.push_async_callback(backend.stop)
            if not backend.port:
                await backend.start()
        tables = tuple(BackendSettings(backend.url, backend.name, **backend.told) for backend in backends)
        settings = {"port": 0, "tokenizer": "estimate", "drain_timeout": 0, **settings}
        proxy = await stack.enter_async_context(serving(Settings(tables, **settings)))
        await proxy.ready()
        yield await stack.enter_async_context(client_of(proxy.url))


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

    backend.routes |= {
        "/v1/models": replying({"data": [{"id": "mock", "owned_by": "llamacpp"}]}),
        "/props": replying({"total_slots": slots, "chat_template": template, "model_path": "mock.gguf"}),
        "/slots/0": replying({"error": {"message": "no --slot-save-path"}}, 501),
        "/tokenize": tokenize,
        "/apply-template": apply_template,
    }
    return backend
