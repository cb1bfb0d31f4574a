from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from milepost.core.retention import POLICIES, Checkpoint, Retention, thin, victim

K = 1024
every_policy = pytest.mark.parametrize("policy", POLICIES)


def chain_of(*positions, touched=(), pinned=(), tail=()):
    """Checkpoints made in this order, of which `touched` were then resumed from, in that order."""
    used = {position: when for when, position in enumerate([*positions, *touched])}
    return [Checkpoint(p, used[p], p in pinned, p in tail) for p in positions]


def leaver(chain, policy, every=100):
    """The position that leaves when `chain` is one over its capacity."""
    return chain[victim(chain, Retention(policy, len(chain) - 1, every))].position


def grow(positions, retention):
    chain = ()
    for now, position in enumerate(positions):
        chain = thin([*chain, Checkpoint(position, now)], retention)
    return [checkpoint.position for checkpoint in chain]


@pytest.mark.parametrize(
    ("policy", "length", "kept"),
    [
        ("lru", 256, [30, 192, 208, 224, 240, 256]),
        ("log", 256, [30, 80, 128, 224, 240, 256]),
        ("lru", 1024, [30, 960, 976, 992, 1008, 1024]),
        ("log", 1024, [30, 704, 896, 992, 1008, 1024]),
    ],
)
def test_a_conversation_growing_from_a_30k_system_prompt_keeps_the_published_checkpoints(policy, length, kept):
    positions = [30 * K, *range(32 * K, length * K + 1, 16 * K)]
    assert grow(positions, Retention(policy, 6, 16 * K)) == [position * K for position in kept]


def test_lru_spares_a_checkpoint_that_was_resumed_from():
    assert leaver(chain_of(10, 20, 30, 40), "lru") == 20
    assert leaver(chain_of(10, 20, 30, 40, touched=[20]), "lru") == 30


def test_log_halves_the_nearest_widest_gap_when_doubling_reaches_the_first_checkpoint():
    # The first is 500 back, so doubling gives 0, 100, 300. Of the two gaps of 200, the nearer is halved: 200, not 400.
    assert leaver(chain_of(0, 100, 200, 300, 400, 500), "log") == 100


def test_log_breaks_a_tie_by_use_and_then_by_position():
    # The targets are 0 and 100. Whichever of the two goes, the other misses by 20.
    positions = (0, 880, 920, 1000)
    assert leaver(chain_of(*positions, touched=[880, 1000]), "log") == 920
    assert leaver([Checkpoint(position, used=0) for position in positions], "log") == 880


def test_log_spares_the_most_recently_used_however_badly_it_is_placed():
    assert leaver(chain_of(0, 700, 900, 990, 1000), "log") == 990
    assert leaver(chain_of(0, 700, 900, 990, 1000, touched=[990]), "log") == 1000


def test_log_is_lru_beyond_64_checkpoints():
    # The second is far back, where `log` wants one, and the rest are crowded at the end.
    assert leaver(chain_of(0, 5000, *range(9000, 9062)), "log") != 5000
    assert leaver(chain_of(0, 5000, *range(9000, 9063)), "log") == 5000


def test_spread_drops_the_least_recently_used_that_is_not_a_milestone():
    positions = (10, 110, 150, 210, 250, 310, 350)
    assert leaver(chain_of(*positions), "spread") == 150
    assert leaver(chain_of(*positions, touched=[150, 310, 350]), "spread") == 250


def test_spread_counts_the_first_checkpoint_as_the_milestone_of_its_span():
    assert leaver(chain_of(10, 99, 100, 150, 300, 400), "spread") == 99


def test_spread_keeps_the_two_most_recently_used_and_thins_the_most_crowded_milestone():
    # 810 and 820 are no milestones, but recent. The neighbours of 400 are 200 apart; those of 800 come next, at 310.
    assert leaver(chain_of(0, 300, 400, 500, 800, 810, 820), "spread") == 400


def test_spread_keeps_the_deepest_milestone_after_two_branches_further_back():
    assert leaver(chain_of(0, 100, 200, 900, 1000, touched=[100, 200]), "spread") == 900


def test_spread_covers_a_growing_conversation_where_lru_keeps_only_its_end():
    # The arrivals from 300 on push out 50, 150, 250 and 350, which are no milestones. Then go 400, between 300 and 450;
    # 100, the least recently used of three whose neighbours are 200 apart; and 500, between 450 and 550.
    turns = range(0, 601, 50)
    assert grow(turns, Retention("spread", 6, 100)) == [0, 200, 300, 450, 550, 600]
    assert grow(turns, Retention("lru", 6, 100)) == [0, 400, 450, 500, 550, 600]


def test_spread_is_lru_below_a_capacity_of_four():
    assert leaver(chain_of(0, 100, 150, 200, touched=[200, 0]), "spread") == 100
    assert leaver(chain_of(0, 100, 150, 200, 300, touched=[300, 0]), "spread") == 150


@pytest.mark.parametrize("policy", ["log", "spread"])
def test_without_periodic_checkpoints_every_policy_is_lru(policy):
    chain = chain_of(0, 700, 900, 910, 990, 1000)
    assert leaver(chain, policy, every=100) != 700
    assert leaver(chain, policy, every=0) == 700


@every_policy
def test_a_capacity_of_one_keeps_the_newest_checkpoint_and_of_zero_nothing(policy):
    assert grow([10, 20, 30], Retention(policy, 1)) == [30]
    assert grow([10, 20, 30], Retention(policy, 0)) == []


@every_policy
def test_a_tail_checkpoint_is_evicted_first_unless_pinned_or_most_recently_used(policy):
    positions = (0, 690, 695, 700, 900, 1000)
    assert leaver(chain_of(*positions, tail=[900]), policy) == 900
    assert leaver(chain_of(*positions, tail=[900], pinned=[900]), policy) < 900
    assert leaver(chain_of(*positions, tail=[900], touched=[900]), policy) < 900


@every_policy
def test_even_the_newest_checkpoint_is_evicted_before_a_pinned_checkpoint(policy):
    assert leaver(chain_of(0, 100, 200, 300, 400, pinned=[100, 200, 300]), policy) == 400


@every_policy
def test_among_nothing_but_pins_the_least_recently_used_leaves(policy):
    pins = (100, 200, 300, 310)
    assert leaver(chain_of(0, *pins, pinned=pins, touched=[100], tail=[300]), policy) == 200


seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)
checkpoints = st.builds(Checkpoint, st.integers(0, 3000), st.integers(0, 8), st.booleans(), st.booleans())
chains = st.lists(checkpoints, min_size=1, max_size=16, unique_by=lambda c: c.position).map(
    lambda chain: sorted(chain, key=lambda c: c.position)
)
retentions = st.builds(Retention, st.sampled_from(list(POLICIES)), st.integers(2, 8), st.sampled_from([0, 1, 100, 999]))


@seeded
@given(chains, retentions, st.integers(0, 8))
def test_thinning_drops_only_what_exceeds_the_capacity(chain, retention, capacity):
    kept = thin(chain, replace(retention, capacity=capacity))
    assert len(kept) == min(len(chain), capacity)
    assert list(kept) == [checkpoint for checkpoint in chain if checkpoint in kept]


@seeded
@given(chains, retentions)
def test_the_first_checkpoint_is_never_evicted(chain, retention):
    assert thin(chain, retention)[0] == chain[0]


@seeded
@given(chains, retentions)
def test_pinned_checkpoints_fill_the_places_after_the_first_before_any_others(chain, retention):
    pins = sum(checkpoint.pinned for checkpoint in chain[1:])
    kept = sum(checkpoint.pinned for checkpoint in thin(chain, retention)[1:])
    assert kept == min(pins, retention.capacity - 1)
