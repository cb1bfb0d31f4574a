"""A look-alike of Ollama with one slot for each model, on its OpenAI routes and its own."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from aiohttp import web

from milepost.sim.model import Tokens
from rig.engines.caches.base import Cache, Start, Task
from rig.engines.model import Run, Speed
from rig.engines.plain import INSTANT, PlainEngine, refusing_malformed
from rig.engines.tokens import common_prefix
from rig.engines.wire import Json


class Runners(Cache):
    def __init__(self) -> None:
        self.loaded: dict[str, Tokens] = {}

    def begin(self, task: Task) -> Start:
        return Start(common_prefix(self.loaded.setdefault(task.model, ()), task.tokens[:-1]))

    def end(self, task: Task, start: Start, output: Tokens) -> None:
        self.loaded[task.model] = task.tokens + output

    def wipe(self) -> None:
        self.loaded.clear()


class OllamaEngine(PlainEngine):
    def __init__(self, models: Sequence[str] = ("sim:latest",), *, speed: Speed = INSTANT, newer: bool = False) -> None:
        """A `newer` release reports reuse."""
        self.models, self.runners = models, Runners()
        super().__init__(self.runners, speed=speed, name=models[0], reports_cached=newer)

    def _routes(self) -> list[web.RouteDef]:
        return [
            *(route for route in super()._routes() if route.path != "/health"),
            web.get("/api/version", self._version),
            web.get("/api/tags", partial(self._list, loaded=False)),
            web.get("/api/ps", partial(self._list, loaded=True)),
            web.post("/api/chat", partial(self._native, chat=True)),
            web.post("/api/generate", partial(self._native, chat=False)),
        ]

    def _cards(self) -> list[Json]:
        return [{"id": model, "object": "model", "created": 0, "owned_by": "library"} for model in self.models]

    def _model_of(self, body: Json) -> str:
        model: str = body["model"] if ":" in body["model"] else f"{body['model']}:latest"
        if model not in self.models:
            raise web.HTTPNotFound(text=json.dumps({"error": "model not found"}), content_type="application/json")
        return model

    def _task(self, body: Json, chat: bool) -> Task:
        model = self._model_of(body)
        return replace(super()._task(body, chat), model=model)

    def _usage(self, run: Run) -> Json:
        return {name: count for name, count in super()._usage(run).items() if count is not None}

    async def _version(self, _: web.Request) -> web.Response:
        return web.json_response({"version": "0.24.0"})

    async def _list(self, _: web.Request, loaded: bool) -> web.Response:
        names = self.runners.loaded if loaded else self.models
        return web.json_response({"models": [{"name": name, "model": name, "size": 10**9} for name in names]})

    async def _native(self, request: web.Request, chat: bool) -> web.StreamResponse:
        self.last_body = await request.read()
        with refusing_malformed():
            body = json.loads(self.last_body)
            if not body.get("messages" if chat else "prompt") and body.get("keep_alive") in (0, "0s"):
                self.runners.loaded.pop(self._model_of(body), None)
                return web.json_response({"model": body["model"], "done": True, "done_reason": "unload"})
            messages = body["messages"] if chat else [{"role": "user", "content": body["prompt"]}]
            task = self._task({**body, "messages": messages}, chat=True)

        def part(text: str, done: bool) -> Json:
            content = {"message": {"role": "assistant", "content": text}} if chat else {"response": text}
            return {"model": body["model"], "created_at": "2026-01-01T00:00:00Z", **content, "done": done}

        streamed = body.get("stream") is not False
        response = web.StreamResponse(headers={"Content-Type": f"application/{'x-ndjson' if streamed else 'json'}"})
        async with self.model.reading(task) as run:
            await response.prepare(request)
            async for piece in self.model.generate(run, None):
                if streamed:
                    await response.write(json.dumps(part(piece, False)).encode() + b"\n")
        counts = {
            "done_reason": "stop",
            "prompt_eval_count": run.prompt_tokens,
            "prompt_eval_duration": round(run.prefill_seconds * 1e9),
            "eval_count": run.completion_tokens,
        }
        if self.reports_cached:
            counts["prompt_eval_cached_count"] = run.cached_tokens
        await response.write_eof(json.dumps(part("" if streamed else run.text, True) | counts).encode() + b"\n")
        return response
