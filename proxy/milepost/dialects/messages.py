"""Anthropic's Messages, brought to chat form as llama.cpp does it.

A *turn* is an item of the body's `messages`. Its content is a string or a list of *blocks*, and it
may become several messages, because chat form has one for each tool's result.
"""

import json
from functools import partial
from typing import Any

from milepost.dialects import chat
from milepost.dialects.billing_line import with_steady_stamp
from milepost.dialects.dialect import Dialect, Reply, Said, warm_body
from milepost.dialects.event_stream import named_event
from milepost.dialects.known_fields import (
    body_fields,
    digest,
    digest_unknown,
    item_fields,
    note_unknown,
    read_extra_params,
)
from milepost.dialects.parsing import (
    ContentBuilder,
    ToolReference,
    function_call,
    function_tool,
    objects,
    string,
    without_cache_control,
)
from milepost.dialects.replies import count_in, has_any, marks, objects_in, read_timings, text_in
from milepost.dialects.request import Chat, Json, Message, Uninterpretable, child

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}

_BODY_FIELDS = body_fields(
    "system",
    "messages",
    "tools",
    "chat_template_kwargs",
    "output_config",
    "thinking",
    "extra_params",
    # These two ask for services that leave the prompt as it was sent.
    "context_management",
    "output_format",
)
_OUTPUT_CONFIG_FIELDS = frozenset({"effort", "format", "task_budget"})
_THINKING_FIELDS = frozenset({"type", "budget_tokens", "display"})
_TOOL_FIELDS = item_fields(
    "type",
    "name",
    "description",
    "input_schema",
    "defer_loading",
    "strict",
    "eager_input_streaming",
)
_TURN_FIELDS = item_fields("role", "content")
_BLOCK_FIELDS = {
    "text": item_fields("type", "text"),
    "image": item_fields("type", "source"),
    "thinking": item_fields("type", "thinking", "signature"),
    "tool_use": item_fields("type", "name", "input", "caller"),
    "tool_result": item_fields("type", "tool_use_id", "content", "is_error"),
    "tool_reference": item_fields("type", "tool_name"),
}
_PROMPT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


def read(body: Json) -> Chat:
    """Return a Messages request in chat form. Raises Uninterpretable."""
    builder = ContentBuilder()
    messages = _read_messages(body, builder)

    extra_options, unknown = read_extra_params(body)
    unknown += digest_unknown(body, _BODY_FIELDS)
    unknown += digest_unknown(body.get("output_config"), _OUTPUT_CONFIG_FIELDS, "output_config")
    unknown += digest_unknown(body.get("thinking"), _THINKING_FIELDS, "thinking")
    skipped = digest(child(body, "thinking").get("type"), "thinking")

    tools = []
    for index, tool in enumerate(objects(body.get("tools"), "tools")):
        tools.append(function_tool(tool, "input_schema"))
        unknown += digest_unknown(tool, _TOOL_FIELDS, index)
        skipped += digest(tool.get("strict"), index)
        if tool.get("type") != "custom":  # which is the default
            skipped += digest(tool.get("type"), index)

    options = _read_options(body) | extra_options
    return Chat(messages, tools, options, builder.has_media, unknown=unknown, skipped=skipped)


def _read_messages(body: Json, builder: ContentBuilder) -> list[Message]:
    messages: list[Message] = []
    if body.get("system") is not None:
        messages.append(_read_system(body["system"]))
    turns = objects(body.get("messages"), "messages")
    if not turns:
        raise Uninterpretable("there are no messages")
    for turn in turns:
        is_empty_reply = "content" not in turn and turn.get("role") == "assistant"
        if isinstance(turn.get("content"), list) or is_empty_reply:
            messages += _read_turn(turn, builder)
        else:
            messages.append(chat.read_message(turn, builder))
    if not messages:
        raise Uninterpretable("every message is empty")
    return messages


def _read_options(body: Json) -> dict[str, Any]:
    options: dict[str, Any] = {}
    template_arguments = body.get("chat_template_kwargs")
    if isinstance(template_arguments, dict):
        options["chat_template_kwargs"] = template_arguments
    if effort := child(body, "output_config").get("effort"):
        options["reasoning_effort"] = effort
    return options


def _read_system(system: Any) -> Message:
    """Return the system message, from a string or from blocks whose texts run together."""
    if isinstance(system, str):
        return {"role": "system", "content": with_steady_stamp(system)}
    blocks = objects(system, "system")
    texts = [string(block, "text") for block in blocks if block.get("type") == "text"]
    message: Message = {"role": "system", "content": "".join(map(with_steady_stamp, texts))}
    note_unknown(message, _digest_blocks(blocks, ("text",)))
    return message


def _read_turn(turn: Json, builder: ContentBuilder) -> list[Message]:
    """Return a message of what the speaker said, and after it one for each tool's result.

    That order holds whatever the order of the blocks. The first is left out if it would be empty.
    """
    messages: list[Message] = []
    own_blocks = []
    for block in objects(turn.get("content"), "content"):
        if block.get("type") == "tool_result":
            messages.append(_read_tool_result(block, builder))
        else:
            own_blocks.append(block)

    parts = []
    calls = []
    reasoning = ""
    for block in own_blocks:
        match block.get("type"):
            case "text":
                parts.append(string(block, "text"))
            case "image":
                parts.append(builder.marker(block.get("source")))
            case "thinking":
                reasoning += string(block, "thinking")
            case "tool_use":
                arguments = block.get("input") or {}
                calls.append(function_call(string(block, "id"), string(block, "name"), arguments))
    unknown = digest_unknown(turn, _TURN_FIELDS)
    unknown += _digest_blocks(own_blocks, ("text", "image", "thinking", "tool_use"))

    said_something = bool(parts or calls or reasoning)
    digest_needs_message = unknown != "" and not messages
    if said_something or digest_needs_message:
        message: Message = {"role": string(turn, "role"), "content": builder.content(parts)}
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        messages.insert(0, message)
    if unknown:
        note_unknown(messages[0], unknown)
    return messages


def _read_tool_result(result: Json, builder: ContentBuilder) -> Message:
    content = result.get("content")
    unknown = digest_unknown(result, _BLOCK_FIELDS["tool_result"], "result")
    if not isinstance(content, str):
        blocks = objects(content, "a tool result")
        unknown += _digest_blocks(blocks, ("text", "image", "tool_reference"))
        content = _result_content(blocks, builder)
    message: Message = {"role": "tool", "content": content}
    if call_id := string(result, "tool_use_id"):
        message["tool_call_id"] = call_id
    note_unknown(message, unknown)
    return message


def _result_content(
    blocks: list[dict[str, Any]],
    builder: ContentBuilder,
) -> str | list[dict[str, str]]:
    """Return the blocks of a tool's result as one text, unless one of them refers to a tool."""
    parts: list[str] = []
    for block in blocks:
        match block.get("type"):
            case "text":
                parts.append(string(block, "text"))
            case "image":
                parts.append(builder.marker(block.get("source")))
            case "tool_reference":
                parts.append(ToolReference(string(block, "tool_name")))
    if ToolReference in map(type, parts):
        return builder.content(parts)
    return "".join(parts)


def _digest_blocks(blocks: list[dict[str, Any]], parsed_types: tuple[str, ...]) -> str:
    """Digest the unknown fields of the blocks that are parsed, and the whole of any other block."""
    unknown = ""
    for index, block in enumerate(blocks):
        if block.get("type") in parsed_types:
            unknown += digest_unknown(block, _BLOCK_FIELDS[block["type"]], index)
        else:
            unknown += digest(without_cache_control(block), index)
    return unknown


def _read_usage(reply: Reply, document: Json, counts: dict[str, int]) -> None:
    """Read `usage`, where the prompt is the sum of three counts that may come in several events."""
    if document.get("type") == "message_stop":
        reply.finished = True
    message = child(document, "message") or document  # an event wraps what a whole response is
    read_timings(reply, {**message, **document})
    usage = child(message, "usage")
    for name in _PROMPT_COUNTS:
        tokens = count_in(usage, name)
        if tokens is not None:
            counts[name] = tokens
    # Some servers open with zeros, and count at the end.
    if "input_tokens" in counts and any(counts.values()):
        reply.prompt_tokens = sum(counts.values())
        reply.cached_tokens = counts.get("cache_read_input_tokens", reply.cached_tokens)
    reply.output_tokens = count_in(usage, "output_tokens", reply.output_tokens)


def _has_output(event: Json) -> bool:
    """Tell whether an event adds to a block, or opens one with content, such as a tool's name."""
    block = child(event, "delta") or child(event, "content_block")
    return has_any(block, "text", "thinking", "partial_json", "name", "data")


def _read_said(document: Json) -> Said:
    """Read a whole response's blocks, or the start of a block, or an addition to one."""
    blocks = objects_in(document, "content")
    blocks += [child(document, "content_block"), child(document, "delta")]
    text = "".join(text_in(block, "text") for block in blocks)
    calls_tool = any(block.get("type") == "tool_use" for block in blocks)
    return Said(text, calls_tool)


def _error(status: int, message: str, code: str) -> bytes:
    default_type = "api_error"
    if status < 500:
        default_type = "invalid_request_error"
    error = {"type": _ERROR_TYPES.get(status, default_type), "message": message, "code": code}
    return json.dumps({"type": "error", "error": error}).encode()


MESSAGES = Dialect(
    name="messages",
    read=read,
    history="messages",
    system="system",
    adapters=lambda body: child(body, "extra_params").get("lora"),  # one at the top is dropped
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
