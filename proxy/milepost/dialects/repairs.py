"""Opt-in changes to a body that stop a client from breaking its own cache. Every other byte stays as it was."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress

from msgspec import DecodeError, Raw, Struct
from msgspec.json import Decoder, decode

Span = tuple[int, int]

_MEMBERS, _ITEMS = Decoder(dict[str, Raw]), Decoder(list[Raw])
_BEFORE_MEMBER = re.compile(rb'\s*[{,]\s*"(?:[^"\\]|\\.)*"\s*:\s*')
_BEFORE_ITEM = re.compile(rb"\s*[\[,]\s*")
_LINE = re.compile(rb'"x-anthropic-billing-header:(?: *\w+=[^;"\\]*;)*')
_VALUE = re.compile(rb'\b(cc_version|cch)=[^;"\\]*')
_STEADY = {b"cc_version": b"cc_version=0", b"cch": b"cch=fffff"}


class _Named(Struct):
    name: str = ""


class _Tool(_Named):
    type: str = ""
    function: _Named | None = None


def repaired(body: bytes, repairs: Collection[str]) -> bytes:
    """Returns the body with the named repairs made. One that is not as expected is left for the backend to judge."""
    for name, repair in (("attribution-line", _steady_attribution), ("tool-order", _sorted_tools)):
        if name in repairs:
            with suppress(DecodeError, ValueError, LookupError, RecursionError):
                body = repair(body)
    return body


def _steady_attribution(body: bytes) -> bytes:
    """Fixes the changing values in the line with which Claude Code opens its system prompt."""
    if b"x-anthropic-billing-header:" not in body:
        return body
    members = _members(body, (0, len(body)))
    if (system := members.get("system") or members.get("instructions")) is None:
        first = _members(body, _items(body, members.get("messages") or members["input"])[0])
        if decode(body[slice(*first["role"])]) not in ("system", "developer"):
            return body
        system = first["content"]
    if body.startswith(b"[", system[0]):
        system = _members(body, _items(body, system)[0])["text"]
    if (line := _LINE.match(body, *system)) is None:
        return body
    return body[: line.start()] + _VALUE.sub(lambda value: _STEADY[value[1]], line[0]) + body[line.end() :]


def _sorted_tools(body: bytes) -> bytes:
    """Sorts the tools by name. The order of a schema's properties shapes the model's output, so it stays."""
    if b'"tools"' not in body:
        return body
    spans = _items(body, _members(body, (0, len(body)))["tools"])
    tools = [body[start:end] for start, end in spans]
    pieces, at = [], 0
    for (start, end), tool in zip(spans, sorted(tools, key=_tool_name), strict=True):
        pieces += [body[at:start], tool]
        at = end
    return b"".join([*pieces, body[at:]])


def _tool_name(raw: bytes) -> str:
    tool = decode(raw, type=_Tool)
    return tool.function.name if tool.function else tool.name or tool.type


def _members(body: bytes, span: Span) -> dict[str, Span]:
    values = _MEMBERS.decode(memoryview(body)[slice(*span)])
    return dict(zip(values, _located(body, span[0], values.values(), _BEFORE_MEMBER), strict=True))


def _items(body: bytes, span: Span) -> list[Span]:
    return _located(body, span[0], _ITEMS.decode(memoryview(body)[slice(*span)]), _BEFORE_ITEM)


def _located(body: bytes, at: int, values: Iterable[Raw], before: re.Pattern[bytes]) -> list[Span]:
    spans = []
    for value in values:
        gap = before.match(body, at)
        if gap is None or not body.startswith(value, gap.end()):
            raise ValueError("a name is repeated")
        at = gap.end() + len(value)
        spans.append((gap.end(), at))
    return spans
