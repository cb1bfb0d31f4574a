"""The size of a slot file, as a formula that real files correct."""

from dataclasses import replace

import pytest

from milepost.core.file_sizes import UNMEASURED, FileSizes

HYBRID = FileSizes(base=1000, per_token=10, checkpoint_base=500)
SLIDING = FileSizes(base=0, per_token=10, checkpoint_per_token=8)


def test_a_file_has_each_token_once_and_a_state_for_each_checkpoint():
    assert HYBRID.expected(800, [100, 700]) == 10_000
    assert replace(HYBRID, scale=1.5).expected(800, [100, 700]) == 15_000


def test_a_sliding_window_s_state_grows_only_until_the_window_is_full():
    assert SLIDING.expected(10_000, [100, 5000]) == 2 * 10_000 + 8 * (100 + 1024 + 1024)
    assert replace(SLIDING, window=128).expected(10_000, [100, 5000]) == 2 * 10_000 + 8 * (100 + 128 + 128)


def test_a_bound_has_a_margin_and_assumes_a_wide_window_until_one_is_known():
    assert HYBRID.at_most(800, 2) == 10_100 + 1024
    assert SLIDING.at_most(10_000, 1) == int(1.01 * (2 * 10_000 + 8 * 2 * 4096)) + 1024
    assert replace(SLIDING, window=125).at_most(10_000, 1) == 22_220 + 1024


def test_estimates_follow_the_last_file_and_bounds_never_shrink():
    larger = HYBRID.learn(800, [100, 700], 30_000, bound=15_000)
    assert (larger.expected(800, [100, 700]), larger.at_most(800, 2)) == (30_000, 20_200 + 1024)
    smaller = larger.learn(800, [100, 700], 5000, bound=20_000)
    assert (smaller.expected(800, [100, 700]), smaller.at_most(800, 2)) == (5000, 20_200 + 1024)


@pytest.mark.parametrize(
    ("known", "true", "tokens", "learnt"),
    [(None, 512, 1024, 512), (None, 512, 1023, None), (2048, 512, 9000, 2048), (128, 512, 9000, 512)],
)
def test_a_window_is_learnt_from_a_file_of_twice_its_length_and_only_widens(known, true, tokens, learnt):
    size = replace(SLIDING, window=true).expected(tokens, [tokens])
    sizes = replace(SLIDING, window=known).learn(tokens, [tokens], size, bound=size)
    assert (sizes.window, sizes.expected(tokens, [tokens])) == (learnt, pytest.approx(size, abs=1))


@pytest.mark.parametrize(
    ("tokens", "checkpoints", "token_bytes", "is_learnt"),
    [(1000, [500], 40_000, False), (1000, [500], 30_000, True), (1000, [], 40_000, True), (16_384, [5], 40_000, True)],
)
def test_only_a_short_file_that_is_mostly_checkpoints_teaches_an_unmeasured_model_nothing(
    tokens, checkpoints, token_bytes, is_learnt
):
    assert (UNMEASURED.learn(tokens, checkpoints, tokens * token_bytes, bound=2000) != UNMEASURED) == is_learnt
    assert HYBRID.learn(tokens, checkpoints, tokens * token_bytes, bound=2000) != HYBRID
