"""Put messages into the form that a template can take, as llama.cpp does before it renders them."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from milepost_tokenizers.families import Family
from milepost_tokenizers.sandbox import MemoDict, memoised

Json = Mapping[str, Any]


class Abilities(NamedTuple):
    """The forms of message that a template can take, under the names that llama.cpp gives them."""

    string_content: bool = True  # content as one string
    typed_content: bool = False  # content as a list of parts
    system_role: bool = True
    object_arguments: bool = True  # a call's arguments as an object, and not as JSON text

    @classmethod
    def from_caps(cls, caps: Json) -> "Abilities":
        """Return the abilities that `chat_template_caps` in llama.cpp's /props lists."""
        abilities = {}
        for name, default in cls._field_defaults.items():
            abilities[name] = bool(caps.get(f"supports_{name}", default))
        return cls(**abilities)

    @classmethod
    def probed(cls, render: Callable[[list[Json]], str]) -> "Abilities":
        """Find a template's abilities by trying it. `render` returns "" where it fails."""
        text = _WatchedText("probed text")
        string_content = text in render([{"role": "user", "content": text}])
        typed_content = text.was_iterated or not string_content

        question = {"role": "user", "content": "Hello"}
        function = {"name": "f", "arguments": {"a": "probed value"}}
        call = {"id": "call00001", "type": "function", "function": function}
        reply = {"role": "assistant", "content": "", "tool_calls": [call]}
        object_arguments = "probed value" in render([question, reply])

        system: dict[str, Any] = {"role": "system", "content": "probed rule"}
        if not string_content:
            system["content"] = _as_parts("probed rule")
        system_role = "probed rule" in render([system, question])
        return cls(string_content, typed_content, system_role, object_arguments)


class _WatchedText(str):
    """A text that notes whether a template looped over it, as it would over a list of parts."""

    was_iterated = False

    def __iter__(self) -> Iterator[str]:
        self.was_iterated = True
        return super().__iter__()


def joined(content: Any, separator: str) -> str:
    """Return a message's content as one text. Parts that are not text are left out."""
    if isinstance(content, str):
        return content
    text = ""
    for part in content or ():
        if part["type"] == "text":
            if text:
                text += separator
            text += part["text"]
    return text


def normalised(original: Json, abilities: Abilities, family: Family) -> Json:
    """Return a message with the fields that the engine passes on, in the template's own form."""
    content = original.get("content") or ""
    if not abilities.typed_content:
        content = joined(content, "\n")
    elif not abilities.string_content:
        content = _as_parts(content)
    role = original["role"]
    if role == "developer" and family.name != "harmony":
        role = "system"

    message = {"role": role, "content": content}
    for field in ("reasoning_content", "name", "tool_call_id"):
        if original.get(field):
            message[field] = original[field]
    calls = original.get("tool_calls")
    if calls:
        if abilities.object_arguments:
            calls = [_with_parsed_arguments(call) for call in calls]
        message["tool_calls"] = calls
    if family.name:
        _move_reasoning(message, family)
    return message


def without_system_role(messages: list[Json]) -> list[Json]:
    """Move the system prompt into the next message, for a template that has no system role."""
    if not messages or messages[0]["role"] != "system":
        return messages
    if len(messages) == 1:
        return []
    system, first, *rest = messages
    system_text = joined(system["content"], "\n") + "\n"
    content = first["content"]
    if isinstance(content, str):
        content = system_text + content
    else:
        content = [*_as_parts(system_text), *content]
    return [{**first, "content": content}, *rest]


def memoised_tool(tool: Json) -> MemoDict:
    """Return a tool that remembers its JSON, as does its function. Templates write one or other."""
    return MemoDict({name: memoised(value) for name, value in tool.items()})


def _move_reasoning(message: dict[str, Any], family: Family) -> None:
    """Put a message's reasoning where its family looks: under another name, or in the content."""
    reasoning = message.get("reasoning_content")
    if family.name == "ministral" and message["role"] in ("system", "assistant"):
        parts = _as_parts(message["content"])
        if reasoning:
            parts = [{"type": "thinking", "thinking": reasoning}, *parts]
            del message["reasoning_content"]
        message["content"] = parts
    elif reasoning and family.name in ("harmony", "lfm2"):
        message["thinking"] = reasoning
        if family.name == "harmony" and "tool_calls" in message:
            del message["content"]


def _as_parts(content: Any) -> Any:
    """Return a message's content as a list of parts."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return content


def _with_parsed_arguments(call: Json) -> Json:
    function = call["function"]
    arguments = memoised(json.loads(function["arguments"]))
    return {**call, "function": {**function, "arguments": arguments}}
