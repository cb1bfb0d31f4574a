"""Checkpoints that the engine would not take or keep by itself, decided with no engine."""

from dataclasses import replace
from itertools import accumulate

import pytest

from milepost.core.entry import Entry
from milepost.core.plan import Progress
from milepost.core.request import Origin, RoutingRequest, Usage
from milepost.engines.llamacpp.cache.rules import SlotRules
from milepost.state.changes import PlanEnded
from milepost.store.cuts import before_moving_tail, in_long_stretch
from tests.state.scenes import candidate, lease, serve, turn
from tests.store.test_store import add, fleet, steps
from tests.support.prompts import prompt, text

SYSTEM = ("system", 1000)


def engine(owns_memory=True, n_slots=1, capacity=6, **capabilities):
    capabilities = {"context": 262_144, "max_checkpoints": 8, **capabilities}
    rules = SlotRules(prompt_cache=False, checkpoints=8)
    return add(fleet(owns_memory=owns_memory, capacity=capacity), "slots", n_slots, engine=rules, **capabilities)


def chat(*messages):
    """A system prompt, then the user's and the assistant's messages in turn. Each is a name and a length."""
    tokens = [token for name, length in (SYSTEM, *messages) for token in text(name, length)]
    starts = [0, *accumulate(length for _, length in (SYSTEM, *messages))]
    places = {"system_end": starts[1], "first_turn_end": starts[2], "last_message_end": starts[-1]}
    whole = prompt([*tokens, 1, 2], boundaries=starts, **places)
    hashes = [text(name, 1)[0] for name, _ in messages]
    return RoutingRequest(whole, hashes, steer=True, dialect="chat", user_starts=starts[1:-1:2], token_ids=list)


def with_files_last(turns, acknowledgement=10):
    history = [message for number in range(turns) for message in ((f"ask{number}", 100), (f"edit{number}", 500))]
    tail = [(f"files{turns}", 1500), ("ok", acknowledgement), (f"ask{turns}", 700)]
    return chat(("map", 3000), ("seen", 10), *history, *tail)


def cuts(state, request):
    plan = candidate(state, request, "slots").plan
    return plan.cuts if plan else ()


DOCUMENT = chat(("document", 100_000))


@pytest.mark.parametrize("acknowledgement", [10, 200])
async def test_a_client_that_keeps_its_files_last_resumes_at_the_end_of_its_history(acknowledgement):
    state = engine()
    leases = [await serve(state, with_files_last(turns, acknowledgement), "slots") for turns in range(8)]
    second = 4010 if acknowledgement == 10 else 1000  # a long answer gives nothing away, so it takes a turn to learn
    assert [granted.candidate.reuse for granted in leases] == [0, second, *range(4610, 8000, 600)]


@pytest.mark.parametrize(
    "following",
    [
        [("q1", 900), ("a1", 900), ("q2", 900), ("a2", 10), ("q3", 900)],
        [("q1", 900), ("a1", 900), ("edited", 900), ("a2", 10), ("q3", 900)],
        [("q1", 900), ("reworded", 900), ("q2", 900), ("a2", 900), ("q3", 900)],
        [("q1", 900), ("a1", 900), ("q2", 900)],
    ],
)
async def test_an_ordinary_turn_an_edit_and_a_retry_get_no_cut(following):
    state = engine()
    await serve(state, chat(("q1", 900), ("a1", 900), ("q2", 900)), "slots")
    assert cuts(state, chat(*following)) == ()


@pytest.mark.parametrize(("capacity", "n_cuts"), [(3, 0), (4, 2), (6, 4), (14, 5)])
def test_a_document_gets_only_the_checkpoints_that_both_the_chain_and_the_engine_have_room_for(capacity, n_cuts):
    assert len(cuts(engine(capacity=capacity), DOCUMENT)) == n_cuts


async def test_a_branch_inside_a_document_resumes_in_its_last_quarter():
    state = engine()
    await serve(state, DOCUMENT, "slots")
    assert 76_000 <= candidate(state, chat(("document", 80_000)), "slots").reuse < 77_000


@pytest.mark.parametrize(
    "change",
    [
        {"exact": False},
        {"dialect": "messages"},
        {"engine": {"id_slot": 0}},
        {"origin": Origin(isolated=True)},
        {"steer": False},
    ],
)
def test_a_request_that_might_not_go_on_from_its_cuts_gets_none(change):
    assert cuts(engine(), replace(DOCUMENT, **change)) == ()


@pytest.mark.parametrize(
    "change", [{"owns_memory": False}, {"resumes": "anywhere"}, {"adapters": (1.0,)}, {"context": 100_000}]
)
def test_an_engine_that_has_no_use_for_cuts_gets_none(change):
    assert cuts(engine(**change), DOCUMENT) == ()


def test_no_cut_passes_over_the_user_messages_of_a_long_history():
    assert cuts(engine(), chat(("q1", 9000), ("a1", 9000), ("document", 100_000))) == ()


def test_a_first_turn_is_not_cut_where_the_engine_takes_checkpoints_of_its_own_on_the_way():
    assert cuts(engine(), with_files_last(20)) == ()


def test_no_cut_is_made_to_spare_a_few_tokens():
    request = replace(with_files_last(1), user_starts=[1000, 4610, 6120])
    assert before_moving_tail(request, 4000, None)
    assert not before_moving_tail(request, 4200, None)


async def test_no_cut_ends_within_what_the_slot_already_shares_with_the_request():
    state = engine()
    await serve(state, replace(chat(("document", 60_000), ("a", 2000)), exact=False), "slots")
    lengths = cuts(state, DOCUMENT)
    assert lengths
    assert min(lengths) > 61_000


async def test_no_cut_goes_to_a_slot_that_an_unnamed_request_may_have_taken():
    state = engine(n_slots=4)
    assert cuts(state, DOCUMENT)
    await lease(state, replace(chat(("other", 10)), steer=False), "slots")
    assert cuts(state, DOCUMENT) == ()


async def test_an_interrupted_prefill_is_not_cut_again():
    state = engine()
    granted = await lease(state, DOCUMENT, "slots")
    state.record(PlanEnded(granted.ticket, Progress(complete=True)))
    state.release(granted, Usage(reached=20_000))
    assert cuts(state, DOCUMENT) == ()


async def test_a_conversation_with_no_pauses_is_saved_only_as_the_engine_is_about_to_drop_its_first_checkpoint():
    state = engine()
    plans = [(await serve(state, turn("a", turns, 3000), "slots")).candidate.plan for turns in range(1, 41)]
    first, second = (plan.saves[0].file for plan in plans if plan and plan.saves)
    assert first.checkpoints[0] == 512
    assert 0 < second.checkpoints[0] - first.tokens < 10_000


async def test_no_running_request_is_held_up_to_save_a_checkpoint():
    state = engine(n_slots=2)
    turns = 1
    while "save" not in steps(state, turn("a", turns, 3000)):
        await serve(state, turn("a", turns, 3000), "slots")
        turns += 1
        assert turns < 40
    await lease(state, chat(("other", 10)), "slots")
    assert "save" not in steps(state, turn("a", turns, 3000))


async def test_a_turn_waits_for_no_save_of_a_checkpoint_until_its_memory_is_ready():
    state = engine()
    state.ledger.store.is_reserving = True
    plans = [(await serve(state, turn("a", turns, 3000), "slots")).candidate.plan for turns in range(1, 31)]
    assert not any(plan and plan.saves for plan in plans)
    state.ledger.store.is_reserving = False
    assert "save" in steps(state, turn("a", 31, 3000))


@pytest.mark.parametrize(
    ("tokens", "reuse", "lengths"),
    [(32_765, 0, ()), (32_766, 0, (1004, 17_900)), (32_766, 1000, (17_900,)), (49_150, 0, (1004, 17_900, 34_284))],
)
def test_a_long_message_is_cut_at_its_start_and_then_evenly(tokens, reuse, lengths):
    assert in_long_stretch(chat(("document", tokens)), reuse, room=4, tail=516) == lengths


@pytest.mark.parametrize(
    ("messages", "reuse", "lengths"),
    [
        ([("files", 480), ("ok", 32)], 0, (1004,)),
        ([("files", 479), ("ok", 32)], 0, ()),
        ([("files", 480), ("ok", 33)], 0, ()),
        ([("map", 502), ("seen", 10), ("files", 900), ("ok", 10)], 999, (1004, 1516)),
        ([("map", 502), ("seen", 10), ("files", 900), ("ok", 10)], 1000, (1516,)),
        ([("map", 502), ("seen", 10), ("files", 900), ("ok", 10)], 1001, ()),
    ],
)
def test_a_first_turn_is_cut_before_long_material_that_is_merely_acknowledged(messages, reuse, lengths):
    assert before_moving_tail(chat(*messages, ("question", 50)), reuse, None) == lengths


@pytest.mark.parametrize(
    ("messages", "lengths"),
    [
        pytest.param(["q1", "a1", "files2", "ok", "q2"], (1004, 2204), id="the tail has moved"),
        pytest.param(["files2", "ok", "q2"], (), id="an edit"),
        pytest.param(["files", "ok", "q1", "a1", "q2"], (), id="an ordinary turn"),
    ],
)
def test_a_later_turn_is_cut_only_if_it_has_grown_and_replaced_the_tail_of_the_last(messages, lengths):
    last_turn = Entry(chat(("files", 600), ("ok", 600), ("q1", 600)).prompt, 0.0)
    assert before_moving_tail(chat(*((name, 600) for name in messages)), 0, last_turn) == lengths


async def test_another_conversation_s_turn_is_not_taken_for_the_last():
    state = engine()
    await serve(state, chat(("other", 600)), "slots")
    assert cuts(state, chat(("map", 600), ("seen", 10), ("files", 900), ("ok", 10), ("question", 50))) == (1614,)


@pytest.mark.parametrize(("max_checkpoints", "n_cuts"), [(4, 0), (5, 2)])
def test_a_moving_tail_gets_no_cut_where_ordinary_turns_need_the_engine_s_whole_list(max_checkpoints, n_cuts):
    assert len(cuts(engine(max_checkpoints=max_checkpoints), with_files_last(0))) == n_cuts
