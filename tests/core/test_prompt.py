from array import array

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from milepost.core.prompt import Prompt, common_blocks
from tests.support.prompts import prompt, text

tokens = st.lists(st.integers(1, 3), max_size=40)


@settings(derandomize=True, max_examples=200)
@given(tokens, tokens, tokens)
def test_the_common_length_is_the_longest_common_prefix(shared, left, right):
    agreeing = [a == b for a, b in zip(shared + left, shared + right, strict=False)]
    assert prompt(shared + left).common(prompt(shared + right)) == [*agreeing, False].index(False)


def test_prompts_in_different_scopes_share_no_prefix():
    ends = array("I", [0, 32])
    assert Prompt(b"saltaaaa", ends).common(Prompt(b"pepraaaa", ends)) == 0


def test_a_cut_inside_a_block_matches_only_up_to_the_cut():
    whole = Prompt(
        b"scopaaaabbbbcccc", array("I", [0, 32, 64, 96]), system_end=32, last_message_end=90, boundaries=(32, 64)
    )
    cut = whole.cut(40)
    assert (cut.tokens, cut.common(whole), cut.last_message_end, cut.boundaries) == (40, 40, 40, (32,))


def test_raw_text_that_goes_on_inside_its_last_block_is_a_continuation():
    first = Prompt(b"scopaaaabb..", array("I", [0, 32, 48]), raw=True)
    longer = Prompt(b"scopaaaabbbbcccc", array("I", [0, 32, 64, 96]), raw=True)
    assert first.common(longer) == 48


SYSTEM, HISTORY, NEW = text("s", 20), text("h", 100), text("n", 30)


@pytest.mark.parametrize(
    ("later", "positions", "drops"),
    [
        pytest.param(HISTORY[40:], {}, True, id="the oldest messages are left out"),
        pytest.param(HISTORY[-12:], {}, True, id="only the last twelve blocks are left"),
        pytest.param(HISTORY[-11:], {}, False, id="too little is left to tell"),
        pytest.param(HISTORY, {}, False, id="an ordinary turn"),
        pytest.param(HISTORY[40:-1], {}, False, id="the end is changed"),
        pytest.param([*text("summary", 5), *HISTORY[40:]], {}, False, id="a summary takes their place"),
        pytest.param(HISTORY[40:], {"raw": True}, False, id="plain text"),
        pytest.param(HISTORY[40:], {"system_end": 120}, False, id="all of it was a system prompt"),
    ],
)
def test_a_chat_that_has_filled_its_context_is_known_by_the_end_of_its_history(later, positions, drops):
    earlier = prompt([*SYSTEM, *HISTORY, 1, 2], **{"system_end": 20, "last_message_end": 120, **positions})
    assert prompt([*SYSTEM, *later, *NEW]).drops_start_of(earlier) == drops


@pytest.mark.parametrize(
    ("first", "second", "common"),
    [
        pytest.param(b"scopaaaabb..", b"scopaaaacc..", 32, id="no longer"),
        pytest.param(b"scopaaaabbbbcc..", b"scopaaaaxxxxccccdd..", 32, id="it parts before the last block"),
        pytest.param(b"scopaa..", b"scopxxxxbb..", 0, id="only the scope is shared"),
    ],
)
def test_other_raw_text_shares_only_whole_blocks(first, second, common):
    def raw(keys):
        return Prompt(keys, array("I", range(0, 8 * len(keys), 32)), raw=True)

    assert raw(first).common(raw(second)) == common


@pytest.mark.parametrize("blocks_before", [1, 200])
@pytest.mark.parametrize("key", [b"baaa", b"abaa", b"aaba", b"aaab"])
def test_blocks_differ_if_any_byte_of_their_keys_does(blocks_before, key):
    start = b"same" * blocks_before
    assert common_blocks(start + b"aaaa" + b"next", start + key + b"next") == blocks_before


def test_a_cut_keeps_every_block_before_it():
    cut = prompt(HISTORY).cut(40)
    assert (cut.keys, cut.ends) == (prompt(HISTORY[:40]).keys, prompt(HISTORY[:40]).ends)
