"""A look-alike of mlx-lm's server."""

from aiohttp import web

from rig.engines.caches.base import Task
from rig.engines.caches.typed import TypedCache
from rig.engines.model import Speed
from rig.engines.plain import INSTANT, PlainEngine
from rig.engines.wire import Json


class MlxEngine(PlainEngine):
    greeting = b": keepalive 0/1"

    def __init__(self, cache: TypedCache, *, speed: Speed = INSTANT, name: str = "sim") -> None:
        super().__init__(cache, parallel=32, speed=speed, name=name)

    def _cards(self) -> list[Json]:
        return [{"id": self.name, "object": "model", "created": 0}]

    def _task(self, body: Json, chat: bool) -> Task:
        return Task(super()._task(body, chat).tokens, user_last=chat and body["messages"][-1]["role"] == "user")

    async def _health(self, _: web.Request) -> web.Response:
        return web.json_response({"status": "ok"}, headers={"Server": "BaseHTTP/0.6 Python/3.12.0"})
