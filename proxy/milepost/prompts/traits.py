"""Hash the parts of a chat that clients most often change in the middle of a conversation.

Those are the system prompt, the tools and the template's options. When a turn misses the cache, its
traits are compared with those of the turn before, to tell the user why.
"""

import re
from collections.abc import Sequence

from xxhash import xxh32_intdigest

from milepost.dialects import SYSTEM_ROLES, Chat, System, Traits, billing_line
from milepost.dialects.request import UNKNOWN, Json, Message, texts, utf8
from milepost.prompts.reading import serialised

_MAX_TOOLS = 256
_MAX_SYSTEM_MESSAGES = 256
_MAX_SEARCHED_CHARACTERS = 128 * 1024  # of a system prompt, for dates and the billing line

_DATE_HINTS = ("date", "today", "time", " 20")  # a line with none of these is taken to have no date
_MAX_FINDS_PER_HINT = 64
_MAX_DATE_LINE_CHARACTERS = 200  # a longer line is prose that happens to mention a date
_MONTHS_AND_DAYS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|mon|tue|wed|thu|fri|sat|sun"
_DATE_WORD = re.compile(rf"\d+|\b(?:{_MONTHS_AND_DAYS})[a-z]*|\b[ap]m\b")
_CLOCK_OR_DATE = re.compile(r"\d:\d\d|\d{4}-\d\d-\d")


def traits_of(chat: Chat, similar: Traits | None, same_settings: bool) -> Traits:
    """Return a chat's traits.

    Those of a `similar` chat spare the costly parts, where they are equal. `same_settings` says
    that the two chats are known to have the same tools and options.
    """
    messages = chat.messages
    system_indices = [
        index
        for index, message in enumerate(messages)  # anywhere, since a late one explains a miss too
        if message["role"] in SYSTEM_ROLES
    ]
    system = _system_hashes(_system_prompt(messages), similar)
    if similar is not None and same_settings:
        tools = similar.tools
        options = similar.options
    else:
        tools = tuple(map(_tool_hashes, chat.tools[:_MAX_TOOLS]))
        options = _options_hash(chat)
    systems = tuple(system_indices[:_MAX_SYSTEM_MESSAGES])
    return Traits(system, tools, options, systems, _first_recent_reasoning(messages))


def _system_prompt(messages: Sequence[Message]) -> str:
    """Return the text of the system messages with which a chat starts."""
    parts = []
    for message in messages:
        if message["role"] not in SYSTEM_ROLES:
            break
        parts.append("\n".join(texts(message)))
    return "\n".join(parts)


def _system_hashes(text: str, similar: Traits | None) -> System:
    """Hash a system prompt: whole, without the billing line, and without dates as well."""
    if not text:
        return System()
    whole = xxh32_intdigest(utf8(text))
    if similar is not None and similar.system.whole == whole:
        return similar.system

    searched = billing_line.without_line(text[:_MAX_SEARCHED_CHARACTERS])
    rest = text[_MAX_SEARCHED_CHARACTERS:]
    unattributed = xxh32_intdigest(utf8(searched + rest))
    undated = xxh32_intdigest(utf8(_without_dates(searched.lower()) + rest))
    return System(whole, unattributed, undated)


def _without_dates(text: str) -> str:
    """Return a lower-case text without the numbers, months and weekdays of its lines with dates."""
    parts = []
    done = 0
    for line_start in _lines_with_date_hints(text):
        line_end = text.find("\n", line_start)
        if line_end < 0:
            line_end = len(text)
        if line_end - line_start < _MAX_DATE_LINE_CHARACTERS:
            parts.append(text[done:line_start])
            parts.append(_DATE_WORD.sub("", text[line_start:line_end]))
            done = line_end

    # A time may also come at the very end of a long last line. Where that tail starts is rounded,
    # so that a longer date seldom moves it.
    rounded_length = len(text) - len(text) % _MAX_DATE_LINE_CHARACTERS
    tail_start = max(done, rounded_length - _MAX_DATE_LINE_CHARACTERS)
    tail = text[tail_start:]
    if _CLOCK_OR_DATE.search(tail):
        tail = _DATE_WORD.sub("", tail)
    return "".join([*parts, text[done:tail_start], tail])


def _lines_with_date_hints(text: str) -> list[int]:
    """Return where each line starts that may hold a date. A pattern would cost far more."""
    line_starts = set()
    for hint in _DATE_HINTS:
        offset = -1
        for _ in range(_MAX_FINDS_PER_HINT):
            offset = text.find(hint, offset + 1)
            if offset < 0:
                break
            line_starts.add(text.rfind("\n", 0, offset) + 1)
    return sorted(line_starts)


def _first_recent_reasoning(messages: Sequence[Message]) -> int | None:
    """Return the index of the first message with reasoning since the last question but one."""
    first = None
    user_messages = 0
    for index in reversed(range(len(messages))):
        message = messages[index]
        if message["role"] == "user":
            user_messages += 1
            if user_messages == 2:
                break
        if "reasoning_content" in message or "reasoning" in message:
            first = index
    return first


def _options_hash(chat: Chat) -> int:
    """Return a hash of the template's options and the body's unknown fields, or 0 for none."""
    options = chat.options
    if chat.unknown:
        options = {**options, UNKNOWN: chat.unknown}
    if not options:
        return 0
    return xxh32_intdigest(serialised(options))


def _tool_hashes(tool: Json) -> tuple[int, int]:
    """Return a hash of a tool's name, and one of all of it."""
    function = tool.get("function")
    if isinstance(function, dict):
        name = function.get("name")
    else:
        name = tool.get("name") or tool.get("type")
    return xxh32_intdigest(utf8(str(name))), xxh32_intdigest(serialised(tool))
