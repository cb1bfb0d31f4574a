"""What the tiers do while the engine is idle, at a real model's sizes, with no engine."""

import time

import pytest

from milepost.store.jobs import MAX_UNSAVED_SECONDS, Job
from tests.state.scenes import serve, turn
from tests.store.test_store import GIB, HYBRID_9B, add, fleet

FAST, SLOW = 3e9, 2e8  # bytes a second


async def long_conversation(speed):
    state = add(fleet(budget=64 * GIB, owns_memory=True), "slots", sizes=HYBRID_9B, rate=1000)
    if speed:
        for _ in range(5):
            state.ledger.store.backends["slots"].measure_save(GIB, GIB / speed, time.time())
    await serve(state, turn("a", 400, 100), "slots")
    return state


def saves(state, job, pause):
    return bool(state.ledger.job("slots", job, time.time() + pause).saves)


@pytest.mark.parametrize(("speed", "in_a_short_pause"), [(FAST, True), (SLOW, False), (None, False)])
async def test_only_a_save_that_is_known_to_be_brief_starts_in_a_short_pause(speed, in_a_short_pause):
    state = await long_conversation(speed)
    assert saves(state, Job.IDLE, pause=3) == in_a_short_pause
    assert saves(state, Job.IDLE, pause=MAX_UNSAVED_SECONDS + 1)


@pytest.mark.parametrize("job", [Job.IDLE, Job.LEAVING])
async def test_a_long_conversation_is_brought_up_to_date_however_little_is_new(job):
    state = await long_conversation(FAST)
    await serve(state, turn("b"), "slots")
    await serve(state, turn("a", 401, 100), "slots")
    assert saves(state, job, pause=MAX_UNSAVED_SECONDS + 1)
