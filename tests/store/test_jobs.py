"""Which slots are saved or emptied with no request to serve, and when."""

import pytest

from milepost.core.backend_state import Rate
from milepost.core.plan import Discard, Erase
from milepost.core.protocols import Capacity
from milepost.core.request import Candidate, Lease
from milepost.store.jobs import Job, may_save_all, next_save_bytes, plan_job
from tests.store.views import NOW, SIZES, dropped, held, saved, view_of
from tests.support.prompts import request_for, text


def slots_saved(view, job=Job.IDLE):
    return [save.slot for save in plan_job(view, job).saves]


@pytest.mark.parametrize(
    ("tokens", "pause", "slots"),
    [(1490, 0, [0]), (1500, 0, []), (2000, 20, []), (2000, 21, [0]), (10_000, 44, []), (10_000, 45, [0])],
)
def test_a_long_save_waits_for_a_pause_of_ten_times_its_length_or_45_seconds(tokens, pause, slots):
    assert slots_saved(view_of(held("a", tokens), pause=pause)) == slots


@pytest.mark.parametrize(("age", "slots"), [(44, []), (45, [0])])
def test_a_brief_save_starts_at_once_only_if_the_last_is_45_seconds_old(age, slots):
    assert slots_saved(view_of(held("a"), files=[saved("a", held("a", 500), saved_at=NOW - age)])) == slots


@pytest.mark.parametrize(("tokens", "in_ram", "slots"), [(1000, False, [0]), (2000, False, []), (2000, True, [0])])
def test_an_unmeasured_disk_is_taken_to_be_four_times_slower_than_ram(tokens, in_ram, slots):
    view = view_of(held("a", tokens), owns_memory=in_ram)
    view.backend.saving = Rate()
    assert slots_saved(view) == slots


@pytest.mark.parametrize(
    ("saved_tokens", "scene", "slots"),
    [
        (749, {}, [0]),
        (750, {"pause": 100}, []),
        (750, {"has_tiers": True, "pause": 44}, []),
        (750, {"has_tiers": True, "pause": 45}, [0]),
        (750, {"owns_memory": True}, [0]),
    ],
)
def test_a_conversation_that_is_mostly_saved_is_seldom_written_to_a_disk_again(saved_tokens, scene, slots):
    assert slots_saved(view_of(held("a"), files=[saved("a", held("a", saved_tokens))], **scene)) == slots


def test_a_pause_saves_one_slot_at_a_time_and_passes_over_those_that_need_none():
    assert slots_saved(view_of(None, held("a"), held("b"), held("c"), files=[saved("a")])) == [2]


@pytest.mark.parametrize(
    ("tokens", "last_pause", "scene", "slots"),
    [
        pytest.param(1000, 2.0, {}, [1], id="large and brief"),
        pytest.param(1000, 2.0, {"files": [saved("a", held("a", 960))]}, [1], id="little is new"),
        pytest.param(1000, 2.0, {"files": [saved("a")]}, [], id="nothing is new"),
        pytest.param(1000, 1.9, {}, [], id="the client does not pause"),
        pytest.param(1000, 2.0, {"owns_memory": False}, [], id="the engine saves to a disk"),
        pytest.param(2000, 2.0, {}, [], id="not brief"),
    ],
)
def test_a_large_but_brief_save_follows_the_reply_of_a_client_that_pauses(tokens, last_pause, scene, slots):
    view = view_of(held("s", 268), held("a", tokens), **{"owns_memory": True, **scene})
    view.state.last_pause = last_pause
    assert slots_saved(view, Job.REPLIED) == slots


@pytest.mark.parametrize(
    ("quiet_for", "unsaved", "pooled", "owns_memory", "steps"),
    [
        (300, 32, True, True, (Erase(0),)),
        (299, 32, True, True, ()),
        (300, 33, True, True, ()),
        (300, 32, False, True, ()),
        (300, 32, True, False, ()),
    ],
)
def test_a_saved_conversation_that_has_gone_quiet_leaves_a_shared_pool(quiet_for, unsaved, pooled, owns_memory, steps):
    quiet = held("a", 1000 + unsaved, used=NOW - quiet_for)
    view = view_of(quiet, held("b"), files=[saved("a"), saved("b")], owns_memory=owns_memory)
    view.mirror.capacity = Capacity(pooled=pooled)
    view.store.paused = True  # or the unsaved tokens would be saved first
    assert plan_job(view, Job.IDLE).steps == steps


def test_before_a_stop_the_latest_conversation_is_saved_first():
    view = view_of(held("a", used=2.0), held("b", used=3.0), held("c", used=1.0), held("d"), files=[saved("d")])
    assert slots_saved(view, Job.LEAVING) == [1, 0, 2]


@pytest.mark.parametrize(("empty_slots", "slot"), [([], 2), ([None], 3)])
def test_a_purge_blanks_files_by_way_of_the_slot_that_costs_least_to_lose(empty_slots, slot):
    entries = [held("a", 100), held("b"), held("c", 500), *empty_slots]
    view = view_of(*entries, files=[saved("b"), saved("c", entries[2])], tombstones=[dropped("old", 5)])
    assert plan_job(view, Job.PURGE).steps == (Discard(dropped("old", 5), slot),)


@pytest.mark.parametrize(("tokens", "pause", "may"), [(700, 0, True), (800, 16, False), (800, 17, True)])
def test_the_saves_before_a_probe_are_timed_together(tokens, pause, may):
    assert may_save_all(view_of(held("a", tokens), held("b", tokens), pause=pause)) == may


def test_the_next_save_is_as_large_as_the_longest_unsaved_or_running_conversation():
    view = view_of(held("a", 1032), held("b", 500), files=[saved("a")])
    assert next_save_bytes(view) == SIZES.at_most(500, 8)
    view.state.start(Lease(1, request_for(text("c", 100)), Candidate(), NOW))
    assert next_save_bytes(view) == SIZES.at_most(100 + 4096, 8)
