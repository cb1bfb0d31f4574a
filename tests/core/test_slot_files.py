"""What a slot file can bring back, and how compat groups are told apart."""

from dataclasses import replace

import pytest

from milepost.core.slot_files import FILE_NAME, Weights, group_id, marker_name
from tests.store.views import held, saved
from tests.support.prompts import prompt, text

WEIGHTS = Weights("tiny", ((1, -0.5), (2, -1.0)), ((3, -0.5),))


@pytest.mark.parametrize(
    ("change", "matches"),
    [
        ({"answer": ((1, -0.505), (2, -1.0))}, True),
        ({"answer": ((1, -0.5), (2, -1.02))}, False),
        ({"answer": ((1, -0.5), (9, -1.0))}, False),
        ({"answer": ((1, -0.5),)}, False),
        ({"long_answer": ((3, -0.6),)}, False),
        ({"shape": "large"}, False),
    ],
)
def test_weights_match_only_with_the_same_shape_and_nearly_the_same_answers(change, matches):
    assert WEIGHTS.match(replace(WEIGHTS, **change)) == matches


def test_weights_that_were_stored_without_a_long_answer_match_on_the_short_one():
    assert replace(WEIGHTS, long_answer=()).match(WEIGHTS)


def test_a_group_s_id_is_the_same_at_every_start_unless_it_is_taken():
    first = group_id(WEIGHTS, "me", ())
    others = [group_id(WEIGHTS, "me", [first]), group_id(WEIGHTS, "you", ()), group_id(Weights("large"), "me", ())]
    assert group_id(WEIGHTS, "me", others) == first
    assert len({first, *others}) == 4
    assert FILE_NAME.fullmatch(marker_name(first))


@pytest.mark.parametrize(
    ("tokens", "trimmable", "reuse"),
    [
        (text("a", 1200), False, 1000),
        (text("a", 1000), False, 400),
        (text("a", 1000), True, 999),
        ([*text("a", 700), 1], False, 400),
        ([*text("a", 700), 1], True, 700),
    ],
)
def test_a_file_spares_up_to_a_state_that_it_holds_and_never_the_last_token(tokens, trimmable, reuse):
    assert saved("a", held("a", checkpoints=(400,)), trimmable=trimmable).reuse(prompt(tokens)) == reuse


@pytest.mark.parametrize(("tokens", "output", "covered"), [(1000, 20, 1020), (1000, 90, 1050), (1200, 0, 1050)])
def test_a_file_covers_its_own_output_in_the_slot_that_went_on_from_it(tokens, output, covered):
    file = saved("a", held("a", output=50))
    assert file.covers(held("a", tokens, output=output)) == covered
    assert file.reuse(held("a", 1200).prompt) == 0
