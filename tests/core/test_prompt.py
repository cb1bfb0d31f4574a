from array import array

from hypothesis import given, settings
from hypothesis import strategies as st

from milepost.core.prompt import Prompt
from tests.support.prompts import prompt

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
