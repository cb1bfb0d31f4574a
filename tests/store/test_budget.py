"""Which files give way to new ones, and what the folder holds on the way."""

from dataclasses import replace

import pytest

from milepost.core.plan import Discard, Plan, Restore, Save
from milepost.core.slot_files import BLANK_BYTES, Tombstone
from milepost.store.budget import IN_PIECES, FolderPlan, evictions, promised_bytes, room_for_copies, whole_bytes
from milepost.store.limits import StoreLimits
from tests.store.views import GROUP, MB, NOW, catalogue_of, dropped, held, saved

MARKED = replace(GROUP, marker_bytes=MB)


def used_at(used, name, tokens=100, **fields):
    """Return a file of the conversation whose letter its name starts with."""
    return saved(name, held(name[0], tokens, used=used), **fields)


def evicted(catalogue, budget, drafts=(), entries=64, replaced=None, **options):
    limits = StoreLimits(budget=budget, entries=entries)
    return {file.name for file in evictions(catalogue, limits, drafts, replaced=replaced or {}, now=NOW, **options)}


def test_pieces_that_a_save_takes_over_are_promised_once():
    catalogue = catalogue_of(
        saved("a", mb=100, hash=IN_PIECES), saved("b", mb=20), tombstones=[dropped("old", 3)], groups=[MARKED]
    )
    catalogue.reserve(1, Plan((Save(0, saved("a2", held("a"), mb=500, hash=IN_PIECES), replaces=("a", "b", "gone")),)))
    assert (whole_bytes(catalogue), promised_bytes(catalogue)) == (24 * MB, 524 * MB)


@pytest.mark.parametrize(("budget_mb", "room_mb"), [(300, 200), (299, 20), (29, 0)])
def test_room_is_kept_for_copies_of_the_largest_split_file_that_could_have_them(budget_mb, room_mb):
    files = [saved("a", mb=100, hash=IN_PIECES), saved("b", mb=10, hash=IN_PIECES), saved("c", mb=50)]
    assert room_for_copies(files, budget_mb * MB, copies=2) == room_mb * MB


@pytest.mark.parametrize(("budget_mb", "gone"), [(300, set()), (299, {"b"}), (199, {"b", "c"})])
def test_the_least_recently_used_files_go_until_the_rest_fit(budget_mb, gone):
    assert evicted(catalogue_of(used_at(3, "a"), used_at(1, "b"), used_at(2, "c")), budget_mb * MB) == gone


def test_too_many_conversations_lose_the_least_recently_used_and_not_the_start_that_they_share():
    root = used_at(0, "a0", 50)
    branches = [saved(name, held("a", 50, then=[used], used=used)) for name, used in (("x", 3), ("y", 1), ("z", 2))]
    assert evicted(catalogue_of(root, *branches), 1000 * MB, entries=3) == set()
    assert evicted(catalogue_of(root, *branches), 1000 * MB, entries=1) == {"y", "z"}
    assert evicted(catalogue_of(root, *branches), 152 * MB - 1, entries=2) == {"y", "a0"}


def test_files_that_are_pinned_spared_or_being_restored_stay_even_over_the_budget():
    restored = used_at(1, "c")
    catalogue = catalogue_of(
        used_at(1, "a", pinned_until=NOW + 1), used_at(1, "b"), restored, used_at(2, "d", pinned_until=NOW)
    )
    catalogue.reserve(1, Plan((Restore(0, restored),)))
    assert evicted(catalogue, 0, [used_at(3, "new")], entries=1, sparing=["b"]) == {"d", "new"}


@pytest.mark.parametrize(
    ("kind", "budget_mb", "gone"),
    [("", 400, set()), ("", 399, {"a"}), (IN_PIECES, 300, set()), (IN_PIECES, 299, {"b"})],
)
def test_the_file_that_a_draft_replaces_goes_first_unless_the_draft_needs_its_pieces(kind, budget_mb, gone):
    older = used_at(2, "a", hash=kind)
    draft = used_at(3, "a2", 200, hash=kind)
    assert evicted(catalogue_of(older, used_at(1, "b")), budget_mb * MB, [draft], replaced={draft: [older]}) == gone


def test_markers_blanked_files_and_saves_in_progress_take_their_room_first():
    catalogue = catalogue_of(used_at(1, "a"), tombstones=[dropped("x", 7), dropped("y", 7)], groups=[MARKED])
    catalogue.reserve(1, Plan((Save(0, saved("b", mb=20)),)))
    enough = 121 * MB + 2 * BLANK_BYTES
    assert (evicted(catalogue, enough), evicted(catalogue, enough - 1)) == (set(), {"a"})


@pytest.mark.parametrize(("mb", "gone"), [(948, set()), (950, {"a"})])
def test_headroom_is_a_twentieth_of_the_budget(mb, gone):
    assert evicted(catalogue_of(used_at(1, "a", mb=mb), groups=[MARKED]), 1000 * MB, headroom=True) == gone


def folder_with(*tombstones, budget_mb=1000, being_restored=()):
    return FolderPlan(catalogue_of(tombstones=tombstones), budget_mb * MB, [], being_restored)


def test_unlinking_makes_room_but_leaves_other_folders_and_files_that_are_being_restored():
    folder = folder_with(dropped("x", 600), dropped("y", 100, "far"), dropped("z", 100, "h"), being_restored=["z"])
    assert folder.unlink(sparing=["far"]) == [Discard(dropped("x", 600))]
    assert folder.save(0, saved("a", mb=801), GROUP, []) is None
    assert folder.save(0, saved("a", mb=800), GROUP, []).over is None
    assert folder.reserved == 200 * MB


def test_blanking_leaves_the_largest_files_those_that_are_blank_and_those_of_other_groups():
    blank = Tombstone("blank", GROUP.id, BLANK_BYTES)
    folder = folder_with(dropped("x", 1), dropped("y", 3), dropped("z", 2), dropped("far", 2, "h"), blank)
    assert folder.blank(7, [GROUP.id], sparing=1) == [Discard(dropped("z", 2), 7), Discard(dropped("x", 1), 7)]


@pytest.mark.parametrize(("mb", "reserved_mb"), [(50, 20), (10, 0)])
def test_a_save_overwrites_its_group_s_largest_dropped_file_but_never_a_marker(mb, reserved_mb):
    folder = folder_with(dropped("x", 20), dropped("y", 30), dropped("far", 90, "h"), dropped(GROUP.marker, 90))
    save = folder.save(0, saved("a", mb=mb), GROUP, [])
    assert (save.file.name, save.over, folder.reserved) == ("y", dropped("y", 30), reserved_mb * MB)


def test_each_save_of_a_plan_gets_a_name_of_its_own_and_a_split_one_overwrites_nothing():
    folder = folder_with(dropped("milepost-g-0.bin", 1))
    split = [folder.save(0, saved("a", mb=1, hash=IN_PIECES), GROUP, []) for _ in range(2)]
    whole = [folder.save(0, saved("a", mb=1), GROUP, []).file.name for _ in range(3)]
    assert whole == ["milepost-g-0.bin", "milepost-g-1.bin", "milepost-g-2.bin"]
    assert [save.over for save in split] == [None, None]
    assert split[0].file.name != split[1].file.name
