"""A look-alike of mlx-lm's server."""

from collections.abc import Sequence
from dataclasses import replace

from aiohttp import web

from rig.engines.caches.base import Task
from rig.engines.caches.typed import TypedCache
from rig.engines.model import Speed
from rig.engines.plain import INSTANT, PlainEngine
from rig.engines.wire import Json


class MlxEngine(PlainEngine):
    greeting = b": keepalive 0/1"

    def __init__(
        self, cache: TypedCache, *, speed: Speed = INSTANT, name: str = "sim", downloaded: Sequence[str] | None = ()
    ) -> None:
        """`name` is the model that it starts with. `downloaded` are the others, or None without a cache folder."""
        super().__init__(cache, parallel=32, speed=speed, name=name)
        self.downloaded, self.loaded, self.swaps = downloaded, name, 0

    def _cards(self) -> list[Json]:
        return [{"id": name, "object": "model", "created": 0} for name in sorted({self.name, *(self.downloaded or ())})]

    def _task(self, body: Json, chat: bool) -> Task:
        model = body.get("model") if body.get("model") in (self.downloaded or ()) else self.name
        self.swaps += model != self.loaded
        self.loaded = str(model)
        return replace(super()._task(body, chat), user_last=chat and body["messages"][-1]["role"] == "user")

    async def _models(self, request: web.Request) -> web.Response:
        return (
            web.Response(content_type="application/json") if self.downloaded is None else await super()._models(request)
        )

    async def _health(self, _: web.Request) -> web.Response:
        return web.json_response({"status": "ok"}, headers={"Server": "BaseHTTP/0.6 Python/3.12.0"})
