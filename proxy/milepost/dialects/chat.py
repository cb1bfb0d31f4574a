"""OpenAI's Chat Completions."""

from collections.abc import Mapping
from typing import Any

from milepost.dialects.media import Content
from milepost.dialects.request import (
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


def read(body: Mapping[str, Any]) -> Chat:
    content = Content()
    messages = [read_message(message, content) for message in objects(body.get("messages"), "messages")]
    if not messages:
        raise Uninterpretable("there are no messages")
    tools = [_tool(tool) for tool in objects(body.get("tools"), "tools")]
    return Chat(messages, tools, template_options(body), content.has_media)


def read_message(source: Mapping[str, Any], content: Content) -> Message:
    role, text = string(source, "role"), source.get("content")
    if not role:
        raise Uninterpretable("a message has no role")
    if not isinstance(text, str):
        text = content.of(_part(part, content) for part in objects(text, "content"))
    message: Message = {"role": role, "content": text}
    if len(source) == 2 and "content" in source:
        return message
    for field in ("reasoning_content", "name", "tool_call_id"):
        if value := string(source, field):
            message[field] = value
    # vLLM's name for the same thing. llama.cpp ignores it, so it keeps its own name.
    if isinstance(source.get("reasoning"), str) and source["reasoning"]:
        message["reasoning"] = source["reasoning"]
    if calls := objects(source.get("tool_calls"), "tool_calls"):
        message["tool_calls"] = [_call(call) for call in calls]
    return message


def _part(part: Mapping[str, Any], content: Content) -> str:
    kind = string(part, "type")
    if kind in ("text", "refusal", "thinking"):
        return string(part, kind)
    return content.media(part.get(kind) or unmarked(part))


def _call(call: Mapping[str, Any]) -> dict[str, Any]:
    function = call.get("function")
    if not isinstance(function, dict):  # a custom tool's call
        return function_call(string(call, "id"), string(call, "type"), compact(unmarked(call)))
    return function_call(string(call, "id"), string(function, "name"), function.get("arguments", ""))


def _tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    function = tool.get("function")
    return function_tool(function) if isinstance(function, dict) else unmarked(tool)
