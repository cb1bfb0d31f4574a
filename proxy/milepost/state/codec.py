"""Changes as bytes: a version, a checksum, and msgpack.

A value is a map of its fields by name, less those at their defaults, with its type's name under the empty key.
So a later release may add a field that has a default. Any other change to these types, or to a default,
needs a new version and a way to read the old one.
"""

import sys
from array import array
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Any, get_args

import msgpack
from xxhash import xxh32_digest

from milepost.cache.contents import Contents, Held
from milepost.cache.entry import Entry, Rewind
from milepost.cache.mirror import Ask, Offer, Outcome
from milepost.cache.prompt import KEY_BYTES, Prompt
from milepost.cache.retention import Checkpoint
from milepost.cache.sighting import Sighting
from milepost.dialects.traits import System, Traits
from milepost.insight.causes import Diagnosis, Served
from milepost.insight.tally import Record, Recurrence, Sums, Tally
from milepost.rate import Rate
from milepost.routing.choice import Bid, Demand
from milepost.routing.cost import Cost
from milepost.routing.threads import Thread, Turn
from milepost.state.changes import Change
from milepost.state.claims import Claim, Report
from milepost.steering.format import FILE_NAME, Corrupt, NewerFormat
from milepost.steering.saved import Junk, Saved
from milepost.steering.stance import Finding, Stance
from milepost.steering.steps import Plan, Progress, Step, Written
from milepost.steering.store import Visit
from milepost.steering.vault import Sizes, Vault, Weights

VERSION = 1
HEADER = 5
POSITIONS, SET = 1, 2  # msgpack extension types


@dataclass(frozen=True, slots=True)
class Letter:
    """One change in the log."""

    replica: int
    number: int  # among that replica's letters, so that one which is sent twice counts once
    at: float
    change: Change


@dataclass(frozen=True, slots=True)
class Snapshot:
    heard: dict[int, int]  # for each replica, the last of its letters that this includes
    at: float
    changes: tuple[Change, ...]


TYPES: Mapping[str, Any] = {
    kind.__name__: kind
    for kind in (
        *(Letter, Snapshot, *get_args(Change), Claim, Report, Demand, Bid, Cost, Turn, Thread, Rate),
        *(Prompt, Entry, Rewind, Checkpoint, Ask, Offer, Outcome, Sighting, Contents, Held),
        *(Traits, System, Served, Diagnosis, Record, Tally, Sums, Recurrence),
        *(Plan, *get_args(Step), Progress, Written, Visit, Saved, Junk, Vault, Weights, Sizes, Finding, Stance),
    )
}
_DEFAULTS = {kind: [(each.name, each.default) for each in fields(kind) if each.init] for kind in TYPES.values()}
_NAMES = {kind: frozenset(name for name, _ in defaults) for kind, defaults in _DEFAULTS.items()}


def encode(value: Letter | Snapshot) -> bytes:
    packed: bytes = msgpack.packb(value, default=_flatten, unicode_errors="surrogatepass")
    return bytes([VERSION]) + xxh32_digest(packed) + packed


def decode(data: bytes) -> Letter | Snapshot:
    """Raises NewerFormat or Corrupt."""
    packed = memoryview(data)[HEADER:]
    if data[1:HEADER] != xxh32_digest(packed):
        raise Corrupt("the checksum is wrong")
    if data[0] > VERSION:
        raise NewerFormat(f"version {data[0]}")
    try:
        value = msgpack.unpackb(
            packed,
            object_hook=_build,
            ext_hook=_extension,
            use_list=False,
            strict_map_key=False,
            unicode_errors="surrogatepass",
        )
    except (ValueError, TypeError, KeyError, AttributeError, IndexError, OverflowError) as error:
        raise Corrupt(type(error).__name__) from None
    if not isinstance(value, Letter | Snapshot):
        raise Corrupt("neither a letter nor a snapshot")
    return value


def _flatten(value: Any) -> Any:
    if (defaults := _DEFAULTS.get(type(value))) is not None:
        flat = {"": type(value).__name__}
        for name, default in defaults:
            field = getattr(value, name)
            if field is not default and (default is MISSING or field != default):
                flat[name] = field
        return flat
    if isinstance(value, array):
        return msgpack.ExtType(POSITIONS, value.typecode.encode() + _little_endian(value).tobytes())
    if isinstance(value, set):
        return msgpack.ExtType(SET, array("B", sorted(value)).tobytes())
    raise TypeError(f"{type(value).__name__} is not shared")


def _build(flat: dict[Any, Any]) -> Any:
    if (name := flat.pop("", None)) not in TYPES:
        if name is not None:
            flat[""] = name
        return flat
    kind = TYPES[name]
    known = _NAMES[kind]
    value = kind(**(flat if flat.keys() <= known else {key: flat[key] for key in flat.keys() & known}))
    if kind is Prompt and not (value.ends and len(value.keys) == len(value.ends) * KEY_BYTES):
        raise ValueError("keys and positions differ in number")
    if kind in (Saved, Junk) and not FILE_NAME.fullmatch(value.name):  # files are unlinked by these names
        raise ValueError("not a checkpoint's name")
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
