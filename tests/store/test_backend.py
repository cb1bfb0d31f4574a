"""The speed of a backend's disk, as the store comes to believe it."""

import pytest

from milepost.store.backend import StoreBackend

SIZE = 10**9


def test_one_stall_does_not_pass_for_a_slow_disk():
    backend = StoreBackend()
    backend.measure_save(SIZE, 0.4, now=0)
    backend.measure_save(SIZE, 60, now=1)
    backend.measure_restore(SIZE, 60)
    an_order_less_than_the_stall = 60 / 10
    assert backend.save_seconds(SIZE) < an_order_less_than_the_stall
    assert backend.restore_seconds(SIZE) < an_order_less_than_the_stall


def test_a_second_stall_in_a_row_is_believed():
    backend = StoreBackend()
    for now in range(2):
        backend.measure_save(SIZE, 600, now)
    assert backend.save_seconds(SIZE) > 600 / 3


def test_a_disk_that_is_always_slow_is_found_out():
    backend = StoreBackend()
    for now in range(20):
        backend.measure_save(SIZE, 10, now)
    assert backend.save_seconds(SIZE) == pytest.approx(10, rel=0.1)
