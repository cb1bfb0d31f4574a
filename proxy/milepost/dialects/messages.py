"""Anthropic's Messages, brought to chat form as llama.cpp does it."""

import json
import re
from functools import partial
from typing import Any

from milepost.dialects import chat, request
from milepost.dialects.dialect import Dialect, Reply, Said, warm_body
from milepost.dialects.replies import count, has_any, marks, named_event, objects_in, read_timings, text_in
from milepost.dialects.request import Chat, Content, Json, Message, Uninterpretable, item_fields, noted, string, unknown

BILLING_HEADER = "x-anthropic-billing-header:"
_STAMP = re.compile(r"cch=.{5};", re.DOTALL)
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}

_BODY = request.body_fields(
    *("system", "messages", "tools", "chat_template_kwargs", "output_config", "thinking", "extra_params"),
    *("context_management", "output_format"),  # these ask for services that leave the prompt as it was sent
)
_OUTPUT_CONFIG = frozenset({"effort", "format", "task_budget"})
_THINKING = frozenset({"type", "budget_tokens", "display"})
_TOOL = item_fields("type", "name", "description", "input_schema", "defer_loading", "strict", "eager_input_streaming")
_TURN = item_fields("role", "content")
_BLOCKS = {
    "text": item_fields("type", "text"),
    "image": item_fields("type", "source"),
    "thinking": item_fields("type", "thinking", "signature"),
    "tool_use": item_fields("type", "name", "input", "caller"),
    "tool_result": item_fields("type", "tool_use_id", "content", "is_error"),
    "tool_reference": item_fields("type", "tool_name"),
}


def read(body: Json) -> Chat:
    content = Content()
    messages: list[Message] = []
    if body.get("system") is not None:
        messages.append(_system(body["system"]))
    turns = request.objects(body.get("messages"), "messages")
    if not turns:
        raise Uninterpretable("there are no messages")
    for turn in turns:
        is_empty_reply = "content" not in turn and turn.get("role") == "assistant"
        if isinstance(turn.get("content"), list) or is_empty_reply:
            messages += _turn(turn, content)
        else:
            messages.append(chat.read_message(turn, content))
    if not messages:
        raise Uninterpretable("every message is empty")

    extra, found = request.extra_params(body)
    found += unknown(body, _BODY) + unknown(body.get("output_config"), _OUTPUT_CONFIG, "output_config")
    found += unknown(body.get("thinking"), _THINKING, "thinking")
    tools, skipped = [], request.digest(request.child(body, "thinking").get("type"), "thinking")
    for index, tool in enumerate(request.objects(body.get("tools"), "tools")):
        tools.append(request.function_tool(tool, "input_schema"))
        found += unknown(tool, _TOOL, index)
        skipped += request.digest(tool.get("strict"), index)
        if tool.get("type") != "custom":
            skipped += request.digest(tool.get("type"), index)
    return Chat(messages, tools, _options(body) | extra, content.has_media, unknown=found, skipped=skipped)


def _options(body: Json) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if isinstance(kwargs := body.get("chat_template_kwargs"), dict):
        options["chat_template_kwargs"] = kwargs
    if effort := request.child(body, "output_config").get("effort"):
        options["reasoning_effort"] = effort
    return options


def _system(system: Any) -> Message:
    if isinstance(system, str):
        return {"role": "system", "content": _unstamped(system)}
    blocks = request.objects(system, "system")
    text = "".join(_unstamped(string(block, "text")) for block in blocks if block.get("type") == "text")
    return noted({"role": "system", "content": text}, _unknown_in(blocks, ("text",)))


def _unstamped(text: str) -> str:
    """Overwrites the value that Claude Code changes with every request, as the engine does."""
    if not text.startswith(BILLING_HEADER):
        return text
    start = text.find("cch=")
    stamp = _STAMP.match(text, start) if start >= 0 else None
    return f"{text[:start]}cch=fffff;{text[stamp.end() :]}" if stamp else text


def _unknown_in(blocks: list[dict[str, Any]], kinds: tuple[str, ...]) -> str:
    """Returns a digest of the unknown fields in blocks of these kinds, and of the whole of any other block."""
    found = ""
    for index, block in enumerate(blocks):
        if block.get("type") in kinds:
            found += unknown(block, _BLOCKS[block["type"]], index)
        else:
            found += request.digest(request.unmarked(block), index)
    return found


def _turn(turn: Json, content: Content) -> list[Message]:
    """Returns a message of what the speaker said, then one for each tool result, whatever the blocks' order."""
    blocks = request.objects(turn.get("content"), "content")
    messages = [_result(block, content) for block in blocks if block.get("type") == "tool_result"]
    said = [block for block in blocks if block.get("type") != "tool_result"]
    parts, calls, reasoning = [], [], ""
    for block in said:
        match block.get("type"):
            case "text":
                parts.append(string(block, "text"))
            case "image":
                parts.append(content.media(block.get("source")))
            case "thinking":
                reasoning += string(block, "thinking")
            case "tool_use":
                calls.append(
                    request.function_call(string(block, "id"), string(block, "name"), block.get("input") or {})
                )
    found = unknown(turn, _TURN) + _unknown_in(said, ("text", "image", "thinking", "tool_use"))
    if parts or calls or reasoning or (found and not messages):
        message: Message = {"role": string(turn, "role"), "content": content.of(parts)}
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        messages.insert(0, message)
    if found:
        noted(messages[0], found)
    return messages


def _result(block: Json, content: Content) -> Message:
    output, found = block.get("content"), unknown(block, _BLOCKS["tool_result"], "result")
    if not isinstance(output, str):
        blocks = request.objects(output, "a tool result")
        found += _unknown_in(blocks, ("text", "image", "tool_reference"))
        parts: list[str] = []
        for part in blocks:
            match part.get("type"):
                case "text":
                    parts.append(string(part, "text"))
                case "image":
                    parts.append(content.media(part.get("source")))
                case "tool_reference":
                    parts.append(request.ToolReference(string(part, "tool_name")))
        output = content.of(parts) if request.ToolReference in map(type, parts) else "".join(parts)
    message = {"role": "tool", "content": output}
    if call_id := string(block, "tool_use_id"):
        message["tool_call_id"] = call_id
    return noted(message, found)


def _read_usage(reply: Reply, document: Json, addends: dict[str, int]) -> None:
    """Reads `usage`, in which the prompt is the sum of three counts that may arrive in different events."""
    reply.finished |= document.get("type") == "message_stop"
    message = request.child(document, "message") or document  # an event wraps the object that a whole response is
    read_timings(reply, {**message, **document})
    usage = request.child(message, "usage")
    for name in ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"):
        tokens = count(usage, name)
        if tokens is not None:
            addends[name] = tokens
    if "input_tokens" in addends and any(addends.values()):  # some servers open with zeros, and count at the end
        reply.prompt_tokens = sum(addends.values())
        reply.cached_tokens = addends.get("cache_read_input_tokens", reply.cached_tokens)
    reply.output_tokens = count(usage, "output_tokens", reply.output_tokens)


def _has_output(event: Json) -> bool:
    """Tell whether an event adds to a block, or opens one with something in it, such as a tool's name."""
    block = request.child(event, "delta") or request.child(event, "content_block")
    return has_any(block, "text", "thinking", "partial_json", "name", "data")


def _read_said(document: Json) -> Said:
    """Read a whole response's blocks, or the start of a block, or an addition to one."""
    blocks = objects_in(document, "content")
    blocks += [request.child(document, "content_block"), request.child(document, "delta")]
    text = "".join(text_in(block, "text") for block in blocks)
    return Said(text, any(block.get("type") == "tool_use" for block in blocks))


def _error(status: int, message: str, code: str) -> bytes:
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return json.dumps({"type": "error", "error": {"type": kind, "message": message, "code": code}}).encode()


MESSAGES = Dialect(
    name="messages",
    read=read,
    history="messages",
    system="system",
    adapters=lambda body: request.child(body, "extra_params").get("lora"),  # one at the top is dropped
    warm_fields=partial(warm_body, history="messages"),
    reply_marks=marks(rb'message_stop"'),
    reply_fields=("usage", "timings", "type"),
    read_usage=_read_usage,
    has_output=_has_output,
    read_said=_read_said,
    heartbeat=named_event({"type": "ping"}),
    error=_error,
    error_event=lambda error: named_event({"type": "error", "error": error}),
    other_paths=("/v1/messages",),
)
