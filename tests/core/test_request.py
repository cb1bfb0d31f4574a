"""What a request and its lease work out for themselves."""

import pytest

from milepost.core.entry import Entry
from milepost.core.request import BLOCK_TOLERANCE, SLOTS, Candidate, Cost, Lease, Loss, RoutingRequest
from tests.support.prompts import prompt, text

TOKENS = text("a", 320)


def test_an_estimate_may_be_further_from_the_engine_s_count_than_an_exact_one():
    tolerances = [RoutingRequest(prompt(TOKENS), exact=exact).tolerance for exact in (True, False)]
    assert tolerances == [BLOCK_TOLERANCE, BLOCK_TOLERANCE + 20]


@pytest.mark.parametrize(("n_slots", "taken"), [(3, 3), (2, 1), (None, 1)])
def test_several_completions_take_several_slots_only_of_an_engine_that_has_them(n_slots, taken):
    assert RoutingRequest(prompt(TOKENS), engine={SLOTS: 3}).slots_on(n_slots) == taken


def test_a_request_follows_the_latest_of_its_messages_that_is_known():
    request = RoutingRequest(prompt(TOKENS), [1, 2, 3])
    assert (request.latest_hash_in({1, 2}), request.latest_hash_in({4}), request.last_message_hash) == (2, None, 3)


@pytest.mark.parametrize(
    ("first_turn_end", "shared", "continues"), [(150, 149, False), (150, 150, True), (0, 100, False), (0, 101, True)]
)
def test_a_session_shares_its_first_turn_and_more_than_its_system_prompt(first_turn_end, shared, continues):
    entry = Entry(prompt(TOKENS, system_end=100, first_turn_end=first_turn_end), 0.0)
    assert RoutingRequest(prompt(TOKENS[:shared])).continues(entry) == continues


def test_a_price_is_the_sum_of_its_terms_with_the_wait_weighted():
    assert Cost(wait=100, prefill=1, displaced=2, crowding=4, files=8, queue_weight=0.5).total == 65


def test_a_lease_evicts_only_other_sessions_that_lose_more_than_a_block():
    own = Entry(prompt(TOKENS, first_turn_end=100), 0.0, last_message_hash=1)
    lost, trimmed, cached = (Entry(prompt(text("b", 200)), 0.0, session) for session in (2, 3, 4))
    losses = (Loss(own, 200), Loss(lost, 65), Loss(trimmed, 64), Loss(cached, 200, cached=True))
    candidate = Candidate(source=own, losses=losses, leaving=((0, own), (1, cached)))
    lease = Lease.of(1, RoutingRequest(prompt(TOKENS)), candidate, 0.0)
    assert (lease.evicts, lease.displaces) == ((2,), (4,))


def test_a_request_that_resumes_from_nothing_continues_no_session():
    assert not RoutingRequest(prompt(TOKENS)).continues(None)


def test_a_lease_may_evict_without_displacing_or_the_reverse_and_the_store_s_own_does_neither():
    other = Entry(prompt(text("b", 200)), 0.0, last_message_hash=2)
    request = RoutingRequest(prompt(TOKENS))
    assert Lease.of(1, request, Candidate(losses=(Loss(other, 200),)), 0.0).evicts == (2,)
    assert Lease.of(1, request, Candidate(leaving=((0, other),)), 0.0).displaces == (2,)
    assert Lease.of(1, None, Candidate(leaving=((0, other),)), 0.0).displaces == ()
