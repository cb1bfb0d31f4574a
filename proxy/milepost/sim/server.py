"""The simulated llama.cpp behind HTTP: its chat route, and the routes that Milepost probes."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import web
from jinja2 import TemplateError

from milepost.sim.model import (
    CHATML,
    REPLY,
    Tokens,
    apply_template,
    as_prompt,
    find_user_starts,
    pieces,
    tokenize,
)
from milepost.sim.slot_cache import SlotCache

Json = dict[str, Any]

# In tokens a second, quick enough for a demo.
PREFILL_RATE = 25_000
DECODE_RATE = 2_000
# What reading a malformed request can raise.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, TemplateError)
NO_FOLDER = {"code": 501, "message": "no --slot-save-path", "type": "not_supported_error"}


class LlamaServer:
    """A llama-server with a simulated cache and model, which runs in real time."""

    def __init__(
        self, cache: SlotCache, *, name: str, context: int = 262_144, template: str = CHATML
    ) -> None:
        self._cache = cache
        self._name = name
        self._context = context
        self._template = template
        self._slot_freed = asyncio.Event()
        self.prefilled = 0  # tokens, in all
        self.props: Json = {
            "default_generation_settings": {"params": {}, "n_ctx": context},
            "total_slots": cache.n_slots,
            "model_path": f"{name}.gguf",
            "model_ftype": "F16",
            "media_marker": f"<__media_{secrets.token_hex(16)}__>",  # it shows a proxy a restart
            "chat_template": template,
            "bos_token": "<|endoftext|>",
            "eos_token": "<|im_end|>",
        }

    def routes(self) -> list[web.RouteDef]:
        """Return the server's routes."""
        card = {"id": self._name, "object": "model", "created": 0, "owned_by": "llamacpp"}
        return [
            web.get("/health", _json_handler(lambda _: {"status": "ok"})),
            web.get("/v1/models", _json_handler(lambda _: {"object": "list", "data": [card]})),
            web.get("/props", _json_handler(lambda _: self.props)),
            web.get("/slots", _json_handler(lambda _: self._slots())),
            web.post("/slots/{slot}", _json_handler(lambda _: {"error": NO_FOLDER}, status=501)),
            web.post("/tokenize", _json_handler(_tokenize)),
            web.post("/apply-template", _json_handler(self._apply_template)),
            web.post("/v1/chat/completions/input_tokens", _json_handler(self._count_tokens)),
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
            _, port = runner.addresses[0]
            yield f"http://127.0.0.1:{port}"
        finally:
            await runner.cleanup()

    def _slots(self) -> list[Json]:
        """Answer /slots. As in the real server, a slot shows a length once it has run a task."""
        views = []
        for slot in self._cache.slots:
            view: Json = {"id": slot.id, "n_ctx": self._context, "is_processing": slot.busy}
            if slot.last_task is not None:
                view["id_task"] = slot.last_task
                view["n_prompt_tokens"] = slot.history.length
            views.append(view)
        return views

    def _apply_template(self, body: Json) -> Json:
        return {"prompt": apply_template(body, self._template)}

    def _count_tokens(self, body: Json) -> Json:
        return {"input_tokens": len(self._prompt_tokens(body))}

    def _prompt_tokens(self, body: Json) -> Tokens:
        return tokenize(apply_template(body, self._template))

    async def _chat(self, request: web.Request) -> web.Response:
        """Answer /v1/chat/completions. A stream has the whole reply in one chunk."""
        try:
            body = await request.json()
            tokens = self._prompt_tokens(body)
            id_slot = int(body.get("id_slot", -1))
        except MALFORMED as error:
            return _bad_request(error)
        named_slot = None
        if id_slot >= 0:
            named_slot = id_slot
        output = tokenize(REPLY)
        cached = await self._run(tokens, output, named_slot)

        reply = self._reply_fields(len(tokens), cached, len(output))
        choice = {"index": 0, "finish_reason": "stop"}
        message = {"role": "assistant", "content": REPLY}
        if not body.get("stream"):
            reply["object"] = "chat.completion"
            reply["choices"] = [{**choice, "message": message}]
            return web.json_response(reply)
        reply["object"] = "chat.completion.chunk"
        reply["choices"] = [{**choice, "delta": message}]
        events = f"data: {json.dumps(reply)}\n\ndata: [DONE]\n\n"
        return web.Response(text=events, content_type="text/event-stream")

    async def _run(self, tokens: Tokens, output: Tokens, id_slot: int | None) -> int:
        """Wait for a slot, and hold it to prefill and decode. Return the cached tokens."""
        while not self._cache.idle_slots(id_slot):
            self._slot_freed.clear()
            await self._slot_freed.wait()
        slot, cached = self._cache.begin(
            as_prompt(tokens), id_slot=id_slot, user_starts=find_user_starts(tokens)
        )
        n_prefill = len(tokens) - cached
        await asyncio.sleep(n_prefill / PREFILL_RATE + len(output) / DECODE_RATE)
        self.prefilled += n_prefill
        fed_back = output[:-1]  # the last token is only sampled
        self._cache.end(slot, as_prompt(tokens + fed_back))
        self._slot_freed.set()
        return cached

    def _reply_fields(self, n_prompt: int, n_cached: int, n_output: int) -> Json:
        """Return the fields that a whole reply and a streamed one have in common."""
        n_prefill = n_prompt - n_cached
        return {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": self._name,
            "usage": {
                "prompt_tokens": n_prompt,
                "completion_tokens": n_output,
                "total_tokens": n_prompt + n_output,
            },
            "timings": {
                "cache_n": n_cached,
                "prompt_n": n_prefill,
                "prompt_ms": 1000 * n_prefill / PREFILL_RATE,
            },
        }


def _tokenize(body: Json) -> Json:
    """Answer /tokenize.

    As in the real server, a list's strings are tokenised one by one, and its ids pass through.
    """
    parts = body.get("content", "")
    if not isinstance(parts, list):
        parts = [parts]
    parse_special = body.get("parse_special", True)
    tokens: list[tuple[int, str]] = []
    for part in parts:
        if isinstance(part, str):
            tokens += zip(tokenize(part, parse_special), pieces(part, parse_special), strict=True)
        else:
            tokens.append((int(part), ""))
    if body.get("with_pieces"):
        return {"tokens": [{"id": token, "piece": piece} for token, piece in tokens]}
    return {"tokens": [token for token, _ in tokens]}


def _json_handler(
    answer: Callable[[Json], object], status: int = 200
) -> Callable[[web.Request], Awaitable[web.Response]]:
    """Make a handler out of a function from the request's JSON to the response's."""

    async def handle(request: web.Request) -> web.Response:
        try:
            body = json.loads(await request.read() or b"{}")
            return web.json_response(answer(body), status=status)
        except MALFORMED as error:
            return _bad_request(error)

    return handle


def _bad_request(error: Exception) -> web.Response:
    message = f"malformed request: {error!r}"
    details = {"code": 400, "message": message, "type": "invalid_request_error"}
    return web.json_response({"error": details}, status=400)
