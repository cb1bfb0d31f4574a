"""The spacing of checkpoints, and the limit on writes."""

import pytest

from milepost.store.limits import HOUR, MAX_SPACING, Spent, StoreLimits, WriteLimit


@pytest.mark.parametrize(
    ("given", "context", "widest_gap", "every"),
    [
        (None, 32_768, 5_000, 2_048),
        (None, 32_768, 500, 500),
        (None, 1_000_000, 50_000, MAX_SPACING),
        (None, None, 50_000, MAX_SPACING),
        (30_000, 32_768, 500, 30_000),
    ],
)
def test_the_spacing_follows_the_context_and_the_chain_unless_it_is_given(given, context, widest_gap, every):
    assert StoreLimits(every=given).retention(context, widest_gap).every == every


def test_an_hourly_limit_refills_through_the_hour_and_no_further():
    limit = WriteLimit.hourly(3_600)
    spent = limit.spend(Spent(), 4_000, now=100.0)
    assert [limit.left(spent, now) for now in (0.0, 100.0, 1_100.0, 10 * HOUR)] == [-400, -400, 600, 3_600]
    assert limit.left(limit.spend(spent, 100, now=1_100.0), 1_100.0) == 500


def test_saves_must_repay_more_once_half_of_the_limit_is_gone():
    assert [WriteLimit.hourly(1_000).scarcity(left) for left in (1_000, 500, 250, -5)] == [1, 1, 4, 500**2]
