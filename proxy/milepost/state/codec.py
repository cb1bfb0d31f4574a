"""Stored values as bytes: a version, a checksum, and msgpack.

A value is a map of the fields that `wire.SCHEMA` lists for it, with its stored name under the empty key.
"""

import sys
from array import array
from functools import partial
from typing import Any, TypeVar

import msgpack
from xxhash import xxh32_digest

from milepost.core.prompt import KEY_BYTES, Prompt
from milepost.core.slot_files import FILE_NAME, CompatGroup, SlotFile, Tombstone
from milepost.state.migration import MIGRATIONS
from milepost.state.wire import REQUIRED, SCHEMA, VERSION, LogEntry, Snapshot, StateFolder

T = TypeVar("T")
Document = LogEntry | Snapshot | StateFolder

HEADER = 5
POSITIONS, SET = 1, 2  # msgpack extension types; only version 1 has sets

_BY_TYPE = {
    kind: (name, [(stored, *field) for stored, field in fields.items()]) for name, (kind, fields) in SCHEMA.items()
}


class NewerFormat(Exception):
    """A later release wrote it."""


class Corrupt(Exception):
    pass


def encode(value: Document) -> bytes:
    packed: bytes = msgpack.packb(value, default=_flatten, unicode_errors="surrogatepass")
    return bytes([VERSION]) + xxh32_digest(packed) + packed


def decode(data: bytes) -> Document:
    """Read any version. Raises NewerFormat or Corrupt."""
    packed = memoryview(data)[HEADER:]
    if data[1:HEADER] != xxh32_digest(packed):
        raise Corrupt("the checksum is wrong")
    if data[0] > VERSION:
        raise NewerFormat(f"version {data[0]}")
    try:
        value = msgpack.unpackb(
            packed,
            object_hook=partial(_build, version=data[0]),
            ext_hook=_extension,
            use_list=False,
            strict_map_key=False,
            unicode_errors="surrogatepass",
        )
    except (ValueError, TypeError, KeyError, AttributeError, IndexError, OverflowError) as error:
        raise Corrupt(type(error).__name__) from None
    if not isinstance(value, Document):
        raise Corrupt("not a whole document")
    return value


def _flatten(value: Any) -> Any:
    if known := _BY_TYPE.get(type(value)):
        name, fields = known
        flat = {"": name}
        for stored, attribute, default in fields:
            field = getattr(value, attribute)
            if field is not default and (default is REQUIRED or field != default):
                flat[stored] = field
        return flat
    if isinstance(value, array):
        return msgpack.ExtType(POSITIONS, value.typecode.encode() + _little_endian(value).tobytes())
    raise TypeError(f"{type(value).__name__} is not shared")


def _build(flat: dict[Any, Any], version: int) -> Any:
    """Turn a map into the value that it stores. A type or field that the schema lacks is an error, never a loss."""
    if not isinstance(flat.get(""), str):
        return flat
    name = flat.pop("")
    for migrate in MIGRATIONS[version - 1 :]:
        name, flat = migrate(name, flat)
        if not name:
            return flat or None
    kind, fields = SCHEMA[name]
    attributes = {attribute: default for attribute, default in fields.values() if default is not REQUIRED}
    for stored, field in flat.items():
        attributes[fields[stored].attribute] = field
    return checked(kind(**attributes))


def checked(value: T) -> T:
    """Raise ValueError for a value that is unsafe to use. Files are unlinked by their names, so only our own pass."""
    if isinstance(value, Prompt) and len(value.keys) != len(value.ends) * KEY_BYTES:
        raise ValueError("keys and positions differ in number")
    if isinstance(value, SlotFile | Tombstone) and not FILE_NAME.fullmatch(value.name):
        raise ValueError("not a checkpoint's name")
    if isinstance(value, CompatGroup) and not FILE_NAME.fullmatch(value.marker):
        raise ValueError("not a group's id")
    return value


def _extension(code: int, data: bytes) -> Any:
    if code == SET:
        return set(data)
    if code == POSITIONS and data[:1] in (b"I", b"Q"):
        return _little_endian(array(data[:1].decode(), data[1:]))
    raise ValueError("unknown extension")


def _little_endian(numbers: "array[int]") -> "array[int]":
    if sys.byteorder == "big":
        numbers = numbers[:]
        numbers.byteswap()
    return numbers
