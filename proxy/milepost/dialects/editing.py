"""Changes to a request's bytes. Parsing and serialising again would alter numbers, escapes and spacing."""

import json
from collections.abc import Mapping
from typing import Any

_SPACE = b" \t\r\n"


def add_fields(body: bytes, fields: Mapping[str, Any]) -> bytes:
    """Append top-level fields to a JSON object. Parsers let the last of two equal names win."""
    if not fields:
        return body
    close = _last_visible(body, len(body))
    last = _last_visible(body, close) if close > 0 else -1
    if last < 0 or body[close] != ord("}"):
        raise ValueError("the body is not a JSON object")
    added = json.dumps(dict(fields), separators=(",", ":")).encode()[1:-1]
    comma = b"" if body[last] == ord("{") else b","
    view = memoryview(body)
    return b"".join((view[:close], comma, added, view[close:]))


def _last_visible(body: bytes, end: int) -> int:
    if end and body[end - 1] not in _SPACE:  # the usual case, without copying a body of megabytes
        return end - 1
    return len(body[:end].rstrip(_SPACE)) - 1
