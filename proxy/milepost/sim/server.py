"""This module is the HTTP face of the simulated llama.cpp: its chat route, and those that Milepost probes."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import web
from jinja2 import TemplateError

from milepost.sim.model import CHATML, REPLY, apply_template, as_prompt, find_user_starts, pieces, tokenize
from milepost.sim.slot_cache import SlotCache

Json = dict[str, Any]

PREFILL_RATE, DECODE_RATE = 25_000, 2_000  # tokens a second, quick enough for a demo
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, TemplateError)


class LlamaServer:
    def __init__(self, cache: SlotCache, *, name: str, context: int = 262_144, template: str = CHATML) -> None:
        self._cache, self._name, self._context, self._template = cache, name, context, template
        self._slot_freed = asyncio.Event()
        self.prefilled = 0
        self.props: Json = {
            "default_generation_settings": {"params": {}, "n_ctx": context},
            "total_slots": cache.n_slots,
            "model_path": f"{name}.gguf",
            "model_ftype": "F16",
            "media_marker": f"<__media_{secrets.token_hex(16)}__>",  # by which a proxy can see a restart
            "chat_template": template,
            "bos_token": "<|endoftext|>",
            "eos_token": "<|im_end|>",
        }

    def routes(self) -> list[web.RouteDef]:
        card = {"id": self._name, "object": "model", "created": 0, "owned_by": "llamacpp"}
        no_folder = {"error": {"code": 501, "message": "no --slot-save-path", "type": "not_supported_error"}}
        return [
            web.get("/health", _json(lambda _: {"status": "ok"})),
            web.get("/v1/models", _json(lambda _: {"object": "list", "data": [card]})),
            web.get("/props", _json(lambda _: self.props)),
            web.get("/slots", _json(lambda _: self._slots())),
            web.post("/slots/{slot}", _json(lambda _: no_folder, status=501)),
            web.post("/tokenize", _json(_tokenize)),
            web.post("/apply-template", _json(lambda body: {"prompt": apply_template(body, self._template)})),
            web.post("/v1/chat/completions/input_tokens", _json(lambda body: {"input_tokens": len(self._ids(body))})),
            web.post("/v1/chat/completions", self._chat),
        ]

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[str]:
        """Serve on a free loopback port, and yield the URL."""
        app = web.Application(client_max_size=256 * 1024**2)
        app.add_routes(self.routes())
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            yield f"http://127.0.0.1:{runner.addresses[0][1]}"
        finally:
            await runner.cleanup()

    def _slots(self) -> list[Json]:
        slots = []
        for slot in self._cache.slots:
            slots.append({"id": slot.id, "n_ctx": self._context, "is_processing": slot.busy})
            if slot.last_task is not None:
                slots[-1] |= {"id_task": slot.last_task, "n_prompt_tokens": slot.history.length}
        return slots

    def _ids(self, body: Json) -> tuple[int, ...]:
        return tokenize(apply_template(body, self._template))

    async def _chat(self, request: web.Request) -> web.Response:
        try:
            body = await request.json()
            tokens, id_slot = self._ids(body), int(body.get("id_slot", -1))
        except MALFORMED as error:
            return _bad_request(error)
        named = id_slot if id_slot >= 0 else None
        while not self._cache.idle_slots(named):
            self._slot_freed.clear()
            await self._slot_freed.wait()
        slot, cached = self._cache.begin(as_prompt(tokens), id_slot=named, user_starts=find_user_starts(tokens))
        n_prefill, output = len(tokens) - cached, tokenize(REPLY)
        await asyncio.sleep(n_prefill / PREFILL_RATE + len(output) / DECODE_RATE)
        self.prefilled += n_prefill
        self._cache.end(slot, as_prompt(tokens + output[:-1]))  # the last token is sampled, but never fed back
        self._slot_freed.set()

        reply: Json = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": self._name}
        reply["usage"] = {"prompt_tokens": len(tokens), "completion_tokens": len(output)}
        reply["usage"]["total_tokens"] = len(tokens) + len(output)
        reply["timings"] = {"cache_n": cached, "prompt_n": n_prefill, "prompt_ms": 1000 * n_prefill / PREFILL_RATE}
        choice, message = {"index": 0, "finish_reason": "stop"}, {"role": "assistant", "content": REPLY}
        if not body.get("stream"):
            return web.json_response(reply | {"object": "chat.completion", "choices": [{**choice, "message": message}]})
        chunk = reply | {"object": "chat.completion.chunk", "choices": [{**choice, "delta": message}]}
        return web.Response(text=f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n", content_type="text/event-stream")


def _tokenize(body: Json) -> Json:
    """Answer /tokenize. As in the real server, a list's strings are tokenised one by one and its ids pass through."""
    content, special = body.get("content", ""), body.get("parse_special", True)
    tokens: list[tuple[int, str]] = []
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, str):
            tokens += zip(tokenize(part, special), pieces(part, special), strict=True)
        else:
            tokens.append((int(part), ""))
    return {"tokens": [{"id": token, "piece": piece} if body.get("with_pieces") else token for token, piece in tokens]}


def _json(answer: Callable[[Json], object], status: int = 200) -> Callable[[web.Request], Awaitable[web.Response]]:
    """Make a handler of a function from the request's JSON to the response's."""

    async def handle(request: web.Request) -> web.Response:
        try:
            return web.json_response(answer(json.loads(await request.read() or b"{}")), status=status)
        except MALFORMED as error:
            return _bad_request(error)

    return handle


def _bad_request(error: Exception) -> web.Response:
    details = {"code": 400, "message": f"malformed request: {error!r}", "type": "invalid_request_error"}
    return web.json_response({"error": details}, status=400)
