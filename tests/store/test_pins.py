"""The files that a pin keeps, and those that go when a conversation is forgotten."""

from milepost.store.pins import forget, repin
from tests.store.views import catalogue_of, held, saved
from tests.support.prompts import text


def turn(name, turns, used=1.0):
    entry = held("s", 100, then=text(name, 50 * turns), used=used, system_end=100, first_turn_end=150)
    return saved(f"{name}{turns}", entry)


def chain(name):
    return turn(name, 1).entry.prompt.chain


def conversations():
    """`a` and `b` share the file of their system prompt. The first file of `a` was restored last."""
    return catalogue_of(saved("root", held("s", 100)), turn("a", 1, used=9.0), turn("a", 2), turn("b", 1))


def pinned(catalogue):
    return {name: file.pinned_until for name, file in catalogue.files.items() if file.pinned_until}


def test_a_pin_keeps_the_latest_file_and_the_system_prompt_s_for_as_long_as_any_pin_needs_it():
    for a_until, b_until in (50.0, 70.0), (70.0, 50.0):
        repin(catalogue := conversations(), {chain("a"): a_until, chain("b"): b_until})
        assert pinned(catalogue) == {"root": 70.0, "a2": a_until, "b1": b_until}


def test_a_pin_moves_on_with_its_conversation_and_leaves_nothing_behind():
    repin(catalogue := conversations(), {chain("a"): 50.0})
    catalogue.put(turn("a", 3))
    repin(catalogue, {chain("a"): 50.0})
    assert pinned(catalogue) == {"root": 50.0, "a3": 50.0}
    repin(catalogue, {})
    assert pinned(catalogue) == {}


def test_a_forgotten_conversation_leaves_only_the_files_that_another_goes_on_from():
    catalogue = conversations()
    assert (forget(catalogue, chain("a")), set(catalogue.files)) == (2, {"root", "b1"})
    assert (forget(catalogue, chain("b")), set(catalogue.files)) == (2, set())
