"""A look-alike of SwiftLM, which says nothing about reuse."""

from aiohttp import web

from rig.engines.caches.base import Task
from rig.engines.caches.turns import TurnCache
from rig.engines.model import Run, Speed
from rig.engines.plain import INSTANT, PlainEngine
from rig.engines.wire import Json


class SwiftEngine(PlainEngine):
    owner = "mlx-community"
    greeting = b": connected"
    newline = b"\r\n"

    def __init__(self, cache: TurnCache, *, speed: Speed = INSTANT, name: str = "sim") -> None:
        super().__init__(cache, speed=speed, name=name)
        self.cache = cache
        self._requests = 0

    async def __aexit__(self, *error: object) -> None:
        await super().__aexit__(*error)
        self._requests = 0

    def _task(self, body: Json, chat: bool) -> Task:
        self._requests += 1
        return Task(super()._task(body, chat).tokens, keep=chat and body.get("kv_bits") is None)

    def _usage(self, run: Run) -> Json:
        return {name: count for name, count in super()._usage(run).items() if name != "prompt_tokens_details"}

    async def _health(self, _: web.Request) -> web.Response:
        stats = {"requests_total": self._requests, "requests_active": self.model.running}
        memory = {"active_mb": 0, "peak_mb": 0, "cache_mb": 0}
        return web.json_response({"status": "ok", "model": self.name, "memory": memory, "stats": stats})
