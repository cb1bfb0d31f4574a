"""The limits on how long Milepost holds a request that an engine could take."""

import pytest

from milepost.core import tuning
from milepost.core.backend_state import BackendState
from milepost.core.protocols import NullMirror
from milepost.core.request import Candidate, Cost, Ranking
from milepost.scheduler.patience import MAX_UNMEASURED_WAIT, admission_limit, slot_limit


def backend(**speeds):
    return BackendState("x", NullMirror(), **speeds)


@pytest.mark.parametrize(("tokens", "limit"), [(0, 10), (3_000, 10), (9_000, 4), (37_000, -24), (38_000, 10)])
def test_a_request_is_held_less_the_longer_its_answer_takes_unless_it_is_slow_in_any_case(tokens, limit):
    timed = backend(peak_prefill_rate=1_000, given_prefill_rate=1)
    timed.outputs.add(1, 2.0)
    assert admission_limit(10, tokens, timed) == limit


def test_a_given_rate_stands_in_for_a_measured_one_and_without_either_the_whole_wait_applies():
    assert admission_limit(10, 9_000, backend(given_prefill_rate=1_000)) == 6
    assert admission_limit(10, 9_000, backend()) == 10


WANTED = Candidate(backend="x", cost=Cost(prefill=1, files=1, displaced=1, crowding=1))


def test_a_busy_slot_is_awaited_beside_an_idle_one_for_a_share_of_what_it_spares():
    free = Candidate(backend="x", cost=Cost(wait=3, prefill=10, files=2, displaced=50))
    assert slot_limit(WANTED, free, backend(given_prefill_rate=1)) == 10 * tuning.IDLE_SLOT_WAIT


@pytest.mark.parametrize(("displaced", "for_others"), [(3, 3), (50, tuning.MAX_WAIT_FOR_OTHERS)])
def test_another_backend_is_passed_over_for_all_that_this_spares_and_a_little_for_others(displaced, for_others):
    free = Candidate(backend="y", cost=Cost(wait=3, prefill=10, files=2, displaced=displaced, crowding=2))
    assert slot_limit(WANTED, free, backend(given_prefill_rate=1)) == 10 + 3 + for_others


def test_a_prefill_whose_speed_is_a_guess_is_hardly_waited_for():
    assert slot_limit(WANTED, Candidate(backend="y", cost=Cost(prefill=100)), backend()) == MAX_UNMEASURED_WAIT


@pytest.mark.parametrize(("is_own", "times"), [(True, tuning.OWN_BACKEND_WAIT), (False, 1)])
def test_a_turn_waits_longer_for_its_own_backend_beside_one_that_has_other_sessions(is_own, times):
    wanted = Candidate(backend="x", ranking=Ranking(moves=not is_own))
    free = Candidate(backend="y", cost=Cost(prefill=10), ranking=Ranking(moves=True, sessions=1))
    assert slot_limit(wanted, free, backend(given_prefill_rate=1)) == 10 * times
