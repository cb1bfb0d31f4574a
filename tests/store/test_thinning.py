"""Which checkpoints of one file stay."""

from dataclasses import replace

import pytest

from milepost.core.entry import Entry
from milepost.core.retention import Checkpoint
from milepost.store.limits import StoreLimits
from milepost.store.thinning import is_about_to_drop, kept_checkpoints, thinned_files, with_checkpoints
from milepost.store.tree import FileTree
from tests.store.views import NOW, held, saved
from tests.support.prompts import prompt, text

ENTRY = Entry(prompt(text("a", 12_000), system_end=1_000, boundaries=range(1_000, 12_000, 1_000)), 0.0)
TURNS = [*range(1_000, 12_000, 1_000), 11_996]


def catalogue_kept(positions, entry=ENTRY, **rules):
    return kept_checkpoints(positions, entry, StoreLimits(**rules), context=262_144)


@pytest.mark.parametrize(
    ("policy", "middle"),
    [("lru", [8_000, 9_000, 10_000]), ("log", [5_000, 7_000, 9_000]), ("spread", [5_000, 7_000, 9_000])],
)
def test_each_policy_chooses_among_the_checkpoints_between_the_system_prompt_and_the_last_two(policy, middle):
    assert catalogue_kept(TURNS, policy=policy) == [1_000, *middle, 11_000, 11_996]


def test_spread_keeps_milestones_as_far_apart_as_the_engine_left_them():
    milestones, recent = [1_000, 2_100, 3_200, 4_300], [*range(4_400, 5_000, 100)]
    assert catalogue_kept([*milestones, *recent], policy="spread") == [*milestones, 4_800, 4_900]


def test_thinning_keeps_the_checkpoint_at_the_system_prompt_s_end_and_not_the_engine_s_first():
    assert catalogue_kept([798, *TURNS], capacity=3) == [1_000, 11_000, 11_996]


def test_a_checkpoint_well_inside_the_system_prompt_stays_beside_the_checkpoint_at_its_end():
    assert catalogue_kept([300, *TURNS], capacity=4) == [300, 1_000, 11_000, 11_996]


@pytest.mark.parametrize(("tail", "capacity", "stays"), [(False, 6, False), (True, 6, True), (True, 4, False)])
def test_a_tail_checkpoint_stays_only_if_configured_and_is_evicted_first(tail, capacity, stays):
    found = catalogue_kept([1_000, 2_000, 11_484, 11_800, 11_996], tail=tail, capacity=capacity)
    assert found == [1_000, 2_000, *[11_484] * stays, 11_800, 11_996]


def test_the_checkpoint_that_a_cut_placed_for_the_next_turn_stays_and_the_cut_s_other_one_goes():
    positions = [1_000, 4_000, 7_000, 9_988, 10_500, 11_800, 11_996]
    entry = Entry(ENTRY.prompt, 0.0, checkpoints=(Checkpoint(10_500, 0.0, pinned=True),))
    assert catalogue_kept(positions, entry, capacity=4) == [1_000, 10_500, 11_800, 11_996]
    assert 9_988 not in catalogue_kept(positions, entry, capacity=14)


def test_a_tool_loop_keeps_the_one_checkpoint_before_the_last():
    assert catalogue_kept([1_000, 5_000, 11_484, 11_996], capacity=3) == [1_000, 11_484, 11_996]


def test_the_engine_s_positions_are_moved_onto_the_messages_of_a_miscounted_prompt():
    estimated = Entry(ENTRY.prompt, 0.0, checkpoints=(Checkpoint(11_996, 0.0),), exact=False)
    assert catalogue_kept([1_007, 4_990, 5_996, 11_996], estimated, capacity=3) == [1_007, 5_996, 11_996]
    assert [each.position for each in with_checkpoints(estimated, [1_007, 11_996]).checkpoints] == [1_000, 11_996]


def test_the_tail_checkpoint_goes_first_whatever_the_engine_s_batch_size():
    positions, limits = [1_000, 6_000, 11_740, 11_900, 11_996], StoreLimits()
    assert kept_checkpoints(positions, ENTRY, limits, 262_144) == positions
    assert kept_checkpoints(positions, ENTRY, limits, 262_144, tail=260) == [1_000, 6_000, 11_900, 11_996]


@pytest.mark.parametrize(
    ("checkpoints", "saved_tokens", "max_checkpoints", "is_due"),
    [
        pytest.param((500, 9_000, 18_000, 27_000), 499, 6, True, id="a turn may overfill the list"),
        pytest.param((500, 9_000, 18_000, 27_000), 499, 7, False, id="it has room for a turn"),
        pytest.param((500, 9_000, 18_000, 27_000), 500, 6, False, id="a save has caught the first"),
        pytest.param((500, 8_692, 18_000, 27_000), 499, 6, False, id="a close one goes first"),
        pytest.param((500, 9_000, 18_000), 499, 3, False, id="a list that is always full"),
    ],
)
def test_a_save_is_due_just_before_the_engine_drops_its_first_checkpoint(
    checkpoints, saved_tokens, max_checkpoints, is_due
):
    assert is_about_to_drop(held("a", checkpoints=checkpoints), saved_tokens, max_checkpoints) == is_due


@pytest.mark.parametrize(
    ("pinned_until", "fork", "leaving"), [(NOW, 0, [200, 300]), (NOW + 1, 0, [300, 400]), (NOW, 200, [300])]
)
def test_a_row_of_files_is_thinned_but_for_pins_and_the_start_that_another_branch_needs(pinned_until, fork, leaving):
    chain = [saved(str(tokens), held("a", tokens, used=tokens)) for tokens in (100, 200, 300, 400)]
    chain[1] = replace(chain[1], pinned_until=pinned_until)
    tree = FileTree([*chain, saved("branch", held("a", fork, then=[1]))])
    thinned = thinned_files(chain, saved("a"), tree, StoreLimits("lru", capacity=3), None, NOW)
    assert [file.position for file in thinned] == leaving
