"""A file's way through the catalogue."""

from dataclasses import replace

import pytest

from milepost.core.plan import Discard, Erase, Plan, Progress, Save, Thinned, Transfer
from milepost.core.slot_files import BLANK_BYTES, Tombstone
from tests.store.views import GROUP, MB, NOW, catalogue_of, dropped, held, saved

DRAFT = saved("new", held("a", output=50, checkpoints=(400, 996)), mb=2000, synced=False)


def settled(catalogue, save, tokens=1050, **progress):
    """Carry out one save, and return the file that is then listed."""
    catalogue.reserve(1, Plan((save,)))
    catalogue.settle(1, Progress(["new"], {"new": Transfer(tokens, 1070 * MB, 1.0)}, **progress))
    return catalogue.files.get("new")


def test_the_unsaved_tokens_are_those_beyond_the_group_s_best_file():
    catalogue = catalogue_of(saved("a", held("a", 600)), saved("a0", held("a", 200)), saved("x", held("a"), group="h"))
    assert catalogue.unsaved(GROUP.id, held("a")) == 400


def test_the_revision_rises_with_each_change_that_should_outlive_the_process_and_no_other():
    catalogue = catalogue_of()
    changes = [
        (lambda: catalogue.put(saved("a")), True),
        (lambda: catalogue.touch(saved("a"), 7, NOW), False),
        (lambda: catalogue.drop(["a"]), True),
        (lambda: catalogue.drop(["a"]), False),
        (lambda: catalogue.take_in(catalogue_of(saved("b")).contents()), True),
        (lambda: catalogue.reserve(1, Plan((Erase(0),))), False),
        (lambda: catalogue.settle(1, Progress()), False),
        (lambda: catalogue.reserve(2, Plan((Save(0, DRAFT),))), True),
        (lambda: catalogue.settle(2, Progress()), True),
        (lambda: catalogue.key_name("tiny", {"model_path": "tiny.gguf"}), True),
        (lambda: catalogue.key_name("tiny", {"model_path": "tiny.gguf"}), False),
    ]
    for change, rises in changes:
        before = catalogue.revision
        change()
        assert catalogue.revision == before + rises


def test_another_catalogue_s_contents_are_taken_in_only_under_free_names():
    catalogue = catalogue_of(saved("a", mb=1), tombstones=[dropped("b", 1)])
    other = catalogue_of(
        *(saved(name, mb=2) for name in "abc"),
        tombstones=[dropped(name, 2) for name in "abd"],
        groups=[replace(GROUP, disk="far"), replace(GROUP, id="h")],
    )
    catalogue.take_in(other.contents())
    assert {name: file.size for name, file in catalogue.files.items()} == {"a": MB, "c": 2 * MB}
    assert list(catalogue.tombstones.values()) == [dropped("b", 1), dropped("d", 2)]
    assert (catalogue.groups["g"], len(catalogue.groups)) == (GROUP, 2)


def test_a_dropped_file_is_gone_once_unlinked_small_once_blanked_and_otherwise_as_it_was():
    tombstones = [dropped(name, 5) for name in "xyz"]
    catalogue = catalogue_of(tombstones=tombstones)
    catalogue.reserve(1, Plan((Discard(tombstones[0]), Discard(tombstones[1], 0), Discard(tombstones[2]))))
    assert (catalogue.tombstones, catalogue.size, catalogue.names) == ({}, 15 * MB, {"x", "y", "z"})
    catalogue.settle(1, Progress(discarded=["x", "y"]))
    assert catalogue.tombstones == {"y": Tombstone("y", GROUP.id, BLANK_BYTES), "z": dropped("z", 5)}


@pytest.mark.parametrize(
    ("begun", "over_mb", "left_mb"), [([], 5, 5), (["new"], 5, 2000), (["new"], 3000, 3000)], ids=str
)
def test_a_failed_save_counts_for_the_most_that_it_may_have_left_and_replaces_nothing(begun, over_mb, left_mb):
    catalogue = catalogue_of(saved("a", held("a", 500)))
    catalogue.reserve(1, Plan((Save(0, DRAFT, dropped("new", over_mb), ("a",)),)))
    catalogue.settle(1, Progress(begun))
    assert (list(catalogue.files), catalogue.tombstones) == (["a"], {"new": dropped("new", left_mb)})


def test_a_file_whose_group_has_gone_is_dropped_as_it_is_written():
    catalogue = catalogue_of(groups=())
    assert (settled(catalogue, Save(0, DRAFT)), list(catalogue.tombstones)) == (None, ["new"])


def test_a_new_file_takes_the_place_of_its_twin_and_of_those_that_it_replaces():
    lengths = {"kept": 100, "dropped": 200, "unlinked": 300, "twin": 1000}
    catalogue = catalogue_of(*(saved(name, held("a", tokens)) for name, tokens in lengths.items()))
    settled(catalogue, Save(0, DRAFT, replaces=("dropped", "unlinked")), discarded=["unlinked"])
    assert (set(catalogue.files), set(catalogue.tombstones)) == ({"kept", "new"}, {"dropped", "twin"})


@pytest.mark.parametrize(
    ("tokens", "position", "output", "checkpoints"),
    [(1050, 1000, 50, [400, 996]), (1080, 1000, 80, [400, 996]), (700, 700, 0, [400])],
)
def test_a_file_is_listed_at_the_length_that_the_engine_reports(tokens, position, output, checkpoints):
    file = settled(catalogue_of(), Save(0, DRAFT), tokens)
    assert (file.tokens, file.position, file.entry.output, file.checkpoints) == (tokens, position, output, checkpoints)


@pytest.mark.parametrize(
    ("entry", "tokens", "length"),
    [
        (held("a"), 1050, 1000),
        (held("a"), 700, 700),
        (held("a", output=1), 1050, 1050),
        (held("a", checkpoints=(400,)), 1050, 1050),
    ],
)
def test_only_strata_s_file_resumes_before_its_output_however_long_that_was(entry, tokens, length):
    assert settled(catalogue_of(), Save(0, saved("new", entry)), tokens).entry.length == length


def test_a_thinned_file_is_listed_as_it_is_left_and_teaches_the_size_that_the_engine_wrote():
    catalogue = catalogue_of()
    file = settled(catalogue, Save(0, DRAFT), thinned={"new": Thinned((400, 996), (996,), 1060 * MB, 0, 0.0)})
    assert (file.checkpoints, file.size, catalogue.groups["g"].sizes.scale) == ([996], 1060 * MB, 1.0)


@pytest.mark.parametrize(("hashes", "synced"), [({"new": "abc"}, True), ({}, False)])
def test_a_file_counts_as_synced_once_it_has_a_hash_or_has_had_the_time(hashes, synced):
    catalogue = catalogue_of()
    assert settled(catalogue, Save(0, DRAFT), hashes=hashes).synced == synced
    catalogue.note_synced(["gone", "new"])
    assert catalogue.files["new"].synced


@pytest.mark.parametrize(
    ("resumes", "checkpoints", "trimmable"), [("checkpoints", [400, 996], False), ("anywhere", [], True)]
)
def test_a_group_hands_over_all_but_its_marker_to_resume_as_the_new_group_s_files_do(resumes, checkpoints, trimmable):
    tombstones = [dropped("x", 1), dropped(GROUP.marker, 1), dropped("y", 1, "far")]
    catalogue = catalogue_of(replace(DRAFT, name="a"), saved("b", group="far"), tombstones=tombstones)
    catalogue.reserve(1, Plan((Erase(1), Save(0, DRAFT)), group="g"))
    catalogue.reserve(2, Plan((Save(0, saved("c", group="far")),), group="far"))
    catalogue.hand_over("g", replace(GROUP, id="h", resumes=resumes))
    for file in catalogue.files["a"], catalogue.being_written[0]:
        assert (file.group, file.checkpoints, file.trimmable) == ("h", checkpoints, trimmable)
    assert (catalogue.files["b"].group, [plan.group for plan in catalogue.plans.values()]) == ("far", ["h", "far"])
    assert [tombstone.group for tombstone in catalogue.tombstones.values()] == ["h", "g", "far"]


@pytest.mark.parametrize(
    ("pressure", "group", "conversations", "left"),
    [
        ("warning", "g", 1, {"root", "latest", "pinned", "far"}),
        ("warning", None, 2, {"root", "latest", "pinned"}),
        ("critical", "g", 3, {"far"}),
        ("critical", None, 4, set()),
    ],
)
def test_a_warning_spares_the_latest_conversation_and_the_pinned_ones(pressure, group, conversations, left):
    catalogue = catalogue_of(
        saved("root", held("a", 100, used=0.0)),
        saved("latest", held("a", used=3.0)),
        saved("pinned", held("b", used=1.0), pinned_until=NOW + 1),
        saved("lapsed", held("c", used=2.0), pinned_until=NOW),
        saved("far", held("d", used=1.0), group="h"),
    )
    assert (catalogue.relieve(pressure, NOW, group), set(catalogue.files)) == (conversations, left)
