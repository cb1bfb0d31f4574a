"""What a slot's file would be, what it would cost, and whether it is worth that."""

from dataclasses import replace

import pytest

from milepost.store.budget import IN_PIECES
from milepost.store.limits import Spent
from tests.store.views import MB, NOW, SIZES, held, saved, view_of
from tests.support.prompts import text

CHAIN = held("a", checkpoints=(100, 400, 700, 996))
OLDER = saved("a", held("a", 600))
SIBLING = saved("a", held("a", 600, then=text("z", 100)), trimmable=True)


@pytest.mark.parametrize(("output", "max_tokens"), [(10, 1042), (0, 5096)])
def test_a_draft_s_bound_allows_for_output_that_was_never_counted(output, max_tokens):
    assert view_of().draft(held("a", output=output)).size == SIZES.at_most(max_tokens, 0)


@pytest.mark.parametrize(("made", "counted"), [(0, 4), (6, 6), (50, 8)])
def test_a_draft_s_bound_allows_for_every_checkpoint_that_the_engine_may_hold(made, counted):
    assert view_of().draft(replace(CHAIN, checkpoints_made=made)).size == SIZES.at_most(5096, counted)


@pytest.mark.parametrize(
    ("resumes", "trimmable", "checkpoints"), [("anywhere", True, 0), ("checkpoints", False, 4), ("end", False, 0)]
)
def test_a_draft_resumes_where_the_engine_s_files_do(resumes, trimmable, checkpoints):
    draft = view_of(engine={"resumes": resumes}).draft(CHAIN)
    assert (draft.trimmable, len(draft.checkpoints), draft.synced) == (trimmable, checkpoints, False)


@pytest.mark.parametrize(
    ("scene", "in_pieces"),
    [
        ({}, False),
        ({"has_tiers": True, "budget": 2 * SIZES.at_most(5096, 0)}, True),
        ({"has_tiers": True, "budget": 2 * SIZES.at_most(5096, 0) - 1}, False),
        ({"owns_memory": True, "budget": 1}, True),
    ],
)
def test_a_draft_is_split_only_if_there_is_room_for_its_temporary_copy(scene, in_pieces):
    assert (view_of(**scene).draft(held("a")).hash == IN_PIECES) == in_pieces


def test_strata_s_file_resumes_at_the_last_message_and_is_useless_without_a_checkpoint_there():
    view = view_of(engine={"resumes": "end", "erases": False})
    assert view.draft(held("a", checkpoints=(900,), last_message_end=900)).entry.length == 900
    assert view.draft(held("a", checkpoints=(100,), last_message_end=900)) is None


@pytest.mark.parametrize(
    ("resumes", "output", "output_reused", "is_useful"),
    [("end", 10, False, False), ("end", 10, True, True), ("end", 0, False, True), ("checkpoints", 10, False, True)],
)
def test_a_file_that_resumes_only_after_output_which_comes_back_changed_is_useless(
    resumes, output, output_reused, is_useful
):
    view = view_of(engine={"resumes": resumes})
    view.mirror.output_reused = output_reused
    assert (view.worth_saving(held("a", output=output)) is not None) == is_useful


@pytest.mark.parametrize(("running", "seconds"), [(0, 1.042), (2, 3.126)])
def test_a_save_costs_its_time_again_for_each_request_that_it_holds_up(running, seconds):
    view = view_of()
    view.state.busy_slots = running
    assert view.save_seconds(view.draft(CHAIN)) == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("scene", "whole_files", "further_mb"),
    [
        pytest.param({}, 1, 0, id="the engine's file"),
        pytest.param({"mounted": True}, 1, 40, id="and the checkpoints that thinning moves"),
        pytest.param({"mounted": True, "engine": {"other_folder": True}}, 1, 0, id="out of reach of thinning"),
        pytest.param({"has_tiers": True}, 1, 440, id="and the new pieces"),
        pytest.param({"owns_memory": True}, 0, 420, id="the new pieces alone"),
    ],
)
def test_what_a_save_writes_to_disk(scene, whole_files, further_mb):
    view = view_of(files=[OLDER], capacity=4, **scene)
    draft = view.draft(held("a", checkpoints=(100, 300, 500, 700, 996)))
    assert view.writes(draft) == whole_files * draft.size + further_mb * MB


def least_percent_worth_saving(running=0, spent=0, as_a_whole=False, **scene):
    """Return the least chance of returning at which a conversation of 1,000 tokens is saved."""
    view = view_of(**scene)
    view.state.busy_slots = running
    view.backend.spent = Spent(spent, NOW)
    entry = held("a")
    for percent in range(100):
        pricing = replace(view.pricing, p_return=lambda _, percent=percent: percent / 100)
        if replace(view, pricing=pricing).worth_saving(entry, as_a_whole=as_a_whole):
            return percent
    return None


@pytest.mark.parametrize(
    ("scene", "percent"),
    [
        pytest.param({}, 12, id="1 s to spare 9"),
        pytest.param({"files": [OLDER]}, 28, id="1 s to spare 3.6 more than an older file"),
        pytest.param({"files": [OLDER], "as_a_whole": True}, 12, id="weighed as a whole"),
        pytest.param({"files": [SIBLING], "as_a_whole": True}, 28, id="another branch's file still counts"),
        pytest.param({"running": 1}, 23, id="it holds up a request"),
        pytest.param({"running": 1, "owns_memory": True}, 12, id="but so would the prefill"),
        pytest.param({"files": [OLDER], "owns_memory": True}, 14, id="unsaved turns are prefilled twice"),
        pytest.param({"writes": 40_000 * MB, "spent": 30_000 * MB}, 45, id="a quarter of the write limit is left"),
        pytest.param({"writes": 5_000 * MB}, None, id="its bound is over the write limit"),
        pytest.param({"capacity": 0}, None, id="no checkpoints are wanted"),
    ],
)
def test_a_save_must_be_expected_to_spare_more_than_it_takes(scene, percent):
    assert least_percent_worth_saving(**scene) == percent


def test_nothing_is_saved_while_memory_is_short():
    view = view_of()
    view.store.paused = True
    assert view.worth_saving(held("a")) is None


@pytest.mark.parametrize(("tokens", "is_saved"), [(632, False), (633, True)])
def test_a_few_new_tokens_are_never_worth_a_save(tokens, is_saved):
    assert bool(view_of(files=[OLDER]).worth_saving(held("a", tokens), as_a_whole=True)) == is_saved


@pytest.mark.parametrize(
    ("tokens", "others", "files", "needs_none"),
    [
        pytest.param(1000, [held("b", 400), held("c", 350)], [], True, id="side requests"),
        pytest.param(1000, [held("b", 400), held("c", 351)], [], False, id="rivals"),
        pytest.param(1000, [held("b", used=NOW - 601)], [], True, id="a rival that has gone quiet"),
        pytest.param(268, [], [], False, id="a save too small to matter"),
        pytest.param(15_100, [], [], False, id="minutes of prefill at risk"),
        pytest.param(15_100, [], [OLDER], True, id="less at risk, for its older file"),
    ],
)
def test_a_large_conversation_is_left_to_an_uncontested_prompt_cache(tokens, others, files, needs_none):
    entry = held("a", tokens)
    view = view_of(entry, *others, files=files)
    assert view.can_do_without_save(entry, view.draft(entry)) == needs_none


@pytest.mark.parametrize(
    ("tokens", "p_evicted", "needs_none"), [(1000, 0.1, True), (1000, 0.11, False), (15_100, 0.01, False)]
)
def test_rivals_are_left_to_a_prompt_cache_whose_misses_would_cost_less_than_their_saves(tokens, p_evicted, needs_none):
    entry = held("a", tokens)
    view = view_of(entry, held("b", tokens), p_evicted=p_evicted)
    assert view.can_do_without_save(entry, view.draft(entry)) == needs_none


@pytest.mark.parametrize(
    ("fields", "reuse", "until"),
    [
        ({}, 400, None),
        ({"hash": IN_PIECES}, 400, 401),
        ({"hash": IN_PIECES}, 699, None),
        ({"hash": IN_PIECES, "trimmable": True}, 899, 963),
        ({"hash": IN_PIECES, "trimmable": True}, 900, None),
    ],
)
def test_only_a_split_file_is_cut_and_only_for_a_request_that_parts_from_it_early(fields, reuse, until):
    assert view_of().cut_for(saved("a", CHAIN, **fields), reuse) == until


def test_a_file_without_checkpoints_is_restored_whole():
    assert view_of().cut_for(saved("a", hash=IN_PIECES), 1000) is None


def test_a_restore_is_priced_by_the_bytes_that_it_will_read():
    file = saved("a", CHAIN, mb=2000, hash=IN_PIECES)
    view = view_of(files=[file], capacity=3)
    assert [view.restore_seconds(file, reuse) for reuse in (None, 996, 400)] == pytest.approx([2.002, 2.002, 0.403])
    assert view.restore_seconds(view.draft(CHAIN)) == pytest.approx(1.042)
    assert view_of(mounted=True, capacity=3).restore_seconds(view.draft(CHAIN)) == pytest.approx(1.032)


def test_a_split_file_s_last_two_checkpoints_come_with_the_whole_file():
    file = saved("a", held("a", checkpoints=(50, 100, 400, 700, 996)), hash=IN_PIECES)
    assert [view_of().cut_for(file, reuse) for reuse in (400, 700)] == [401, None]
