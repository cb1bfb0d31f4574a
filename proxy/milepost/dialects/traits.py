"""Hashes of the parts of a chat that most often change under a conversation, from which a miss is explained."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import orjson
from xxhash import xxh32_intdigest

from milepost.core.value import value
from milepost.dialects.fields import UNKNOWN
from milepost.dialects.request import SYSTEM_ROLES, Chat, texts

MOST_TOOLS = 256
MOST_SYSTEMS = 256

_ATTRIBUTION = re.compile(r"x-anthropic-billing-header:(?: *\w+=[^;\n]*;?)*")
_NAMES = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|mon|tue|wed|thu|fri|sat|sun"
_DATE_HINTS = ("date", "today", "time", " 20")
_MOST_MENTIONS = 64
_LONGEST_DATED = 200  # characters in a line
_DATE_WORD = re.compile(rf"\d+|\b(?:{_NAMES})[a-z]*|\b[ap]m\b")
_LONGEST_STUDIED = 128 * 1024  # characters of a system prompt


@value()
class System:
    """The leading system messages, whole and with each usual source of change taken out."""

    whole: int = 0
    unattributed: int = 0
    undated: int = 0


@value()
class Traits:
    system: System = System()
    tools: tuple[tuple[int, int], ...] = ()  # each one's name, and all of it
    options: int = 0
    systems: tuple[int, ...] = ()  # where system messages stand
    reasoning: int | None = None  # the first message with reasoning since the last user's message but one


def traits_of(chat: Chat, known: Traits | None = None, same_tools: bool = False) -> Traits:
    """`known` are those of a similar chat, which spare the costly parts where they are equal."""
    messages = chat.messages
    systems = [index for index, message in enumerate(messages) if message["role"] in SYSTEM_ROLES]
    text = "\n".join("\n".join(texts(messages[index])) for place, index in enumerate(systems) if place == index)
    whole = _hash(text) if text else 0
    system = known.system if known and known.system.whole == whole else _system(text, whole)
    if known and same_tools:
        tools, options = known.tools, known.options
    else:
        tools = tuple((_hash(_name(tool)), _digest(tool)) for tool in chat.tools[:MOST_TOOLS])
        settings = {**chat.options, UNKNOWN: chat.unknown} if chat.unknown else chat.options
        options = _digest(settings) if settings else 0
    return Traits(system, tools, options, tuple(systems[:MOST_SYSTEMS]), _recent_reasoning(chat))


def _system(text: str, whole: int) -> System:
    if not text:
        return System()
    head, rest = text[:_LONGEST_STUDIED], text[_LONGEST_STUDIED:]
    plain = _ATTRIBUTION.sub("", head, count=1) if "x-anthropic-billing" in head else head
    lowered, undated, at = plain.lower(), [], 0
    for line in sorted({lowered.rfind("\n", 0, found) + 1 for found in _mentions(lowered)}):
        end = lowered.find("\n", line) % (len(lowered) + 1)
        if end - line < _LONGEST_DATED:
            undated += [lowered[at:line], _DATE_WORD.sub("", lowered[line:end])]
            at = end
    return System(whole, _hash(plain + rest), _hash("".join([*undated, lowered[at:], rest])))


def _mentions(text: str) -> Iterator[int]:
    """Where a date may be. Plain searches, since a pattern would cost more than the rest of a short request."""
    for word in _DATE_HINTS:
        at = -1
        for _ in range(_MOST_MENTIONS):
            if (at := text.find(word, at + 1)) < 0:
                break
            yield at


def _recent_reasoning(chat: Chat) -> int | None:
    found, users = None, 0
    for index in range(len(chat.messages) - 1, -1, -1):
        message = chat.messages[index]
        if (users := users + (message["role"] == "user")) == 2:
            break
        if "reasoning_content" in message or "reasoning" in message:
            found = index
    return found


def _name(tool: Mapping[str, Any]) -> str:
    function = tool.get("function")
    return str(function.get("name") if isinstance(function, dict) else tool.get("name") or tool.get("type"))


def _hash(text: str) -> int:
    return xxh32_intdigest(text.encode(errors="surrogatepass"))


def _digest(value: Any) -> int:
    try:
        return xxh32_intdigest(orjson.dumps(value))
    except orjson.JSONEncodeError:  # half a character, or deep nesting
        return 0
