"""Admission: a large prefill waits while it would push live sessions out of a busy backend's cache."""

from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from milepost.core.backend_state import BackendState
from milepost.core.entry import ATTENTION
from milepost.core.protocols import Capacity, NullMirror
from milepost.core.request import Candidate, Lease, RoutingRequest, Usage
from milepost.engines.llamacpp.cache.estimator import ConfigEstimator
from milepost.engines.llamacpp.cache.rules import SlotRules
from milepost.engines.mirrors.memory_type import MemoryTypeEstimator
from milepost.engines.mirrors.paged import PagedMirror
from milepost.scheduler.admission import LiveSessions, Standing, must_wait, turn_seconds
from milepost.scheduler.choice import soonest
from milepost.state.changes import LeaseBegun, LeaseEnded, SessionHeld
from milepost.state.ledger import Ledger
from tests.support.prompts import prompt, text

SYSTEM = text("system", 1_000)


def turn(name, turns=1, length=3_000, arrived=0.0):
    """A first turn of `length` tokens after a shared system prompt, and later turns of 50."""
    tokens = SYSTEM + text(name, length + 50 * (turns - 1))
    whole = prompt(tokens, system_end=1_000, first_turn_end=1_000 + length, last_message_end=len(tokens))
    return RoutingRequest(whole, [hash((name, number)) for number in range(turns)], steer=True, arrived=arrived)


class Fleet:
    """Paged backends whose caches hold the system prompt and three sessions."""

    def __init__(self, *names, capacity=10_500):
        self.ledger, self.now, self.tickets = Ledger(100), 0.0, count(1)
        for name in names:
            mirror = PagedMirror(MemoryTypeEstimator([ATTENTION]), 1, capacity, 100)
            self.ledger.add_backend(BackendState(name, mirror))

    def best(self, request, among=None):
        names = among or [*self.ledger.backends]
        return self.ledger.decide(request, names, queues={}, strategy=soonest, now=self.now, admission_wait=60)[0]

    def start(self, request, among=None):
        lease = Lease.of(next(self.tickets), request, self.best(request, among), self.now)
        self.ledger.apply(LeaseBegun(lease), self.now)
        return lease

    def end(self, lease, cached=None):
        self.ledger.apply(LeaseEnded(lease.ticket, Usage(lease.request.prompt.tokens, cached=cached)), self.now)


@pytest.fixture
def full():
    """A fleet whose backend `x` runs three sessions."""
    fleet = Fleet("x", "y")
    fleet.leases = [fleet.start(turn(name), "x") for name in "abc"]
    return fleet


def test_sessions_are_admitted_until_they_fill_the_cache_with_their_shared_prefix_counted_once(full):
    assert [lease.candidate.waits_for for lease in full.leases] == [None, None, None]
    assert full.best(turn("d"), "x").waits_for == "admission"


def test_nothing_is_held_while_another_backend_has_room(full):
    assert (full.best(turn("d")).backend, full.best(turn("d")).waits_for) == ("y", None)


def test_a_cached_turn_waits_out_an_empty_backend_s_moment_rather_than_move(full):
    full.end(full.leases[0])
    for lease in (full.start(turn("a", 40), "x"), *full.leases[1:]):
        full.end(lease)
    best = full.best(turn("b", 2))
    assert (best.backend, best.waits_for) == ("x", "admission")


def test_nothing_is_held_while_the_backend_stands_idle(full):
    for lease in full.leases:
        full.end(lease)
    full.now = 0.5
    assert full.best(turn("d"), "x").waits_for is None


@pytest.mark.parametrize(("pause", "waits_for"), [(0.1, "admission"), (0.9, None)])
def test_an_empty_backend_waits_a_moment_only_for_sessions_that_return_that_soon(full, pause, waits_for):
    for lease in full.leases:
        full.end(lease)
    full.now = pause
    for name in "abc":
        full.end(full.start(turn(name, 2, arrived=pause), "x"))
    assert full.best(turn("d", arrived=pause), "x").waits_for == waits_for


def test_a_cached_turn_and_a_side_request_go_past_a_full_cache(full):
    full.end(full.leases[0])
    assert full.best(turn("a", 14), "x").waits_for is None
    assert full.best(turn("title", length=600), "x").waits_for is None


def test_a_session_whose_growth_overfills_the_cache_waits_and_leaves_its_room_to_the_others(full):
    for lease in full.leases[:2]:
        full.end(lease)
    full.start(turn("a", 40), "x")
    assert full.best(turn("b", 2), "x").waits_for == "admission"
    full.ledger.apply(SessionHeld(turn("b").last_message_hash), full.now)
    full.end(full.leases[2])
    assert full.best(turn("c", 2), "x").waits_for is None


@pytest.mark.parametrize(("pause", "waits_for"), [(0.1, "admission"), (0.9, None)])
def test_a_cached_turn_waits_only_where_the_other_sessions_return_at_once(full, pause, waits_for):
    for lease in full.leases[:2]:
        full.end(lease)
    full.now = pause
    full.start(turn("a", 40, arrived=pause), "x")
    assert full.best(turn("b", 2, arrived=pause), "x").waits_for == waits_for


def test_a_session_keeps_its_place_between_turns_until_it_is_overdue(full):
    full.now = 1.0
    full.end(full.leases[0])
    full.now = 1.9
    assert full.best(turn("d"), "x").waits_for == "admission"
    full.now = 2.0
    assert full.best(turn("d"), "x").waits_for is None


@pytest.mark.parametrize(
    ("pause", "took", "grace"), [(0.01, 0.01, 0.25), (0.1, 0.05, 0.3), (0.1, 0.3, 0.8), (0.1, 5, 1)]
)
def test_an_agent_that_hardly_pauses_stays_live_for_as_long_as_a_side_request_would_take(pause, took, grace):
    fleet = Fleet("x")
    fleet.end(fleet.start(turn("a")))
    fleet.now = pause
    lease = fleet.start(turn("a", 2, arrived=pause))
    fleet.now += took
    fleet.end(lease)
    live = fleet.ledger.sessions.live["x"]
    live.expire(fleet.now + grace - 0.01)
    assert len(live) == 1
    live.expire(fleet.now + grace + 0.01)
    assert len(live) == 0


@pytest.mark.parametrize(("pause", "live"), [(5.0, 1), (300.0, 0)])
def test_a_session_stays_live_for_its_own_pause_unless_that_is_a_persons(pause, live):
    fleet = Fleet("x")
    fleet.end(fleet.start(turn("a")))
    fleet.now = pause
    fleet.end(fleet.start(turn("a", 2, arrived=pause)))
    fleet.ledger.sessions.live["x"].expire(pause + 5)
    assert len(fleet.ledger.sessions.live["x"]) == live


def test_a_request_that_has_waited_its_limit_is_admitted(full):
    assert full.best(turn("d", arrived=-59), "x").waits_for == "admission"
    assert full.best(turn("d", arrived=-60), "x").waits_for is None


def test_a_miss_in_a_cache_of_unknown_size_holds_no_request():
    fleet = Fleet("x", capacity=None)
    for name in "abcde":
        fleet.end(fleet.start(turn(name)), cached=0)
    fleet.end(fleet.start(turn("c", 2)), cached=1_000)
    assert all(fleet.start(turn(name)).candidate.ready for name in "fghij")


def test_llama_cpp_holds_no_request_beside_an_idle_slot_for_its_cache():
    fleet = Fleet()
    mirror = ConfigEstimator(2, [SlotRules(prompt_cache=False)], MemoryTypeEstimator([ATTENTION]))
    fleet.ledger.add_backend(BackendState("x", mirror, 2))
    first, _ = fleet.start(turn("a")), fleet.start(turn("b"))
    fleet.end(first)
    assert fleet.best(turn("c")).ready


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(1, 2), min_size=1, max_size=6), min_size=1, max_size=8), st.data())
def test_live_tokens_are_the_distinct_prefixes_of_the_live_prompts(prompts, data):
    live = LiveSessions()
    for ticket, tokens in enumerate(prompts):
        live.begin(ticket, RoutingRequest(prompt(tokens), [ticket]), pause=0.0)
    ended = data.draw(st.sets(st.integers(0, len(prompts) - 1)))
    for ticket in ended:
        live.end(ticket, may_return=False, now=0.0)
    left = [tokens for ticket, tokens in enumerate(prompts) if ticket not in ended]
    assert live.tokens == len({tuple(tokens[: end + 1]) for tokens in left for end in range(len(tokens))})


def backend_with_room(tokens, **fields):
    mirror = NullMirror()
    mirror.capacity = Capacity(tokens)
    return BackendState("x", mirror, **{"busy_slots": 1, **fields})


def two_live(pause=0.1, turn_began=None):
    """Two sessions take up 7,000 tokens, so a prefill of up to 1,000 is small."""
    live = LiveSessions()
    live.begin(1, turn("a"), pause, turn_began)
    live.begin(2, turn("b"), pause)
    return live


def waits(room, reuse=1_000, has_turn=False, overloaded=False, live=None, **backend):
    """Tell whether a request that adds 3,000 tokens to the live ones must wait, at 100 seconds."""
    standing = Standing(live or two_live(), has_turn, overloaded)
    return must_wait(Candidate(reuse), turn("c"), backend_with_room(room, **backend), standing, now=100.0)


@pytest.mark.parametrize(("rate", "seconds"), [(0, 10), (1_000, 80), (100_000, 10)])
def test_a_turn_lasts_four_fills_of_the_cache_and_at_least_ten_seconds(rate, seconds):
    assert turn_seconds(backend_with_room(20_000, peak_prefill_rate=rate)) == seconds


@pytest.mark.parametrize(
    ("room", "reuse", "overloaded", "must"),
    [
        (10_000, 1_000, False, False),
        (9_999, 1_000, False, True),
        (11_111, 1_999, True, True),
        (11_112, 1_999, True, False),
        (10_000, 2_000, True, False),
    ],
)
def test_under_overload_a_newcomer_must_leave_a_tenth_of_the_cache_for_growth(room, reuse, overloaded, must):
    assert waits(room, reuse, overloaded=overloaded) == must


@pytest.mark.parametrize(
    ("room", "turn_began", "has_turn", "must"),
    [(7_000, 90.0, True, False), (6_999, 90.0, True, True), (7_000, 91.0, True, True), (7_000, 90.0, False, True)],
)
def test_a_session_that_has_had_its_turn_gives_way_with_all_but_its_system_prompt(room, turn_began, has_turn, must):
    assert waits(room, has_turn=has_turn, live=two_live(turn_began=turn_began)) == must


@pytest.mark.parametrize(("idle_since", "must"), [(99.9, True), (99.7, False), (None, False)])
def test_an_empty_backend_is_idle_once_its_sessions_are_overdue(idle_since, must):
    assert waits(7_000, busy_slots=0, idle_since=idle_since) == must


@pytest.mark.parametrize(("room", "pause", "must"), [(9_500, 0.1, False), (9_499, 0.1, True), (5_000, 1.0, False)])
def test_a_cached_turn_counts_what_an_overfull_cache_would_take_from_it(room, pause, must):
    assert waits(room, reuse=3_500, live=two_live(pause)) == must


def test_an_overfull_cache_takes_nothing_from_a_shared_system_prompt():
    standing = Standing(two_live(), has_turn=False, overloaded=False)
    assert not must_wait(Candidate(1_000), turn("title", length=1_000), backend_with_room(5_000), standing, now=0.0)


@pytest.mark.parametrize(
    ("capacity", "continues", "share"),
    [
        (Capacity(20_000), False, 0.5),
        (Capacity(30_000, tokens_per_entry=1_000, shares_prefixes=False), False, 0.5),
        (Capacity(30_000, entries=2, tokens_per_entry=1_000, shares_prefixes=False), False, 0.375),
        (Capacity(20_000, tokens_per_entry=1_000, shares_prefixes=False), True, 0.5),
    ],
)
def test_a_cache_of_whole_entries_holds_each_session_s_system_prompt_and_checkpoints(capacity, continues, share):
    parent = turn("a").last_message_hash if continues else None
    live = two_live()
    live.end(1, may_return=True, now=0.0)
    assert live.share_of(capacity, turn("c").prompt, parent) == share
