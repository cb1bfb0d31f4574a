"""Count what a long JSON body holds before it is parsed, since tiny values take forty times their bytes once it is."""

import re

from milepost.core.errors import ProxyError
from milepost_tokenizers.steps import Steps

SHORTEST_CHECKED = 1 << 20  # bytes; no shorter body is dear enough to be worth the count
MOST_VALUES = 2_000_000  # a prompt of a million token ids has half as many
MOST_CONTAINERS = 100_000  # objects and arrays; a tool loop of a million tokens has about 10,000
MOST_FIELDS = 500_000

_PIECE = 128 * 1024
_VALUE_BYTES, _CONTAINER_BYTES, _FIELD_BYTES = 50, 600, 150  # once parsed, and read as a prompt
_WIDEST_CHARACTER = 4  # one emoji makes Python store every character of its string in this many bytes
_JSON_START = re.compile(rb'(?:\xef\xbb\xbf)?[ \t\r\n]*+[\[{"]')


def parsed_size(body: bytes) -> Steps[int]:
    """Estimate the memory that the body takes once parsed, and refuse it as soon as it is past a limit.

    Marks inside strings do not count. A body that is not JSON, such as a form, is never parsed and gives 0.
    """
    if not _JSON_START.match(body):
        return 0
    commas = containers = fields = quotes = 0
    wide, carried = False, b""
    for start in range(0, len(body), _PIECE):
        piece = carried + body[start : start + _PIECE]
        carried = b""
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
            carried = b"\\" if piece.endswith(b"\\") else b""  # it escapes the first byte of the next piece
            wide = wide or b"\\u" in piece
        wide = wide or not piece.isascii()
        parts = piece.split(b'"')
        outside = b"".join(parts[quotes % 2 :: 2])
        quotes += len(parts) - 1
        commas += outside.count(b",")
        containers += outside.count(b"[") + outside.count(b"{")
        fields += outside.count(b":")
        _check(containers, MOST_CONTAINERS, "objects and arrays")
        _check(fields, MOST_FIELDS, "fields")
        _check(max(commas, quotes // 2 - fields), MOST_VALUES, "values")
        yield
    text = len(body) * (_WIDEST_CHARACTER if wide else 1)
    return text + commas * _VALUE_BYTES + containers * _CONTAINER_BYTES + fields * _FIELD_BYTES


def _check(count: int, most: int, what: str) -> None:
    if count > most:
        raise ProxyError(413, "request_too_complex", f"The request body has over {most:,} JSON {what}.")


def too_large(limit: int) -> ProxyError:
    return ProxyError(413, "request_too_large", f"The request body is over {limit} bytes. Raise Milepost's --max-body.")
