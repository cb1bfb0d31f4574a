"""Estimated positions, corrected by an engine's count."""

from array import array

import pytest

from milepost.core.stretching import is_believable, stretched_ends


@pytest.mark.parametrize(
    ("estimated", "known", "count", "ends"),
    [
        pytest.param([0, 10, 20, 40], [], 80, [0, 20, 40, 80], id="nothing is known"),
        pytest.param([0, 10, 20, 40], [0, 12], 72, [0, 12, 32, 72], id="known ends stay"),
        pytest.param([0, 10, 20], [0, 12, 25], 30, [0, 12, 30], id="the count outranks a known last end"),
        pytest.param([0, 10, 20], [0, 10], 10, [0, 5, 10], id="no room is left"),
        pytest.param([0, 10, 20, 30, 40], [0, 12, 24], 64, [0, 12, 24, 44, 64], id="from the last known end"),
        pytest.param([0, 10, 20, 40], [0, 12, 24], 20, [0, 5, 10, 20], id="the last known end is past the count"),
        pytest.param([0, 10, 10], [0, 12], 20, [0, 20, 20], id="no tokens are left"),
        pytest.param([10], [], 7, [7], id="one block and no scope"),
    ],
)
def test_blocks_are_stretched_to_end_at_the_count(estimated, known, count, ends):
    assert list(stretched_ends(array("I", estimated), array("I", known), count)) == ends


def test_a_count_is_believed_within_four_times_the_estimate():
    assert [is_believable(count, 100) for count in (0, 24, 25, 400, 401)] == [False, False, True, True, False]
