"""What the tiers do while the engine is idle, at a real model's sizes, with no engine."""

import time

import pytest

from milepost.core.file_sizes import UNMEASURED
from milepost.store.jobs import MAX_UNSAVED_SECONDS, Job, may_save_all, next_save_bytes
from tests.state.scenes import serve, turn
from tests.store.test_store import GIB, HYBRID_9B, add, fleet

FAST, SLOW = 3e9, 2e8  # bytes a second


async def long_conversation(speed, owns_memory=True, rate=1000):
    state = add(fleet(budget=64 * GIB, owns_memory=owns_memory), "slots", sizes=HYBRID_9B, rate=rate)
    if speed:
        for _ in range(5):
            state.ledger.store.backends["slots"].measure_save(GIB, GIB / speed, time.time())
    await serve(state, turn("a", 400, 100), "slots")
    return state


async def saved_but_for(new_turns):
    state = await long_conversation(FAST, rate=4000)
    await serve(state, turn("b"), "slots")
    await serve(state, turn("a", 400 + new_turns, 100), "slots")
    return state


def saves(state, job, pause):
    return bool(state.ledger.job("slots", job, time.time() + pause).saves)


@pytest.mark.parametrize(
    ("speed", "in_ram", "in_a_short_pause"),
    [
        (FAST, True, True),
        (SLOW, True, False),
        (None, True, True),
        (FAST, False, True),
        (SLOW, False, False),
        (None, False, False),
    ],
)
async def test_only_a_save_that_will_be_brief_starts_in_a_short_pause(speed, in_ram, in_a_short_pause):
    state = await long_conversation(speed, owns_memory=in_ram)
    assert saves(state, Job.IDLE, pause=3) == in_a_short_pause
    assert saves(state, Job.IDLE, pause=MAX_UNSAVED_SECONDS + 1)


@pytest.mark.parametrize(("last_pause", "after_the_reply"), [(0.1, False), (5.0, True)])
async def test_where_the_client_pauses_a_brief_save_starts_as_the_reply_ends(last_pause, after_the_reply):
    state = await long_conversation(FAST)
    state.ledger.backends["slots"].served_at -= last_pause
    await serve(state, turn("a", 401, 100), "slots")
    assert saves(state, Job.REPLIED, pause=0) == after_the_reply
    assert saves(state, Job.IDLE, pause=3) != after_the_reply


async def test_a_pause_brings_a_long_conversation_up_to_date_however_little_is_new():
    assert saves(await saved_but_for(1), Job.IDLE, pause=MAX_UNSAVED_SECONDS + 1)


@pytest.mark.parametrize(("new_turns", "is_saved"), [(1, False), (100, True)])
async def test_a_stop_waits_for_a_save_only_if_prefilling_the_new_turns_would_take_longer(new_turns, is_saved):
    assert saves(await saved_but_for(new_turns), Job.LEAVING, pause=0) == is_saved


async def test_one_save_does_not_start_the_pause_anew_for_the_next():
    state = await long_conversation(SLOW)
    backend = state.ledger.backends["slots"]
    backend.idle_since = time.time() + MAX_UNSAVED_SECONDS  # as when a job ends then
    assert saves(state, Job.IDLE, pause=MAX_UNSAVED_SECONDS + 1)


async def test_a_long_conversation_of_unknown_size_is_saved_and_probed_only_in_a_long_pause():
    state = add(fleet(budget=64 * GIB), "slots", sizes=UNMEASURED, rate=1000)
    await serve(state, turn("a", 400, 100), "slots")
    for pause, is_time in (3, False), (MAX_UNSAVED_SECONDS + 1, True):
        assert saves(state, Job.IDLE, pause) == is_time
        assert may_save_all(state.ledger.store_view("slots", time.time() + pause)) == is_time


def test_a_side_request_s_file_does_not_stand_for_the_size_of_an_unmeasured_model():
    assert UNMEASURED.learn(614, [100, 610], 250_000_000, bound=2000) == UNMEASURED
    learnt = UNMEASURED.learn(80_000, [14_000, 79_996], 2 * GIB, bound=82_000)
    assert learnt.expected(80_000, ()) == pytest.approx(2 * GIB)


async def test_memory_is_reserved_only_for_a_conversation_that_is_not_saved():
    state = await long_conversation(FAST)
    ledger = state.ledger
    (save,) = ledger.job("slots", Job.LEAVING, time.time()).saves
    assert next_save_bytes(ledger.store_view("slots", time.time())) >= save.file.tokens * HYBRID_9B.per_token

    empty = add(fleet(owns_memory=True), "slots", sizes=HYBRID_9B).ledger
    assert next_save_bytes(empty.store_view("slots", time.time())) == 0
