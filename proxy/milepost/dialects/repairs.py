"""Opt-in changes to a body that stop a client from breaking its own cache.

Every other byte stays as it was.
"""

from collections.abc import Collection
from contextlib import suppress

from msgspec import DecodeError, Struct
from msgspec.json import decode

from milepost.dialects import billing_line
from milepost.dialects.raw_json import locate_fields, locate_items
from milepost.dialects.request import SYSTEM_ROLES

_UNEXPECTED_BODY = (DecodeError, ValueError, LookupError, RecursionError)


class _Named(Struct):
    name: str = ""


class _Tool(_Named):
    """The fields that can name a tool, in any dialect."""

    type: str = ""
    function: _Named | None = None


def repaired(body: bytes, repairs: Collection[str]) -> bytes:
    """Return a body with the named repairs made. An odd one is left for the backend to judge."""
    if "attribution-line" in repairs:
        with suppress(*_UNEXPECTED_BODY):
            body = _with_steady_billing_line(body)
    if "tool-order" in repairs:
        with suppress(*_UNEXPECTED_BODY):
            body = _with_sorted_tools(body)
    return body


def _with_steady_billing_line(body: bytes) -> bytes:
    if billing_line.PREFIX_BYTES not in body:
        return body
    system_prompt = _locate_system_prompt(body)
    if system_prompt is None:
        return body
    return billing_line.with_steady_values(body, system_prompt)


def _locate_system_prompt(body: bytes) -> slice | None:
    """Return where the system prompt's first text lies in any dialect, or None if there is none."""
    fields = locate_fields(body)
    content = fields.get("system") or fields.get("instructions")
    if content is None:
        history = fields.get("messages") or fields["input"]
        first_message = locate_fields(body, locate_items(body, history)[0])
        if decode(body[first_message["role"]]) not in SYSTEM_ROLES:
            return None
        content = first_message["content"]
    has_parts = body.startswith(b"[", content.start)
    if not has_parts:
        return content
    first_part = locate_fields(body, locate_items(body, content)[0])
    return first_part["text"]


def _with_sorted_tools(body: bytes) -> bytes:
    """Sort the tools by name. A schema's properties keep their order, which shapes the output."""
    if b'"tools"' not in body:
        return body
    spans = locate_items(body, locate_fields(body)["tools"])
    tools = sorted((body[span] for span in spans), key=_tool_name)
    pieces: list[bytes] = []
    copied_until = 0
    for span, tool in zip(spans, tools, strict=True):
        pieces += [body[copied_until : span.start], tool]
        copied_until = span.stop
    pieces.append(body[copied_until:])
    return b"".join(pieces)


def _tool_name(raw: bytes) -> str:
    tool = decode(raw, type=_Tool)
    if tool.function:
        return tool.function.name
    return tool.name or tool.type
