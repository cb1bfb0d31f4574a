"""The two forms to which every dialect is reduced, and the checks that their readers share."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from milepost.core.value import value
from milepost.dialects.fields import UNKNOWN, body_fields, unknown

Message = dict[str, Any]

SYSTEM_ROLES = ("system", "developer")

# Fields besides the messages and tools that can reach a chat template.
TEMPLATE_OPTIONS = (
    "chat_template",
    "chat_template_kwargs",
    "reasoning_effort",
    "add_generation_prompt",
    "continue_final_message",
    "documents",
)
_EXTRA_PARAMS = body_fields(*TEMPLATE_OPTIONS)


class Uninterpretable(Exception):
    """Valid JSON that is not one prompt. The message never quotes the request."""


@value()
class Chat:
    """OpenAI's chat form, holding what a template can see, and digests of what else was sent.

    Each message has a `role`, and a `content` that is a string or a list of text parts and tool references. One that
    came with unknown fields has their digest under `UNKNOWN`.
    """

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]]
    options: Mapping[str, Any]
    media: bool = False  # some content holds a media marker
    continues: str | None = None  # the id of a response whose history only the backend has
    unknown: str = ""  # a digest of the unknown fields of the body and its tools
    skipped: str = ""  # a digest of the fields there that llama.cpp is known to drop, and other engines may render

    @property
    def has_unknown_in_messages(self) -> bool:
        return any(UNKNOWN in message for message in self.messages)

    def messages_to_send(self) -> Sequence[Message]:
        """Returns the messages without their digests, for an engine to render."""
        if not self.has_unknown_in_messages:
            return self.messages
        return [{name: value for name, value in message.items() if name != UNKNOWN} for message in self.messages]


@value()
class Raw:
    """A prompt that passes through no chat template."""

    parts: Sequence[str | list[int]]  # texts, each tokenised alone, and runs of token ids
    media: bool = False
    verbatim: bool = True  # false if the engine rearranges the parts, so that no count of them is exact
    unknown: str = ""  # a digest of the body's unknown fields


def template_options(body: Mapping[str, Any]) -> dict[str, Any]:
    options = {name: body[name] for name in TEMPLATE_OPTIONS if body.get(name) is not None}
    if not isinstance(options.get("chat_template_kwargs", {}), dict):
        raise Uninterpretable("chat_template_kwargs is not an object")
    return options


def extra_params(body: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
    """Returns the template options in `extra_params`, and a digest of its unknown fields.

    On Messages and Responses, llama.cpp merges that object into the converted body.
    """
    extra = body.get("extra_params")
    options = template_options(extra) if isinstance(extra, dict) else {}
    return options, unknown(extra, _EXTRA_PARAMS, "extra_params")


def texts(message: Message) -> list[str]:
    """Returns the text of each part of a message. A reference to a tool stands as the tool's name."""
    content = message["content"]
    if isinstance(content, str):
        return [content]
    return [part["text"] if "text" in part else part["name"] for part in content]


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
    """Returns a tool as llama.cpp hands it to a template."""
    described = {
        "name": string(function, "name"),
        "description": string(function, "description"),
        "parameters": function.get(schema_field, {}),
    }
    if function.get("defer_loading"):
        described["defer_loading"] = True
    return {"type": "function", "function": described}


def function_call(call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    text = arguments if isinstance(arguments, str) else compact(arguments)
    call = {"type": "function", "function": {"name": name, "arguments": text}}
    return {**call, "id": call_id} if call_id else call
