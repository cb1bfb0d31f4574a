"""What is prefilled in a user's pause, in which steps, and how the guesses turn out."""

from array import array
from dataclasses import replace

import pytest

from milepost.core.backend_state import BackendState
from milepost.core.prompt import Prompt
from milepost.core.protocols import NullMirror
from milepost.core.request import Candidate, Clearing, Origin, RoutingRequest
from milepost.scheduler.next_turn import Guess, Guesses, guess_for, next_step, step_tokens
from tests.store.views import Slots, held
from tests.support.prompts import prompt, text


@pytest.mark.parametrize(("rate", "least", "most"), [(100, 64, 64), (1000, 250, 400), (50_000, 2048, 2048)])
def test_a_step_takes_a_fraction_of_a_second(rate, least, most):
    assert least <= step_tokens(BackendState("A", NullMirror(), given_prefill_rate=rate), 0) <= most


def test_an_engine_that_is_too_slow_for_a_short_step_gets_none():
    assert step_tokens(BackendState("A", NullMirror(), given_prefill_rate=3), 0) is None


@pytest.mark.parametrize(("tokens", "ends"), [(1100, [700, 1000, 1100]), (5000, [700, 1000, 1400, 1800])])
def test_one_step_ends_at_the_reply_and_two_at_most_follow_it(tokens, ends):
    guess, taken = Guess(Prompt(b"key!", array("I", [tokens])), reply_start=1000), [300]
    while (end := guess.step_end(taken[-1], 400)) != taken[-1]:
        taken.append(end)
    assert taken[1:] == ends


def test_a_step_of_a_second_is_still_short_enough():
    assert step_tokens(BackendState("A", NullMirror(), given_prefill_rate=64), 0) == 64


LAST = RoutingRequest(prompt(text("a", 1000), first_turn_end=100, last_message_end=1000), [ord("a")])


@pytest.mark.parametrize(
    ("kept", "boundaries", "output", "guessed"),
    [
        pytest.param(500, [500, 700, 1400], 900, (1400, 700), id="the reply has a header"),
        pytest.param(500, [500, 700, 1400], 200, (1400, 1200), id="it is shorter than its message"),
        pytest.param(500, [500, 1400, 1450], 2000, (1400, 500), id="it starts no sooner than the change"),
        pytest.param(935, [1400], 200, (1400, 1200), id="more than a block has changed"),
        pytest.param(936, [1400], 200, None, id="the next prompt only appends"),
        pytest.param(500, [100, 500], 200, None, id="the user's message cannot be found"),
    ],
)
def test_a_guess_is_a_rewritten_prompt_up_to_the_user_s_next_message(kept, boundaries, output, guessed):
    expected = prompt(text("a", kept) + text("b", 1460 - kept), boundaries=boundaries, last_message_end=1450)
    guess = guess_for(LAST, expected, output)
    assert (guess and (guess.prompt.tokens, guess.reply_start)) == guessed


OWN = held("a")
IN_OWN_SLOT = Candidate(400, OWN, hint=0, slot=0, leaving=((0, OWN),))
GUESS = Guess(prompt(text("a", 500) + text("b", 900), first_turn_end=100), reply_start=1200)


def step_after(*offers, slots=(OWN,), guess=GUESS, rate=None):
    mirror = Slots(slots)
    mirror.offers = offers
    return next_step(BackendState("A", mirror, given_prefill_rate=rate), LAST, guess)


def test_a_step_goes_to_the_conversation_s_slot_and_on_from_what_that_can_reuse():
    step = step_after(Candidate(hint=1), Candidate(900, held("b"), hint=1), IN_OWN_SLOT)
    assert (step.request.prompt.tokens, step.candidate.hint, step.extends) == (464, 0, False)
    assert (step.request.is_in_pause, step.request.max_output, step.request.message_hashes) == (True, 1, [ord("a")])


@pytest.mark.parametrize(("tokens", "end"), [(1400, 1064), (1000, None)])
def test_a_step_extends_a_slot_that_holds_a_start_of_the_guess_until_all_is_there(tokens, end):
    step = step_after(replace(IN_OWN_SLOT, reuse=999), guess=Guess(prompt(text("a", tokens)), reply_start=900 + 64))
    assert (step and step.extends and step.request.prompt.tokens) == end


@pytest.mark.parametrize(
    ("change", "scene"),
    [
        pytest.param({"hint": None}, {}, id="its slot cannot be named"),
        pytest.param({}, {"slots": [held("b")]}, id="it has left its slot"),
        pytest.param({"source": (other := held("b")), "leaving": ()}, {"slots": [other]}, id="another's slot"),
        pytest.param({"leaving": ((1, held("b")),)}, {}, id="another slot would be emptied"),
        pytest.param({"clearing": Clearing(scrub=1)}, {}, id="another slot would be scrubbed"),
        pytest.param({}, {"rate": 3}, id="the engine is too slow"),
    ],
)
def test_no_step_is_taken_at_anyone_s_cost(change, scene):
    assert step_after(replace(IN_OWN_SLOT, **change), **scene) is None


def next_request(agreeing=1200, **origin):
    tokens = [*text("a", 500), *text("b", agreeing - 500), *text("c", 300)]
    return RoutingRequest(prompt(tokens, first_turn_end=100), origin=Origin(**{"id": "next", **origin}))


@pytest.mark.parametrize(
    ("agreeing", "side", "is_wrong"), [(1136, False, False), (1135, False, True), (600, True, False)]
)
def test_a_guess_is_wrong_if_the_next_turn_differs_before_the_reply_by_more_than_a_block(agreeing, side, is_wrong):
    guesses = Guesses()
    guesses.judge(next_request(600))
    assert not guesses.was_wrong(LAST)
    guesses.note(LAST, GUESS)
    guesses.judge(next_request(agreeing, side=side))
    assert guesses.was_wrong(LAST) == is_wrong


@pytest.mark.parametrize(("missed", "is_wrong"), [("next", True), ("later", False)])
def test_only_a_miss_of_the_turn_that_seemed_to_agree_shows_a_guess_to_be_wrong(missed, is_wrong):
    guesses = Guesses()
    guesses.note_miss(next_request())
    guesses.note(LAST, GUESS)
    guesses.judge(next_request())
    guesses.judge(next_request(600, id="later"))
    guesses.note_miss(next_request(id=missed))
    assert guesses.was_wrong(LAST) == is_wrong


def test_guessing_stops_for_a_kind_of_agent_that_no_user_answers_until_one_does():
    guesses = Guesses()
    stranger = RoutingRequest(prompt(text("z", 300)))
    assert [guesses.note(LAST, GUESS) for _ in range(3)] == [True, True, False]
    assert guesses.note(replace(stranger, origin=Origin(tenant="other")), GUESS)
    guesses.judge(next_request())
    assert [guesses.note(stranger, GUESS) for _ in range(3)] == [True, True, False]
    assert guesses.note(LAST, GUESS)
