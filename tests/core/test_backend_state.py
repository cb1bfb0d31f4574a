"""What is counted and timed of a backend."""

import pytest

from milepost.core.backend_state import MIN_TIMED_TOKENS, PEAK_MEMORY, BackendState, Rate
from milepost.core.prefill_speed import RATE_MEMORY
from milepost.core.protocols import NullMirror
from milepost.core.request import SLOTS, Candidate, Cost, Lease, RoutingRequest, Usage
from tests.support.prompts import prompt

REQUEST = RoutingRequest(prompt([1]))


@pytest.fixture
def backend():
    return BackendState("x", NullMirror(), n_slots=4)


def start(backend, ticket, now, request=REQUEST, hint=None, **cost):
    lease = Lease(ticket, request, Candidate(hint=hint, cost=Cost(**cost)), now)
    backend.start(lease)
    return lease


def serve(backend, **usage):
    start(backend, 1, 0.0)
    backend.end(1, Usage(**usage), 0.0)


def test_a_rate_weighs_long_samples_more_and_old_ones_less():
    rate = Rate()
    rate.add(5, 0.0)
    assert rate.value is None
    rate.add(100, 10.0)
    rate.add(50, 0.5)
    assert rate.value == pytest.approx((100 * RATE_MEMORY + 50) / (10 * RATE_MEMORY + 0.5))


def test_prefills_are_expected_one_after_another_and_an_early_end_brings_the_rest_forward(backend):
    assert start(backend, 1, 10.0, prefill=4, files=1).prefill_end == 15
    assert start(backend, 2, 11.0, prefill=2).prefill_end == 17
    backend.end(1, Usage(), 12.0)
    assert backend.prefill_until == 14
    backend.end(2, Usage(), 13.0)
    assert backend.prefill_until == 0


def test_only_requests_take_slots_and_several_completions_take_several(backend):
    start(backend, 1, 0.0, request=None, prefill=9)
    start(backend, 2, 0.0, RoutingRequest(prompt([1]), engine={SLOTS: 3}), hint=0)
    unnamed = start(backend, 3, 0.0)
    assert (backend.busy_slots, backend.prefill_until, backend.unnamed_leases()) == (4, 0, [unnamed])
    backend.end(2, Usage(), 0.0)
    assert backend.busy_slots == 1


def test_a_job_starts_the_pause_anew_but_not_the_time_since_the_last_request(backend):
    assert (backend.pause(5.0), backend.since_last_request(5.0)) == (0, 0)
    start(backend, 1, 0.0)
    backend.end(1, Usage(), 10.0)
    start(backend, 2, 12.0, request=None)
    backend.preparing = 2
    assert (backend.pause(13.0), backend.since_last_request(13.0)) == (0, 0)
    backend.end(2, Usage(), 14.0)
    assert (backend.pause(15.0), backend.since_last_request(15.0), backend.preparing) == (1, 5, None)


def test_the_last_pause_is_the_one_before_a_request_that_found_the_backend_idle(backend):
    start(backend, 1, 0.0)
    backend.end(1, Usage(), 10.0)
    start(backend, 2, 17.0)
    start(backend, 3, 19.0)
    assert backend.last_pause == 7


@pytest.mark.parametrize(("tokens", "rate"), [(MIN_TIMED_TOKENS - 1, None), (MIN_TIMED_TOKENS, MIN_TIMED_TOKENS / 2)])
def test_a_short_prefill_or_answer_says_nothing_of_the_speed(backend, tokens, rate):
    serve(backend, reached=tokens, prefilled=tokens, prefill_seconds=2.0, output=tokens, output_seconds=2.0)
    assert (backend.prefill_rate, backend.decode.value, backend.output_seconds) == (rate, rate, 2.0)


def test_the_peak_rate_rises_at_once_and_falls_slowly(backend):
    for seconds in 10.0, 1.0, 10.0:
        serve(backend, reached=1_000, prefilled=1_000, prefill_seconds=seconds)
    assert backend.peak_prefill_rate == 1_000 * PEAK_MEMORY


def test_a_backend_that_is_cleared_keeps_its_speed(backend):
    serve(backend, reached=1_000, prefilled=1_000, prefill_seconds=1.0)
    start(backend, 2, 0.0, prefill=5)
    backend.preparing = 2
    backend.clear()
    assert (backend.running, backend.busy_slots, backend.prefill_until, backend.preparing) == ({}, 0, 0, None)
    assert backend.prefill_rate == 1_000
