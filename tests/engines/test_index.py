"""The event index at SGLang's page of one token, and with parents that it never saw."""

import random
import tracemalloc
from array import array
from dataclasses import replace

import pytest

from milepost.engines.kv_events.blocks import PLAIN_ORIGIN, SPAN
from milepost.engines.kv_events.decode import Removed, Stored
from milepost.engines.kv_events.feed import EventLog
from milepost.engines.kv_events.index import BlockIndex, Overflow
from milepost_tokenizers.steps import finish

TOKENS = array("I", range(10 * SPAN + 1))


def hashes(tokens, size=1):
    name = 0
    return tuple(name := hash((name, *tokens[at : at + size])) for at in range(0, len(tokens) - size + 1, size))


def stored(tokens, start, end, size=1):
    names = hashes(tokens, size)
    return Stored(
        names[start // size : end // size], names[start // size - 1] if start else None, tokens[start:end], size
    )


def test_pages_of_one_token_take_a_few_bytes_each():
    rng, length = random.Random(1), 50_000
    event = Stored(tuple(rng.getrandbits(63) for _ in range(length)), None, array("I", range(length)), 1)
    index = BlockIndex()
    tracemalloc.start()
    index.apply([event])
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert used < 16 * length
    assert index.held(event.tokens) > length - SPAN


@pytest.mark.parametrize("page_by_page", [False, True])
def test_a_prompt_branches_off_inside_a_span_and_each_branch_is_evicted_alone(page_by_page):
    def apply(event):
        if not page_by_page:
            return index.apply([event])
        if isinstance(event, Removed):
            return index.apply(Removed((name,)) for name in event.hashes)
        parents = (event.parent, *event.hashes)
        return index.apply(
            Stored((name,), parents[at], event.tokens[at : at + 1], 1) for at, name in enumerate(event.hashes)
        )

    fork, index = 3 * SPAN + 40, BlockIndex()
    branch, late = (TOKENS[:fork] + array("I", [token]) * (len(TOKENS) - fork) for token in (7, 8))
    apply(stored(TOKENS, 0, len(TOKENS)))
    apply(stored(branch, fork, len(branch)))
    assert [index.held(each) for each in (TOKENS, branch)] == [10 * SPAN, 10 * SPAN]
    for each in (TOKENS, branch):
        apply(Removed(hashes(each)[fork:]))
    apply(stored(late, fork, len(late)))
    assert [index.held(each) for each in (TOKENS, branch, late)] == [3 * SPAN, 3 * SPAN, 10 * SPAN]
    apply(Removed(hashes(late)[fork:]))
    apply(Removed(hashes(late)[:fork]))
    assert index.tiers == {("GPU", 0): {}}


@pytest.mark.parametrize("size", [1, 16])
def test_blocks_whose_parent_was_never_seen_are_placed_by_a_prompts_tokens(size):
    index = BlockIndex()
    index.apply([stored(TOKENS, 4 * SPAN, 6 * SPAN, size)])
    index.apply([stored(TOKENS, 6 * SPAN, 8 * SPAN, size)])
    finish(index.adopt(array("I", [5]) * len(TOKENS), PLAIN_ORIGIN))
    assert index.held(TOKENS) == 0
    finish(index.adopt(TOKENS, PLAIN_ORIGIN))
    assert index.held(TOKENS) == 8 * SPAN
    index.apply([Removed(hashes(TOKENS, size)[5 * SPAN // size :])])
    assert index.held(TOKENS) == 5 * SPAN


def test_a_part_of_a_block_does_not_hide_the_whole_ones():
    index = BlockIndex()
    index.apply([stored(TOKENS, 0, 8 * SPAN, SPAN), Stored((1,), hashes(TOKENS, SPAN)[7], TOKENS[8 * SPAN :][:16], 16)])
    assert index.held(TOKENS) == 8 * SPAN


THREE_BLOCKS = stored(TOKENS, 0, 48, 16)


@pytest.mark.parametrize(
    ("fitting", "too_many"),
    [
        pytest.param(stored(TOKENS, 0, 4 * SPAN), stored(TOKENS, 4 * SPAN, 4 * SPAN + 1), id="one page"),
        pytest.param(stored(TOKENS, 0, 3 * SPAN - 1), stored(TOKENS, 3 * SPAN - 1, 3 * SPAN + 1), id="in two spans"),
        pytest.param(THREE_BLOCKS, replace(stored(TOKENS, 0, 2), group=1, reach=1), id="states of pages"),
        pytest.param(THREE_BLOCKS, Stored(THREE_BLOCKS.hashes, None, array("I"), 1, "CPU"), id="copies"),
        pytest.param(replace(THREE_BLOCKS, group=1, reach=1), THREE_BLOCKS, id="another group"),
    ],
)
def test_the_bound_counts_every_block_and_part_of_a_span_in_every_tier(fitting, too_many, monkeypatch):
    monkeypatch.setattr("milepost.engines.kv_events.index.MAX_BLOCKS", 4)
    index = BlockIndex()
    index.apply([fitting])
    with pytest.raises(Overflow):
        index.apply([too_many])


def test_the_tiers_are_bounded(monkeypatch):
    monkeypatch.setattr("milepost.engines.kv_events.index.MAX_TIERS", 2)
    index = BlockIndex()
    index.apply([replace(THREE_BLOCKS, group=group) for group in (0, 1)])
    with pytest.raises(Overflow):
        index.apply([replace(THREE_BLOCKS, group=2)])


def test_orphans_that_do_not_fit_empty_the_index_as_a_gap_does(monkeypatch):
    monkeypatch.setattr("milepost.engines.kv_events.index.MAX_BLOCKS", 4)
    log = EventLog()
    log.index.apply([stored(TOKENS, 16, 80, 16)])
    finish(log.adopt(TOKENS, PLAIN_ORIGIN))
    assert (log.losses, log.index.tiers) == (1, {})
