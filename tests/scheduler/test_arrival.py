"""Requests that are sent together reach the engine in the order that they were decided in."""

import pytest

from milepost.core.request import Candidate, Lease
from milepost.scheduler.arrival import MAX_HOLD, arrival


def sent(tokens, now, *earlier, hint=None):
    lease = Lease(1, None, Candidate(hint=hint), now)
    lease.arrives, lease.hold = arrival(lease, tokens, earlier, now)
    return lease


def test_a_request_is_not_held_behind_one_that_arrived_long_ago():
    assert sent(1_000, 5.0).hold == sent(1_000, 5.0, sent(50_000, 4.0)).hold == 0


def test_a_short_request_is_held_until_the_long_one_before_it_is_parsed():
    long = sent(10_500, 5.0)
    short = sent(500, 5.0, long)
    assert short.arrives > long.arrives
    assert short.hold == pytest.approx(short.arrives - sent(500, 5.0).arrives)


def test_requests_that_both_name_their_slots_are_not_held():
    assert sent(500, 5.0, sent(10_500, 5.0, hint=0), hint=1).hold == 0


def test_a_giant_prompt_holds_nobody_for_a_second():
    assert 0 < sent(10, 5.0, sent(10**7, 5.0)).hold < 1


def test_the_holds_of_a_burst_do_not_add_up():
    burst = []
    for _ in range(64):
        burst.append(sent(10, 5.0, *burst))
    assert max(lease.hold for lease in burst) == pytest.approx(MAX_HOLD)


def test_a_prompt_arrives_after_8_ms_and_another_10_for_each_thousand_tokens():
    assert sent(2_000, 5.0).arrives == pytest.approx(5.028)


@pytest.mark.parametrize(("earlier_hint", "hint"), [(None, None), (0, None), (None, 1)])
def test_a_request_keeps_its_distance_if_either_leaves_its_slot_to_the_engine(earlier_hint, hint):
    assert sent(500, 5.0, sent(10_500, 5.0, hint=earlier_hint), hint=hint).hold == pytest.approx(0.12)


def test_a_request_is_held_neither_behind_itself_nor_behind_one_that_has_not_been_sent():
    lease = sent(10_500, 0.0)
    unsent = Lease(2, None, Candidate(), 0.0)
    assert arrival(lease, 500, [lease, unsent], 0.0) == pytest.approx((0.013, 0))
    assert arrival(lease, 500, [lease, unsent, sent(1_500, 0.0)], 0.0) == pytest.approx((0.043, 0.03))
