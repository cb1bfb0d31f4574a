"""Read and change JSON as bytes, where parsing it whole and writing it again will not do.

Writing a request again would alter its numbers, escapes and spacing, so a change keeps the bytes
of every other value. A response may be too long to parse, so its fields can be searched for.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec

_MAX_FOUND_FIELDS = 256  # at each end of a text
_MAX_FOUND_VALUE_CHARACTERS = 4096

# These split an object or an array into its values, and leave each as bytes.
_OBJECT = msgspec.json.Decoder(dict[str, msgspec.Raw])
_ARRAY = msgspec.json.Decoder(list[msgspec.Raw])

_BEFORE_FIELD_VALUE = re.compile(rb'\s*[{,]\s*"(?:[^"\\]|\\.)*"\s*:\s*')
_BEFORE_ITEM = re.compile(rb"\s*[\[,]\s*")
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


def locate_fields(body: bytes, span: slice | None = None) -> dict[str, slice]:
    """Return where the value of each field lies, for the object at `span` or the whole body.

    Raises ValueError or msgspec.DecodeError if that is no object, or if it repeats a name.
    """
    if span is None:
        span = slice(0, len(body))
    values = _OBJECT.decode(memoryview(body)[span])
    spans = _locate(body, span.start, values.values(), _BEFORE_FIELD_VALUE)
    return dict(zip(values, spans, strict=True))


def locate_items(body: bytes, span: slice) -> list[slice]:
    """Return where each item lies, for the array at `span`. Raises as `locate_fields` does."""
    values = _ARRAY.decode(memoryview(body)[span])
    return _locate(body, span.start, values, _BEFORE_ITEM)


def _locate(
    body: bytes,
    offset: int,
    values: Iterable[msgspec.Raw],
    before_value: re.Pattern[bytes],
) -> list[slice]:
    """Find values that follow each other from an offset on. The parser gives only their bytes."""
    spans = []
    for value in values:
        gap = before_value.match(body, offset)
        if gap is None or not body.startswith(value, gap.end()):
            raise ValueError("a name is repeated")
        offset = gap.end() + len(value)
        spans.append(slice(gap.end(), offset))
    return spans


def replace_fields(body: bytes, fields: Mapping[str, Any], changes: Mapping[str, Any]) -> bytes:
    """Return a body, which was parsed as `fields`, with new values for some of them.

    The other values keep their bytes. So do the items of a changed list that are the same objects
    as before.
    """
    try:
        values = _OBJECT.decode(body)
    except ValueError:  # it has NaN, half a character or a byte order mark
        return json.dumps({**fields, **changes}).encode()
    for name, value in changes.items():
        if isinstance(value, list) and isinstance(fields.get(name), list):
            values[name] = _replace_items(values[name], fields[name], value)
        else:
            values[name] = msgspec.Raw(json.dumps(value))
    return msgspec.json.encode(values)


def _replace_items(array: msgspec.Raw, old_items: list[Any], new_items: list[Any]) -> msgspec.Raw:
    """Write `new_items`, with the bytes that `array` has for any that is one of `old_items`."""
    old_bytes = dict(zip(map(id, old_items), _ARRAY.decode(array), strict=True))
    written = [old_bytes.get(id(item)) or msgspec.Raw(json.dumps(item)) for item in new_items]
    return msgspec.Raw(msgspec.json.encode(written))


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
