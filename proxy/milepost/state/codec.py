"""Encode the values that Redis and the state folder keep, and decode them again.

    | version: 1 byte | checksum of the rest: 4 bytes | msgpack |

In the msgpack, an instance of a class is a map of the fields that `wire.SCHEMA` lists for it. The
map holds the class's stored name under the empty key.
"""

import sys
from array import array
from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

import msgpack
from xxhash import xxh32_digest

from milepost.core.prompt import KEY_BYTES, Prompt
from milepost.core.slot_files import FILE_NAME, CompatGroup, SlotFile, Tombstone
from milepost.state.migration import MIGRATIONS, NO_TYPE, Migration
from milepost.state.wire import REQUIRED, SCHEMA, VERSION, Layout, LogEntry, Snapshot, StateFolder

T = TypeVar("T")
Document = LogEntry | Snapshot | StateFolder

HEADER = 5  # bytes: the version and the checksum

_TYPE_KEY = ""
_ARRAY_EXTENSION = 1  # msgpack's code for an array: its type code, then little-endian numbers
_SET_EXTENSION = 2  # for a set of small numbers, which only version 1 has
_DECODING_ERRORS = (ValueError, TypeError, KeyError, AttributeError, IndexError, OverflowError)

_LAYOUTS_BY_TYPE = {layout.python_type: layout for layout in SCHEMA.values()}
# Every request is encoded, and plain tuples are unpacked faster than named ones.
_FIELDS_BY_TYPE = {
    python_type: [
        (name, attrgetter(field.attribute), field.default) for name, field in layout.fields.items()
    ]
    for python_type, layout in _LAYOUTS_BY_TYPE.items()
}
_DEFAULTS_BY_NAME = {
    name: {
        field.attribute: field.default
        for field in layout.fields.values()
        if field.default is not REQUIRED
    }
    for name, layout in SCHEMA.items()
}


class NewerFormat(Exception):
    """The data was written by a later release, and must be left alone."""


class Corrupt(Exception):
    """The data is damaged, or is not what any release wrote."""


def encode(value: Document) -> bytes:
    """Return a document as bytes, in the present version."""
    packed: bytes = msgpack.packb(value, default=_flatten, unicode_errors="surrogatepass")
    return bytes([VERSION]) + xxh32_digest(packed) + packed


def decode(data: bytes) -> Document:
    """Return the document that this or an earlier release encoded. Raise NewerFormat or Corrupt."""
    packed = memoryview(data)[HEADER:]
    if data[1:HEADER] != xxh32_digest(packed):
        raise Corrupt("the checksum is wrong")
    version = data[0]
    if version > VERSION:
        raise NewerFormat(f"version {version}")
    if version not in MIGRATIONS:
        raise Corrupt(f"no release wrote version {version}")
    try:
        value = msgpack.unpackb(
            packed,
            object_hook=partial(_build, MIGRATIONS[version]),
            ext_hook=_read_extension,
            use_list=False,
            strict_map_key=False,
            unicode_errors="surrogatepass",
        )
    except _DECODING_ERRORS as error:
        raise Corrupt(type(error).__name__) from None
    if not isinstance(value, Document):
        raise Corrupt("not a whole document")
    return value


def checked(value: T) -> T:
    """Return a value that was read from storage, or raise ValueError if it is unsafe to use.

    Files are deleted by their stored names, so only names of Milepost's own form pass.
    """
    if isinstance(value, Prompt) and len(value.keys) != len(value.ends) * KEY_BYTES:
        raise ValueError("keys and positions differ in number")
    if isinstance(value, SlotFile | Tombstone) and not FILE_NAME.fullmatch(value.name):
        raise ValueError("not a checkpoint's name")
    if isinstance(value, CompatGroup) and not FILE_NAME.fullmatch(value.marker):
        raise ValueError("not a group's id")
    return value


def _flatten(value: Any) -> Any:
    """Return what msgpack should write for a value whose type it does not know."""
    if isinstance(value, array):
        data = value.typecode.encode() + _little_endian(value).tobytes()
        return msgpack.ExtType(_ARRAY_EXTENSION, data)
    python_type = type(value)
    layout = _LAYOUTS_BY_TYPE.get(python_type)
    if layout is None:
        raise TypeError(f"{python_type.__name__} is not shared")

    stored = {_TYPE_KEY: layout.stored_name}
    for stored_name, read, default in _FIELDS_BY_TYPE[python_type]:
        field_value = read(value)
        if field_value is default:
            continue
        if default is REQUIRED or field_value != default:
            stored[stored_name] = field_value
    return stored


def _build(migrations: Sequence[Migration], stored: dict[Any, Any]) -> Any:
    """Return the value that a map stores. msgpack calls this for every map, the innermost first.

    A type or a field that the schema lacks raises KeyError, so that nothing is lost silently.
    """
    is_plain_map = not isinstance(stored.get(_TYPE_KEY), str)
    if is_plain_map:
        return stored
    type_name = stored.pop(_TYPE_KEY)
    for migrate in migrations:
        type_name, stored = migrate(type_name, stored)
        if type_name == NO_TYPE:
            return stored or None

    layout = SCHEMA[type_name]
    attributes = dict(_DEFAULTS_BY_NAME[type_name])
    for stored_name, field_value in stored.items():
        attributes[layout.fields[stored_name].attribute] = field_value
    if layout.parts:
        attributes = _with_parts(layout, attributes)
    return checked(layout.python_type(**attributes))


def _with_parts(layout: Layout, attributes: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes, with those that are named `part.attribute` made into their parts."""
    own: dict[str, Any] = {}
    of_parts: dict[str, dict[str, Any]] = {part: {} for part in layout.parts}
    for path, attribute_value in attributes.items():
        part, _, name = path.rpartition(".")
        of_parts.get(part, own)[name] = attribute_value
    return own | {part: layout.parts[part](**values) for part, values in of_parts.items()}


def _read_extension(code: int, data: bytes) -> Any:
    if code == _SET_EXTENSION:
        return set(data)
    type_code = data[:1]
    if code == _ARRAY_EXTENSION and type_code in (b"I", b"Q"):
        return _little_endian(array(type_code.decode(), data[1:]))
    raise ValueError("unknown extension")


def _little_endian(numbers: "array[int]") -> "array[int]":
    """Convert numbers from this machine's byte order to the stored one, or back."""
    if sys.byteorder == "big":
        numbers = numbers[:]
        numbers.byteswap()
    return numbers
