"""Which compat group an engine belongs to, and which others may prove to be the same."""

from dataclasses import replace

import pytest

from milepost.core.file_sizes import UNMEASURED
from milepost.core.slot_files import Capabilities, Weights
from milepost.store import recognition
from milepost.store.backend import StoreBackend
from tests.store.views import CAPABILITIES, GROUP, SIZES, catalogue_of, held, saved


def group(name, shape="tiny", **fields):
    return replace(GROUP, id=name, weights=Weights(shape), **{"fingerprints": (name,), "marker_bytes": 9, **fields})


@pytest.mark.parametrize("change", [{"instance": "pid 2"}, {"model": "other"}, {"adapters": (1.0,)}])
def test_another_process_model_or_adapter_must_be_recognised_anew(change):
    assert recognition.is_same_process(CAPABILITIES, replace(CAPABILITIES, group=None))
    assert not recognition.is_same_process(CAPABILITIES, replace(CAPABILITIES, **change))


def test_an_engine_that_names_no_process_is_never_taken_for_the_same():
    assert not recognition.is_same_process(Capabilities(), Capabilities())


def test_a_group_keeps_its_latest_32_fingerprints():
    full = replace(GROUP, fingerprints=tuple(map(str, range(32))))
    assert recognition.with_fingerprints(full, ["new", "1"]).fingerprints == ("new", "1", "0", *map(str, range(2, 31)))


@pytest.mark.parametrize(("shape", "sizes"), [("tiny", SIZES), ("large", UNMEASURED)])
def test_a_new_group_borrows_the_sizes_of_one_with_the_same_shape(shape, sizes):
    assert recognition.found_group(shape, "me", [GROUP]).sizes == sizes


def test_other_groups_are_found_by_any_fingerprint_in_common():
    own, same, other = group("a"), group("b", fingerprints=("b", "a")), group("c")
    assert recognition.sharing(["a", "z"], own, [own, same, other]) == [same]


@pytest.mark.parametrize(
    ("own", "other", "in_use", "kept", "goes"),
    [
        pytest.param(group("a", resumes=None), group("b"), False, "b", "a", id="the other is measured"),
        pytest.param(group("b"), group("a", resumes=None), True, "b", "a", id="its own is measured"),
        pytest.param(group("b"), group("a"), True, "a", "b", id="the other has the lower id"),
        pytest.param(group("a"), group("b"), True, "a", "b", id="its own has the lower id"),
        pytest.param(group("b"), group("a"), False, "b", "a", id="nobody uses the other"),
    ],
)
def test_two_groups_become_one_that_both_their_engines_would_choose(own, other, in_use, kept, goes):
    merged, gone = recognition.merged(own, other, other_in_use=in_use)
    assert (merged.id, gone, merged.fingerprints) == (kept, goes, (own.id, other.id))


def test_only_a_measured_group_of_the_same_shape_that_has_files_is_worth_a_probe():
    with_files = [group("own"), group("same"), group("large", "large"), group("unmeasured", marker_bytes=0)]
    files = [saved(owner.id, held("a"), group=owner.id) for owner in with_files]
    catalogue = catalogue_of(*files, groups=[*with_files, group("empty")])
    assert recognition.same_shape(with_files[0], catalogue) == [group("same")]


@pytest.mark.parametrize(
    ("files_of", "in_use", "may"), [("a", "b", True), ("b", "b", False), ("a", "a", False), ("a", "c", False)]
)
def test_a_group_s_files_may_go_to_a_running_engine_of_the_same_shape(files_of, in_use, may):
    catalogue = catalogue_of(saved("a", group=files_of), groups=[group("a"), group("b"), group("c", "large")])
    assert recognition.may_have_heir(group("a"), catalogue, [StoreBackend(Capabilities(group=in_use))]) == may


def test_the_best_prospect_spares_the_most_after_its_probes():
    catalogue = catalogue_of(saved("a"), saved("short", held("a", 800), group="h"))
    assert recognition.best_gain(catalogue, [("g", 300), ("h", 50)], held("a", 1200).prompt) == (750, 50)
    assert recognition.best_gain(catalogue, [], held("a").prompt) == (0, 0)
