"""Decode a batch of the KV events of vLLM and SGLang.

A batch is the msgpack array `[time, events, ...]`. Newer releases send each event as a map with a
`type`. Older ones send an array: the type, then the values in a fixed order.
"""

from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgpack

Hash = int | bytes  # the engine's own name for a block, which is opaque

ACCELERATOR = "GPU"  # the tier of an event that names none

# The order of an event's values in the array form. The last ones may be left out.
_ARRAY_FIELDS = {
    "BlockStored": (
        "block_hashes",
        "parent_block_hash",
        "token_ids",
        "block_size",
        "lora_id",
        "medium",
        "lora_name",
        "extra_keys",
        "group_idx",
        "kv_cache_spec_kind",
        "kv_cache_spec_sliding_window",
    ),
    "BlockRemoved": ("block_hashes", "medium", "group_idx"),
}
# The kinds of layer that keep only recent state, where full attention keeps every token's.
_RECENT_STATE_KINDS = ("mamba", "sliding_window", "sliding_window_mla", "chunked_local_attention")
# What reading a payload of the wrong shape can raise.
_SHAPE_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    OverflowError,
    msgpack.UnpackException,
)


class BadEvents(Exception):
    """A batch could not be decoded. The message never quotes the payload, which holds prompts."""


@dataclass(frozen=True, slots=True)
class Stored:
    """The event that an engine has stored consecutive blocks of one prompt."""

    hashes: tuple[Hash, ...]
    parent: Hash | None  # the block before the first; None at the start of a prompt
    tokens: "array[int]"
    block_size: int
    tier: str = ACCELERATOR  # the kind of memory that holds the blocks
    group: int = 0  # the group of layers whose state they hold
    adapter: str = ""
    salt: str = ""
    # If the group keeps only recent state, how many tokens it needs before the end of a hit.
    reach: int | None = None


@dataclass(frozen=True, slots=True)
class Removed:
    """The event that an engine has removed one copy of each of these blocks from a tier."""

    hashes: tuple[Hash, ...]
    tier: str = ACCELERATOR
    group: int = 0


@dataclass(frozen=True, slots=True)
class Cleared:
    """The event that an engine has emptied its whole cache."""


Event = Stored | Removed | Cleared


def decode(payload: bytes) -> Iterator[Event]:
    """Yield a batch's events, or raise BadEvents.

    An event is parsed only when it is asked for, so that a long batch can be read in slices.
    Events of an unknown type, and those of storage that the engine does not own, are left out.
    """
    try:
        unpacker = msgpack.Unpacker(strict_map_key=False)
        unpacker.feed(payload)
        unpacker.read_array_header()
        unpacker.skip()  # the time
        for _ in range(unpacker.read_array_header()):
            fields = _named_fields(unpacker.unpack())
            if event := _event(fields):
                yield event
    except _SHAPE_ERRORS as error:
        raise BadEvents(type(error).__name__) from None


def _named_fields(raw: Any) -> Mapping[str, Any]:
    """Return an event as a map, whichever form it came in."""
    if isinstance(raw, dict):
        return raw
    event_type = raw[0]
    names = ("type", *_ARRAY_FIELDS.get(event_type, ()))
    return dict(zip(names, raw, strict=False))


def _event(fields: Mapping[str, Any]) -> Event | None:
    """Return the event that these fields describe, or None if it is to be left out."""
    event_type = fields["type"]
    if event_type == "AllBlocksCleared":
        return Cleared()
    is_foreign = fields.get("ownership") or fields.get("locality") == "REMOTE"
    if event_type not in _ARRAY_FIELDS or is_foreign:
        return None

    hashes = tuple(map(_checked_hash, fields["block_hashes"]))
    tier = str(fields.get("medium") or ACCELERATOR)
    group = int(fields.get("group_idx") or 0)
    if event_type == "BlockRemoved":
        return Removed(hashes, tier, group)

    parent = fields["parent_block_hash"]
    if parent is not None:
        parent = _checked_hash(parent)
    return Stored(
        hashes,
        parent,
        tokens=_tokens(fields["token_ids"]),
        block_size=int(fields["block_size"]),
        tier=tier,
        group=group,
        adapter=str(fields.get("lora_name") or fields.get("lora_id") or ""),
        salt=_salt(fields),
        reach=_reach(fields),
    )


def _checked_hash(value: Any) -> Hash:
    if not isinstance(value, int | bytes):
        raise TypeError
    return value


def _tokens(ids: Any) -> "array[int]":
    """Return an event's token ids. Under EAGLE, SGLang pairs each with the next."""
    if ids and isinstance(ids[0], list):
        return array("I", [pair[0] for pair in ids])
    return array("I", ids)


def _reach(fields: Mapping[str, Any]) -> int | None:
    """Return `Stored.reach`: a sliding window's length, or one token for a recurrent state."""
    if fields.get("kv_cache_spec_kind") not in _RECENT_STATE_KINDS:
        return None
    return int(fields.get("kv_cache_spec_sliding_window") or 1)


def _salt(fields: Mapping[str, Any]) -> str:
    """Return the `cache_salt` of the request that stored the blocks, or an empty string.

    SGLang has a field for it. vLLM puts it among the first block's extra keys, which have no
    tags: the adapter's name, pairs for media, then the salt.
    """
    if salt := fields.get("cache_salt"):
        return str(salt)
    keys_by_block = fields.get("extra_keys")
    if not keys_by_block:
        return ""
    first_block_keys = keys_by_block[0] or []
    strings = [key for key in first_block_keys if isinstance(key, str)]
    if fields.get("lora_name"):
        strings = strings[1:]
    return next(iter(strings), "")
