"""The length of the steps in which a user's pause is used."""

from array import array

import pytest

from milepost.core.backend_state import BackendState
from milepost.core.prompt import Prompt
from milepost.core.protocols import NullMirror
from milepost.scheduler.next_turn import Guess, step_tokens


@pytest.mark.parametrize(("rate", "least", "most"), [(100, 64, 64), (1000, 250, 400), (50_000, 2048, 2048)])
def test_a_step_takes_a_fraction_of_a_second(rate, least, most):
    assert least <= step_tokens(BackendState("A", NullMirror(), given_prefill_rate=rate), 0) <= most


def test_an_engine_that_is_too_slow_for_a_short_step_gets_none():
    assert step_tokens(BackendState("A", NullMirror(), given_prefill_rate=3), 0) is None


@pytest.mark.parametrize(("tokens", "ends"), [(1100, [700, 1000, 1100]), (5000, [700, 1000, 1400, 1800])])
def test_one_step_ends_at_the_reply_and_two_at_most_follow_it(tokens, ends):
    guess, taken = Guess(Prompt(b"key!", array("I", [tokens])), reply_start=1000), [300]
    while (end := guess.step_end(taken[-1], 400)) != taken[-1]:
        taken.append(end)
    assert taken[1:] == ends
