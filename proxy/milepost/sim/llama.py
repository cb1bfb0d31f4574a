"""A look-alike of llama.cpp's `llama-server`, build 9222, started with --metrics."""

from aiohttp import web

from milepost.sim.caches.base import Task
from milepost.sim.caches.slots import SlotCache
from milepost.sim.model import Run, Speed
from milepost.sim.plain import INSTANT, PlainEngine, refusing_malformed
from milepost.sim.template import CHAT_TEMPLATE, render
from milepost.sim.tokens import pieces, tokenize
from milepost.sim.wire import Json, timings


class LlamaEngine(PlainEngine):
    owner = "llamacpp"

    def __init__(self, cache: SlotCache, *, speed: Speed = INSTANT, name: str = "sim", context: int = 262_144) -> None:
        super().__init__(cache, parallel=len(cache.slots), speed=speed, name=name, context=context)
        self._slots = cache.slots

    def _routes(self) -> list[web.RouteDef]:
        return [
            *super()._routes(),
            web.get("/props", self._props),
            web.get("/slots", self._list_slots),
            web.get("/metrics", self._metrics),
            web.post("/apply-template", self._apply_template),
            web.post("/tokenize", self._tokenize),
        ]

    def _task(self, body: Json, chat: bool) -> Task:
        slot = int(body.get("id_slot", -1))
        return Task(super()._task(body, chat).tokens, slot if slot >= 0 else None, body.get("cache_prompt", True))

    def _extras(self, run: Run) -> Json:
        return {"timings": timings(run, self.model.speed)}

    async def _props(self, _: web.Request) -> web.Response:
        return web.json_response(
            {
                "default_generation_settings": {"params": {}, "n_ctx": self.context},
                "total_slots": len(self._slots),
                "model_alias": self.name,
                "model_path": f"{self.name}.gguf",
                "modalities": {"vision": False, "audio": False},
                "endpoint_slots": True,
                "endpoint_metrics": True,
                "chat_template": CHAT_TEMPLATE,
                "bos_token": "<|endoftext|>",
                "eos_token": "<|im_end|>",
                "build_info": "simulated",
                "is_sleeping": False,
            }
        )

    async def _list_slots(self, _: web.Request) -> web.Response:
        return web.json_response([{"id": s.id, "n_ctx": self.context, "is_processing": s.busy} for s in self._slots])

    async def _metrics(self, _: web.Request) -> web.Response:
        values = {
            "prompt_tokens_total": self.tokens_read,
            "requests_processing": self.model.running,
            "requests_deferred": self.model.waiting,
        }
        return web.Response(text="".join(f"llamacpp:{name} {value}\n" for name, value in values.items()))

    async def _apply_template(self, request: web.Request) -> web.Response:
        with refusing_malformed():
            return web.json_response({"prompt": render(await request.json())})

    async def _tokenize(self, request: web.Request) -> web.Response:
        with refusing_malformed():
            body = await request.json()
            content, special = body.get("content", ""), body.get("parse_special", True)
            # As in the real server, a list's strings are tokenised one by one and its numbers pass through.
            parts = content if isinstance(content, list) else [content]
            ids = [i for part in parts for i in (tokenize(part, special) if isinstance(part, str) else [int(part)])]
            if not body.get("with_pieces"):
                return web.json_response({"tokens": ids})
            texts = [text for part in parts for text in (pieces(part, special) if isinstance(part, str) else [""])]
            return web.json_response({"tokens": [{"id": i, "piece": text} for i, text in zip(ids, texts, strict=True)]})
