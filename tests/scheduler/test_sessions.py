"""Where each session last ran, and its chance of returning."""

import pytest

from milepost.core import tuning
from milepost.core.request import Origin, RoutingRequest
from milepost.scheduler.sessions import P_ABANDONED, P_SIDE, PINNED_WEIGHT, RECENT_SECONDS, Sessions
from tests.support.prompts import prompt, text


def key(name, turns=1):
    return text(name, turns)[-1]


def turn(name, turns=1, arrived=0.0, **origin):
    whole = prompt(text(name, 10 * turns), first_turn_end=10, last_message_end=10 * turns)
    return RoutingRequest(whole, text(name, turns), arrived=arrived, origin=Origin(**origin))


def after(*requests, capacity=100):
    sessions = Sessions(capacity)
    for request in requests:
        sessions.advance(request, "x", now=0.0)
    return sessions


def keys(sessions):
    return [known for known, _ in sessions.newest()]


def test_a_session_moves_to_the_key_and_the_backend_of_its_latest_turn():
    sessions = after(turn("a"))
    assert sessions.backend_of(sessions.parent(turn("a", 2))) == "x"
    sessions.advance(turn("a", 2), "y", now=1.0)
    assert (keys(sessions), sessions.backend_of(key("a", 2))) == ([key("a", 2)], "y")
    assert (sessions.count("x"), sessions.count("y")) == (0, 1)
    assert (sessions.p_return(key("a"), 1.0), sessions.p_return(key("a", 2), 1.0)) == (0, 1)


def test_a_request_without_messages_is_no_session():
    assert len(after(RoutingRequest(prompt([1, 2])))) == 0


def test_the_chance_of_a_return_halves_after_so_many_of_the_session_s_gaps():
    sessions = after(turn("a"))
    for overdue, chance in (1, 1 / 2), (2, 1 / 5):
        for _ in range(2 * tuning.OVERDUE_GAPS):  # a lone session's gap is taken to be two requests
            sessions.advance(turn(f"side{overdue}", side=True), "x", now=0.0)
        assert sessions.p_return(key("a"), 0.0) == pytest.approx(chance)


def test_a_new_session_s_gap_is_the_number_of_recent_ones_and_then_follows_its_own():
    sessions = after(*map(turn, "abcde"))
    assert dict(sessions.newest())[key("e")].gap == 4
    sessions.advance(turn("a", 2), "x", now=0.0)
    assert dict(sessions.newest())[key("a", 2)].gap == (2 + 5) / 2
    sessions.advance(turn("a", 3), "x", now=0.0)
    assert dict(sessions.newest())[key("a", 3)].gap == 5 / 2  # half of the recent ones at least


def test_a_side_request_is_unlikely_to_return_and_does_not_fill_its_backend():
    sessions = after(turn("title", side=True))
    assert (sessions.p_return(key("title"), 0.0), sessions.count("x")) == (P_SIDE, 0)


def test_a_label_that_goes_on_to_another_session_s_second_turn_abandons_the_first():
    sessions = after(turn("a", session_label=7), turn("a", 2, session_label=7), turn("b", session_label=7))
    assert sessions.p_return(key("a", 2), 0.0) > 0.9
    sessions.advance(turn("b", 2, session_label=7), "x", now=0.0)
    assert sessions.p_return(key("a", 2), 0.0) == pytest.approx(P_ABANDONED, rel=0.01)
    assert sessions.count("x") == 1


@pytest.mark.parametrize("origin", [{"session_label": 8}, {"session_label": 7, "side": True}, {}])
def test_another_label_a_side_request_or_no_label_abandons_nothing(origin):
    sessions = after(turn("a"), turn("a", 2, session_label=7), turn("b"), turn("b", 2, **origin))
    assert sessions.p_return(key("a", 2), 0.0) > 0.9


def test_sessions_and_labels_are_bounded_and_the_oldest_go():
    turns = [turn(name, number, session_label=ord(name)) for name in "abc" for number in (1, 2)]
    sessions = after(*turns, capacity=2)
    assert keys(sessions) == [key("c", 2), key("b", 2)]
    assert [label for label, _ in sessions.snapshot()[1]] == [ord("b"), ord("c")]


def test_a_pinned_session_outweighs_and_outlasts_others_until_its_pin_ends():
    sessions = after(turn("a"), turn("b"), capacity=2)
    sessions.pins[turn("a").prompt.chain] = 10.0
    sessions.advance(turn("c"), "x", now=0.0)
    assert keys(sessions) == [key("c"), key("a")]
    assert sessions.p_return(key("a"), 9.9) == PINNED_WEIGHT
    assert sessions.p_return(key("a"), 10.0) < 1
    sessions.pins[turn("c").prompt.chain] = 11.0
    sessions.advance(turn("c", 2), "x", now=10.0)
    assert [*sessions.pins.values()] == [11.0]


def test_a_session_fills_its_backend_only_for_a_while():
    sessions = after(turn("a"))
    sessions.advance(turn("b"), "y", now=RECENT_SECONDS)
    assert sessions.count("x") == 1
    sessions.advance(turn("c"), "y", now=RECENT_SECONDS + 1)
    assert (sessions.count("x"), sessions.count("y"), len(sessions)) == (0, 2, 3)


def test_forgetting_a_chain_leaves_the_others():
    sessions = after(turn("a"), turn("b"))
    sessions.forget_chain(turn("a").prompt.chain)
    assert keys(sessions) == [key("b")]


def test_a_replica_that_restores_a_snapshot_gives_the_same_chances():
    sessions = after(turn("a"), turn("a", 2, session_label=7), *map(turn, "bcd"))
    replica = Sessions(100)
    replica.restore(*sessions.snapshot())
    assert replica.snapshot() == sessions.snapshot()
    assert replica.p_return(key("a", 2), 0.0) == sessions.p_return(key("a", 2), 0.0) < 1


@pytest.mark.parametrize(
    ("arrived", "now", "has_turn"),
    [(9.5, 9.9, True), (9.5, 10.0, False), (18.9, 18.9, False), (19.0, 19.0, True)],
)
def test_a_session_has_its_turn_from_its_first_answer_and_again_after_a_break(arrived, now, has_turn):
    sessions = Sessions(100)
    for ticket, ended in (1, 0.0), (2, 9.0):
        request = turn("a", ticket, arrived=ended)
        sessions.begin(ticket, request, "x")
        sessions.advance(request, "x", ended)
        sessions.live["x"].end(ticket, may_return=True, now=ended)
    assert sessions.has_turn(key("a", 2), arrived, now, turn_seconds=10.0) == has_turn
    assert sessions.has_turn(None, arrived, now, turn_seconds=10.0)


@pytest.mark.parametrize(
    ("pause", "prefilled", "p_evicted"),
    [(30.0, 0, 1 / 4), (30.1, 0, 1), (1.0, 10**6, 1)],
    ids=["routine", "a long pause", "a miss"],
)
def test_a_prompt_cache_is_trusted_more_with_each_prompt_hit_in_a_row(pause, prefilled, p_evicted):
    sessions = Sessions(100)
    assert sessions.p_evicted("x") == 1
    turns = [(0.0, 10**6), (1.0, 0), (2.0, 0), (2.0 + pause, prefilled)]
    for number, (now, tokens) in enumerate(turns, start=1):
        request = turn("a", number, arrived=now)
        sessions.begin(number, request, "x")
        sessions.live["x"].note_prefill(number, tokens)
        sessions.advance(request, "x", now)
        sessions.live["x"].end(number, may_return=True, now=now)
    assert sessions.p_evicted("x") == p_evicted
