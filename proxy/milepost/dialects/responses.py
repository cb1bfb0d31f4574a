"""OpenAI's Responses, brought to chat form as llama.cpp does it.

Items that llama.cpp refuses are still read, since other engines accept them.
"""

from collections.abc import Mapping
from typing import Any

from milepost.dialects.fields import body_fields, digest, item_fields, noted, unknown
from milepost.dialects.media import Content
from milepost.dialects.request import (
    TEMPLATE_OPTIONS,
    Chat,
    Message,
    Uninterpretable,
    compact,
    extra_params,
    function_call,
    function_tool,
    objects,
    string,
    template_options,
    unmarked,
)

_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text")

_BODY = body_fields("instructions", "input", "tools", "reasoning", "text", "extra_params", *TEMPLATE_OPTIONS)
_REASONING_OPTIONS = frozenset({"effort", "summary", "generate_summary"})
_TEXT_OPTIONS = frozenset({"format", "verbosity"})
_TOOL = item_fields("type", "name", "description", "parameters", "defer_loading", "strict")
_SKIPPED_TOOLS = (
    *("apply_patch", "code_interpreter", "custom", "file_search", "image_generation", "local_shell", "mcp"),
    *("namespace", "shell", "tool_search", "web_search", "web_search_preview"),
)
_MESSAGE = item_fields("type", "role", "content", "phase")
_CALL = item_fields("type", "call_id", "name", "namespace", "arguments")
_OUTPUT = item_fields("type", "call_id", "output")
_REASONING = item_fields("type", "content", "summary", "encrypted_content")
_TEXT = item_fields("type", "text")
_REFUSAL = item_fields("type", "refusal")
_IMAGE = item_fields("type", "image_url", "detail")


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

    extra, found = extra_params(body)
    found += unknown(body, _BODY) + unknown(body.get("text"), _TEXT_OPTIONS, "text")
    found += unknown(body.get("reasoning"), _REASONING_OPTIONS, "reasoning")
    tools, in_tools, skipped = _tools(body)
    found += in_tools
    options = template_options(body)
    if isinstance(reasoning := body.get("reasoning"), dict) and reasoning.get("effort"):
        options["reasoning_effort"] = reasoning["effort"]
    continues = string(body, "previous_response_id") or None
    return Chat(messages, tools, options | extra, content.has_media, continues, unknown=found, skipped=skipped)


def _tools(body: Mapping[str, Any]) -> tuple[list[dict[str, Any]], str, str]:
    """Returns the functions, a digest of what is unknown in the tools, and one of what llama.cpp skips."""
    tools, found, skipped = [], "", ""
    for index, tool in enumerate(objects(body.get("tools"), "tools")):
        if tool.get("type") == "function":
            tools.append(function_tool(tool))
            found += unknown(tool, _TOOL, index)
            skipped += digest(tool.get("strict"), index)
        elif tool.get("type") in _SKIPPED_TOOLS:
            skipped += digest(unmarked(tool), index)
        else:
            found += digest(unmarked(tool), index)
    return tools, found, skipped


def is_part_of_reply(item: Any) -> bool:
    """Such items run together into one message."""
    if not isinstance(item, dict):
        return False
    return item.get("role") == "assistant" or item.get("type") in ("function_call", "reasoning")


def _add(item: Mapping[str, Any], messages: list[Message], content: Content) -> None:
    kind, role = item.get("type"), string(item, "role")
    if role:
        if role != "assistant":
            messages.append({"role": role, "content": []})
        message = _reply(messages) if role == "assistant" else messages[-1]
        message["content"] += _parts(item.get("content"), message, content)
        noted(message, unknown(item, _MESSAGE))
    elif kind == "function_call":
        calls = _reply(messages).setdefault("tool_calls", [])
        noted(messages[-1], unknown(item, _CALL, ("call", len(calls))))
        calls.append(function_call(string(item, "call_id"), string(item, "name"), item.get("arguments", "")))
    elif kind == "function_call_output":
        message = {"role": "tool", "content": item.get("output"), "tool_call_id": string(item, "call_id")}
        if not isinstance(message["content"], str):
            message["content"] = _parts(message["content"], message, content)
        messages.append(noted(message, unknown(item, _OUTPUT)))
    elif kind == "reasoning":
        reply = noted(_reply(messages), unknown(item, _REASONING, "reasoning"))
        if thoughts := _parts(item.get("content"), reply, content):
            reply["reasoning_content"] = thoughts[0]
        else:  # an engine that takes such an item may render what stands in for the reasoning
            noted(reply, digest(item.get("summary") or None) + digest(item.get("encrypted_content") or None))
    else:
        messages.append({"role": "tool", "content": compact(unmarked(item))})


def _reply(messages: list[Message]) -> Message:
    """Reasoning, text and calls are separate items here, but one assistant message to a template."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": []})
    return messages[-1]


def _parts(value: Any, message: Message, content: Content) -> list[str]:
    """Returns the text of each part, and notes the parts' unknown fields in `message`."""
    if isinstance(value, str):
        return [value]
    parts = []
    for index, part in enumerate(objects(value, "content")):
        if part.get("type") in _TEXT_PARTS:
            text, known = string(part, "text"), _TEXT
        elif part.get("type") == "refusal":
            text, known = string(part, "refusal"), _REFUSAL
        elif part.get("image_url"):
            text, known = content.media(part["image_url"]), _IMAGE
        else:
            text, known = content.media(unmarked(part)), frozenset(part)
        parts.append(text)
        noted(message, unknown(part, known, index))
    return parts
