"""How much of a cached prompt a new one can resume from."""

import pytest

from milepost.core.entry import ATTENTION, HYBRID, Entry, sliding_window
from milepost.core.retention import Checkpoint
from tests.support.prompts import prompt, text

TOKENS = text("a", 100)
ENTRY = Entry(prompt(TOKENS, last_message_end=90), 0.0, output=10, checkpoints=(Checkpoint(20, 0), Checkpoint(60, 0)))


@pytest.mark.parametrize(
    ("memory_type", "resumed"),
    [
        (ATTENTION, {19: 19, 59: 59, 109: 109}),
        (HYBRID, {19: 0, 59: 20, 60: 60, 109: 60, 110: 110}),
        (sliding_window(10), {18: 0, 19: 19, 58: 20, 59: 59, 108: 60, 109: 109}),
        (sliding_window(20), {5: 5, 58: 20}),  # the first checkpoint's window has not wrapped
        (sliding_window(110), {58: 58}),
    ],
)
def test_each_kind_of_model_resumes_as_deep_as_its_states_allow(memory_type, resumed):
    assert {common: ENTRY.resume(common, memory_type) for common in resumed} == resumed


def test_only_attention_and_an_unwrapped_window_rewind_to_any_token():
    kinds = (ATTENTION, sliding_window(100), sliding_window(99), HYBRID)
    assert [kind.rewinds_fully(100) for kind in kinds] == [True, True, False, False]


@pytest.mark.parametrize(
    ("shared", "new", "output_reused", "common"),
    [(100, 11, True, 110), (100, 10, True, 100), (100, 11, False, 100), (99, 50, True, 99)],
)
def test_output_counts_only_for_a_prompt_that_can_hold_all_of_it(shared, new, output_reused, common):
    assert ENTRY.common(prompt(TOKENS[:shared] + text("b", new)), output_reused) == common


def test_the_next_turn_has_every_message_of_the_entry():
    assert [ENTRY.is_continued_by(prompt(TOKENS[:shared])) for shared in (89, 90)] == [False, True]


def test_checkpoints_up_to_a_position_include_the_one_at_it():
    assert [len(ENTRY.checkpoints_to(position)) for position in (19, 20, 60)] == [0, 1, 2]


def test_output_counts_as_shared_only_where_it_is_said_to_come_back_unchanged():
    longer = prompt(text("a", 200))
    assert (ENTRY.common(longer), ENTRY.common(longer, output_reused=True)) == (100, 110)


def test_a_window_that_is_just_full_still_goes_back_to_any_token():
    assert (sliding_window(110).allows(110, 5), sliding_window(109).allows(110, 5)) == (True, False)
