"""Hashes of a request that need neither template nor tokenizer, and so are the same in every mode."""

import json
from array import array
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import orjson
from xxhash import xxh3_64, xxh3_64_intdigest

from milepost.dialects import Raw
from milepost.dialects.fields import SCOPE_FIELDS, UNKNOWN, engine_fields
from milepost.dialects.request import SYSTEM_ROLES, Message, texts
from milepost_tokenizers.steps import Steps

_RAW_STEP = 256
_RAW_MARKS_PER_STEP = 16


def utf8(text: str) -> bytes:
    """JSON can carry half a character, which strict UTF-8 cannot."""
    return text.encode(errors="surrogatepass")


def scope(model: str, tenant: str, body: Mapping[str, Any], dialect: str) -> bytes:
    """Everything that keeps equal prompts from sharing a cache."""
    if body.keys().isdisjoint(SCOPE_FIELDS) and "extra_params" not in body and not tenant:
        return _plain_scope(model)
    return _scope(model, tenant, body, dialect)


def _scope(model: str, tenant: str, body: Mapping[str, Any], dialect: str = "") -> bytes:
    parts = [model, tenant, *(body.get(field) or None for field in SCOPE_FIELDS)]
    extra = body.get("extra_params")
    if isinstance(extra, dict):  # kept apart, since on Messages llama.cpp obeys these and not those at the top
        parts += [(field, extra[field]) for field in SCOPE_FIELDS if _overrides(extra, body, field)]
    named = extra.get("lora", body.get("lora")) if isinstance(extra, dict) else body.get("lora")
    if named != engine_fields(dialect, body).get("lora"):  # the engine ignores them here, and obeys them elsewhere
        parts.append(dialect)
    return json.dumps(parts).encode()


def _overrides(extra: Mapping[str, Any], body: Mapping[str, Any], field: str) -> bool:
    return field in extra and bool(extra[field] or body.get(field))


@lru_cache(maxsize=256)
def _plain_scope(model: str) -> bytes:
    return _scope(model, "", {})


def fingerprint(value: Any) -> int:
    """Of JSON, key order included. It follows a library's spelling of numbers, so it must never reach a key."""
    try:
        return xxh3_64_intdigest(orjson.dumps(value))
    except orjson.JSONEncodeError:  # half a character, or deep nesting
        return xxh3_64_intdigest(json.dumps(value).encode())


def chat_outline(within: bytes, messages: Sequence[Message], before: list[int]) -> Steps[list[int]]:
    """`before` is the outline of whatever precedes these messages."""
    message_hashes, link = before.copy(), before[-1] if before else xxh3_64_intdigest(within)
    for message in messages:
        if message["role"] not in SYSTEM_ROLES:
            words = [message["role"], *(texts(message) or [""])]
            for call in message.get("tool_calls", ()):
                words += call["function"].values()
            if UNKNOWN in message:
                words.append(message[UNKNOWN])
            link = xxh3_64_intdigest(utf8("\0".join(words)), seed=link)
            message_hashes.append(link)
        yield
    return message_hashes


def raw_bytes(raw: Raw) -> bytes:
    return b"".join(utf8(part) if isinstance(part, str) else array("I", part).tobytes() for part in raw.parts)


def raw_marks(length: int) -> Iterator[int]:
    """Byte offsets, ever further apart, that stay the same as a prompt grows."""
    mark, step = 0, _RAW_STEP
    while True:
        for _ in range(_RAW_MARKS_PER_STEP):
            mark += step
            if mark > length:
                return
            yield mark
        step *= 2


def raw_outline(within: bytes, data: bytes) -> list[int]:
    message_hashes, digest, view, start = [], xxh3_64(within), memoryview(data), 0
    for mark in raw_marks(len(data)):
        digest.update(view[start:mark])
        message_hashes.append(digest.intdigest())
        start = mark
    return message_hashes
