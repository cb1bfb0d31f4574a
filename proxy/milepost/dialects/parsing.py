"""What the dialects' parsers share: checked reads of a body, and the pieces of a `Chat`."""

import json
from collections.abc import Sequence
from typing import Any

from xxhash import xxh3_64

from milepost.dialects.request import Json, Uninterpretable, utf8


class ToolReference(str):
    """A deferred tool's name, as a part of a message. A template may write its definition there."""


class _Marker(str):
    """A media marker, as distinct from a client's text that reads the same."""


class ContentBuilder:
    """Builds the content of one request's messages, and notes whether any of it was media.

    A *part* of a message's content is a string: a text, a media marker or a `ToolReference`.
    """

    has_media = False

    def marker(self, source: Any) -> str:
        """Return the marker for a picture, sound or file.

        The source is hashed value by value, because serialising it would be slow.
        """
        self.has_media = True
        hashed = xxh3_64()
        pending = [source]
        while pending:
            value = pending.pop()
            if isinstance(value, dict):
                pending.extend(value.values())
            elif isinstance(value, str):
                hashed.update(utf8(value))
            else:
                hashed.update(utf8(compact_json(value)))
        return _Marker(f"<__media_{hashed.hexdigest()}__>")

    def content(self, parts: Sequence[str]) -> str | list[dict[str, str]]:
        """Return a message's content: typed parts for a template to join, or with media a text."""
        if not parts:
            return ""
        if self.has_media and _Marker in map(type, parts):
            return _join_with_media(parts)
        return [_typed_part(part) for part in parts]


def _join_with_media(parts: Sequence[str]) -> str:
    """Join parts as llama.cpp does if one is media: with a newline only between two texts."""
    joined = ""
    follows_text = False
    for part in parts:
        if type(part) is ToolReference:
            continue
        is_text = type(part) is not _Marker
        if is_text and follows_text:
            joined += "\n"
        joined += part
        follows_text = is_text
    return joined


def _typed_part(part: str) -> dict[str, str]:
    if type(part) is ToolReference:
        return {"type": "tool_reference", "name": str(part)}
    return {"type": "text", "text": part}


def objects(value: Any, what: str) -> list[dict[str, Any]]:
    """Return a list of objects, or an empty one for null. Otherwise raise Uninterpretable."""
    if value is None:
        return []
    if isinstance(value, list) and set(map(type, value)) <= {dict}:
        return value
    raise Uninterpretable(f"{what} is not a list of objects")


def string(holder: Json, field: str) -> str:
    """Return the string in a field, or "" if it is null. Otherwise raise Uninterpretable."""
    value = holder.get(field)
    if value is None:
        return ""
    if not isinstance(value, str):
        raise Uninterpretable(f"{field} is not a string")
    return value


def compact_json(value: Any) -> str:
    """Return a value as JSON, with no spaces and no needless escapes."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def without_cache_control(block: Json) -> dict[str, Any]:
    """Return a block without `cache_control`, which adds no tokens and moves on every turn."""
    return {name: value for name, value in block.items() if name != "cache_control"}


def function_tool(function: Json, schema_field: str = "parameters") -> dict[str, Any]:
    """Return a tool as llama.cpp hands it to a template."""
    described = {
        "name": string(function, "name"),
        "description": string(function, "description"),
        "parameters": function.get(schema_field, {}),
    }
    if function.get("defer_loading"):
        described["defer_loading"] = True
    return {"type": "function", "function": described}


def function_call(call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    """Return a call of a tool in chat form, where the arguments are a text."""
    if not isinstance(arguments, str):
        arguments = compact_json(arguments)
    call: dict[str, Any] = {"type": "function", "function": {"name": name, "arguments": arguments}}
    if call_id:
        call["id"] = call_id
    return call
