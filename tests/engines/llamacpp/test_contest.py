"""Which guess at llama.cpp's flags leads, and how much of the traffic its rivals follow."""

import pytest

from milepost.core.entry import ATTENTION
from milepost.core.request import Usage
from milepost.engines.llamacpp.cache.contest import MAX_LAG, Contest
from milepost.engines.llamacpp.cache.mirror import LlamaMirror
from milepost.engines.llamacpp.cache.rules import SlotRules
from milepost.engines.mirrors.memory_type import MemoryTypeEstimator
from milepost.insight.gain import MAX_DEFERRED
from tests.support.prompts import prefill, request_for, text


def contest_of(n_slots=1):
    """The guess of a prompt cache leads, and the guess of none is its rival."""
    memory_type = MemoryTypeEstimator([ATTENTION])
    cached, uncached = (LlamaMirror(n_slots, SlotRules(prompt_cache=has), memory_type) for has in (True, False))
    return Contest([cached, uncached]), cached, uncached


def send_short_chats(contest, count):
    for number in range(count):
        prefill(contest, request_for(text(f"s{number}", 50)), cached=0)


@pytest.mark.parametrize("short_chats", [1, 5 * MAX_DEFERRED])
@pytest.mark.parametrize("length", [200, 2_000])
def test_a_rival_that_predicted_a_miss_takes_the_lead_at_once(length, short_chats):
    contest, _, uncached = contest_of()
    prefill(contest, request_for(text("a", length)), cached=0)
    send_short_chats(contest, short_chats)
    prefill(contest, request_for(text("a", length + 10)), cached=0)
    assert contest.leader is uncached
    assert [entry.length for entry in uncached.entries()] == [length + 10]


def test_a_rival_that_keeps_missing_what_the_leader_predicts_is_dropped():
    contest, cached, _ = contest_of()
    prefill(contest, request_for(text("a", 2_000)), cached=0)
    for turn in range(int(MAX_LAG)):
        send_short_chats(contest, 1)
        prefill(contest, request_for(text("a", 2_001 + turn)), cached=2_000 + turn)
    assert list(contest.mirrors) == [cached]


def test_of_many_short_chats_a_rival_follows_only_the_last_few(monkeypatch):
    contest, _, uncached = contest_of()
    begun = []
    monkeypatch.setattr(uncached, "begin", lambda ticket, *_: begun.append(ticket))
    send_short_chats(contest, 5 * MAX_DEFERRED)
    assert not begun
    contest.caught_up()
    assert len(begun) == MAX_DEFERRED


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_request_that_spans_many_short_chats_holds_a_rival_s_slot_just_while_it_runs(has_ended):
    contest, _, uncached = contest_of(n_slots=2)
    contest.begin(0, request_for(text("a", 50)), 0, 0)
    if has_ended:
        contest.caught_up()
        contest.finish(0, Usage(50), 0)
    send_short_chats(contest, 5 * MAX_DEFERRED)
    contest.caught_up()
    assert (uncached.memory.slots[0].ticket is None) == has_ended
