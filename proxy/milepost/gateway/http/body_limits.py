"""Count what a long JSON body holds before it is parsed.

Tiny values take forty times their bytes once they are, so a limit on bytes is not enough.
"""

import re

from milepost.core.errors import ProxyError
from milepost_tokenizers.steps import Steps

MAX_UNCHECKED_BYTES = 1 << 20  # no shorter body is dear enough to be worth the count
MAX_VALUES = 2_000_000  # a prompt of a million token ids has half as many
MAX_CONTAINERS = 100_000  # objects and arrays; a tool loop of a million tokens has about 10,000
MAX_FIELDS = 500_000

_PIECE = 128 * 1024  # bytes that are counted before other work gets a turn
# What each takes once it is parsed, and read as a prompt.
_VALUE_BYTES = 50
_CONTAINER_BYTES = 600
_FIELD_BYTES = 150
_WIDE_CHARACTER_BYTES = 4  # one emoji makes Python store every character of its string so
_JSON_START = re.compile(rb'(?:\xef\xbb\xbf)?[ \t\r\n]*+[\[{"]')


def parsed_size(body: bytes) -> Steps[int]:
    """Estimate the memory that a body takes once parsed, and refuse it once it is past a limit.

    Marks inside strings do not count. A body that is not JSON, such as a form, is never parsed and
    takes 0.
    """
    if not _JSON_START.match(body):
        return 0
    commas = containers = fields = quotes = 0
    has_wide_text = False
    open_escape = b""  # a backslash at a piece's end, which escapes the first byte of the next
    for start in range(0, len(body), _PIECE):
        piece = open_escape + body[start : start + _PIECE]
        open_escape = b""
        if b"\\" in piece:
            # Without escaped backslashes and quotes, each quote opens or closes a string.
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
            if piece.endswith(b"\\"):
                open_escape = b"\\"
            has_wide_text = has_wide_text or b"\\u" in piece
        has_wide_text = has_wide_text or not piece.isascii()

        parts = piece.split(b'"')
        first_outside = quotes % 2  # 1 if the piece starts inside a string
        outside_strings = b"".join(parts[first_outside::2])
        quotes += len(parts) - 1
        commas += outside_strings.count(b",")
        containers += outside_strings.count(b"[") + outside_strings.count(b"{")
        fields += outside_strings.count(b":")
        string_values = quotes // 2 - fields  # each field's name is a string too
        _check(containers, MAX_CONTAINERS, "objects and arrays")
        _check(fields, MAX_FIELDS, "fields")
        _check(max(commas, string_values), MAX_VALUES, "values")
        yield

    text_bytes = len(body)
    if has_wide_text:
        text_bytes *= _WIDE_CHARACTER_BYTES
    structure_bytes = commas * _VALUE_BYTES + containers * _CONTAINER_BYTES + fields * _FIELD_BYTES
    return text_bytes + structure_bytes


def too_large(limit: int) -> ProxyError:
    """Return the error for a body of more than `limit` bytes."""
    message = f"The request body is over {limit} bytes. Raise Milepost's --max-body."
    return ProxyError(413, "request_too_large", message)


def _check(count: int, limit: int, what: str) -> None:
    if count > limit:
        message = f"The request body has over {limit:,} JSON {what}."
        raise ProxyError(413, "request_too_complex", message)
