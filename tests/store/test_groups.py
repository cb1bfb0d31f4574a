"""Compat groups as they are recorded, merged and retired."""

from dataclasses import replace

import pytest

from milepost.core.plan import Plan, Save
from milepost.core.slot_files import BLANK_BYTES, Capabilities, Tombstone, Weights
from milepost.store.backend import StoreBackend
from milepost.store.groups import merge_groups, record_group, retire_groups
from tests.store.views import GROUP, catalogue_of, dropped, saved


def member_of(group):
    return StoreBackend(Capabilities(group=group))


def test_a_group_s_first_measurement_shows_where_its_earlier_files_resume():
    catalogue = catalogue_of(saved("a"), tombstones=[dropped(GROUP.marker, 1)], groups=[replace(GROUP, resumes=None)])
    record_group(catalogue, replace(GROUP, resumes=None), "y")
    assert (catalogue.revision, list(catalogue.tombstones)) == (0, [GROUP.marker])
    record_group(catalogue, replace(GROUP, resumes="anywhere", marker_bytes=9), "x")
    assert (catalogue.files["a"].trimmable, catalogue.tombstones) == (True, {})
    assert catalogue.groups["g"].members == ("x", "y")


@pytest.mark.parametrize(("old_marker", "counted"), [(5, 5), (0, 9)])
def test_a_merged_group_gives_up_its_files_and_engines_and_nobody_can_join_it_again(old_marker, counted):
    old = replace(GROUP, weights=Weights("tiny", ((1, -0.5),)), fingerprints=("f",), marker_bytes=old_marker)
    new = replace(GROUP, id="h", members=("y",), resumes="anywhere", marker_bytes=9)
    catalogue = catalogue_of(saved("a"), groups=[old, new])
    backends = [member_of("g"), member_of("far")]
    merge_groups(catalogue, backends, old, new)
    assert (catalogue.files["a"].group, catalogue.groups["h"].members) == ("h", ("y", "x"))
    assert catalogue.groups["g"] == replace(GROUP, marker_bytes=counted)
    assert backends == [StoreBackend(Capabilities(group="h", resumes="anywhere")), member_of("far")]


def test_a_group_stays_while_it_has_an_engine_a_file_or_a_plan():
    groups = [replace(GROUP, id=name) for name in ("engine", "file", "plan", "nothing")]
    catalogue = catalogue_of(saved("a", group="file"), groups=groups)
    catalogue.reserve(1, Plan((Save(0, saved("b", group="plan")),), group="plan"))
    retire_groups(catalogue, [member_of("engine")])
    assert list(catalogue.groups) == ["engine", "file", "plan"]


def test_an_unused_group_goes_only_once_its_marker_takes_up_no_room():
    catalogue = catalogue_of(tombstones=[dropped("x", 1, "far")], groups=[replace(GROUP, marker_bytes=5000)])
    for _ in range(2):
        retire_groups(catalogue, [])
        assert catalogue.groups == {"g": replace(GROUP, resumes=None)}
        assert catalogue.tombstones[GROUP.marker].size == 5000
    catalogue.tombstones[GROUP.marker] = Tombstone(GROUP.marker, "g", BLANK_BYTES)
    retire_groups(catalogue, [])
    assert (catalogue.groups, list(catalogue.tombstones)) == ({}, ["x"])
