"""OpenAI's Responses, brought to chat form as llama.cpp does it.

Items that llama.cpp refuses are still read, since other engines accept them.
"""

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

_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text")


def read(body: Mapping[str, Any]) -> Chat:
    content = Content()
    messages: list[Message] = []
    if "instructions" in body:
        messages.append({"role": "system", "content": string(body, "instructions")})
    items = body.get("input")
    if isinstance(items, str):
        messages.append({"role": "user", "content": items})
    elif not items:
        raise Uninterpretable("there is no input")
    else:
        for item in objects(items, "input"):
            _add(item, messages, content)
    for message in messages:
        if isinstance(message["content"], list):
            message["content"] = content.of(message["content"])

    tools = [function_tool(tool) for tool in objects(body.get("tools"), "tools") if tool.get("type") == "function"]
    options = template_options(body)
    if isinstance(reasoning := body.get("reasoning"), dict) and reasoning.get("effort"):
        options["reasoning_effort"] = reasoning["effort"]
    return Chat(messages, tools, options, content.has_media, string(body, "previous_response_id") or None)


def is_part_of_reply(item: Any) -> bool:
    """Such items run together into one message."""
    if not isinstance(item, dict):
        return False
    return item.get("role") == "assistant" or item.get("type") in ("function_call", "reasoning")


def _add(item: Mapping[str, Any], messages: list[Message], content: Content) -> None:
    kind, role = item.get("type"), string(item, "role")
    if role == "assistant":
        _reply(messages)["content"] += _parts(item.get("content"), content)
    elif role:
        messages.append({"role": role, "content": _parts(item.get("content"), content)})
    elif kind == "function_call":
        call = function_call(string(item, "call_id"), string(item, "name"), item.get("arguments", ""))
        _reply(messages).setdefault("tool_calls", []).append(call)
    elif kind == "function_call_output":
        output = item.get("output")
        result = output if isinstance(output, str) else _parts(output, content)
        messages.append({"role": "tool", "content": result, "tool_call_id": string(item, "call_id")})
    elif kind == "reasoning":
        reply = _reply(messages)
        if thoughts := _parts(item.get("content"), content):
            reply["reasoning_content"] = thoughts[0]
    else:
        messages.append({"role": "tool", "content": compact(unmarked(item))})


def _reply(messages: list[Message]) -> Message:
    """Reasoning, text and calls are separate items here, but one assistant message to a template."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": []})
    return messages[-1]


def _parts(value: Any, content: Content) -> list[str]:
    if isinstance(value, str):
        return [value]
    return [_part(part, content) for part in objects(value, "content")]


def _part(part: Mapping[str, Any], content: Content) -> str:
    if part.get("type") in _TEXT_PARTS:
        return string(part, "text")
    if part.get("type") == "refusal":
        return string(part, "refusal")
    return content.media(part.get("image_url") or unmarked(part))
