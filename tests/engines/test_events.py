"""KV events: from bytes, through the index, to what a prompt can reuse."""

import json
from array import array
from pathlib import Path

import msgpack
import pytest

from milepost.engines.kv_events.blocks import SPAN, block_origin
from milepost.engines.kv_events.decode import BadEvents, Cleared, Removed, Stored, decode
from milepost.engines.kv_events.feed import EventLog
from milepost.engines.kv_events.index import BlockIndex
from milepost_tokenizers.steps import finish

# Encoded by the event classes in each release's own wheel.
PAYLOADS = json.loads(Path(__file__).with_name("event_payloads.json").read_text())
FOUR = array("I", [1, 2, 3, 4])
PROMPT = array("I", range(100))


def stored(first, last, size=10, **fields):
    """Blocks `first` to `last` of PROMPT. A block's hash is the position at which it ends."""
    hashes = tuple(range((first + 1) * size, (last + 2) * size, size))
    return Stored(hashes, first * size or None, PROMPT[first * size : (last + 1) * size], size, **fields)


def index_of(*events):
    index = BlockIndex()
    index.apply(events)
    return index


def batch(*events):
    return msgpack.packb([0.0, events])


@pytest.mark.parametrize("release", PAYLOADS)
def test_each_releases_own_payload_is_understood(release):
    first = 2**63 + 5 if release.startswith("vllm") else -5
    expected = [Stored((first, 7), None, FOUR, 2), Removed((7,)), Cleared()]
    if release.startswith("vllm"):
        expected += [
            Stored((first, 7), None, FOUR, 2, "CPU", adapter="tuned", salt="pepper"),
            Stored((7,), b"\x01" * 32, FOUR, 2, group=1, reach=128),
            Removed((7,), group=1),
        ]
    elif release.startswith("sglang 1"):  # its payload also has a block of someone else's storage
        expected += [Stored((first, 7), None, FOUR, 2, "CPU_PINNED", adapter="tuned", salt="pepper")]
    assert list(decode(bytes.fromhex(PAYLOADS[release]))) == expected


@pytest.mark.parametrize(
    "payload", [b"", b"\xc1", msgpack.packb(7), batch(7), batch([]), batch({"type": "BlockStored"})]
)
def test_a_broken_payload_is_refused(payload):
    with pytest.raises(BadEvents):
        list(decode(payload))


def test_a_prompt_reuses_whole_blocks_up_to_the_first_that_is_missing_and_never_its_last_token():
    index = index_of(stored(0, 3), stored(4, 9))
    assert [index.held(tokens) for tokens in (PROMPT + FOUR, PROMPT, PROMPT[:35] + FOUR * 9)] == [100, 90, 30]
    index.apply([Removed((60,))])
    assert index.held(PROMPT) == 50


def test_a_long_prompt_in_pages_of_one_token_is_matched_to_the_span():
    tokens = array("I", range(20_000))
    index = index_of(Stored(tuple(range(12_345)), None, tokens[:12_345], 1))
    assert index.held(tokens) == 12_345 // SPAN * SPAN


def test_salts_and_adapters_keep_equal_prompts_apart():
    index = index_of(stored(0, 4, salt="a"))
    assert [index.held(PROMPT, block_origin(*scope)) for scope in (("", "a"), ("", "b"), ("", ""), ("tuned", "a"))] == [
        50,
        0,
        0,
        0,
    ]


def test_a_block_lasts_while_any_tier_has_it():
    offloaded = Stored((10, 20), None, array("I"), 0, "CPU")
    index = index_of(stored(0, 4), offloaded, Removed((10, 20, 30, 40, 50)))
    assert index.held(PROMPT) == 20
    index.apply([Removed((10, 20), "CPU")])
    assert index.held(PROMPT) == 0


def test_a_hybrid_resumes_only_where_its_recurrent_state_survives():
    index = index_of(stored(0, 8), Stored((30, 80), None, PROMPT[:90], 10, group=1, reach=1))
    assert [index.held(PROMPT[:length]) for length in (100, 75, 25)] == [80, 30, 0]
    index.apply([Removed((80,), group=1)])
    assert index.held(PROMPT) == 30


def test_a_sliding_window_needs_all_the_blocks_of_its_window():
    index = index_of(stored(0, 8), Stored((10, 30, 40, 50, 80, 90), None, PROMPT[:90], 10, group=1, reach=25))
    assert [index.held(PROMPT[:length]) for length in (100, 45)] == [50, 10]


def test_after_a_gap_nothing_is_vouched_for_until_the_engine_clears_its_cache():
    log, block = EventLog(), ["BlockStored", [1], None, [0, 1], 2, None]
    finish(log.add(0, batch(block)))
    assert (log.complete, log.index.held(PROMPT)) == (True, 2)
    finish(log.add(2, batch(["SomethingNew"])))
    assert (log.complete, log.index.held(PROMPT)) == (False, 0)
    finish(log.add(3, batch(["AllBlocksCleared"], block)))
    finish(log.add(3, batch(["AllBlocksCleared"])))
    assert (log.complete, log.index.held(PROMPT)) == (True, 2)


def test_the_index_is_bounded(monkeypatch):
    monkeypatch.setattr("milepost.engines.kv_events.index.MAX_BLOCKS", 3)
    log = EventLog()
    finish(log.add(0, batch(["BlockStored", [1, 2, 3, 4], None, [0, 1, 2, 3] * 2, 2, None])))
    assert (log.complete, log.index.tiers) == (False, {})
