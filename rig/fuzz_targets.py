"""What must hold of each parser, whatever the bytes, and some bytes to start from."""

import asyncio
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgpack
from xxhash import xxh32_digest

from milepost.dialects import ROUTED, ReplyWatcher, add_fields, repaired
from milepost.engines.kv_events import decode as events
from milepost.engines.kv_events.index import BlockIndex, Overflow
from milepost.prompts import Bodies
from milepost.state import codec, wire
from milepost.store.upkeep import catalogue_format
from rig.tools import ROOT

STORED = ROOT / "tests" / "state" / "fixtures"
DIALECTS = list(ROUTED.values())


def stream(data: bytes) -> None:
    """The usage reader never raises, and finds the same however the stream is cut."""
    dialect, size, body = DIALECTS[sum(data[:1]) % len(DIALECTS)], 1 + sum(data[1:2]), data[2:]
    for streamed in (True, False):
        whole, cut = ReplyWatcher(dialect, streamed), ReplyWatcher(dialect, streamed)
        whole.feed(body)
        for start in range(0, len(body), size):
            cut.feed(body[start : start + size])
        assert repr(whole.close()) == repr(cut.close())


def editing(data: bytes) -> None:
    """A hint adds its field, and a repair keeps the body JSON with the same fields."""
    mended = repaired(data, ("attribution-line", "tool-order"))
    if not isinstance(before := _parsed(data), dict):
        return
    assert repr(json.loads(add_fields(data, {"id_slot": 1}))) == repr(before | {"id_slot": 1})
    after = json.loads(mended)
    assert list(after) == list(before)
    assert all(
        repr(after[name]) == repr(before[name])
        for name in before.keys() - {"tools", "system", "instructions", "messages", "input"}
    )
    if isinstance(before.get("tools"), list):
        assert sorted(map(repr, after["tools"])) == sorted(map(repr, before["tools"]))


def scanning(data: bytes) -> None:
    """Parsing a body from where it leaves another gives what a plain parser does."""
    asyncio.run(_scan_each(data.split(b"\0", 1)))


async def _scan_each(turns: Sequence[bytes]) -> None:
    bodies = Bodies(shortest=0)
    for turn in turns:
        body = await bodies.parse(turn)
        if body is not None:
            assert repr(dict(body)) == repr(_parsed(turn))
            body.keep("notes", 0)


def stored(data: bytes) -> None:
    """Stored state is read, or refused as damaged or newer."""
    with suppress(codec.Corrupt, codec.NewerFormat):
        catalogue_format.load(data)
    for version in range(1, wire.VERSION + 1):
        with suppress(codec.Corrupt, codec.NewerFormat):
            codec.decode(bytes([version]) + xxh32_digest(data) + data)


def kv_events(data: bytes) -> None:
    with suppress(events.BadEvents, Overflow):
        BlockIndex().apply(events.decode(data))


def _parsed(data: bytes) -> Any:
    try:
        return json.loads(data.decode())
    except (ValueError, RecursionError):
        return None


def seeds() -> Mapping[str, Sequence[bytes]]:
    usage = b'"usage":{"prompt_tokens":9,"input_tokens":9,"prompt_tokens_details":{"cached_tokens":4}}'
    timings = b'"timings":{"cache_n":4,"prompt_n":5,"prompt_ms":1.5}'
    chunk = b'data: {"id":"resp_1","choices":[{"finish_reason":"stop"}],%s,%s}' % (usage, timings)
    line = b'"x-anthropic-billing-header: cc_version=1; cch=2;"'
    body = (
        b'{"system":[{"text":%s}],"messages":[{"role":"user","content":"a"}%%s],"tools":[{"name":"b"},{"name":"a"}]}'
        % line
    )
    redis = msgpack.unpackb((STORED / "redis-1.msgpack").read_bytes())
    letters = [value[codec.HEADER :] for _, (kind, value) in redis["log"] if kind == b"letter"]
    blocks = {
        "type": "BlockStored",
        "block_hashes": [1, 2],
        "parent_block_hash": None,
        "token_ids": [1, 2],
        "block_size": 1,
    }
    return {
        "stream": [bytes([number, 7]) + chunk + b"\n\ndata: [DONE]\n\n" for number in range(len(DIALECTS))]
        + [b'\0\3{"done":true,"prompt_eval_count":3,"eval_count":1,"prompt_eval_duration":9}\n', b"\0\3" + chunk[6:]],
        "editing": [body % b""],
        "scanning": [body % b"" + b"\0" + body % b',{"role":"tool","content":"\\u00e9"}'],
        "stored": [*letters, (STORED / "catalogue-1.msgpack").read_bytes()],
        "kv_events": [msgpack.packb([1.0, [blocks, ["BlockRemoved", [1], "GPU"], ["AllBlocksCleared"]]])],
    }


TARGETS: Mapping[str, Callable[[bytes], None]] = {
    each.__name__: each for each in (stream, editing, scanning, stored, kv_events)
}
