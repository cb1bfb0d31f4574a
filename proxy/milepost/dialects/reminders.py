"""The *reminders* that coding agents put before what their user typed, as parts of that message.

Those of the first message describe the project and the day, and are written anew when a session is
resumed. So `system_prompt` treats them as one more part of the system prompt.
"""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from milepost.dialects.dialect import Dialect
from milepost.dialects.request import Json

OPENING_TAG = "<system-reminder>"
CLOSING_TAG = "</system-reminder>"


def reminders_in(item: Json) -> tuple[str, ...]:
    """Return the reminders with which a user's message starts. Its last part is never one."""
    content = item.get("content")
    if item.get("role") != "user" or not isinstance(content, list):
        return ()
    return tuple(part["text"] for part in takewhile(_is_reminder, content[:-1]))


def with_reminders(dialect: Dialect, item: Json, reminders: Sequence[str]) -> Json:
    """Return a message with other reminders in place of its own."""
    n_own = len(reminders_in(item))
    if not reminders and not n_own:
        return item
    content = item.get("content") or []
    if isinstance(content, str):
        content = [{"type": dialect.text_part, "text": content}]
    parts = [{"type": dialect.text_part, "text": text} for text in reminders]
    return {**item, "content": parts + content[n_own:]}


def untagged(reminders: Sequence[str]) -> str:
    """Return what some reminders say, as one text."""
    bodies = [
        text.strip().removeprefix(OPENING_TAG).removesuffix(CLOSING_TAG) for text in reminders
    ]
    return "\n".join(body.strip("\n") for body in bodies)


def _is_reminder(part: Any) -> bool:
    if not isinstance(part, dict) or not isinstance(part.get("text"), str):
        return False
    text: str = part["text"].strip()
    return text.startswith(OPENING_TAG) and text.endswith(CLOSING_TAG)
