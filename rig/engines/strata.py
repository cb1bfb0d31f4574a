"""A look-alike of Strata's three dialects, and of its status, slot and page routes."""

import re
from collections.abc import Mapping
from typing import ClassVar

from aiohttp import web

from milepost.sim.model import Tokens, tokenize
from rig.engines.caches.base import Task
from rig.engines.caches.chain import ChainCache, Session
from rig.engines.model import Run, Speed
from rig.engines.plain import INSTANT, PlainEngine, refusing_malformed
from rig.engines.template import render
from rig.engines.tokens import common_prefix
from rig.engines.wire import Json, timings

STATE_BYTES = 2 * 118_000_000  # the running state and one checkpoint
BYTES_PER_TOKEN = 15_300  # as published: 1.2 GB in all for 63K tokens
BYTES_PER_SECOND = 1.4e9  # as published; reported, but not waited for
OWN_HOST = re.compile(r"(localhost|[\d.]+)(:\d+)?")  # without a key or allowed_hosts, it answers to no other


class StrataEngine(PlainEngine):
    greeting = b'data: {"choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}}]}\n\n: keep-alive'
    usage_unasked = True
    opens_early: ClassVar[Mapping[str, bool]] = {"/v1/messages": True, "/v1/responses": True}

    def __init__(
        self,
        cache: ChainCache,
        *,
        files: dict[str, Session] | None = None,
        speed: Speed = INSTANT,
        name: str = "sim",
        context: int = 262_144,
    ) -> None:
        """`files` stands for the folder of --slot-save-path."""
        super().__init__(cache, speed=speed, name=name, context=context)
        self.cache, self.files = cache, files
        self.loaded = True
        self.crashed = False
        self.saves = 0

    def unload(self) -> None:
        self.loaded = False
        self.wipe()

    def crash(self) -> None:
        """End the engine behind the HTTP server, which lists no model until a request starts it again."""
        self.unload()
        self.crashed = True

    def _refusal(self, request: web.Request) -> web.Response | None:
        if OWN_HOST.fullmatch(request.host):
            return None
        return _error(403, f"Host {request.host!r} is not allowed")

    async def _page(self, request: web.Request) -> web.Response:
        return web.Response(text=request.path)

    def _routes(self) -> list[web.RouteDef]:
        shared = [route for route in super()._routes() if route.path != "/v1/completions"]
        pages = [web.get(path, self._page) for path in ("/", "/web/{name}", "/fonts/{name}")]
        return [*shared, *pages, web.get("/v1/status", self._status), web.post("/slots/{slot}", self._slot_action)]

    def _cards(self) -> list[Json]:
        if self.crashed:
            return []
        status = {"value": "loaded" if self.loaded else "unloaded"}
        return [{"id": self.name, "object": "model", "status": status, "meta": {"n_ctx": self.context}}]

    def _task(self, body: Json, chat: bool) -> Task:
        self.loaded = True
        self.crashed = False
        tokens = super()._task(body, chat).tokens
        return Task(tokens, pin=_pin(body, tokens), keep=body.get("strata_checkpoint") is not False)

    def _extras(self, run: Run) -> Json:
        return {"timings": timings(run, self.model.speed)}

    def _identity(self) -> Json:
        return {"service": "strata", "model": self.name, "loaded": self.loaded}

    async def _health(self, _: web.Request) -> web.Response:
        return web.json_response({"status": "ok", "max_context": self.context, **self._identity()})

    async def _status(self, _: web.Request) -> web.Response:
        status = {"started": self.starts, "cache_max_tokens": self.context, "concurrency": {"serving": 1}}
        return web.json_response({**self._identity(), **status})

    async def _slot_action(self, request: web.Request) -> web.Response:
        with refusing_malformed():
            action, name = request.query.get("action"), (await request.json()).get("filename")
        if self.files is None:
            return _error(501, "slot save/restore is disabled")
        if request.match_info["slot"] != "0" or action not in ("save", "restore") or not name or "/" in name:
            return _error(400, "bad slot, action or file name")
        if action == "restore" and name not in self.files:
            return _error(404, "no such session")
        if not self.loaded:
            return _error(503, "the model is not loaded")
        if action == "save":
            self.files[name], self.saves = self.cache.saved(), self.saves + 1
        else:
            self.cache.restore(self.files[name])
        tokens = len(self.files[name].history)
        size = STATE_BYTES + tokens * BYTES_PER_TOKEN
        names = ("n_saved", "n_written") if action == "save" else ("n_restored", "n_read")
        sizes = dict(zip(names, (tokens, size), strict=True))
        took = {f"{action}_ms": 1000 * size / BYTES_PER_SECOND}
        return web.json_response({"id_slot": 0, "filename": name, **sizes, "timings": took})


def _pin(body: Json, tokens: Tokens) -> int | None:
    match body.get("strata_prefix"):
        case None:
            return None
        case {"tokens": int(position), **rest} if position > 0 and not rest:
            return position
        case {"messages": int(count), **rest} if count > 0 and not rest:
            head = body["messages"][:count]
            if count >= len(body["messages"]):
                return None
        case {"message": int(index), "chars": int(length), **rest} if 0 <= index < len(body["messages"]) and not rest:
            cut = body["messages"][index]
            head = [*body["messages"][:index], {**cut, "content": cut["content"][:length]}]
        case _:
            raise ValueError("strata_prefix")
    return common_prefix(tokenize(render({**body, "messages": head, "add_generation_prompt": False})), tokens)


def _error(status: int, message: str) -> web.Response:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return web.json_response({"error": {"code": status, "message": message, "type": kind}}, status=status)
