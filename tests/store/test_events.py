"""What the store learns from each probe, plan and request."""

from dataclasses import replace

import pytest

from milepost.core.backend_state import BackendState, Rate
from milepost.core.plan import Inspect, Plan, Progress, Restore, Save, Scrub, Thinned, Transfer
from milepost.core.request import Candidate, Clearing, Lease, Usage
from milepost.store.changes import FilesFrozen, FilesJudged, FilesProbed, PressureReported
from milepost.store.limits import DAILY_BYTES, Spent
from milepost.store.store import FOREIGN_CLIENT, CheckpointStore
from tests.store.views import CAPABILITIES, GROUP, MB, NOW, Slots, catalogue_of, held, saved, view_of
from tests.support.prompts import request_for, text

REQUEST = replace(request_for(text("a", 1200)), message_hashes=[5, ord("a"), 7], arrived=NOW)
SAVE = Plan((Save(0, saved("a", mb=500)),))
WRITTEN = {"a": Transfer(1000, 300 * MB, 0.25)}
THINNED = {"a": Thinned((), (), 200 * MB, 40 * MB, 0.125)}
FAILED = Progress(["a"], complete=True)


def carry_out(view, plan, progress):
    view.store.catalogue.reserve(1, plan)
    view.store.plan_ended(view.state, 1, plan, progress, NOW)


def end_restored_request(view, usage, reuse=1000):
    candidate = Candidate(reuse, backend="x", plan=Plan((Restore(0, saved("a")),)))
    view.store.request_ended(Lease(1, REQUEST, candidate, NOW, progress=Progress(restored=True)), REQUEST, usage, NOW)


def is_on(view):
    return view.store.view(view.state, view.pricing) is not None


@pytest.mark.parametrize(
    ("scene", "splits"),
    [
        ({"has_tiers": True}, True),
        ({}, False),
        ({"has_tiers": True, "engine": {"other_folder": True}}, False),
        ({"has_tiers": True, "engine": {"resumes": "end"}}, False),
        ({"owns_memory": True, "engine": {"resumes": None}}, True),
    ],
)
def test_files_are_split_only_where_the_tiers_can_reach_and_cut_them(scene, splits):
    store = view_of(**scene).store
    assert (store.splits("x"), store.splits("unknown")) == (splits, False)


def test_a_group_whose_files_could_not_be_split_keeps_them_whole():
    store = view_of(has_tiers=True).store
    store.kept_whole.add(GROUP.id)
    assert not store.splits("x")


@pytest.mark.parametrize(
    ("tokens", "adapters", "waits_for"), [(1032, (), None), (1033, (), "probe"), (1032, (1.0,), "probe")]
)
def test_a_request_waits_for_a_backend_s_group_only_if_it_could_do_harm_without(tokens, adapters, waits_for):
    view = view_of(None, held("b", tokens), files=[saved("b")], engine={"adapters": adapters})
    view.mirror.offers = [Candidate()]
    assert view.store.candidates(view.state, REQUEST, view.pricing)[0].ready
    view.store.reset("x")
    assert view.store.candidates(view.state, REQUEST, view.pricing)[0].waits_for == waits_for


@pytest.mark.parametrize(
    ("disconnected", "off_until", "waits_for"), [(False, NOW, "probe"), (True, NOW, None), (False, NOW + 1, None)]
)
def test_a_new_engine_is_waited_for_if_any_group_has_the_request_s_file(disconnected, off_until, waits_for):
    view = view_of(files=[saved("a")])
    view.mirror.offers = [Candidate()]
    view.store.reset("x")
    view.store.disconnected = disconnected
    view.backend.off_until = off_until
    assert view.store.candidates(view.state, REQUEST, view.pricing)[0].waits_for == waits_for


def test_while_the_files_are_frozen_a_request_gets_only_its_scrub():
    view = view_of()
    for quiet_until in (NOW + 1, NOW - 1):
        view.store.apply(FilesFrozen(quiet_until), {}, NOW)
    assert not is_on(view)
    assert view.store.plan(view.state, REQUEST, Candidate(clearing=Clearing((1,), 2)), view.pricing) == Plan(
        (Scrub(2),)
    )
    assert view.store.plan(view.state, REQUEST, Candidate(), view.pricing) is None


@pytest.mark.parametrize(("adapters", "is_run"), [((), False), ((1.0,), True)])
def test_an_empty_plan_is_run_only_to_check_adapters(adapters, is_run):
    view = view_of(engine={"adapters": adapters})
    assert (view.store.plan(view.state, REQUEST, Candidate(), view.pricing) is not None) == is_run


def test_a_save_in_progress_counts_twice_against_the_write_limit():
    view = view_of(writes=4000 * MB)
    view.catalogue.reserve(1, SAVE)
    assert view.store.allowance(view.backend, NOW).bytes_left == 3000 * MB


@pytest.mark.parametrize(("other_folder", "bytes_left"), [(False, float("inf")), (True, DAILY_BYTES / 4)])
def test_the_daily_limit_spares_only_an_engine_that_saves_to_the_folder_in_ram(other_folder, bytes_left):
    view = view_of(writes=None, engine={"other_folder": other_folder})
    view.store.in_ram = True
    assert view.store.allowance(view.backend, NOW).bytes_left == bytes_left


@pytest.mark.parametrize(
    ("progress", "owns_memory", "spent_mb"),
    [
        (Progress(["a"], WRITTEN, thinned=THINNED), False, 340),
        (Progress(["a"], WRITTEN, thinned=THINNED), True, 40),
        (FAILED, False, 500),
        (FAILED, True, 0),
        (Progress(["another"]), False, 0),
    ],
)
def test_what_reached_a_disk_is_spent_and_a_failed_save_counts_in_full(progress, owns_memory, spent_mb):
    carry_out(view := view_of(owns_memory=owns_memory), SAVE, progress)
    assert view.backend.spent.size == spent_mb * MB


def test_a_save_s_time_includes_its_thinning():
    view = view_of()
    view.backend.saving = Rate()
    carry_out(view, SAVE, Progress(["a"], WRITTEN, thinned=THINNED))
    assert view.backend.saving == Rate(300 * MB, 0.375)


@pytest.mark.parametrize(
    ("between", "stays_on"),
    [
        pytest.param(FAILED, False, id="a third failure"),
        pytest.param(Progress(["a"], WRITTEN, complete=True), True, id="a success"),
        pytest.param(Progress(["a"]), True, id="a plan that was cut short"),
        pytest.param(replace(FAILED, foreign_client_seen=True), True, id="another client's doing"),
    ],
)
def test_three_failed_saves_in_a_row_switch_the_store_off(between, stays_on):
    view = view_of()
    for progress in (FAILED, between, FAILED):
        carry_out(view, SAVE, progress)
    assert is_on(view) == stays_on
    assert (("x", FOREIGN_CLIENT) in view.store.notices) == between.foreign_client_seen


@pytest.mark.parametrize(
    ("restored", "until", "timed", "stays"),
    [(True, None, True, True), (True, 400, False, True), (None, None, False, True), (False, None, False, False)],
)
def test_only_a_whole_restore_is_timed_and_only_a_failed_one_drops_its_file(restored, until, timed, stays):
    view = view_of(files=[saved("a")])
    carry_out(view, Plan((Restore(0, saved("a"), until),)), Progress(restored=restored, restore_seconds=0.5))
    assert (view.backend.restoring == Rate(1000 * MB, 0.5), "a" in view.catalogue.files) == (timed, stays)


@pytest.mark.parametrize(("complete", "longest_pause"), [(True, 30.0), (False, 1.0)])
def test_slots_have_outlasted_a_pause_only_if_their_inspection_passed(complete, longest_pause):
    carry_out(view := view_of(), Plan((Inspect(30.0),)), Progress(complete=complete))
    assert view.backend.longest_pause == longest_pause


def test_a_file_counts_as_used_from_the_start_of_its_restore():
    view = view_of(files=[saved("a", held("a", used=1.0))])
    for name in "ab":
        view.store.begin(Lease(1, REQUEST, Candidate(backend="x"), NOW), Plan((Restore(0, saved(name)),)))
    assert [file.entry.used for file in view.catalogue.files.values()] == [NOW]


@pytest.mark.parametrize(("output", "times", "stays"), [(0, 1, False), (5, 1, True), (5, 2, False)])
def test_a_file_whose_request_broke_off_gets_a_second_chance_only_if_output_began(output, times, stays):
    view = view_of(files=[saved("a")])
    for _ in range(times):
        end_restored_request(view, Usage(reached=0, output=output))
    assert ("a" in view.catalogue.files) == stays


@pytest.mark.parametrize(
    ("reuse", "cached", "works", "stays_on"),
    [(1000, 500, True, True), (1000, 499, False, False), (129, 0, False, False), (128, 0, False, True)],
)
def test_a_first_restore_must_spare_half_of_what_was_expected_unless_that_was_little(reuse, cached, works, stays_on):
    end_restored_request(view := view_of(), Usage(reached=1200, reported_cached=cached), reuse)
    assert (view.backend.restores_work, is_on(view)) == (works, stays_on)


@pytest.mark.parametrize(("session", "reached", "key"), [(ord("a"), 1200, 7), (ord("a"), 0, ord("a")), (9, 1200, 9)])
def test_a_conversation_s_last_file_follows_its_unsaved_turns(session, reached, key):
    view = view_of(files=[saved("root", held("a", 100)), saved("a", replace(held("a"), last_message_hash=session))])
    view.store.request_ended(Lease(1, REQUEST, Candidate(backend="x"), NOW), REQUEST, Usage(reached), NOW)
    assert [file.entry.last_message_hash for file in view.catalogue.files.values()] == [ord("a"), key]


@pytest.mark.parametrize(
    ("change", "absorbs", "keeps_speed", "longest_pause"),
    [
        ({}, None, True, 30),
        ({"instance": "pid 2"}, None, True, 1),
        ({"group": "h"}, None, False, 1),
        ({"group": "h"}, "g", True, 30),
    ],
)
def test_a_probe_keeps_what_was_learnt_of_the_same_files_and_the_same_process(
    change, absorbs, keeps_speed, longest_pause
):
    view = view_of()
    view.backend.longest_pause = 30.0
    view.backend.spent = Spent(5, NOW)
    capabilities = replace(CAPABILITIES, **change)
    view.store.apply(FilesProbed("x", capabilities, replace(GROUP, id=capabilities.group), absorbs), {}, NOW)
    backend = view.store.backends["x"]
    assert (bool(backend.saving.value), backend.longest_pause) == (keeps_speed, longest_pause)
    assert (backend.spent, view.catalogue.revision) == (Spent(5, NOW), 1)


@pytest.mark.parametrize(
    ("change", "calibrations", "restored"),
    [
        ({}, [(False, MB, 10 * MB)], True),
        ({"resumes": "anywhere", "erases": False}, [(True, MB, 10 * MB)], False),
        ({"resumes": None}, [], False),
    ],
)
def test_a_measuring_probe_tells_the_mirror_of_the_model_and_shows_that_restores_work(change, calibrations, restored):
    view = view_of()
    told = []
    view.mirror.calibrate = lambda *model: told.append(model)
    view.store.apply(FilesProbed("x", replace(CAPABILITIES, **change), GROUP), {"x": view.state}, NOW)
    assert (told, view.backend.restores_work) == (calibrations, restored)


@pytest.mark.parametrize(("backend", "left"), [(None, []), ("x", ["b"]), ("unknown", ["a", "b"])])
def test_pressure_on_one_backend_drops_only_its_group_s_files(backend, left):
    view = view_of(files=[saved("a"), saved("b", group="h")])
    assert view.store.apply(PressureReported("critical", backend), {}, NOW) == 2 - len(left)
    assert list(view.catalogue.files) == left


def test_a_snapshot_carries_all_that_replicas_share_and_outlasts_the_store_that_it_came_from():
    store = view_of(files=[saved("b")]).store
    store.catalogue.reserve(1, SAVE)
    store.catalogue.spent[""] = Spent(5, NOW)
    store.quiet_until = 7.0
    snapshot = store.snapshot()
    store.reset("x")
    store.empty()
    assert (store.backends, store.catalogue.size, store.catalogue.revision) == ({}, 0, 2)

    replica = CheckpointStore(store.limits)
    replica.apply(snapshot, {}, NOW)
    assert (replica.catalogue.names, replica.catalogue.spent) == ({"a", "b"}, {"": Spent(5, NOW)})
    assert (replica.quiet_until, replica.backends["x"].group(NOW)) == (7.0, GROUP.id)


def test_a_restored_file_stays_once_its_request_has_been_prefilled():
    end_restored_request(view := view_of(files=[saved("a")]), Usage(reached=1200))
    assert list(view.catalogue.files) == ["a"]


def test_a_backend_that_the_store_has_not_heard_of_has_no_files_and_holds_no_request():
    view = view_of()
    stranger = BackendState("unknown", Slots([held("a")]))
    assert view.store.view(stranger, view.pricing) is None
    assert (view.store.is_pending("unknown"), view.store.has_unsaved(stranger)) == (False, False)


def test_no_request_waits_for_a_group_while_the_other_replicas_cannot_be_heard():
    store = view_of().store
    store.reset("x")
    store.disconnected = True
    assert not store.is_pending("x")


def test_files_that_a_replica_reports_are_taken_in_and_then_judged_synced_or_lost():
    store = view_of().store
    store.apply(catalogue_of(*(saved(name, synced=False) for name in "abc")).contents(), {}, NOW)
    store.apply(FilesJudged(synced=("a",), lost=("b",)), {}, NOW)
    assert {name: file.synced for name, file in store.catalogue.files.items()} == {"a": True, "c": False}


def test_a_probe_that_finds_two_groups_to_be_one_moves_the_files():
    view = view_of(files=[saved("a")])
    view.store.apply(FilesProbed("x", replace(CAPABILITIES, group="h"), replace(GROUP, id="h"), absorbs="g"), {}, NOW)
    assert (view.catalogue.files["a"].group, list(view.catalogue.groups)) == ("h", ["h"])
