"""A model's prompts keep their keys under each of its names."""

from milepost.store import key_names
from milepost.store.catalogue import Catalogue
from milepost.store.store import CheckpointStore
from milepost.store.upkeep.catalogue_file import CatalogueFile, catalogue_kept
from tests.state.scenes import RULES

ONE, OTHER = {"model_path": "one.gguf"}, {"model_path": "other.gguf"}


def test_a_further_name_of_a_file_takes_the_first_and_no_other_model_does():
    catalogue = Catalogue()
    assert [catalogue.key_name(name, ONE) for name in "aba"] == ["a", "a", "a"]
    assert catalogue.key_name("c", OTHER) == "c"
    assert catalogue.key_name("d", ONE | {"chat_template": "another"}) == "d"
    assert [catalogue.key_name(name, {"tokenize": {}}) for name in ("base", "adapter")] == ["base", "adapter"]


def test_a_name_keeps_its_keys_whichever_of_its_backends_answers_first():
    catalogue = Catalogue()
    catalogue.key_name("a", ONE)
    assert [catalogue.key_name("b", props) for props in (ONE, OTHER)] == ["a", "a"]


def test_the_records_that_were_used_longest_ago_make_way(monkeypatch):
    monkeypatch.setattr(key_names, "MAX_RECORDS", 4)
    catalogue = Catalogue()
    for name in "abcd":
        catalogue.key_name("first", ONE)
        catalogue.key_name(name, {"model_path": name})
    assert (len(catalogue.key_names), catalogue.key_name("second", ONE)) == (4, "first")


async def test_the_names_outlive_a_restart_and_the_draft_that_a_crash_left_does_not(tmp_path):
    for name in "ab":
        (draft := tmp_path / "catalogue.msgpack.k3x_9abc.draft").touch()
        async with catalogue_kept(store := CheckpointStore(RULES), CatalogueFile(tmp_path), list):
            assert store.catalogue.key_name(name, ONE) == "a"
        assert not draft.exists()
