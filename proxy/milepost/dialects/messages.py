"""Anthropic's Messages, brought to chat form as llama.cpp does it."""

import re
from collections.abc import Mapping
from typing import Any

from milepost.dialects.chat import read_message
from milepost.dialects.fields import body_fields, digest, item_fields, noted, unknown
from milepost.dialects.media import Content, ToolReference
from milepost.dialects.request import (
    Chat,
    Message,
    Uninterpretable,
    extra_params,
    function_call,
    function_tool,
    objects,
    string,
    unmarked,
)

BILLING_HEADER = "x-anthropic-billing-header:"
_STAMP = re.compile(r"cch=.{5};", re.DOTALL)

_BODY = body_fields(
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


def read(body: Mapping[str, Any]) -> Chat:
    content = Content()
    messages: list[Message] = []
    if (system := body.get("system")) is not None:
        messages.append(_system(system))
    turns = objects(body.get("messages"), "messages")
    if not turns:
        raise Uninterpretable("there are no messages")
    for turn in turns:
        is_empty_reply = "content" not in turn and turn.get("role") == "assistant"
        if isinstance(turn.get("content"), list) or is_empty_reply:
            messages += _turn(turn, content)
        else:
            messages.append(read_message(turn, content))
    if not messages:
        raise Uninterpretable("every message is empty")

    extra, found = extra_params(body)
    found += unknown(body, _BODY) + unknown(body.get("output_config"), _OUTPUT_CONFIG, "output_config")
    thinking = body.get("thinking")
    found += unknown(thinking, _THINKING, "thinking")
    tools, skipped = [], digest(thinking.get("type"), "thinking") if isinstance(thinking, dict) else ""
    for index, tool in enumerate(objects(body.get("tools"), "tools")):
        tools.append(function_tool(tool, "input_schema"))
        found += unknown(tool, _TOOL, index)
        skipped += digest(tool.get("strict"), index)
        if tool.get("type") != "custom":
            skipped += digest(tool.get("type"), index)
    return Chat(messages, tools, _options(body) | extra, content.has_media, unknown=found, skipped=skipped)


def _options(body: Mapping[str, Any]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if isinstance(kwargs := body.get("chat_template_kwargs"), dict):
        options["chat_template_kwargs"] = kwargs
    if isinstance(config := body.get("output_config"), dict) and config.get("effort"):
        options["reasoning_effort"] = config["effort"]
    return options


def _system(system: Any) -> Message:
    if isinstance(system, str):
        return {"role": "system", "content": _unstamped(system)}
    blocks = objects(system, "system")
    text = "".join(_unstamped(string(block, "text")) for block in blocks if block.get("type") == "text")
    return noted({"role": "system", "content": text}, _unknown_in(blocks, ("text",)))


def _unstamped(text: str) -> str:
    """Claude Code's first system block holds a value that changes with every request; the engine overwrites it."""
    if not text.startswith(BILLING_HEADER):
        return text
    start = text.find("cch=")
    stamp = _STAMP.match(text, start) if start >= 0 else None
    return f"{text[:start]}cch=fffff;{text[stamp.end() :]}" if stamp else text


def _unknown_in(blocks: list[dict[str, Any]], kinds: tuple[str, ...]) -> str:
    """Returns a digest of the unknown fields in blocks of these kinds, and of the whole of any other block."""
    found = ""
    for index, block in enumerate(blocks):
        if (kind := block.get("type")) in kinds:
            found += unknown(block, _BLOCKS[kind], index)
        else:
            found += digest(unmarked(block), index)
    return found


def _turn(turn: Mapping[str, Any], content: Content) -> list[Message]:
    """What the speaker said comes first, then each tool result, whatever order the blocks were in."""
    blocks = objects(turn.get("content"), "content")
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
                calls.append(function_call(string(block, "id"), string(block, "name"), block.get("input") or {}))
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


def _result(block: Mapping[str, Any], content: Content) -> Message:
    output, found = block.get("content"), unknown(block, _BLOCKS["tool_result"], "result")
    if not isinstance(output, str):
        blocks = objects(output, "a tool result")
        found += _unknown_in(blocks, ("text", "image", "tool_reference"))
        parts: list[str] = []
        for part in blocks:
            match part.get("type"):
                case "text":
                    parts.append(string(part, "text"))
                case "image":
                    parts.append(content.media(part.get("source")))
                case "tool_reference":
                    parts.append(ToolReference(string(part, "tool_name")))
        output = content.of(parts) if ToolReference in map(type, parts) else "".join(parts)
    message = {"role": "tool", "content": output}
    if call_id := string(block, "tool_use_id"):
        message["tool_call_id"] = call_id
    return noted(message, found)
