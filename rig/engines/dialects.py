"""Anthropic's Messages and OpenAI's Responses for the simulated engines, with text alone."""

import json
import secrets

from milepost.sim.model import REPLY
from rig.engines.model import Run
from rig.engines.wire import Json


class Answering:
    """One request in a dialect that the engine converts to a chat, and the bodies that answer it."""

    def __init__(self, body: Json, model: str, *, shows_misses: bool) -> None:
        """Without `shows_misses`, a count of no cached tokens is left out where the dialect allows."""
        self.body = body
        self.model = model
        self.shows_misses = shows_misses
        self.token = secrets.token_hex(12)

    def as_chat(self) -> Json:
        """Return the request as a chat. The engine's own fields, such as `cache_salt`, stay."""
        raise NotImplementedError

    def opening(self, prompt_tokens: int) -> list[Json]:
        """Return the events that hold no output, which some engines send before they prefill."""
        raise NotImplementedError

    def piece(self, text: str, first: bool) -> list[Json]:
        raise NotImplementedError

    def closing(self, run: Run) -> list[Json]:
        raise NotImplementedError

    def whole(self, run: Run) -> Json:
        raise NotImplementedError


class Messages(Answering):
    def as_chat(self) -> Json:
        return {**self.body, "messages": [*_system(self.body.get("system")), *self.body["messages"]]}

    def opening(self, prompt_tokens: int) -> list[Json]:
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        return [{"type": "message_start", "message": self._message([], None, usage)}]

    def piece(self, text: str, first: bool) -> list[Json]:
        delta = {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}}
        if first:
            return [{"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}, delta]
        return [delta]

    def closing(self, run: Run) -> list[Json]:
        return [
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": _stop_reason(run)}, "usage": self._usage(run)},
            {"type": "message_stop"},
        ]

    def whole(self, run: Run) -> Json:
        return self._message([{"type": "text", "text": run.text}], _stop_reason(run), self._usage(run))

    def _message(self, content: list[Json], stop_reason: str | None, usage: Json) -> Json:
        head = {"id": f"msg_{self.token}", "type": "message", "role": "assistant", "model": self.model}
        return {**head, "content": content, "stop_reason": stop_reason, "usage": usage}

    def _usage(self, run: Run) -> Json:
        usage = {"input_tokens": run.read, "output_tokens": run.completion_tokens}
        if run.cached_tokens or self.shows_misses:
            usage["cache_read_input_tokens"] = run.cached_tokens
        return usage


class Responses(Answering):
    def as_chat(self) -> Json:
        items = self.body["input"]
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        messages = [*_system(self.body.get("instructions")), *items]
        return {**self.body, "messages": messages, "max_tokens": self.body.get("max_output_tokens")}

    def opening(self, prompt_tokens: int) -> list[Json]:
        response = self._response("in_progress", [], None)
        return [{"type": f"response.{stage}", "response": response} for stage in ("created", "in_progress")]

    def piece(self, text: str, first: bool) -> list[Json]:
        place = {"item_id": f"msg_{self.token}", "output_index": 0, "content_index": 0}
        delta = {"type": "response.output_text.delta", **place, "delta": text}
        if not first:
            return [delta]
        return [
            {"type": "response.output_item.added", "output_index": 0, "item": self._item([])},
            {"type": "response.content_part.added", **place, "part": _output_text("")},
            delta,
        ]

    def closing(self, run: Run) -> list[Json]:
        response = self.whole(run)
        return [
            {"type": "response.output_item.done", "output_index": 0, "item": response["output"][0]},
            {"type": f"response.{response['status']}", "response": response},
        ]

    def whole(self, run: Run) -> Json:
        usage = {
            "input_tokens": run.prompt_tokens,
            "input_tokens_details": {"cached_tokens": run.cached_tokens},
            "output_tokens": run.completion_tokens,
            "total_tokens": run.prompt_tokens + run.completion_tokens,
        }
        status = "completed" if run.text == REPLY else "incomplete"
        return self._response(status, [self._item([_output_text(run.text)])], usage)

    def _item(self, content: list[Json]) -> Json:
        return {"id": f"msg_{self.token}", "type": "message", "role": "assistant", "content": content}

    def _response(self, status: str, output: list[Json], usage: Json | None) -> Json:
        head = {"id": f"resp_{self.token}", "object": "response", "model": self.model}
        return {**head, "status": status, "output": output, "usage": usage}


DIALECTS: dict[str, type[Answering]] = {"/v1/messages": Messages, "/v1/responses": Responses}


def named_events(events: list[Json]) -> bytes:
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events).encode()


def _system(content: object) -> list[Json]:
    return [{"role": "system", "content": content}] if content else []


def _stop_reason(run: Run) -> str:
    return "end_turn" if run.text == REPLY else "max_tokens"


def _output_text(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": []}
