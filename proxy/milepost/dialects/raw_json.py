"""Read and change JSON as bytes, where parsing it whole and writing it again will not do.

Writing a request again would alter its numbers, escapes and spacing, so a change keeps the bytes
of every other value. A response may be too long to parse, so its fields can be searched for.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw

# Where a value lies: the names and indices that lead to it.
Place = tuple[str | int, ...]
# What is raised when bytes are no JSON, or do not have the shape that was looked for.
UNEXPECTED_JSON = (msgspec.DecodeError, ValueError, LookupError, RecursionError)

_MAX_FOUND_FIELDS = 256  # at each end of a text
_MAX_FOUND_VALUE_CHARACTERS = 4096

# These split an object or an array into its values, and leave each as bytes.
_OBJECT = msgspec.json.Decoder(dict[str, Raw])
_ARRAY = msgspec.json.Decoder(list[Raw])

_EMPTY_OBJECT = re.compile(rb"(?:\xef\xbb\xbf)?\s*+\{\s*+\}")  # perhaps after a byte order mark


def parse_document(data: bytes) -> Any:
    """Return a response or an event as parsed JSON, or None if it is not JSON."""
    try:
        return msgspec.json.decode(data)
    except (msgspec.DecodeError, ValueError, RecursionError):
        # The quick parser also refuses half a character, and NaN.
        with suppress(ValueError, RecursionError):
            return json.loads(data.decode(errors="replace"))
    return None


def search_fields(data: bytes, names: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of these fields, at any depth, in JSON that may be incomplete.

    Long values are skipped. Of very many fields, only the first and the last are read.
    """
    text = data.decode(errors="replace")
    any_name = "|".join(names)
    fields = list(re.finditer(rf'"({any_name})"\s*:\s*', text))
    del fields[_MAX_FOUND_FIELDS:-_MAX_FOUND_FIELDS]
    decoder = json.JSONDecoder()
    for field in fields:
        start = field.end()
        try:
            value, _ = decoder.raw_decode(text[start : start + _MAX_FOUND_VALUE_CHARACTERS])
        except (ValueError, RecursionError):
            continue
        yield field[1], value


def split_object(data: bytes | Raw) -> dict[str, Raw]:
    """Return the bytes of each value of an object. Raises one of `UNEXPECTED_JSON`."""
    return _OBJECT.decode(data)


def split_array(data: bytes | Raw) -> list[Raw]:
    """Return the bytes of each item of an array. Raises one of `UNEXPECTED_JSON`."""
    return _ARRAY.decode(data)


def with_values(data: bytes | Raw, values: Mapping[Place, bytes]) -> bytes:
    """Return JSON with new bytes for the values at some places. Every other value keeps its own."""
    if not values:
        return bytes(data)
    if () in values:
        return values[()]
    by_child = defaultdict[str | int, dict[Place, bytes]](dict)
    for place, value in values.items():
        by_child[place[0]][place[1:]] = value

    children: Any
    if isinstance(next(iter(by_child)), int):
        children = split_array(data)
    else:
        children = split_object(data)
    for child, inner_values in by_child.items():
        children[child] = Raw(with_values(children[child], inner_values))
    return msgspec.json.encode(children)


def replace_fields(body: bytes, fields: Mapping[str, Any], changes: Mapping[str, Any]) -> bytes:
    """Return a body, which was parsed as `fields`, with new values for some of them.

    The other values keep their bytes. So do the items of a changed list that are the same objects
    as before.
    """
    try:
        values = split_object(body)
    except ValueError:  # it has NaN, half a character or a byte order mark
        return json.dumps({**fields, **changes}).encode()
    for name, value in changes.items():
        if isinstance(value, list) and isinstance(fields.get(name), list):
            values[name] = _replace_items(values[name], fields[name], value)
        else:
            values[name] = Raw(json.dumps(value))
    return msgspec.json.encode(values)


def _replace_items(array: Raw, old_items: list[Any], new_items: list[Any]) -> Raw:
    """Write `new_items`, with the bytes that `array` has for any that is one of `old_items`."""
    old_bytes = dict(zip(map(id, old_items), split_array(array), strict=True))
    written = [old_bytes.get(id(item)) or Raw(json.dumps(item)) for item in new_items]
    return Raw(msgspec.json.encode(written))


def add_fields(body: bytes, fields: Mapping[str, Any]) -> bytes:
    """Return a JSON object with fields appended, and every other byte as it was.

    An added field overrides one of the same name, because parsers let the last win.
    """
    if not fields:
        return body
    closing_brace = len(body.rstrip()) - 1  # this copies a long body only if it ends in white space
    if closing_brace < 1 or body[closing_brace] != ord("}"):
        raise ValueError("the body is not a JSON object")
    comma = b","
    if _EMPTY_OBJECT.match(body):
        comma = b""
    added = json.dumps(dict(fields), separators=(",", ":")).encode()[1:-1]  # without its braces
    return b"".join((memoryview(body)[:closing_brace], comma, added, body[closing_brace:]))
