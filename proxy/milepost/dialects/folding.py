"""Fold system messages into their neighbours, for templates that take only one, at the start.

A *second* system message follows the first directly, and is joined to it. A *late* one comes after
the conversation has begun. Moving it to the start would change every later token, and as a user's
turn of its own it would make templates drop the reasoning before it. So it joins the *input* that
it arrived with: a user's message, or a tool's result.
"""

from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple

from milepost.dialects.dialect import Dialect
from milepost.dialects.request import SYSTEM_ROLES, Json

_SEPARATOR = "\n\n"
# The two ends at which a text can be added, as indices.
_FRONT = 0
_BACK = -1


class Fold(NamedTuple):
    """A kind of system message that a template may refuse.

    The dialect and the role are part of it, because engines convert each in their own way.
    """

    place: Literal["late", "second"]
    dialect: str
    developer: bool  # a message in that place has this role


def possible_folds(dialect: Dialect, fields: Json) -> list[Fold]:
    """Return the folds that would change a request, first the one that keeps its prompt's start."""
    items = fields.get(dialect.history)
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        return []
    n_leading = _count_leading_system(items)
    folds = []
    if late := [item for item in items[n_leading:] if _is_system(item)]:
        folds.append(Fold("late", dialect.name, _has_developer(late)))
    n_at_start = n_leading
    if fields.get(dialect.system) is not None:
        n_at_start += 1
    if n_at_start > 1:
        folds.append(Fold("second", dialect.name, _has_developer(items[:n_leading])))
    if folds and any(_text(item) is None for item in items if _is_system(item)):
        return []
    return folds


def folded(dialect: Dialect, fields: Json, folds: Collection[Fold]) -> dict[str, Any]:
    """Return the fields that the folds change. Unchanged items stay the same objects."""
    items = fields[dialect.history]
    places = {fold.place for fold in folds}
    n_leading = _count_leading_system(items)
    leading = items[:n_leading]
    rest = items[n_leading:]
    changes: dict[str, Any] = {}
    if "late" in places:
        rest = _without_late(rest, dialect.text_part)
    if "second" in places:
        text = _SEPARATOR.join(_text(item) or "" for item in leading)
        system = fields.get(dialect.system)
        if system is None:
            leading = [{**leading[0], "role": "system", "content": text}]
        else:
            leading = []
            changes[dialect.system] = _content_with_text(system, text, _BACK, dialect.text_part)
    changes[dialect.history] = leading + rest
    return changes


def with_text_appended(dialect: Dialect, item: Json, text: str) -> Json:
    """Return a user's message or a tool's result, with a text added at its end."""
    return _with_text(item, text, _BACK, dialect.text_part)


def is_input(item: Json) -> bool:
    """Tell whether an item of a history is a user's message or a tool's result."""
    return item.get("role") in ("user", "tool") or item.get("type") == "function_call_output"


def _without_late(items: Sequence[Json], text_part: str) -> list[Json]:
    """Join each system message to the input before it, or else to the input after it.

    With neither, it becomes a user's message.
    """
    kept: list[Json] = []
    awaits_input = False  # the last of `kept` is a user's message made only of system messages
    for item in items:
        if not _is_system(item):
            if awaits_input and is_input(item):
                kept[-1] = _with_text(item, kept[-1]["content"], _FRONT, text_part)
            else:
                kept.append(item)
            awaits_input = False
        elif is_input(kept[-1]):
            kept[-1] = _with_text(kept[-1], _text(item) or "", _BACK, text_part)
        else:
            kept.append({**item, "role": "user", "content": _text(item)})
            awaits_input = True
    return kept


def _with_text(holder: Json, text: str, end: int, text_part: str) -> Json:
    """Return a message, a tool's result or a part of either, with a text added at one end."""
    field = "content"
    if "text" in holder:
        field = "text"
    elif "output" in holder:
        field = "output"
    return {**holder, field: _content_with_text(holder.get(field), text, end, text_part)}


def _content_with_text(content: Any, text: str, end: int, text_part: str) -> Any:
    """Return a string or a list of parts, with a text added at one end.

    The text goes into the part at that end, and not beside it. Clients send the same message now
    as a string and now as a part, and both must give the same prompt.
    """
    if not content:
        return text
    if isinstance(content, str):
        if end == _BACK:
            return content + _SEPARATOR + text
        return text + _SEPARATOR + content

    parts: list[Any] = [content]
    if isinstance(content, list):
        parts = list(content)
    outermost = parts[end]
    if isinstance(outermost, dict) and outermost.get("type") in (text_part, "tool_result"):
        parts[end] = _with_text(outermost, text, end, text_part)
    elif end == _BACK:
        parts.append({"type": text_part, "text": text})
    else:
        parts.insert(0, {"type": text_part, "text": text})
    return parts


def _text(message: Json) -> str | None:
    """Return a message's text, or None if it holds anything else, which folding would lose."""
    content = message.get("content")
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(map(_is_text_part, content)):
        return _SEPARATOR.join(part["text"] for part in content)
    return None


def _count_leading_system(items: Sequence[Json]) -> int:
    for index, item in enumerate(items):
        if not _is_system(item):
            return index
    return len(items)


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _is_system(item: Json) -> bool:
    return item.get("role") in SYSTEM_ROLES


def _has_developer(messages: Sequence[Json]) -> bool:
    return any(message["role"] == "developer" for message in messages)
