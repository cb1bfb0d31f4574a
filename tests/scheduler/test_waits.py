"""How long a candidate is expected to wait, and what breaks a tie."""

import pytest

from milepost.core.backend_state import Load
from milepost.core.request import Candidate, Cost, Ranking
from milepost.scheduler.choice import USUAL_OUTPUT_SECONDS, Queue, longest_prefix, soonest, soonest_ready
from tests.scheduler.test_choice import Fleet, entries, pages, request
from tests.support.prompts import text

NEW = request([], text("new", 100), model="tiny")


def test_a_full_backend_is_free_when_its_first_request_is_due_and_an_overdue_one_needs_as_long_again():
    fleet = Fleet(n_slots=2, x=entries(4))
    fleet.ledger.backends["x"].outputs.add(1, 10.0)
    first = fleet.start(request([], text("a", 1_000)))
    fleet.now = 5.0
    assert fleet.candidate(NEW).cost.wait == 0
    fleet.start(request([], text("b", 10)))
    assert fleet.candidate(NEW).cost.wait == pytest.approx(first.prefill_end + 10 - 5)
    fleet.now = first.prefill_end + 11
    assert fleet.candidate(NEW).cost.wait == pytest.approx(1)


def test_those_in_milepost_s_queue_take_the_free_slots_first_and_count_as_load():
    fleet = Fleet(n_slots=2, x=entries(4))
    fleet.ledger.backends["x"].others = 5
    assert fleet.candidate(NEW, queues={"x": Queue(1)}).ready
    behind_two = fleet.candidate(NEW, queues={"x": Queue(2, seconds=7.0)})
    assert (behind_two.waits_for, behind_two.cost.wait, behind_two.ranking.load) == ("slot", 7, 7)


def test_the_engine_s_own_queue_moves_as_fast_as_its_running_requests_end():
    fleet = Fleet(n_slots=None, x=pages())
    backend = fleet.ledger.backends["x"]
    backend.load = Load(running=2, waiting=6)
    assert fleet.candidate(NEW).cost.wait == 3 * USUAL_OUTPUT_SECONDS
    backend.outputs.add(1, 4.0)
    assert fleet.candidate(NEW).cost.wait == 12


def test_a_model_s_load_is_awaited_unless_a_cached_entry_shows_that_it_is_loaded():
    fleet = Fleet(x=entries(4))
    fleet.ledger.backends["x"].load_seconds = {"tiny": 30.0}
    assert fleet.candidate(NEW).cost.wait == 30
    fleet.serve(NEW)
    assert fleet.candidate(NEW).cost.wait == 0


@pytest.mark.parametrize("strategy", [soonest, longest_prefix])
def test_a_tie_goes_to_what_is_ready_then_to_less_load_then_to_the_session_s_own_backend(strategy):
    best_first = [
        Candidate(ranking=Ranking(load=1, sessions=8)),
        Candidate(ranking=Ranking(load=1, sessions=9)),
        Candidate(ranking=Ranking(load=1, moves=True)),
        Candidate(ranking=Ranking(load=2)),
        Candidate(waits_for="slot"),
    ]
    worst_first = best_first[::-1]
    assert sorted(worst_first, key=strategy) == best_first


def test_a_request_that_has_waited_long_enough_takes_what_is_ready_at_any_price():
    ready, cheap = Candidate(cost=Cost(prefill=100)), Candidate(waits_for="slot")
    assert (min(ready, cheap, key=soonest), min(cheap, ready, key=soonest_ready)) == (cheap, ready)
