"""The saves, restores and waits that the store adds to a mirror's candidates."""

from dataclasses import replace

import pytest

from milepost.core.plan import Plan, Save
from milepost.core.protocols import Capacity
from milepost.core.request import Candidate, Clearing, Doubt, Lease, Loss
from milepost.store.pricing import best_file, priced_candidates, probe_candidate
from tests.store.views import NOW, held, saved, view_of
from tests.support.prompts import request_for, text

REQUEST = replace(request_for(text("a", 1200)), arrived=NOW)


def priced(view, *offers, request=REQUEST):
    view.mirror.offers = offers
    return priced_candidates(view, request)


def overwriting(entry, cached=False):
    return Candidate(hint=0, slot=0, leaving=((0, entry),), losses=(Loss(entry, entry.length, cached),))


def test_a_candidate_pays_for_its_save_and_its_restore_and_loses_only_the_time_to_come_back():
    plain, restoring = priced(view_of(files=[saved("a")]), overwriting(held("b", 500)))
    assert (plain.reuse, restoring.reuse, restoring.files.restore.name, restoring.ready) == (0, 1000, "a", True)
    assert [plain.files.seconds, restoring.files.seconds] == pytest.approx([0.502, 1.504])
    assert [loss.tokens for loss in (*plain.losses, *restoring.losses)] == [50, 50]


@pytest.mark.parametrize(
    ("saved_tokens", "p_return", "lost"), [(500, 1.0, 50), (468, 2.0, 39), (467, 2.0, 79), (1, 1.0, 499)]
)
def test_a_loss_is_the_restore_and_the_unsaved_turns_and_a_pin_weighs_only_what_is_unsaved(
    saved_tokens, p_return, lost
):
    view = view_of(files=[saved("b", held("b", saved_tokens))], p_return=p_return)
    view.store.paused = True
    (candidate,) = priced(view, overwriting(held("b", 500)))
    assert candidate.losses[0].tokens == lost


@pytest.mark.parametrize(("cached", "saves"), [(False, 1), (True, 0)])
def test_a_large_conversation_that_the_prompt_cache_keeps_is_not_saved(cached, saves):
    (candidate,) = priced(view_of(), overwriting(held("b"), cached))
    assert len(candidate.files.saves) == saves


def test_a_restore_destroys_the_slots_that_it_empties_but_for_what_the_request_brings_back():
    own = held("a", 300, then=text("z", 100), first_turn_end=100)
    view = view_of(files=[saved("a")])
    view.store.paused = True
    offer = Candidate(slot=0, leaving=((0, own), (1, held("b", 500)), (2, held("c", 600))), clearing=Clearing((2,)))
    _, restoring = priced(view, offer)
    assert [(loss.tokens, loss.cached) for loss in restoring.losses] == [(100, False), (500, True), (600, False)]


@pytest.mark.parametrize(
    ("offer", "seconds"),
    [
        pytest.param(Candidate(967, slot=0), [0, 1.002], id="the file has more"),
        pytest.param(Candidate(968, slot=0), [0], id="hardly more"),
        pytest.param(Candidate(1100, slot=0, doubt=Doubt(0.2)), [2, 1.002], id="the cache may be gone"),
        pytest.param(Candidate(), [0], id="no slot"),
        pytest.param(Candidate(slot=0, clearing=Clearing(scrub=0)), [0], id="a scrub"),
    ],
)
def test_a_restore_is_offered_only_where_it_could_gain(offer, seconds):
    found = priced(view_of(files=[saved("a")]), offer)
    assert [candidate.files.seconds for candidate in found] == pytest.approx(seconds)
    assert not any(candidate.doubt.risk for candidate in found[1:])


@pytest.mark.parametrize(("tokens", "seconds"), [(1000, 0.2), (200, 0.4)], ids=["a large file", "a small one"])
def test_routine_turns_win_the_prompt_cache_a_try_where_restores_are_slow(tokens, seconds):
    view = view_of(files=[saved("a", held("a", tokens, checkpoints=(tokens,)))], p_evicted=0.1)
    loading, _ = priced(view, Candidate(1100, slot=0, doubt=Doubt(0.2)))
    assert loading.files.seconds == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("cached", "adapters", "unaided"),
    [(True, (), True), (False, (), False), (True, (1.0,), False)],
    ids=["no step", "a save", "an engine whose restores need a scrub"],
)
def test_a_request_is_sent_ahead_only_if_the_store_has_nothing_to_do_first(cached, adapters, unaided):
    offer = replace(overwriting(held("b"), cached), hint=None, doubt=Doubt(0.2, any_slot=True))
    loading, restoring = priced(view_of(files=[saved("a")], engine={"adapters": adapters}), offer)
    assert (loading.doubt.any_slot, restoring.doubt.any_slot) == (unaided, False)


def test_a_file_that_is_being_written_is_waited_for_in_place_of_the_one_that_it_replaces():
    view = view_of(files=[saved("old", held("a", 1100))])
    view.catalogue.reserve(1, Plan((Save(0, saved("a"), replaces=("old",)),)))
    view.catalogue.reserve(2, Plan((Save(0, saved("other group's", held("a", 1150), group="h")),)))
    _, restoring = priced(view, Candidate(slot=0))
    assert (restoring.reuse, restoring.waits_for, restoring.files.seconds) == (1000, "slot", pytest.approx(2.004))


@pytest.mark.parametrize(("context", "exact", "saves"), [(1200, True, 0), (1201, True, 1), (1200, False, 1)])
def test_nothing_is_saved_for_a_request_that_the_engine_will_refuse(context, exact, saves):
    view = view_of(engine={"context": context})
    (candidate,) = priced(view, overwriting(held("b")), request=replace(REQUEST, exact=exact))
    assert len(candidate.files.saves) == saves


@pytest.mark.parametrize(("adapters", "left"), [((), [1, 2, 3]), ((1.0,), [2, 3])])
def test_where_a_restore_needs_a_scrub_the_engine_may_not_choose_a_free_slot(adapters, left):
    found = priced(view_of(engine={"adapters": adapters}), Candidate(1), Candidate(2, hint=0), Candidate(3, after=7))
    assert [candidate.reuse for candidate in found] == left


@pytest.mark.parametrize(
    ("resumes", "tokens", "saves"), [("end", 700, 1), ("end", 699, 0), ("checkpoints", 1000, 0), ("anywhere", 1000, 0)]
)
def test_where_a_file_is_one_checkpoint_a_conversation_is_saved_at_every_half_spacing(resumes, tokens, saves):
    view = view_of(files=[saved("a", held("a", 500))], engine={"resumes": resumes}, every=400)
    assert len(priced(view, overwriting(held("a", tokens)))[0].files.saves) == saves


def test_a_session_s_next_turn_saves_nothing_even_if_its_template_rewrote_the_last():
    view = view_of()
    view = replace(view, pricing=replace(view.pricing, parent=ord("b")))
    assert priced(view, overwriting(held("b")))[0].files.saves == ()


@pytest.mark.parametrize("mbs", [(5, 9), (9, 5)])
def test_of_two_files_that_spare_as_much_the_smaller_is_restored(mbs):
    files = [saved(str(mb), held("a", then=[place + 1], checkpoints=(1000,)), mb=mb) for place, mb in enumerate(mbs)]
    assert best_file(view_of(files=[*files, saved("short", held("a", 900), mb=1)]), REQUEST).file.name == "5"


def test_a_file_that_the_request_may_not_use_gives_way_to_the_next_best():
    view = view_of(files=[saved("a"), saved("short", held("a", 900))])
    view.mirror.may_resume = lambda request, entry: entry.length < 1000
    assert best_file(view, REQUEST).reuse == 900


@pytest.mark.parametrize(
    ("engine", "media", "reuse"),
    [
        ({"resumes": None}, False, 0),
        ({"unknown_projector": True}, True, 900),
        ({"unknown_projector": True}, False, 1000),
        ({}, True, 1000),
    ],
)
def test_an_engine_restores_only_files_that_are_known_to_suit_it(engine, media, reuse):
    files = [saved("a", writer="pid 0"), saved("own", held("a", 900), writer="pid 1")]
    assert best_file(view_of(files=files, engine=engine), replace(REQUEST, media=media)).reuse == reuse


def wait_for_probe(view, without_probe=(), request=REQUEST):
    """The probe takes 100 tokens, and may bring a file of 1,000."""
    view.catalogue.put(saved("a", group="h"))
    return probe_candidate(view.catalogue, [("h", 100)], view.state, request, view.pricing, without_probe)


def test_the_wait_for_a_probe_is_priced_as_its_prefill():
    waiting = wait_for_probe(view_of())
    assert (waiting.reuse, waiting.files.seconds, waiting.waits_for) == (1000, 1.0, "probe")


@pytest.mark.parametrize(("reuse", "risk", "waits"), [(867, 0.0, True), (868, 0.0, False), (1100, 0.25, True)])
def test_a_request_waits_for_a_probe_only_if_the_file_repays_it(reuse, risk, waits):
    assert bool(wait_for_probe(view_of(), [Candidate(reuse, doubt=Doubt(risk))])) == waits


@pytest.mark.parametrize(
    ("waited", "running_for", "hint", "waits"),
    [(11, 11, None, False), (10, 11, None, True), (11, 10, None, True), (11, 11, 0, True)],
)
def test_a_request_gives_up_on_a_probe_that_is_held_up_for_longer_than_the_file_spares(
    waited, running_for, hint, waits
):
    view = view_of()
    view.state.start(Lease(1, REQUEST, Candidate(hint=hint), NOW - running_for))
    assert bool(wait_for_probe(view, request=replace(REQUEST, arrived=NOW - waited))) == waits


@pytest.mark.parametrize(("answering_for", "after"), [(0.4, 2), (0.5, None), (-0.1, None)])
def test_a_request_waits_for_a_turn_whose_answer_is_due_within_a_quarter_of_a_second(answering_for, after):
    view = view_of()
    view.mirror.capacity = Capacity(empties_idle=True)
    view.state.outputs.add(1, 0.2)
    view.state.running[1] = Lease(1, None, Candidate(), NOW)
    view.state.running[2] = Lease(2, REQUEST, Candidate(source=held("a")), NOW, prefill_end=NOW - answering_for)
    assert [candidate.after for candidate in priced(view, Candidate(), Candidate(after=7))] == [after, 7]


@pytest.mark.parametrize(("owns_memory", "saves"), [(True, 1), (False, 0)])
def test_only_the_tiers_save_a_conversation_for_a_checkpoint_that_its_next_turn_would_drop(owns_memory, saves):
    view = view_of(engine={"max_checkpoints": 6}, owns_memory=owns_memory)
    offer = overwriting(held("a", 27_000, checkpoints=(500, 9000, 18_000, 26_996)))
    assert len(priced(view, offer, request=request_for(text("a", 27_100)))[0].files.saves) == saves
