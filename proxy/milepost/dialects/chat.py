"""OpenAI's Chat Completions."""

from collections.abc import Mapping
from typing import Any

from milepost.dialects.fields import body_fields, digest, item_fields, noted, unknown
from milepost.dialects.media import Content, ToolReference
from milepost.dialects.request import (
    TEMPLATE_OPTIONS,
    Chat,
    Message,
    Uninterpretable,
    compact,
    function_call,
    function_tool,
    objects,
    string,
    template_options,
    unmarked,
)

_MESSAGE = item_fields("role", "content", "reasoning_content", "reasoning", "name", "tool_call_id", "tool_calls")
_BODY = body_fields("messages", "tools", *TEMPLATE_OPTIONS)
_TOOL = item_fields("type", "function", "defer_loading")
_FUNCTION = item_fields("name", "description", "parameters", "defer_loading", "strict")
_CALL = item_fields("type", "function")
_CALLED = item_fields("name", "arguments")
_TEXT_PARTS = {kind: item_fields("type", kind, "signature") for kind in ("text", "refusal", "thinking")}
_REFERENCE = item_fields("type", "name")


def read(body: Mapping[str, Any]) -> Chat:
    content = Content()
    messages = [read_message(message, content) for message in objects(body.get("messages"), "messages")]
    if not messages:
        raise Uninterpretable("there are no messages")
    tools, found, skipped = [], unknown(body, _BODY), ""
    for index, tool in enumerate(objects(body.get("tools"), "tools")):
        function = tool.get("function")
        if not isinstance(function, dict):
            tools.append(unmarked(tool))
            continue
        tools.append(function_tool({"defer_loading": tool.get("defer_loading"), **function}))
        found += unknown(tool, _TOOL, index) + unknown(function, _FUNCTION, ("function", index))
        skipped += digest(function.get("strict"), index)
    return Chat(messages, tools, template_options(body), content.has_media, unknown=found, skipped=skipped)


def read_message(source: Mapping[str, Any], content: Content) -> Message:
    role, text = string(source, "role"), source.get("content")
    if not role:
        raise Uninterpretable("a message has no role")
    message: Message = {"role": role, "content": text}
    if not isinstance(text, str):
        parts = [_part(part, index, message, content) for index, part in enumerate(objects(text, "content"))]
        message["content"] = content.of(parts)
    if len(source) == 2 and "content" in source:
        return message
    for field in ("reasoning_content", "name", "tool_call_id"):
        if value := string(source, field):
            message[field] = value
    # vLLM's name for the same thing. llama.cpp ignores it, so it keeps its own name.
    if isinstance(source.get("reasoning"), str) and source["reasoning"]:
        message["reasoning"] = source["reasoning"]
    if calls := objects(source.get("tool_calls"), "tool_calls"):
        message["tool_calls"] = [_call(call, index, message) for index, call in enumerate(calls)]
    return noted(message, unknown(source, _MESSAGE))


def _part(part: Mapping[str, Any], index: int, message: Message, content: Content) -> str:
    kind = string(part, "type")
    if kind in _TEXT_PARTS:
        noted(message, unknown(part, _TEXT_PARTS[kind], index))
        return string(part, kind)
    if kind == "tool_reference":
        noted(message, unknown(part, _REFERENCE, index))
        return ToolReference(string(part, "name"))
    if not part.get(kind):
        return content.media(unmarked(part))
    noted(message, unknown(part, item_fields("type", kind), index))
    return content.media(part[kind])


def _call(call: Mapping[str, Any], index: int, message: Message) -> dict[str, Any]:
    function = call.get("function")
    if not isinstance(function, dict):  # a custom tool's call
        return function_call(string(call, "id"), string(call, "type"), compact(unmarked(call)))
    noted(message, unknown(call, _CALL, ("call", index)) + unknown(function, _CALLED, ("function", index)))
    return function_call(string(call, "id"), string(function, "name"), function.get("arguments", ""))
