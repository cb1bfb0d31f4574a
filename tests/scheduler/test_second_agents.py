"""A client may show a conversation's history to a second agent, as Qwen Code does to take notes after each turn."""

import pytest

from milepost.core.request import RoutingRequest
from milepost.dialects import System, Traits
from milepost.scheduler.sessions import Sessions
from tests.support.prompts import prompt, text


def turn(message_hashes, system, *tools):
    traits = Traits(System(system), tuple((name, 0) for name in tools))
    return RoutingRequest(prompt(text("any", 100)), message_hashes, traits=traits)


@pytest.fixture
def sessions():
    sessions = Sessions(8)
    sessions.advance(turn([1], 100, 7, 8), "x", 0.0)
    return sessions


@pytest.mark.parametrize("history", [[1, 2, 3], [1]], ids=["longer", "same"])
def test_a_request_with_another_system_prompt_and_other_tools_leaves_the_session_as_it_is(sessions, history):
    notes = turn(history, 200, 7)
    assert sessions.parent(notes) is None
    sessions.advance(notes, "y", 1.0)
    assert sessions.p_return(1, 1.0) > 0.5
    assert sessions.backend_of(sessions.parent(turn([1, 2, 4], 100, 7, 8))) == "x"


@pytest.mark.parametrize("changed", [(200, 8, 7), (100, 7)], ids=["system prompt", "tools"])
def test_a_turn_that_changes_only_one_of_them_continues_its_session(sessions, changed):
    assert sessions.parent(turn([1, 2, 3], *changed)) == 1
