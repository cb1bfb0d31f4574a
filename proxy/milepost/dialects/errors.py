"""Read an engine's error: whether its template refused a role, and a reason that is safe to log."""

import json
import re
from contextlib import suppress
from typing import Any

from milepost.dialects.request import utf8

_MAX_REASON_CHARACTERS = 200
_MAX_SEARCHED_BYTES = 4 * 1024**2  # searching a longer request would hold up the others
_MIN_QUOTED_WORDS = 4  # this many in a row that the request has too are taken for a quotation

_ABOUT_ROLES = re.compile(r"\b(system|developer) (message|prompt)|\broles?\b", re.IGNORECASE)
# What comes before a message: a template's source, from llama.cpp, or the names of exceptions.
_PREAMBLE = re.compile(r"\A(.*Jinja Exception: |(\w*(Error|Exception|error): )*)", re.DOTALL)
# From the first opening quote to the last closing one, or else to the end. An apostrophe within a
# word is neither.
_OPENING_QUOTE = r"""((?<!\w)'|["`])"""
_CLOSING_QUOTE = r"""(["`]|'(?!\w))"""
_QUOTATION = re.compile(f"{_OPENING_QUOTE}.*{_CLOSING_QUOTE}|{_OPENING_QUOTE}.*")
_START_OF_DATA = re.compile(r"[:{\[<=]")


def error_message(body: bytes) -> str:
    """Return the message in an error of any dialect, or "" if it has none."""
    found: Any = body.decode(errors="replace")
    with suppress(ValueError, RecursionError):
        found = json.loads(found)
    for name in ("error", "message", "detail"):
        if isinstance(found, dict):
            found = found.get(name, found)
    if not isinstance(found, str):
        return ""
    return _PREAMBLE.sub("", found.strip())


def is_about_roles(message: str) -> bool:
    """Tell whether an error's own words, and not those it quotes, speak of messages' roles."""
    return _ABOUT_ROLES.search(safe_reason(message, b"")) is not None


def safe_reason(message: str, request: bytes) -> str:
    """Return the start of an error's message, up to where it may quote the request or the output.

    Engines put such text in quotes or brackets, or after a colon. Any other is found by looking
    for it in the request.
    """
    if len(request) > _MAX_SEARCHED_BYTES:
        return ""
    first_line = message[:_MAX_REASON_CHARACTERS].partition("\n")[0]
    unquoted = _QUOTATION.sub("…", first_line)
    words = _START_OF_DATA.split(unquoted)[0].split()
    for start in range(len(words) - _MIN_QUOTED_WORDS + 1):
        phrase = " ".join(words[start : start + _MIN_QUOTED_WORDS])
        escaped_phrase = json.dumps(phrase)[1:-1]
        if utf8(phrase) in request or escaped_phrase.encode() in request:
            return " ".join([*words[:start], "…"])
    return " ".join(words)
