"""Where a request's start empties the idle slots, it lets a turn that is about to end be saved first."""

from dataclasses import replace

import pytest

from milepost.core.plan import Progress
from milepost.engines.llamacpp.cache.rules import SlotRules
from milepost.scheduler.choice import soonest
from milepost.state.changes import PlanEnded
from tests.state.scenes import finish, lease, serve, turn
from tests.store.test_store import add, fleet
from tests.support.prompts import request_for, text

DEFAULT_SLOTS = SlotRules(saves_idle=True, clears_idle=True)


async def beside_a_turn(*, engine=DEFAULT_SLOTS, answer_seconds=0.05, running=("a", 2)):
    state = add(fleet(), "slots", n_slots=4, engine=engine)
    await serve(state, turn("a"), "slots")
    state.ledger.backends["slots"].outputs.add(1, answer_seconds)
    granted = await lease(state, turn(*running), "slots")
    state.record(PlanEnded(granted.ticket, Progress(complete=True)))
    return state, granted


def decide(state, running, *, after_prefill=0.0, waited=0.0):
    now = running.prefill_end + after_prefill
    request = replace(request_for(text("b", 1_000)), steer=True, arrived=now - waited)
    return state.ledger.decide(request, ["slots"], queues={}, strategy=soonest, now=now)[0]


async def test_a_request_waits_for_a_brief_turn_and_then_saves_it():
    state, running = await beside_a_turn()
    assert decide(state, running).waits_for == "slot"
    finish(state, running)
    (save,) = decide(state, running).plan.saves
    assert save.file.tokens >= running.request.prompt.tokens


@pytest.mark.parametrize(
    ("scene", "moment"),
    [
        ({"answer_seconds": 5.0}, {"after_prefill": 5.0}),
        ({"engine": SlotRules(saves_idle=True)}, {}),
        ({"running": ("c", 1)}, {}),
        ({}, {"after_prefill": -1.0}),
        ({}, {"after_prefill": 1.0}),
        ({}, {"waited": 0.3}),
    ],
    ids=["long answers", "idle slots stay", "a one-off", "still prefilling", "overdue", "it has waited"],
)
async def test_a_request_waits_in_no_other_case(scene, moment):
    state, running = await beside_a_turn(**scene)
    assert decide(state, running, **moment).ready
