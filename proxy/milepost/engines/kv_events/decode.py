"""The KV events of vLLM and SGLang, decoded."""

from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgpack

Hash = int | bytes  # the engine's own, and opaque

ACCELERATOR = "GPU"
# Older releases send each event as an array: its tag, then these, of which the last may be left out.
_ORDER = {
    "BlockStored": (
        *("block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "medium", "lora_name"),
        *("extra_keys", "group_idx", "kv_cache_spec_kind", "kv_cache_spec_sliding_window"),
    ),
    "BlockRemoved": ("block_hashes", "medium", "group_idx"),
}
_PARTIAL_KINDS = ("mamba", "sliding_window", "sliding_window_mla", "chunked_local_attention")


class BadEvents(Exception):
    """The message never quotes the payload, which holds prompts."""


@dataclass(frozen=True, slots=True)
class Stored:
    hashes: tuple[Hash, ...]
    parent: Hash | None
    tokens: "array[int]"
    block_size: int
    tier: str = ACCELERATOR
    group: int = 0
    adapter: str = ""
    salt: str = ""
    reach: int | None = None  # for layers that keep only recent state: the tokens that they need before a hit's end


@dataclass(frozen=True, slots=True)
class Removed:
    hashes: tuple[Hash, ...]
    tier: str = ACCELERATOR
    group: int = 0


@dataclass(frozen=True, slots=True)
class Cleared:
    pass


Event = Stored | Removed | Cleared


def decode(payload: bytes) -> Iterator[Event]:
    """Yield a batch's events, each parsed only then, so that a long batch can be read in slices.

    Kinds of event that are not known, and those of storage that the engine does not own, are left out.
    """
    try:
        unpacker = msgpack.Unpacker(strict_map_key=False)
        unpacker.feed(payload)
        unpacker.read_array_header()
        unpacker.skip()  # the time
        for _ in range(unpacker.read_array_header()):
            if event := _event(unpacker.unpack()):
                yield event
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, msgpack.UnpackException) as error:
        raise BadEvents(type(error).__name__) from None


def _event(raw: Any) -> Event | None:
    fields = raw if isinstance(raw, dict) else dict(zip(("type", *_ORDER.get(raw[0], ())), raw, strict=False))
    kind = fields["type"]
    if kind == "AllBlocksCleared":
        return Cleared()
    if kind not in _ORDER or fields.get("ownership") or fields.get("locality") == "REMOTE":
        return None
    hashes = tuple(map(_hash, fields["block_hashes"]))
    tier, group = str(fields.get("medium") or ACCELERATOR), int(fields.get("group_idx") or 0)
    if kind == "BlockRemoved":
        return Removed(hashes, tier, group)
    parent, ids = fields["parent_block_hash"], fields["token_ids"]
    # Under EAGLE, SGLang pairs each token with the next.
    tokens = array("I", [pair[0] for pair in ids] if ids and isinstance(ids[0], list) else ids)
    adapter = str(fields.get("lora_name") or fields.get("lora_id") or "")
    partial = fields.get("kv_cache_spec_kind") in _PARTIAL_KINDS
    reach = int(fields.get("kv_cache_spec_sliding_window") or 1) if partial else None
    parent = None if parent is None else _hash(parent)
    return Stored(hashes, parent, tokens, int(fields["block_size"]), tier, group, adapter, _salt(fields), reach)


def _hash(value: Any) -> Hash:
    if not isinstance(value, int | bytes):
        raise TypeError
    return value


def _salt(fields: Mapping[str, Any]) -> str:
    if salt := fields.get("cache_salt"):
        return str(salt)
    # vLLM's first block has untagged extra keys: the adapter's name, pairs for media, then the salt.
    keys = (fields.get("extra_keys") or [None])[0] or []
    names = [key for key in keys if isinstance(key, str)]
    return next(iter(names[1:] if fields.get("lora_name") else names), "")
