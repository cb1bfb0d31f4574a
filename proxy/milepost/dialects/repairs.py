"""Opt-in changes to a body that stop a client from breaking its own cache.

Every other value keeps its bytes. These repairs need only the body; `system_prompt` has the one
that remembers earlier turns.
"""

from collections.abc import Collection
from contextlib import suppress

from msgspec import Raw, Struct
from msgspec.json import decode, encode

from milepost.dialects import billing_line
from milepost.dialects.outline import outline_of
from milepost.dialects.raw_json import UNEXPECTED_JSON, split_array, split_object, with_values


class _Named(Struct):
    name: str = ""


class _Tool(_Named):
    """The fields that can name a tool, in any dialect."""

    type: str = ""
    function: _Named | None = None


def repaired(body: bytes, repairs: Collection[str]) -> bytes:
    """Return a body with the named repairs made. An odd one is left for the backend to judge."""
    if "attribution-line" in repairs:
        with suppress(*UNEXPECTED_JSON):
            body = _with_steady_billing_line(body)
    if "tool-order" in repairs:
        with suppress(*UNEXPECTED_JSON):
            body = _with_sorted_tools(body)
    return body


def _with_steady_billing_line(body: bytes) -> bytes:
    """Steady the billing line, if it opens the system prompt in any dialect."""
    if billing_line.PREFIX_BYTES not in body:
        return body
    fields = split_object(body)
    if "input" in fields:
        outline = outline_of(fields, system="instructions", history="input")
    else:
        outline = outline_of(fields, system="system", history="messages")
    if not outline.system_texts:
        return body
    place, first_text = next(iter(outline.system_texts.items()))
    return with_values(body, {place: billing_line.with_steady_values(bytes(first_text))})


def _with_sorted_tools(body: bytes) -> bytes:
    """Sort the tools by name. A schema's properties keep their order, which shapes the output."""
    if b'"tools"' not in body:
        return body
    # Tools that are in order are written again too, so that every turn has the same spacing.
    tools = sorted(split_array(split_object(body)["tools"]), key=_tool_name)
    return with_values(body, {("tools",): encode(tools)})


def _tool_name(raw: Raw) -> str:
    tool = decode(raw, type=_Tool)
    if tool.function:
        return tool.function.name
    return tool.name or tool.type
