"""What llama.cpp does to messages before a template sees them, which depends on what the template can take."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

from milepost_tokenizers.families import Family
from milepost_tokenizers.sandbox import Steady

Message = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Abilities:
    string_content: bool = True
    typed_content: bool = False
    system_role: bool = True
    object_arguments: bool = True

    @classmethod
    def reported(cls, caps: Mapping[str, Any]) -> "Abilities":
        """From `chat_template_caps` in llama.cpp's /props."""
        return cls(*(bool(caps.get(f"supports_{field.name}", field.default)) for field in fields(cls)))

    @classmethod
    def probed(cls, render: Callable[[list[Message]], str]) -> "Abilities":
        """By trying. `render` gives an empty string where the template fails."""
        user = {"role": "user", "content": "Hello"}
        text = _WatchedText("probed text")
        string_content = text in render([{"role": "user", "content": text}])
        call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"a": "probed value"}}}
        called = render([user, {"role": "assistant", "content": "", "tool_calls": [call]}])
        system = "probed rule" if string_content else [{"type": "text", "text": "probed rule"}]
        return cls(
            string_content,
            text.iterated or not string_content,
            "probed rule" in render([{"role": "system", "content": system}, user]),
            "probed value" in called,
        )


class _WatchedText(str):
    iterated = False

    def __iter__(self) -> Iterator[str]:
        self.iterated = True
        return super().__iter__()


def folded(messages: list[Message], abilities: Abilities) -> list[Message]:
    """A template with no system role gets that text at the start of the next message."""
    if abilities.system_role or not messages or messages[0]["role"] != "system":
        return messages
    if len(messages) == 1:
        return []
    system, first, *rest = messages
    lead = joined(system["content"], "\n") + "\n"
    content = first["content"]
    content = lead + content if isinstance(content, str) else [{"type": "text", "text": lead}, *content]
    return [{**first, "content": content}, *rest]


def joined(content: Any, separator: str) -> str:
    if isinstance(content, str):
        return content
    text = ""
    for part in content or ():
        if part["type"] == "text":
            text += separator + part["text"] if text else part["text"]
    return text


def normalise(source: Message, abilities: Abilities, family: Family) -> Message:
    content = source.get("content") or ""
    if not abilities.typed_content:
        content = joined(content, "\n")
    elif not abilities.string_content and isinstance(content, str):
        content = [{"type": "text", "text": content}]
    role = "system" if source["role"] == "developer" and family.name != "harmony" else source["role"]
    message = {"role": role, "content": content}
    for field in ("reasoning_content", "name", "tool_call_id"):
        if source.get(field):
            message[field] = source[field]
    if calls := source.get("tool_calls"):
        message["tool_calls"] = (
            [_with_parsed_arguments(call) for call in calls] if abilities.object_arguments else calls
        )
    return _with_reasoning_in_place(message, family)


def _with_reasoning_in_place(message: dict[str, Any], family: Family) -> Message:
    """Some templates look for reasoning under another name, or among the parts of the content."""
    reasoning = message.get("reasoning_content")
    if family.name == "ministral" and message["role"] in ("system", "assistant"):
        content = message["content"]
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        message["content"] = [{"type": "thinking", "thinking": reasoning}, *parts] if reasoning else parts
        message.pop("reasoning_content", None)
    elif reasoning and family.name in ("harmony", "lfm2"):
        message["thinking"] = reasoning
        if family.name == "harmony" and "tool_calls" in message:
            del message["content"]
    return message


def _with_parsed_arguments(call: Message) -> Message:
    function = call["function"]
    return {**call, "function": {**function, "arguments": Steady.of(json.loads(function["arguments"]))}}
