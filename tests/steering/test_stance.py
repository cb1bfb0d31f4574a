"""The speed of a backend's disk, as the store comes to believe it."""

import pytest

from milepost.steering.stance import Stance

SIZE = 10**9


def test_one_stall_does_not_pass_for_a_slow_disk():
    stance = Stance()
    stance.measure(SIZE, 0.4, now=0)
    stance.measure(SIZE, 60, now=1)
    stance.measure_restore(SIZE, 60)
    assert stance.save_seconds(SIZE) < 1.5
    assert stance.restore_seconds(SIZE) < 5


def test_a_disk_that_is_always_slow_is_found_out():
    stance = Stance()
    for now in range(20):
        stance.measure(SIZE, 10, now)
    assert stance.save_seconds(SIZE) == pytest.approx(10, rel=0.1)
