"""A prefill is priced by its depth, on a curve that is learnt from the backend's own timings."""

import random

import pytest

from milepost.core.backend_state import BackendState
from milepost.core.prefill_speed import DEFAULT_HALF_SPEED_DEPTH, PrefillSpeed, usual_speed
from milepost.core.protocols import NullMirror
from milepost.core.request import Candidate, Lease, Usage

MAC, RTX_3090, RTX_5090 = PrefillSpeed(520, 13_000), PrefillSpeed(1_090, 64_000), PrefillSpeed(4_400, 100_000)


def time_prefill(backend, start, end, seconds):
    backend.start(Lease(1, None, Candidate(), 0.0))
    backend.end(1, Usage(reached=end, prefilled=end - start, prefill_seconds=seconds), now=0.0)


def after_a_conversation(true_speed, distort=lambda turn, seconds: seconds):
    """Return a backend that has timed a system prompt, and then 20 turns of 4,000 tokens."""
    backend = BackendState("A", NullMirror())
    spans = [(0, 14_000), *((start, start + 4_000) for start in range(14_000, 94_000, 4_000))]
    for turn, (start, end) in enumerate(spans):
        time_prefill(backend, start, end, distort(turn, true_speed.seconds(start, end)))
    return backend


def test_a_prefill_takes_the_sum_of_its_tokens_times():
    by_token = sum((1 + (depth + 0.5) / 13_000) / 520 for depth in range(2_000, 30_000))
    assert MAC.seconds(2_000, 30_000) == pytest.approx(by_token)
    assert MAC.seconds(30_000, 2_000) == 0


@pytest.mark.parametrize("true_speed", [MAC, RTX_3090, RTX_5090])
@pytest.mark.parametrize("span", [(0, 2_000), (0, 80_000), (150_000, 152_000)])
def test_one_noisy_conversation_prices_prefills_at_any_depth(true_speed, span):
    rng = random.Random(1)
    backend = after_a_conversation(true_speed, lambda turn, seconds: seconds * rng.uniform(0.95, 1.05))
    assert backend.prefill_speed.seconds(*span) == pytest.approx(true_speed.seconds(*span), rel=0.1)


@pytest.mark.parametrize(("true_speed", "delayed"), [(RTX_5090, (17, 19, 20)), (MAC, (1, 2, 4)), (MAC, (0,))])
def test_a_few_requests_that_queued_in_the_engine_do_not_bend_the_curve(true_speed, delayed):
    backend = after_a_conversation(true_speed, lambda turn, seconds: seconds * (10 if turn in delayed else 1))
    assert backend.prefill_speed.half_speed_depth == true_speed.half_speed_depth


@pytest.mark.parametrize(
    "spans",
    [
        pytest.param([(0, 2_000), (80_000, 82_000)], id="too few"),
        pytest.param([(start, start + 1_000) for start in range(0, 8_000, 1_000)], id="too close together"),
        pytest.param([(start, start + 100) for start in range(0, 80_000, 10_000)], id="too short"),
    ],
)
def test_the_prior_stands_until_there_is_evidence(spans):
    backend = BackendState("A", NullMirror())
    for start, end in spans:
        time_prefill(backend, start, end, MAC.seconds(start, end))
    assert backend.prefill_speed.half_speed_depth == DEFAULT_HALF_SPEED_DEPTH


def test_what_was_learnt_outlasts_a_run_of_shallow_requests():
    backend = after_a_conversation(MAC)
    for _ in range(100):
        time_prefill(backend, 0, 1_000, MAC.seconds(0, 1_000))
    assert backend.prefill_speed == pytest.approx(MAC, rel=0.01)


def test_a_given_or_stored_rate_serves_until_the_backend_is_timed():
    assert BackendState("A", NullMirror()).prefill_speed is None
    backend = BackendState("A", NullMirror(), given_prefill_rate=300)
    time_prefill(backend, 0, 1_000, seconds=0.0)
    assert backend.prefill_speed == PrefillSpeed(300)
    backend.prefill.add(7_000, 10)
    assert backend.prefill_speed == PrefillSpeed(700)


def test_an_unmeasured_backend_is_expected_to_be_like_the_others():
    assert usual_speed([MAC, RTX_5090]) == PrefillSpeed(2_460, 56_500)
    assert usual_speed([]) == PrefillSpeed()


@pytest.mark.parametrize(
    ("starts", "is_fitted"),
    [
        ((50_000, 52_000, 55_000, 57_000, 60_000), True),
        ((50_000, 52_000, 55_000, 57_000, 59_999), False),
        ((50_000, 52_000, 55_000, 60_000), False),
    ],
)
def test_the_curve_is_fitted_to_five_prefills_of_512_tokens_over_depths_10_000_apart(starts, is_fitted):
    backend = BackendState("A", NullMirror())
    for start in starts:
        time_prefill(backend, start, start + 512, MAC.seconds(start, start + 512))
    assert (backend.prefill_speed.half_speed_depth == MAC.half_speed_depth) == is_fitted
