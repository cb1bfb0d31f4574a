"""The differential test's judge, on small made-up records."""

from dataclasses import replace

import pytest

from rig.differential.day import Ask, Day, Setup, mark
from rig.differential.judge import OVERFLOW, judge
from rig.differential.record import Activity, Attempt, Prompt, Record, Span, Task
from rig.paced import Pace

SETUP = Setup("run", "hybrid", None, parallel=None, context=8000, pace=Pace(prefill=1000))
HELLO = f"user: hello {mark(1)}"
DOCUMENT = f"user: a document {mark(2)}"
ASKS = (Ask(1, "/completion", {}, reply_tokens=5), Ask(2, "/completion", {}, reply_tokens=5))


def answered(began, launched, *, text=HELLO, tokens=10, words=5, starved=0):
    """Ask 1 is sent at `began`, reaches a slot at `launched`, and is answered a second later."""
    attempt = Attempt(1, Span(began, launched + 1), "served", 200, words=words, starved=starved)
    task = Task(Span(launched, launched + 1), tokens)
    return Record((attempt,), (Prompt(launched, text, tokens),), Activity((task,)))


def after(record, *attempts, **changes):
    return replace(record, attempts=(*attempts, *record.attempts), **changes)


def beside(record, *, text=DOCUMENT, tokens=3000, prefilling=False):
    """Another prompt holds a slot for the first ten seconds."""
    span = Span(0, 10)
    activity = Activity((Task(span, tokens), *record.activity.tasks), (span,) * prefilling)
    return replace(record, prompts=(Prompt(0, text, tokens), *record.prompts), activity=activity)


def kinds(proxied, direct=None, **setup):
    day = Day(0, replace(SETUP, **setup), (ASKS,))
    return [finding.kind for finding in judge(day, direct or answered(0, 0), proxied)]


def test_the_same_day_in_both_arms_is_faultless():
    assert kinds(answered(0, 0.1)) == []


def test_a_failure_is_found_even_if_a_retry_is_served():
    assert kinds(after(answered(1, 1), Attempt(1, Span(0, 0.1), "failed", 503))) == ["failed"]


def test_what_the_engine_alone_refuses_may_be_refused_or_mended():
    refused = Record((Attempt(1, Span(0, 1), "failed", 400),))
    assert kinds(refused, direct=refused) == []
    assert kinds(answered(0, 0), direct=refused) == []


def test_a_client_may_hang_up():
    assert kinds(Record((Attempt(1, Span(0, 1), "hung up"),))) == []


@pytest.mark.parametrize(
    ("attempt", "expected"),
    [
        (Attempt(1, Span(0, 1.5), "failed", 502), []),
        (Attempt(1, Span(2.1, 2.2), "failed", 503), ["failed"]),
        (Attempt(1, Span(0, 1.5), "failed", 404), ["failed"]),
        (Attempt(1, Span(0, 1.5), "unanswered"), ["failed"]),
    ],
    ids=["during it", "after it", "an error that nobody retries", "no answer"],
)
def test_a_restart_excuses_only_the_failures_that_it_would_cause_directly(attempt, expected):
    assert kinds(after(answered(3, 3), attempt, outages=(Span(1, 2),))) == expected


@pytest.mark.parametrize(("tokens", "parallel", "expected"), [(8000, None, 0), (7000, None, 1), (8000, 2, 1)])
def test_an_overflow_is_excused_only_if_running_requests_outgrew_a_shared_pool(tokens, parallel, expected):
    failed = Record((Attempt(1, Span(0, 1), "failed", 500, OVERFLOW),))
    assert kinds(beside(failed, tokens=tokens), parallel=parallel) == ["failed"] * expected


def test_another_prompt_is_found_though_it_has_the_same_length():
    assert kinds(answered(0, 0, text=HELLO.replace("hello", "howdy"))) == ["other prompt"]


def test_an_answer_that_the_engine_was_never_asked_for_is_found():
    assert kinds(replace(answered(0, 0), prompts=())) == ["other prompt"]


def test_an_answer_that_is_cut_short_is_found():
    assert kinds(answered(0, 0, words=4)) == ["other answer"]


def test_a_traceback_is_found_once():
    assert kinds(replace(answered(0, 0), tracebacks=("KeyError", "KeyError"))) == ["traceback"]


def test_a_wait_beside_an_idle_engine_is_found():
    assert kinds(answered(0, 4)) == ["waited"]


def test_waits_add_up_over_a_client_s_retries():
    timeouts = [Attempt(1, Span(second, second + 1), "hung up") for second in range(4)]
    assert kinds(after(answered(4, 4), *timeouts)) == ["waited"]


def test_an_answer_that_is_held_back_after_the_engine_has_finished_is_a_wait():
    record = answered(0, 0)
    assert kinds(replace(record, attempts=(replace(record.attempts[0], span=Span(0, 5)),))) == ["waited"]


def test_neither_a_loaded_machine_nor_a_restart_is_a_wait():
    assert kinds(answered(0, 4, starved=3)) == []
    assert kinds(replace(answered(0, 4), outages=(Span(0, 3),))) == []


@pytest.mark.parametrize(
    ("other", "parallel", "expected"),
    [
        ({}, None, ["waited"]),
        ({"tokens": 7900}, None, []),
        ({"tokens": 7900}, 2, ["waited"]),
        ({}, 1, []),
        ({"prefilling": True}, None, []),
        ({"text": "a probe", "prefilling": True}, 1, ["waited"]),
    ],
    ids=["room", "a full pool", "a slot of its own", "no free slot", "a prefill", "Milepost's own prompt"],
)
def test_a_wait_beside_a_busy_slot_is_found_if_the_engine_could_have_taken_the_request(other, parallel, expected):
    assert kinds(beside(answered(0, 10), **other), parallel=parallel) == expected


def test_a_wait_beside_a_free_slot_may_last_as_long_as_the_prefill_that_it_could_spare():
    direct = answered(0, 0, tokens=3000)
    assert kinds(beside(answered(0, 5, tokens=3000), tokens=100), direct) == []
    assert kinds(beside(answered(0, 6, tokens=3000), tokens=100), direct) == ["waited"]


@pytest.mark.parametrize(("tokens", "sent", "expected"), [(2000, 0, []), (10, 0, ["waited"]), (2000, 0.6, ["waited"])])
def test_a_request_may_wait_for_an_earlier_one_only_if_the_two_would_overflow_the_pool(tokens, sent, expected):
    large = Attempt(3, Span(sent, 20), "served", 200)
    record = after(beside(answered(0.5, 10, tokens=tokens)), large)
    record = replace(record, prompts=(*record.prompts, Prompt(19, mark(3), 6500)))
    assert kinds(record, direct=answered(0, 0, tokens=tokens)) == expected
