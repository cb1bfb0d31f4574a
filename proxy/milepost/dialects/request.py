"""The two forms to which every dialect is reduced, and the checks that their readers share."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from milepost.value import value

Message = dict[str, Any]

SYSTEM_ROLES = ("system", "developer")

# Fields besides the messages and tools that can reach a chat template.
_TEMPLATE_OPTIONS = (
    "chat_template",
    "chat_template_kwargs",
    "reasoning_effort",
    "add_generation_prompt",
    "continue_final_message",
    "documents",
)


class Uninterpretable(Exception):
    """Valid JSON that is not one prompt. The message never quotes the request."""


@value()
class Chat:
    """OpenAI's chat form, holding only what a template can see.

    Each message has a `role`, and a `content` that is a string or a list of text parts.
    """

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]]
    options: Mapping[str, Any]
    media: bool = False  # some content holds a media marker
    continues: str | None = None  # the id of a response whose history only the backend has


@value()
class Raw:
    """A prompt that passes through no chat template."""

    parts: Sequence[str | list[int]]  # texts, each tokenised alone, and runs of token ids
    media: bool = False
    verbatim: bool = True  # false if the engine rearranges the parts, so that no count of them is exact


def template_options(body: Mapping[str, Any]) -> dict[str, Any]:
    options = {name: body[name] for name in _TEMPLATE_OPTIONS if body.get(name) is not None}
    if not isinstance(options.get("chat_template_kwargs", {}), dict):
        raise Uninterpretable("chat_template_kwargs is not an object")
    return options


def objects(value: Any, what: str) -> list[dict[str, Any]]:
    if value is None:
        return []
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise Uninterpretable(f"{what} is not a list of objects")
    return value


def string(holder: Mapping[str, Any], field: str) -> str:
    value = holder.get(field)
    if value is None:
        return ""
    if not isinstance(value, str):
        raise Uninterpretable(f"{field} is not a string")
    return value


def compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def unmarked(block: Mapping[str, Any]) -> dict[str, Any]:
    """Clients move `cache_control` to the newest block on every turn, and it adds no tokens."""
    return {name: value for name, value in block.items() if name != "cache_control"}


def function_tool(function: Mapping[str, Any], schema_field: str = "parameters") -> dict[str, Any]:
    return {
        "type": "function",
        "function": {
            "name": string(function, "name"),
            "description": string(function, "description"),
            "parameters": function.get(schema_field, {}),
        },
    }


def function_call(call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    text = arguments if isinstance(arguments, str) else compact(arguments)
    call = {"type": "function", "function": {"name": name, "arguments": text}}
    return {**call, "id": call_id} if call_id else call
