"""The few backends of a large fleet that are priced."""

from milepost.core.backend_state import BackendState
from milepost.core.protocols import NullMirror
from milepost.core.request import RoutingRequest
from milepost.scheduler import shortlist
from milepost.scheduler.choice import Queue
from milepost.scheduler.sessions import Sessions
from milepost.scheduler.shortlist import Shortlist
from tests.support.prompts import prompt, text

OPENING = text("opening", 100)
IDLEST = {"b0", "b1", "b2"}


def first_turn(shared=100):
    return prompt(OPENING[:shared] + text("other", 100 - shared), first_turn_end=100, last_message_end=100)


def listed(sent=None, sessions=None, queues=None, running=(), size=12):
    backends = [BackendState(f"b{number}", NullMirror(), n_slots=1 + number) for number in range(size)]
    for number, count in running:
        backends[number].running = dict.fromkeys(range(count))
    request = RoutingRequest(first_turn(), [1])
    narrowed = (sent or Shortlist()).narrow(request, backends, queues or {}, sessions or Sessions(10))
    return {backend.name for backend in narrowed}


def test_the_least_busy_are_listed_by_their_queues_and_their_requests_for_each_slot():
    assert listed(queues={"b0": Queue(1), "gone": Queue(1)}, running=[(2, 1)]) == {"b1", "b3", "b4"}
    assert listed(running=[(0, 1), (1, 1), (2, 1), (3, 2)], size=4) == {"b1", "b2", "b3"}


def test_of_idle_backends_those_with_fewer_sessions_are_listed_and_so_is_the_session_s_own():
    sessions = Sessions(10)
    sessions.advance(RoutingRequest(first_turn(), [1]), "b9", 0.0)
    sessions.advance(RoutingRequest(first_turn(), [2]), "b0", 0.0)
    assert listed(sessions=sessions) == {"b1", "b2", "b3", "b9"}


def test_the_three_that_were_sent_most_of_the_prompt_are_listed_and_load_breaks_a_tie():
    sent = Shortlist()
    for name, shared in ("b5", 10), ("b6", 50), ("b7", 50), ("b8", 80), ("b9", 100), ("b9", 90), ("gone", 95):
        sent.note(first_turn(shared), name)
    assert listed(sent, running=[(6, 1)]) == IDLEST | {"b7", "b8", "b9"}
    assert listed(sent, running=[(7, 1)]) == IDLEST | {"b6", "b8", "b9"}


def test_the_first_turn_that_was_sent_longest_ago_is_forgotten(monkeypatch):
    monkeypatch.setattr(shortlist, "MAX_FIRST_TURNS", 2)
    sent = Shortlist()
    for name in "b7", "b8", "b7", "b9":
        sent.note(first_turn(), name)
    assert listed(sent) == IDLEST | {"b7", "b9"}
