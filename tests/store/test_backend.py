"""The speed of a backend's disk, as the store comes to believe it."""

import pytest

from milepost.core.slot_files import Capabilities
from milepost.store.backend import StoreBackend
from milepost.store.limits import DAY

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


def test_a_restore_is_priced_at_the_speed_of_saves_until_one_is_timed():
    backend = StoreBackend()
    assert backend.restore_seconds(3 * SIZE) == pytest.approx(1.002)
    backend.measure_restore(SIZE, 1.0)
    assert backend.restore_seconds(SIZE) == pytest.approx(0.99, abs=0.005)


def test_a_restore_that_stalls_counts_for_four_times_what_was_expected():
    backend = StoreBackend()
    backend.measure_restore(6 * SIZE, 600)
    assert backend.restoring.seconds == pytest.approx(4 * 2.002)


@pytest.mark.parametrize(("age", "is_forgotten"), [(DAY, False), (DAY + 1, True)])
def test_a_slow_disk_gets_another_try_after_a_day(age, is_forgotten):
    backend = StoreBackend()
    backend.measure_save(SIZE, 1.0, now=100)
    backend.age(100 + age)
    assert (backend.saving.value is None) == is_forgotten


def test_each_back_off_lasts_twice_as_long_as_the_last_up_to_a_day():
    backend = StoreBackend(Capabilities(group="g"), pending=False)
    ends = []
    for _ in range(10):
        backend.back_off("its saves fail", now=100)
        ends.append(backend.off_until - 100)
    assert ends == [600, 1200, 2400, 4800, 9600, 19_200, 38_400, 76_800, DAY, DAY]
    assert (backend.group(99 + DAY), backend.group(100 + DAY)) == (None, "g")
