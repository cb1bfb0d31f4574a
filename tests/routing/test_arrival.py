"""Requests that are sent together reach the engine in the order that they were decided in."""

import pytest

from milepost.routing.arrival import GAP_SECONDS, LONGEST_TRIP, arrival


def test_a_request_is_not_held_behind_one_that_arrived_long_ago():
    assert arrival(1_000, [], 5.0).hold == arrival(1_000, [arrival(50_000, [], 4.0)], 5.0).hold == 0


def test_a_short_request_waits_until_the_long_one_before_it_is_parsed():
    long = arrival(10_500, [], 5.0)
    short = arrival(500, [long], 5.0)
    assert (short.at, short.hold) == pytest.approx((long.at + GAP_SECONDS, 0.1 + GAP_SECONDS))


def test_a_giant_holds_nobody_for_long():
    assert arrival(10, [arrival(10**7, [], 5.0)], 5.0).hold < LONGEST_TRIP + GAP_SECONDS
