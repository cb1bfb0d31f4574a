"""This module imitates today's `llama-server`, started with --metrics and without --slot-save-path."""

import json
import secrets
from typing import Self

from aiohttp import web

from milepost.sim.caches.base import Task
from milepost.sim.caches.slots import Slot, SlotCache
from milepost.sim.model import Run, Speed
from milepost.sim.plain import INSTANT, PlainEngine, refusing_malformed
from milepost.sim.template import CHAT_TEMPLATE, render
from milepost.sim.tokens import pieces, tokenize
from milepost.sim.wire import Json, timings

USER_START = tokenize("<|im_start|>user")
OUTPUT_LIMITS = ("n_predict", "max_completion_tokens", "max_tokens")


class LlamaEngine(PlainEngine):
    owner = "llamacpp"

    def __init__(self, cache: SlotCache, *, speed: Speed = INSTANT, name: str = "sim", context: int = 262_144) -> None:
        super().__init__(cache, parallel=len(cache.slots), speed=speed, name=name, context=context)
        self.cache = cache

    async def __aenter__(self) -> Self:
        # A new process draws its own marker and has run no task, which is how a proxy can see a restart.
        self._media_marker = f"<__media_{secrets.token_hex(16)}__>"
        self._read_before_start = self.tokens_read
        self.cache.reset()
        return await super().__aenter__()

    async def restart(self, cache: SlotCache | None = None) -> None:
        """Stop, and start again on the same port. Another `cache` stands for other flags, such as --cache-ram."""
        await self.__aexit__()
        if cache is not None:
            self.cache = self.model.cache = cache
            self.model.parallel = len(cache.slots)
        await self.__aenter__()

    def _routes(self) -> list[web.RouteDef]:
        return [
            *super()._routes(),
            web.get("/props", self._props),
            web.get("/slots", self._list_slots),
            web.post("/slots/{slot}", self._slot_action),
            web.get("/metrics", self._metrics),
            web.post("/completion", self._completion),
            web.post("/v1/chat/completions/input_tokens", self._count_tokens),
            web.post("/apply-template", self._apply_template),
            web.post("/tokenize", self._tokenize),
        ]

    def _task(self, body: Json, chat: bool) -> Task:
        plain = super()._task(body, chat)
        tokens, slot = plain.tokens, int(body.get("id_slot", -1))
        turn_starts = plain.turn_starts() if chat else []
        return Task(
            tokens,
            slot=slot if slot >= 0 else None,
            reuse=body.get("cache_prompt", True),
            user_starts=tuple(at for at in turn_starts if tokens[at : at + len(USER_START)] == USER_START),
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

    async def _props(self, _: web.Request) -> web.Response:
        return web.json_response(
            {
                "default_generation_settings": {"params": {}, "n_ctx": self.context},
                "total_slots": len(self.cache.slots),
                "model_alias": self.name,
                "model_ftype": "F16",
                "model_path": f"{self.name}.gguf",
                "modalities": {"vision": False, "audio": False},
                "media_marker": self._media_marker,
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
        return web.json_response([self._describe(slot) for slot in self.cache.slots])

    def _describe(self, slot: Slot) -> Json:
        description: Json = {"id": slot.id, "n_ctx": self.context, "is_processing": slot.busy}
        if slot.last_task is not None:
            description |= {"id_task": slot.last_task, "n_prompt_tokens": len(slot.history.tokens)}
        return description

    async def _slot_action(self, _: web.Request) -> web.Response:
        error = {"code": 501, "message": "slot actions need --slot-save-path", "type": "not_supported_error"}
        return web.json_response({"error": error}, status=501)

    async def _metrics(self, _: web.Request) -> web.Response:
        values = {
            "prompt_tokens_total": self.tokens_read - self._read_before_start,
            "requests_processing": self.model.running,
            "requests_deferred": self.model.waiting,
        }
        return web.Response(text="".join(f"llamacpp:{name} {value}\n" for name, value in values.items()))

    async def _count_tokens(self, request: web.Request) -> web.Response:
        with refusing_malformed():
            return web.json_response({"input_tokens": len(tokenize(render(await request.json())))})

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
