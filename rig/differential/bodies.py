"""Write one request in each of the dialects, odd shapes included."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from rig.differential.day import Json

Role = Literal["system", "developer", "user", "assistant", "call", "result"]

WORD = " the"  # all that the paced engine ever writes
MODEL = "tiny"
TOOL = {"name": "read", "description": "Read a file."}
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}


@dataclass(frozen=True, slots=True)
class Message:
    """A message in no dialect. A `call` is the assistant's use of the tool, and a `result` is what that returned."""

    role: Role
    text: str
    in_parts: bool = False  # its content is a list
    call_id: str = ""


@dataclass(frozen=True, slots=True)
class Request:
    """A request in no dialect."""

    messages: Sequence[Message]
    tools: bool
    stream: bool
    max_tokens: int | None
    stop_after: int | None  # words; the paced engine never ends a reply by itself


def write(path: str, request: Request) -> Json:
    """Return the body of a request to one of the `ROUTES`."""
    route = ROUTES[path]
    body = {"model": MODEL, **route.prompt(request), "stream": request.stream}
    if request.max_tokens is not None:
        body[route.limit_field] = request.max_tokens
    if request.stop_after is not None:
        body[route.stop_field] = [WORD * request.stop_after]
    return body


def _content(message: Message, part_type: str = "text") -> str | list[Json]:
    if not message.in_parts:
        return message.text
    return [{"type": part_type, "text": line} for line in message.text.splitlines()]


def _chat_message(message: Message) -> Json:
    if message.role == "call":
        function = {"name": TOOL["name"], "arguments": json.dumps({"path": message.text})}
        call = {"id": message.call_id, "type": "function", "function": function}
        return {"role": "assistant", "content": None, "tool_calls": [call]}
    if message.role == "result":
        return {"role": "tool", "tool_call_id": message.call_id, "content": _content(message)}
    return {"role": message.role, "content": _content(message)}


def _chat(request: Request) -> Json:
    fields: Json = {"messages": [_chat_message(message) for message in request.messages]}
    if request.tools:
        fields["tools"] = [{"type": "function", "function": {**TOOL, "parameters": SCHEMA}}]
    return fields


def _anthropic_message(message: Message) -> Json:
    if message.role == "call":
        use = {"type": "tool_use", "id": message.call_id, "name": TOOL["name"], "input": {"path": message.text}}
        return {"role": "assistant", "content": [use]}
    if message.role == "result":
        result = {"type": "tool_result", "tool_use_id": message.call_id, "content": _content(message)}
        return {"role": "user", "content": [result]}
    return {"role": message.role, "content": _content(message)}


def _messages(request: Request) -> Json:
    messages = list(request.messages)
    fields: Json = {}
    if messages[0].role == "system":
        fields["system"] = _content(messages.pop(0))
    fields["messages"] = [_anthropic_message(message) for message in messages]
    if request.tools:
        fields["tools"] = [{**TOOL, "input_schema": SCHEMA}]
    return fields


def _responses_item(message: Message) -> Json:
    if message.role == "call":
        arguments = json.dumps({"path": message.text})
        return {"type": "function_call", "call_id": message.call_id, "name": TOOL["name"], "arguments": arguments}
    if message.role == "result":
        return {"type": "function_call_output", "call_id": message.call_id, "output": _content(message, "input_text")}
    if message.role == "assistant":
        return {"type": "message", "role": "assistant", "content": _content(message, "output_text")}
    return {"type": "message", "role": message.role, "content": _content(message, "input_text")}


def _responses(request: Request) -> Json:
    messages = list(request.messages)
    fields: Json = {}
    if messages[0].role == "system":
        fields["instructions"] = messages.pop(0).text
    fields["input"] = [_responses_item(message) for message in messages]
    if request.tools:
        fields["tools"] = [{"type": "function", **TOOL, "parameters": SCHEMA}]
    return fields


def _completion(request: Request) -> Json:
    lines = [f"{message.role}:{message.text}\n" for message in request.messages]
    return {"prompt": "".join(lines) + "assistant:"}


@dataclass(frozen=True, slots=True)
class Route:
    """How one route spells a request."""

    prompt: Callable[[Request], Json]
    limit_field: str = "max_tokens"
    stop_field: str = "stop"
    takes_n: bool = False


ROUTES = {
    "/v1/chat/completions": Route(_chat, takes_n=True),
    "/v1/messages": Route(_messages, stop_field="stop_sequences"),
    "/v1/responses": Route(_responses, limit_field="max_output_tokens"),
    "/v1/completions": Route(_completion, takes_n=True),
    "/completion": Route(_completion, limit_field="n_predict"),
}
