"""A server that speaks OpenAI's chat and completions. A subclass can add Messages and Responses."""

import json
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import ClassVar, Self

from aiohttp import web
from aiohttp.typedefs import Handler

from milepost.sim.model import tokenize
from milepost.sim.server import MALFORMED
from rig.engines import wire
from rig.engines.caches.base import Cache, Task
from rig.engines.dialects import DIALECTS, named_events
from rig.engines.model import Model, Run, Speed
from rig.engines.template import render
from rig.engines.wire import Json, Replies

INSTANT = Speed()


class PlainEngine:
    """Listens on a loopback port inside `async with`. Entering it again is a restart on the same port."""

    owner = "simulated"
    greeting = b""  # starts a stream before the prompt is read
    newline = b"\n"
    usage_unasked = False  # a stream ends with usage even without include_usage
    # The paths of `DIALECTS` that it has, and for each whether a stream opens before the prompt is read.
    opens_early: ClassVar[Mapping[str, bool]] = {}
    shows_misses = True  # on Messages, a count of no cached tokens is not left out

    def __init__(
        self,
        cache: Cache,
        *,
        parallel: int = 1,
        speed: Speed = INSTANT,
        name: str = "sim",
        context: int = 262_144,
        reports_cached: bool = True,
    ) -> None:
        self.model = Model(cache, speed, parallel)
        self.name, self.context, self.reports_cached = name, context, reports_cached
        self.port = self.starts = 0
        self.last_body = b""  # of the latest request to generate

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def tokens_read(self) -> int:
        return self.model.tokens_read

    @property
    def served(self) -> deque[Run]:
        return self.model.served

    def wipe(self) -> None:
        """Lose the cache, with no sign of a restart."""
        self.model.cache.wipe()

    async def __aenter__(self) -> Self:
        self.starts += 1

        @web.middleware
        async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
            refusal = self._refusal(request)
            return await handler(request) if refusal is None else refusal

        app = web.Application(client_max_size=256 * 1024**2, middlewares=[guard])
        app.add_routes(self._routes())
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        self.port = self._runner.addresses[0][1]
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._runner.cleanup()
        self.wipe()

    def _routes(self) -> list[web.RouteDef]:
        return [
            web.get("/health", self._health),
            web.get("/v1/models", self._models),
            web.post("/v1/chat/completions", partial(self._complete, chat=True)),
            web.post("/v1/completions", partial(self._complete, chat=False)),
            *(web.post(path, self._converse) for path in self.opens_early),
        ]

    def _refusal(self, request: web.Request) -> web.Response | None:
        """Return the answer to a caller that may not use the server."""
        return None

    def _task(self, body: Json, chat: bool) -> Task:
        prompt = render(body) if chat else body["prompt"]
        tokens = tokenize(prompt) if isinstance(prompt, str) else tuple(map(int, prompt))
        if not tokens or min(tokens) < 0 or max(tokens) >= 2**32:
            raise ValueError("the prompt is empty, or has an invalid token")
        if len(tokens) >= self.context:
            message = f"the request's {len(tokens)} tokens exceed the context size"
            raise bad_request(message, "exceed_context_size_error", n_prompt_tokens=len(tokens), n_ctx=self.context)
        return Task(tokens)

    def _output_limit(self, body: Json) -> int | None:
        """Return the most tokens that the request lets the engine generate, if it sets a limit."""
        limit = int(body.get("max_completion_tokens") or body.get("max_tokens") or -1)
        return limit if limit > 0 else None

    def _extras(self, run: Run) -> Json:
        """An engine's own fields, on a whole reply or a stream's last event."""
        return {}

    async def _health(self, _: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def _models(self, _: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": self._cards()})

    def _cards(self) -> list[Json]:
        return [{"id": self.name, "object": "model", "created": 0, "owned_by": self.owner}]

    def _usage(self, run: Run) -> Json:
        return wire.usage(run, self.reports_cached)

    async def _complete(self, request: web.Request, chat: bool) -> web.StreamResponse:
        self.last_body = raw = await request.read()
        with refusing_malformed():
            body = json.loads(raw)
            task = self._task(body, chat)
            limit = self._output_limit(body)
            wants_usage = bool((body.get("stream_options") or {}).get("include_usage"))
        replies = Replies(self.name, chat)
        if body.get("stream"):
            return await self._stream(request, replies, task, limit, wants_usage)
        run = await self._run_whole(task, limit)
        return web.json_response({**replies.whole(run), "usage": self._usage(run), **self._extras(run)})

    async def _stream(
        self, request: web.Request, replies: Replies, task: Task, limit: int | None, wants_usage: bool
    ) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})

        async def send(events: bytes) -> None:
            await response.prepare(request)
            await response.write(events.replace(b"\n", self.newline))

        if self.greeting:
            await send(self.greeting + b"\n\n")
        async with self.model.reading(task) as run:
            await response.prepare(request)
            async for piece in self.model.generate(run, limit):
                await send(wire.event(replies.piece(piece, first=run.completion_tokens == 1)))
        closing = [replies.finish(run)]
        if self.usage_unasked:
            closing[-1]["usage"] = self._usage(run)
        elif wants_usage:
            closing.append({**replies.without_choices(), "usage": self._usage(run)})
        closing[-1] |= self._extras(run)
        await send(b"".join(map(wire.event, closing)) + b"data: [DONE]\n\n")
        await response.write_eof()
        return response

    async def _converse(self, request: web.Request) -> web.StreamResponse:
        """Answer a request on Messages or Responses."""
        self.last_body = raw = await request.read()
        with refusing_malformed():
            answering = DIALECTS[request.path](json.loads(raw), self.name, shows_misses=self.shows_misses)
            chat = answering.as_chat()
            task = self._task(chat, chat=True)
            limit = self._output_limit(chat)
        if not chat.get("stream"):
            return web.json_response(answering.whole(await self._run_whole(task, limit)))

        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        opening = named_events(answering.opening(len(task.tokens)))
        if self.opens_early[request.path]:
            await response.write(opening)
            opening = b""
        async with self.model.reading(task) as run:
            async for piece in self.model.generate(run, limit):
                await response.write(opening + named_events(answering.piece(piece, first=run.completion_tokens == 1)))
                opening = b""
        await response.write_eof(named_events(answering.closing(run)))
        return response

    async def _run_whole(self, task: Task, limit: int | None) -> Run:
        async with self.model.reading(task) as run:
            async for _ in self.model.generate(run, limit):
                pass
        return run


def bad_request(message: str, kind: str = "invalid_request_error", **details: int) -> web.HTTPBadRequest:
    error = {"error": {"code": 400, "message": message, "type": kind, **details}}
    return web.HTTPBadRequest(text=json.dumps(error), content_type="application/json")


@contextmanager
def refusing_malformed() -> Iterator[None]:
    """A body of the wrong shape is the client's fault, however it trips the code that reads it."""
    try:
        yield
    except MALFORMED as error:
        raise bad_request(f"malformed request: {error!r}") from None
