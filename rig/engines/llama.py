"""This module imitates today's `llama-server`, started with --metrics and without --slot-save-path."""

import json
from itertools import count
from typing import Self

from aiohttp import web

from milepost.sim.model import Tokens, as_prompt, find_user_starts
from milepost.sim.server import LlamaServer
from milepost.sim.slot_cache import History, SlotCache
from rig.engines import template
from rig.engines.caches.base import Cache, Start, Task
from rig.engines.model import Run, Speed
from rig.engines.plain import INSTANT, PlainEngine, refusing_malformed
from rig.engines.wire import Json, timings

OUTPUT_LIMITS = ("n_predict", "max_completion_tokens", "max_tokens")


class Slots(Cache):
    """This gives the simulator's llama.cpp cache the interface that the test engines share."""

    def __init__(self, cache: SlotCache) -> None:
        self.cache = cache

    def can_begin(self, task: Task) -> bool:
        return bool(self.cache.idle_slots(task.slot))

    def begin(self, task: Task) -> Start:
        prompt = as_prompt(task.tokens)
        slot, cached = self.cache.begin(prompt, id_slot=task.slot, user_starts=task.user_starts, reuse=task.reuse)
        return Start(cached, slot.id)

    def end(self, task: Task, start: Start, output: Tokens) -> None:
        self.cache.end(self.cache.slots[start.slot], as_prompt(task.tokens + output))

    def wipe(self) -> None:
        self.cache.prompt_cache.clear()
        for slot in self.cache.slots:
            slot.history, slot.last_used = History(), -1


class LlamaEngine(PlainEngine):
    """This is the demo's server, with the test engines' completions, a /metrics route and restarts."""

    owner = "llamacpp"

    def __init__(self, cache: SlotCache, *, speed: Speed = INSTANT, name: str = "sim", context: int = 262_144) -> None:
        super().__init__(Slots(cache), parallel=cache.n_slots, speed=speed, name=name, context=context)
        self.cache = cache

    async def __aenter__(self) -> Self:
        # A new process has run no task, which is one way for a proxy to see a restart.
        self._read_before_start = self.tokens_read
        self.wipe()
        self.cache.ticks = count()
        for slot in self.cache.slots:
            slot.last_task = None
        return await super().__aenter__()

    async def restart(self, cache: SlotCache | None = None) -> None:
        """Stop, and start again on the same port. Another `cache` stands for other flags, such as --cache-ram."""
        await self.__aexit__()
        if cache is not None:
            self.cache, self.model.cache, self.model.parallel = cache, Slots(cache), cache.n_slots
        await self.__aenter__()

    def _routes(self) -> list[web.RouteDef]:
        server = LlamaServer(self.cache, name=self.name, context=self.context, template=template.CHAT_TEMPLATE)
        server.props |= {
            "model_alias": self.name,
            "modalities": {"vision": False, "audio": False},
            "endpoint_slots": True,
            "endpoint_metrics": True,
            "build_info": "simulated",
            "is_sleeping": False,
        }
        own = [*super()._routes(), web.get("/metrics", self._metrics), web.post("/completion", self._completion)]
        paths = {route.path for route in own}
        return [*own, *(route for route in server.routes() if route.path not in paths)]

    def _task(self, body: Json, chat: bool) -> Task:
        tokens, slot = super()._task(body, chat).tokens, int(body.get("id_slot", -1))
        return Task(
            tokens,
            slot=slot if slot >= 0 else None,
            reuse=body.get("cache_prompt", True),
            user_starts=tuple(find_user_starts(tokens)) if chat else (),
        )

    def _output_limit(self, body: Json) -> int | None:
        """A limit of 0 gives one token, which is sampled but never fed back, so the slot holds just the prompt."""
        limit = next((int(body[field]) for field in OUTPUT_LIMITS if body.get(field) is not None), -1)
        return max(limit, 1) if limit >= 0 else None

    def _extras(self, run: Run) -> Json:
        return {"timings": timings(run, self.model.speed)}

    async def _completion(self, request: web.Request) -> web.Response:
        self.last_body = raw = await request.read()
        with refusing_malformed():
            body = json.loads(raw)
            task, limit = self._task(body, chat=False), self._output_limit(body)
            if body.get("stream"):
                raise ValueError("the simulated /completion does not stream")
        async with self.model.reading(task) as run:
            async for _ in self.model.generate(run, limit):
                pass
        return web.json_response(
            {
                "content": run.text,
                "id_slot": run.slot,
                "stop": True,
                "model": self.name,
                "tokens_predicted": run.completion_tokens,
                "tokens_evaluated": run.prompt_tokens,
                **self._extras(run),
            }
        )

    async def _metrics(self, _: web.Request) -> web.Response:
        values = {
            "prompt_tokens_total": self.tokens_read - self._read_before_start,
            "requests_processing": self.model.running,
            "requests_deferred": self.model.waiting,
        }
        return web.Response(text="".join(f"llamacpp:{name} {value}\n" for name, value in values.items()))
