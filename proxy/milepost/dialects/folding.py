"""Folds system messages into their neighbours, for chat templates that take only one, at the start.

A *second* system message follows the first directly, and is joined to it. A *late* one comes after the conversation has
begun. Moving it to the start would change every later token, and as a user's turn of its own it would make templates
drop the reasoning before it. So it joins the user's message or the tool's result that it arrived with.
"""

from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple

from milepost.dialects.dialect import Dialect
from milepost.dialects.request import SYSTEM_ROLES, Json

_GAP = "\n\n"
_FIRST, _LAST = 0, -1


class Fold(NamedTuple):
    """A kind of system message that a template may refuse. Engines convert each dialect and role in their own way."""

    place: Literal["late", "second"]
    dialect: str
    developer: bool  # a message in that place has this role


def possible_folds(dialect: Dialect, fields: Json) -> list[Fold]:
    """Returns the folds that would change a request. The one that keeps the start of its prompt comes first."""
    items = fields.get(dialect.history)
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        return []
    start = _leading(items)
    folds = []
    if late := [item for item in items[start:] if _is_system(item)]:
        folds.append(Fold("late", dialect.name, _has_developer(late)))
    if start + (fields.get(dialect.system) is not None) > 1:
        folds.append(Fold("second", dialect.name, _has_developer(items[:start])))
    return [fold for fold in folds if all(_text(item) is not None for item in items if _is_system(item))]


def folded(dialect: Dialect, fields: Json, folds: Collection[Fold]) -> dict[str, Any]:
    """Returns the fields that change. The items of the history that stay as they were are the same objects."""
    items, places = fields[dialect.history], {fold.place for fold in folds}
    start = _leading(items)
    leading, rest, changes = items[:start], items[start:], {}
    if "late" in places:
        rest = _without_late(rest, dialect.text_part)
    if "second" in places:
        text = _GAP.join(_text(item) or "" for item in leading)
        if fields.get(dialect.system) is None:
            leading = [{**leading[0], "role": "system", "content": text}]
        else:
            leading, changes = [], {dialect.system: _joined(fields[dialect.system], text, _LAST, dialect.text_part)}
    return {**changes, dialect.history: leading + rest}


def _without_late(items: Sequence[Json], text_part: str) -> list[Json]:
    """Returns the conversation with each system message joined to the input before it, or else to the input after."""
    kept: list[Json] = []
    waiting = False  # the last of `kept` is a user's turn that holds only system messages
    for item in items:
        if not _is_system(item):
            joins = waiting and _is_input(item)
            kept.append(_with_text(item, kept.pop()["content"], _FIRST, text_part) if joins else item)
            waiting = False
        elif _is_input(kept[-1]):
            kept[-1] = _with_text(kept[-1], _text(item) or "", _LAST, text_part)
        else:
            kept.append({**item, "role": "user", "content": _text(item)})
            waiting = True
    return kept


def _with_text(holder: Json, text: str, end: int, text_part: str) -> Json:
    """Returns a message, a tool's result or a part of either, with a text added at one end."""
    field = next((name for name in ("text", "output") if name in holder), "content")
    return {**holder, field: _joined(holder.get(field), text, end, text_part)}


def _joined(content: Any, text: str, end: int, text_part: str) -> Any:
    """Adds to the outermost text itself, since clients send the same message now as a string and now as a part."""
    if not content:
        return text
    if isinstance(content, str):
        return content + _GAP + text if end == _LAST else text + _GAP + content
    parts = list(content) if isinstance(content, list) else [content]
    if isinstance(parts[end], dict) and parts[end].get("type") in (text_part, "tool_result"):
        parts[end] = _with_text(parts[end], text, end, text_part)
    else:
        parts.insert(len(parts) if end == _LAST else 0, {"type": text_part, "text": text})
    return parts


def _text(message: Json) -> str | None:
    """Returns a message's text, or None if it holds anything else, which folding would lose."""
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        return _GAP.join(part["text"] for part in content)
    return content if isinstance(content, str) else None


def _leading(items: Sequence[Json]) -> int:
    return next((index for index, item in enumerate(items) if not _is_system(item)), len(items))


def _is_system(item: Json) -> bool:
    return item.get("role") in SYSTEM_ROLES


def _is_input(item: Json) -> bool:
    return item.get("role") in ("user", "tool") or item.get("type") == "function_call_output"


def _has_developer(messages: Sequence[Json]) -> bool:
    return any(message["role"] == "developer" for message in messages)
