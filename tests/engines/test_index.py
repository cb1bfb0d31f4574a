"""The event index at SGLang's page of one token, and with parents that it never saw."""

import random
import tracemalloc
from array import array

import pytest

from milepost.engines.kv_events.blocks import PLAIN_ORIGIN, SPAN
from milepost.engines.kv_events.decode import Removed, Stored
from milepost.engines.kv_events.index import BlockIndex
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
