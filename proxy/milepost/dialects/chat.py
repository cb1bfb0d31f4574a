"""OpenAI's Chat Completions. Its usage and error forms are the ones that other dialects start from."""

import json
from functools import partial
from typing import Any

from milepost.dialects import request
from milepost.dialects.dialect import Dialect, Reply, Said, warm_body
from milepost.dialects.replies import count, has_any, marks, objects_in, read_timings, text_in
from milepost.dialects.request import Chat, Content, Json, Message, Uninterpretable, item_fields, noted, string, unknown

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_MESSAGE = item_fields("role", "content", "reasoning_content", "reasoning", "name", "tool_call_id", "tool_calls")
_BODY = request.body_fields("messages", "tools", *request.TEMPLATE_OPTIONS)
_TOOL = item_fields("type", "function", "defer_loading")
_FUNCTION = item_fields("name", "description", "parameters", "defer_loading", "strict")
_CALL = item_fields("type", "function")
_CALLED = item_fields("name", "arguments")
_TEXT_PARTS = {kind: item_fields("type", kind, "signature") for kind in ("text", "refusal", "thinking")}
_REFERENCE = item_fields("type", "name")
_OUTPUT = ("content", "reasoning_content", "reasoning", "refusal", "tool_calls", "function_call", "audio")


def read(body: Json) -> Chat:
    content = Content()
    messages = [read_message(message, content) for message in request.objects(body.get("messages"), "messages")]
    if not messages:
        raise Uninterpretable("there are no messages")
    tools, found, skipped = [], unknown(body, _BODY), ""
    for index, tool in enumerate(request.objects(body.get("tools"), "tools")):
        function = tool.get("function")
        if not isinstance(function, dict):
            tools.append(request.unmarked(tool))
            continue
        tools.append(request.function_tool({"defer_loading": tool.get("defer_loading"), **function}))
        found += unknown(tool, _TOOL, index) + unknown(function, _FUNCTION, ("function", index))
        skipped += request.digest(function.get("strict"), index)
    return Chat(messages, tools, request.template_options(body), content.has_media, unknown=found, skipped=skipped)


def read_message(source: Json, content: Content) -> Message:
    """Returns a message with only what a template can see, and a digest of its unknown fields."""
    role, text = string(source, "role"), source.get("content")
    if not role:
        raise Uninterpretable("a message has no role")
    message: Message = {"role": role, "content": text}
    if not isinstance(text, str):
        parts = [_part(part, index, message, content) for index, part in enumerate(request.objects(text, "content"))]
        message["content"] = content.of(parts)
    if len(source) == 2 and "content" in source:
        return message
    for field in ("reasoning_content", "name", "tool_call_id"):
        if value := string(source, field):
            message[field] = value
    # vLLM's name for the same thing. llama.cpp ignores it, so it keeps its own name.
    if isinstance(source.get("reasoning"), str) and source["reasoning"]:
        message["reasoning"] = source["reasoning"]
    if calls := request.objects(source.get("tool_calls"), "tool_calls"):
        message["tool_calls"] = [_call(call, index, message) for index, call in enumerate(calls)]
    return noted(message, unknown(source, _MESSAGE))


def _part(part: Json, index: int, message: Message, content: Content) -> str:
    kind = string(part, "type")
    if kind in _TEXT_PARTS:
        noted(message, unknown(part, _TEXT_PARTS[kind], index))
        return string(part, kind)
    if kind == "tool_reference":
        noted(message, unknown(part, _REFERENCE, index))
        return request.ToolReference(string(part, "name"))
    if not part.get(kind):
        return content.media(request.unmarked(part))
    noted(message, unknown(part, item_fields("type", kind), index))
    return content.media(part[kind])


def _call(call: Json, index: int, message: Message) -> dict[str, Any]:
    function = call.get("function")
    if not isinstance(function, dict):  # a custom tool's call
        return request.function_call(string(call, "id"), string(call, "type"), request.compact(request.unmarked(call)))
    noted(message, unknown(call, _CALL, ("call", index)) + unknown(function, _CALLED, ("function", index)))
    return request.function_call(string(call, "id"), string(function, "name"), function.get("arguments", ""))


def read_usage(reply: Reply, document: Json, _: dict[str, int]) -> None:
    """Reads `usage`, whose prompt tokens include the cached ones, under either of OpenAI's two sets of names."""
    choices = document.get("choices")
    for choice in choices if isinstance(choices, list) else [document]:  # a salvaged document is flat
        if isinstance(choice, dict) and choice.get("finish_reason"):
            reply.finished = True
    read_timings(reply, document)
    usage = request.child(document, "usage")
    for prompt, output in (("prompt_tokens", "completion_tokens"), ("input_tokens", "output_tokens")):
        reply.prompt_tokens = count(usage, prompt, reply.prompt_tokens)
        reply.cached_tokens = count(request.child(usage, f"{prompt}_details"), "cached_tokens", reply.cached_tokens)
        reply.output_tokens = count(usage, output, reply.output_tokens)


def has_output(event: Json) -> bool:
    """Tell whether a chunk has output in a choice's `delta` or, as in Completions, in its `text`."""
    choices = event.get("choices")
    if not isinstance(choices, list):
        return False
    return any(
        has_any(choice, "text") or has_any(request.child(choice, "delta"), *_OUTPUT)
        for choice in choices
        if isinstance(choice, dict)
    )


def _read_said(document: Json) -> Said:
    choices = objects_in(document, "choices")
    if not choices:
        return Said()
    message = request.child(choices[0], "delta") or request.child(choices[0], "message")
    return Said(text_in(message, "content"), has_any(message, "tool_calls", "function_call"))


def _error(status: int, message: str, code: str) -> bytes:
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return json.dumps({"error": {"message": message, "type": kind, "param": None, "code": code}}).encode()


CHAT = Dialect(
    name="chat",
    read=read,
    history="messages",
    warm_fields=partial(warm_body, history="messages"),
    reply_marks=marks(rb'finish_reason"\s*:\s*"'),
    reply_fields=("usage", "timings", "finish_reason"),
    read_usage=read_usage,
    has_output=has_output,
    read_said=_read_said,
    error=_error,
    error_event=lambda error: f"data: {json.dumps({'error': error})}\n\n".encode(),
)
