"""Writes a scripted reply as the server-sent events of each dialect, in the shapes that llama-server uses."""

import json
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call of one of the client's tools. Only the Responses API has namespaces."""

    name: str
    arguments: Json
    namespace: str | None = None


@dataclass(frozen=True, slots=True)
class Reply:
    """The model's reasoning, followed by a tool call or by an answer."""

    reasoning: str
    output: ToolCall | str


def event_stream(route: str, reply: Reply) -> str:
    """Returns the whole body of the streamed response to a request on `route`."""
    events = list(WRITERS[route](reply))
    if route == "/v1/chat/completions":
        return "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def _chat(reply: Reply) -> Iterator[Json]:
    delta: Json = {"content": reply.output}
    finish_reason = "stop"
    if isinstance(reply.output, ToolCall):
        function = {"name": reply.output.name, "arguments": json.dumps(reply.output.arguments)}
        delta = {"tool_calls": [{"index": 0, "id": _new_id("call"), "type": "function", "function": function}]}
        finish_reason = "tool_calls"

    chunk = {"id": _new_id("chatcmpl"), "object": "chat.completion.chunk"}
    yield {**chunk, "choices": [{"index": 0, "delta": {"role": "assistant", "reasoning_content": reply.reasoning}}]}
    yield {**chunk, "choices": [{"index": 0, "delta": delta}]}
    yield {**chunk, "choices": [{"index": 0, "delta": {}, "finish_reason": finish_reason}]}


def _messages(reply: Reply) -> Iterator[Json]:
    block: Json = {"type": "text", "text": ""}
    delta: Json = {"type": "text_delta", "text": reply.output}
    stop_reason = "end_turn"
    if isinstance(reply.output, ToolCall):
        block = {"type": "tool_use", "id": _new_id("toolu"), "name": reply.output.name, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(reply.output.arguments)}
        stop_reason = "tool_use"

    message = {"id": _new_id("msg"), "type": "message", "role": "assistant", "model": "tiny", "content": []}
    yield {"type": "message_start", "message": {**message, "usage": {"input_tokens": 0, "output_tokens": 0}}}
    yield {"type": "content_block_start", "index": 0, "content_block": {"type": "thinking", "thinking": ""}}
    yield {"type": "content_block_delta", "index": 0, "delta": {"type": "thinking_delta", "thinking": reply.reasoning}}
    yield {"type": "content_block_delta", "index": 0, "delta": {"type": "signature_delta", "signature": ""}}
    yield {"type": "content_block_stop", "index": 0}
    yield {"type": "content_block_start", "index": 1, "content_block": block}
    yield {"type": "content_block_delta", "index": 1, "delta": delta}
    yield {"type": "content_block_stop", "index": 1}
    yield {"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": {"output_tokens": 0}}
    yield {"type": "message_stop"}


def _responses(reply: Reply) -> Iterator[Json]:
    reasoning: Json = {"type": "reasoning", "id": _new_id("rs"), "summary": [], "encrypted_content": ""}
    reasoning["content"] = [{"type": "reasoning_text", "text": reply.reasoning}]
    item: Json
    if isinstance(reply.output, ToolCall):
        item = {"type": "function_call", "id": _new_id("fc"), "call_id": _new_id("call"), "name": reply.output.name}
        item["arguments"] = json.dumps(reply.output.arguments)
        if reply.output.namespace:
            item["namespace"] = reply.output.namespace
    else:
        item = {"type": "message", "id": _new_id("msg"), "role": "assistant"}
        item["content"] = [{"type": "output_text", "text": reply.output}]

    response = {"id": _new_id("resp"), "object": "response"}
    yield {"type": "response.created", "response": response}
    yield {"type": "response.output_item.done", "item": reasoning}
    yield {"type": "response.output_item.done", "item": item}
    yield {"type": "response.completed", "response": {**response, "status": "completed", "output": [reasoning, item]}}


WRITERS: dict[str, Callable[[Reply], Iterator[Json]]] = {
    "/v1/chat/completions": _chat,
    "/v1/messages": _messages,
    "/v1/responses": _responses,
}
