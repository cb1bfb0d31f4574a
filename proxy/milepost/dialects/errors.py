"""Reads an engine's error: whether its template refused a system message, and a reason that is safe to log."""

import json
import re
from contextlib import suppress
from typing import Any

from milepost.dialects.request import utf8

_LONGEST_REASON = 200
_QUOTED_WORDS = 4  # in a row that the request has too
_LARGEST_SEARCHED = 4 * 1024**2
_ABOUT_ROLES = re.compile(r"\b(system|developer) (message|prompt)|\broles?\b", re.IGNORECASE)
_LABELS = re.compile(r"\A(.*Jinja Exception: |(\w*(Error|Exception|error): )*)", re.DOTALL)
_QUOTATION = re.compile(r"""((?<!\w)'|["`]).*(["`]|'(?!\w))|((?<!\w)'|["`]).*""")
_DATA = re.compile(r"[:{\[<=]")


def error_message(body: bytes) -> str:
    """Returns the message in an error of any dialect, without what llama.cpp says of the template's source."""
    found: Any = body.decode(errors="replace")
    with suppress(ValueError, RecursionError):
        found = json.loads(found)
    for name in ("error", "message", "detail"):
        if isinstance(found, dict):
            found = found.get(name, found)
    return _LABELS.sub("", found.strip()) if isinstance(found, str) else ""


def is_about_roles(message: str) -> bool:
    return _ABOUT_ROLES.search(safe_reason(message, b"")) is not None


def safe_reason(message: str, request: bytes) -> str:
    """Returns the start of an error's message, up to where it may quote the request or the model's output.

    Engines put such text in quotes or brackets, or after a colon. Any other is found by looking for it in the request.
    """
    line = _QUOTATION.sub("…", message[:_LONGEST_REASON].partition("\n")[0])
    words = _DATA.split(line)[0].split()
    if len(request) > _LARGEST_SEARCHED:  # searching it would hold up other requests
        return ""
    for start in range(len(words) - _QUOTED_WORDS + 1):
        run = " ".join(words[start : start + _QUOTED_WORDS])
        if utf8(run) in request or json.dumps(run)[1:-1].encode() in request:
            return " ".join([*words[:start], "…"])
    return " ".join(words)
