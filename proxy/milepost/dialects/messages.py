"""Anthropic's Messages, brought to chat form as llama.cpp does it."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from milepost.dialects.chat import read_message
from milepost.dialects.media import Content
from milepost.dialects.request import Chat, Message, Uninterpretable, function_call, function_tool, objects, string

_BILLING_HEADER = "x-anthropic-billing-header:"
_STAMP = re.compile(r"cch=.{5};", re.DOTALL)


def read(body: Mapping[str, Any]) -> Chat:
    content = Content()
    messages: list[Message] = []
    if (system := body.get("system")) is not None:
        messages.append({"role": "system", "content": _system(system)})
    turns = objects(body.get("messages"), "messages")
    if not turns:
        raise Uninterpretable("there are no messages")
    for turn in turns:
        if isinstance(turn.get("content"), list):
            messages.extend(_turn(turn, content))
        elif "content" in turn or turn.get("role") != "assistant":
            messages.append(read_message(turn, content))
    if not messages:
        raise Uninterpretable("every message is empty")
    tools = [function_tool(tool, "input_schema") for tool in objects(body.get("tools"), "tools")]
    kwargs = body.get("chat_template_kwargs")
    return Chat(
        messages, tools, {"chat_template_kwargs": kwargs} if isinstance(kwargs, dict) else {}, content.has_media
    )


def _system(system: Any) -> str:
    if isinstance(system, str):
        return _unstamped(system)
    blocks = objects(system, "system")
    return "".join(_unstamped(string(block, "text")) for block in blocks if block.get("type") == "text")


def _unstamped(text: str) -> str:
    """Claude Code's first system block holds a value that changes with every request; the engine overwrites it."""
    if not text.startswith(_BILLING_HEADER):
        return text
    start = text.find("cch=")
    stamp = _STAMP.match(text, start) if start >= 0 else None
    return f"{text[:start]}cch=fffff;{text[stamp.end() :]}" if stamp else text


def _turn(turn: Mapping[str, Any], content: Content) -> Iterator[Message]:
    """What the speaker said comes first, then each tool result, whatever order the blocks were in."""
    parts, calls, results, reasoning = [], [], [], ""
    for block in objects(turn["content"], "content"):
        match block.get("type"):
            case "text":
                parts.append(string(block, "text"))
            case "image":
                parts.append(content.media(block.get("source")))
            case "thinking":
                reasoning += string(block, "thinking")
            case "tool_use":
                calls.append(function_call(string(block, "id"), string(block, "name"), block.get("input") or {}))
            case "tool_result":
                results.append(_result(block, content))
    if parts or calls or reasoning:
        message: Message = {"role": string(turn, "role"), "content": content.of(parts)}
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        yield message
    yield from results


def _result(block: Mapping[str, Any], content: Content) -> Message:
    output = block.get("content")
    if not isinstance(output, str):
        output = "".join(
            content.media(part.get("source")) if part["type"] == "image" else string(part, "text")
            for part in objects(output, "a tool result")
            if part.get("type") in ("text", "image")
        )
    message = {"role": "tool", "content": output}
    if call_id := string(block, "tool_use_id"):
        message["tool_call_id"] = call_id
    return message
