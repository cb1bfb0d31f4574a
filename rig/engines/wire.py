"""Replies in OpenAI's shapes, for chat and for completions."""

import json
import secrets
import time
from typing import Any

from milepost.sim.model import REPLY
from rig.engines.model import Run, Speed

Json = dict[str, Any]


class Replies:
    """The bodies that answer one request."""

    def __init__(self, model: str, chat: bool) -> None:
        self._chat = chat
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}

    def whole(self, run: Run) -> Json:
        content = {"message": {"role": "assistant", "content": run.text}} if self._chat else {"text": run.text}
        return self._body("chat.completion", [{"index": 0, **content, "finish_reason": _finish_reason(run)}])

    def piece(self, text: str, first: bool) -> Json:
        return self._chunk({"role": "assistant", "content": text} if first else {"content": text}, None)

    def finish(self, run: Run) -> Json:
        return self._chunk({}, _finish_reason(run))

    def without_choices(self) -> Json:
        return self._body("chat.completion.chunk", [])

    def _chunk(self, delta: Json, finish_reason: str | None) -> Json:
        content = {"delta": delta} if self._chat else {"text": delta.get("content", "")}
        return self._body("chat.completion.chunk", [{"index": 0, **content, "finish_reason": finish_reason}])

    def _body(self, chat_object: str, choices: list[Json]) -> Json:
        return {**self._head, "object": chat_object if self._chat else "text_completion", "choices": choices}


def usage(run: Run, with_cached: bool) -> Json:
    return {
        "prompt_tokens": run.prompt_tokens,
        "completion_tokens": run.completion_tokens,
        "total_tokens": run.prompt_tokens + run.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": run.cached_tokens} if with_cached else None,
    }


def timings(run: Run, speed: Speed) -> Json:
    """llama.cpp's, which Strata copies."""
    return {
        "cache_n": run.cached_tokens,
        "prompt_n": run.read,
        "prompt_ms": 1000 * run.prefill_seconds,
        "predicted_n": run.completion_tokens,
        "predicted_ms": 1000 * run.completion_tokens / speed.decode,
    }


def event(data: Json) -> bytes:
    return f"data: {json.dumps(data)}\n\n".encode()


def _finish_reason(run: Run) -> str:
    return "stop" if run.text == REPLY else "length"
