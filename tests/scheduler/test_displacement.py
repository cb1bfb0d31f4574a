"""What a request costs the other sessions."""

import math

import pytest

from milepost.core import tuning
from milepost.core.backend_state import BackendState
from milepost.core.entry import Entry
from milepost.core.prefill_speed import PrefillSpeed
from milepost.core.protocols import NullMirror, PricingContext
from milepost.core.request import Candidate, Loss, Origin, RoutingRequest
from milepost.scheduler.displacement import beyond_own_room, beyond_turnover, displaced_seconds, joining_tokens
from milepost.scheduler.sessions import PINNED_WEIGHT, Sessions
from tests.support.prompts import prompt, text

STEADY = PrefillSpeed(1000, math.inf)
OWN, OTHER, UNLIKELY, PINNED = 1, 2, 3, 4
CHANCES = {OWN: 1.0, OTHER: 1.0, UNLIKELY: 0.5, PINNED: PINNED_WEIGHT}


def loss(session, tokens, **kind):
    return Loss(Entry(prompt(text("held", 4_000)), 0.0, session), tokens, **kind)


def displaced(*candidates, parent=OWN, speed=STEADY):
    return displaced_seconds(candidates, PricingContext(0.0, CHANCES.get, parent, speed), speed)


def test_a_loss_costs_its_prefill_times_the_chance_of_a_return():
    free = (loss(OWN, 4_000), loss(OTHER, 4_000, inevitable=True))
    assert displaced(Candidate(losses=(*free, loss(OTHER, 1_000), loss(UNLIKELY, 3_000)))) == [2.5]


def test_what_is_lost_is_the_slow_end_of_an_entry():
    slowing = PrefillSpeed(1000, half_speed_depth=3_500)
    assert displaced(Candidate(losses=(loss(OTHER, 1_000),)), speed=slowing) == [2.0]


@pytest.mark.parametrize(
    ("parent", "is_empty", "credit"),
    [(OWN, False, 3.0), (None, True, 3.0 * tuning.NEW_SESSION_RETURNS), (None, False, 0.0)],
)
def test_a_slot_of_its_own_is_credited_with_the_system_prompt(parent, is_empty, credit):
    sharing = Candidate(losses=(loss(OTHER, 2_000),))
    own_slot = Candidate(system_prefill=3_000)
    if not is_empty:
        own_slot.leaving = ((1, loss(UNLIKELY, 0).entry),)
    assert displaced(sharing, own_slot, parent=parent) == pytest.approx([2.0, -credit])


@pytest.mark.parametrize(("shared_loss", "own_loss", "price"), [(2_000, 2_000, -1), (2_000, 2_001, 2.001), (63, 0, 0)])
def test_there_is_no_credit_if_sharing_costs_little_or_the_other_slot_costs_more(shared_loss, own_loss, price):
    sharing = Candidate(losses=(loss(OTHER, shared_loss),))
    other_slot = Candidate(losses=(loss(OTHER, own_loss),), system_prefill=3_000)
    assert displaced(sharing, other_slot)[1] == pytest.approx(price)


@pytest.mark.parametrize(
    ("cached", "evicted", "prices"),
    [(True, OTHER, [0, 2]), (False, OTHER, [3, 5]), (True, PINNED, [3, 5])],
    ids=["turnover", "a slot is destroyed", "a pinned conversation is evicted"],
)
def test_a_new_session_does_not_pay_for_what_a_full_prompt_cache_drops_for_anyone(cached, evicted, prices):
    in_slot = loss(OTHER, 100, cached=cached)
    candidates = [Candidate(losses=(in_slot, loss(evicted, 1_000)), leaving=((0, in_slot.entry),)), Candidate()]
    assert beyond_turnover(candidates, [3.0, 5.0], PricingContext(0.0, CHANCES.get)) == prices


def joining(n_slots, busy, reuse=600, side=False):
    """The price of joining `x`, which has the system prompt of 600 and is busy, beside the empty `y`."""
    request = RoutingRequest(prompt(text("new", 1_000), system_end=600), origin=Origin(side=side))
    backends = [BackendState("x", NullMirror(), n_slots, busy_slots=busy), BackendState("y", NullMirror(), n_slots)]
    return joining_tokens(request, backends, {"x": [Candidate(), Candidate(reuse)], "y": [Candidate()]}, Sessions(10))


def test_a_backend_with_a_slot_to_spare_costs_only_a_share_of_the_prefill_there():
    assert joining(2, busy=1) == joining(None, busy=3) == {"x": tuning.SPREAD_SHARE * 400}
    assert joining(2, busy=0) == {}


def test_a_full_backend_costs_more_than_its_system_prompt_spares():
    assert joining(2, busy=2) == {"x": tuning.MAX_CROWDING * 1_000 - 400}


def test_a_full_backend_that_batches_loses_only_the_pull_of_its_system_prompt():
    assert joining(None, busy=4, reuse=900) == {"x": tuning.MAX_CROWDING * 600}
    assert joining(None, busy=4, reuse=0) == {"x": 0}


def test_a_side_request_joins_nothing():
    assert joining(2, busy=2, side=True) == {}


def test_a_session_pays_on_its_own_backend_only_for_more_than_resuming_displaces():
    request = RoutingRequest(prompt(text("chat", 1_000)))
    resuming = Candidate(source=Entry(request.prompt, 0.0))
    assert beyond_own_room(request, [resuming, resuming], [5.0, 7.0]) == [0.0, 2.0]
    assert beyond_own_room(request, [Candidate()], [5.0]) == [5.0]
