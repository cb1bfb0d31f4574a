"""The steps that carry out a winning candidate."""

from dataclasses import replace

import pytest

from milepost.core.plan import Discard, Erase, Restore, Scrub
from milepost.core.request import Candidate, Clearing, FileWork
from milepost.store.budget import IN_PIECES
from milepost.store.planner import plan_files, plan_request
from tests.store.views import GROUP, MB, dropped, held, saved, view_of
from tests.support.prompts import request_for, text

REQUEST = request_for(text("a", 1200))
CHAIN = held("a", checkpoints=(50, 100, 400, 700, 996))
TOMBSTONES = [dropped("x", 300), dropped("y", 200), dropped("z", 100)]


def discards(plan):
    return [(step.tombstone.name, step.slot) for step in plan.steps if isinstance(step, Discard)]


def slots_saved(plan):
    return [save.slot for save in plan.saves]


def drafts_of(*mbs):
    """Return a draft for each slot, where a later slot was used later."""
    return [(slot, saved("", held("pqr"[slot], used=10.0 + slot), mb=mb)) for slot, mb in enumerate(mbs)]


@pytest.mark.parametrize(
    ("erases", "clearing"), [(True, (Erase(1), Scrub(2))), (False, (Scrub(2),))], ids=["llama.cpp", "cannot erase"]
)
def test_slots_are_saved_before_they_are_cleared_and_the_restore_comes_last(erases, clearing):
    file = saved("a", CHAIN)
    winner = Candidate(996, slot=0, clearing=Clearing((1,), 2), files=FileWork(file, tuple(drafts_of(10))))
    plan = plan_request(view_of(files=[file], engine={"erases": erases}), REQUEST, winner)
    assert (plan.steps, plan.reserved) == ((*plan.saves, *clearing, Restore(0, file)), 10 * MB)


@pytest.mark.parametrize(
    ("reuse", "files", "pause", "steps"),
    [(500, [saved("a")], 2, ("inspect",)), (500, [saved("a")], 1, ()), (500, [], 2, ()), (0, [saved("a")], 2, ())],
)
def test_a_cache_that_may_have_slept_is_inspected_only_if_a_file_could_take_its_place(reuse, files, pause, steps):
    assert plan_request(view_of(files=files, pause=pause), REQUEST, Candidate(reuse)).step_names == steps


@pytest.mark.parametrize(
    ("reuse", "resumes", "primes"), [(951, "checkpoints", True), (952, "checkpoints", False), (0, "anywhere", False)]
)
def test_tools_are_primed_only_if_they_are_long_and_the_model_needs_checkpoints(reuse, resumes, primes):
    view = view_of(engine={"resumes": resumes})
    assert plan_request(view, replace(REQUEST, primer=3000), Candidate(reuse)).primes == primes


@pytest.mark.parametrize(
    ("reuse", "hint", "restore", "blanked"),
    [(0, 0, None, [("z", 0)]), (0, None, None, []), (10, 0, None, []), (10, None, saved("a"), [("z", 0)])],
)
def test_files_are_blanked_only_by_way_of_a_slot_that_is_sure_to_be_overwritten(reuse, hint, restore, blanked):
    winner = Candidate(reuse, hint=hint, slot=0, files=FileWork(restore, tuple(drafts_of(10))))
    assert discards(plan_request(view_of(tombstones=TOMBSTONES), REQUEST, winner)) == blanked


@pytest.mark.parametrize(
    ("scene", "spare_slot", "discarded", "drops"),
    [
        ({}, 5, [("a", 5), ("z", 5)], ("a",)),
        ({}, None, [], ()),
        ({"engine": {"erases": False}}, 5, [], ()),
        ({"mounted": True}, 5, [("z", None)], ()),
    ],
)
def test_headroom_is_freed_only_where_files_have_to_be_blanked_and_can_be(scene, spare_slot, discarded, drops):
    files = [saved("a", held("a", used=1.0), mb=490), saved("b", mb=480)]
    view = view_of(files=files, tombstones=[dropped("z", 100)], budget=1000 * MB, **scene)
    plan = plan_files(view, [], spare_slot)
    assert (discards(plan), plan.drops) == (discarded, drops)


def test_a_save_that_waits_for_room_has_every_dropped_file_blanked_and_holds_up_no_other():
    plan = plan_files(view_of(tombstones=TOMBSTONES, budget=700 * MB), drafts_of(500, 50), 5, sparing=1)
    assert (slots_saved(plan), discards(plan)) == ([1], [("y", 5), ("z", 5)])


def test_only_the_files_in_an_engine_s_own_folder_are_blanked():
    view = view_of(tombstones=[dropped("near", 1, "h"), dropped("far", 1, "i")])
    view.catalogue.groups["h"] = replace(GROUP, id="h", members=("x", "y"))
    view.catalogue.groups["i"] = replace(GROUP, id="i", members=("y",))
    assert discards(plan_files(view, [], 0)) == [("near", 0)]


@pytest.mark.parametrize(
    ("mbs", "slots"), [((2000, 50), [1]), ((50, 2000), [0]), ((600, 600), [1]), ((50, 600, 600), [0, 2])]
)
def test_a_draft_that_does_not_fit_costs_no_file_and_no_other_draft_its_place(mbs, slots):
    plan = plan_files(view_of(files=[saved("a", held("a", used=1.0), mb=10)], budget=1000 * MB), drafts_of(*mbs), None)
    assert (slots_saved(plan), plan.drops) == (slots, ())


def test_the_saves_of_one_plan_keep_within_the_write_limit_together():
    assert slots_saved(plan_files(view_of(writes=800 * MB), drafts_of(400, 400, 1), None)) == [0, 1]


@pytest.mark.parametrize(("budget_mb", "drops"), [(900, ()), (899, ("a",))])
def test_files_go_when_no_room_is_left_for_a_temporary_copy(budget_mb, drops):
    files = [saved("a", held("a", used=1.0), mb=300, hash=IN_PIECES), saved("b", mb=300, hash=IN_PIECES)]
    assert plan_files(view_of(files=files, budget=budget_mb * MB), [], None).drops == drops


@pytest.mark.parametrize(("is_restored", "replaces"), [(False, ("a",)), (True, ())])
def test_a_save_replaces_its_conversation_s_last_file_unless_the_plan_restores_that(is_restored, replaces):
    older = saved("a", held("a", 500))
    restore = older if is_restored else None
    (save,) = plan_files(view_of(files=[older]), [(0, saved("", held("a")))], None, restore=restore).saves
    assert save.replaces == replaces


@pytest.mark.parametrize(("kind", "drops", "unlinked"), [("", ("a",), []), (IN_PIECES, ("b",), [("b", None)])])
def test_the_file_to_restore_outlasts_the_plan_s_own_evictions(kind, drops, unlinked):
    files = [saved("a", held("a", used=1.0), mb=500, hash=kind), saved("b", held("b", used=2.0), mb=400)]
    view = view_of(files=files, budget=1000 * MB, mounted=True, owns_memory=True)
    plan = plan_files(view, drafts_of(300), None, restore=files[0])
    assert (plan.drops, discards(plan)) == (drops, unlinked)


@pytest.mark.parametrize(
    ("entry", "trimmable", "reuse", "until", "length", "checkpoints"),
    [
        pytest.param(CHAIN, False, 996, None, 1000, [700, 996], id="whole"),
        pytest.param(CHAIN, False, 400, 401, 400, [], id="at a checkpoint"),
        pytest.param(CHAIN, True, 400, 464, 464, [], id="anywhere"),
        pytest.param(replace(CHAIN, exact=False), False, 400, 465, 400, [], id="estimated"),
    ],
)
def test_a_split_file_is_described_as_the_slot_will_hold_it(entry, trimmable, reuse, until, length, checkpoints):
    file = saved("a", entry, hash=IN_PIECES, trimmable=trimmable)
    restore = plan_request(view_of(files=[file]), REQUEST, Candidate(reuse, slot=0, files=FileWork(file))).restore
    assert (restore.until, restore.file.entry.length, restore.file.checkpoints) == (until, length, checkpoints)


@pytest.mark.parametrize(("tokens", "until"), [(1200, None), (500, 401)])
def test_a_file_is_not_cut_for_its_own_next_turn_on_the_word_of_an_estimate(tokens, until):
    file = saved("a", CHAIN, hash=IN_PIECES)
    request = replace(request_for(text("a", tokens)), exact=False)
    assert plan_request(view_of(), request, Candidate(400, slot=0, files=FileWork(file))).restore.until == until
