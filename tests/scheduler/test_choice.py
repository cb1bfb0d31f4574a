import random
from collections import Counter

import pytest

from milepost.core import tuning
from milepost.core.backend_state import BackendState
from milepost.core.entry import ATTENTION
from milepost.core.request import Lease, RoutingRequest, Usage
from milepost.core.retention import Retention
from milepost.engines.llamacpp.cache.estimator import ConfigEstimator
from milepost.engines.llamacpp.cache.rules import SlotRules
from milepost.engines.mirrors.entries import EntryMirror
from milepost.engines.mirrors.memory_type import MemoryTypeEstimator
from milepost.engines.mirrors.paged import PagedMirror
from milepost.engines.strata.mirror import StrataMirror
from milepost.scheduler.arrival import GAP_SECONDS
from milepost.scheduler.choice import Queue, longest_prefix, soonest
from milepost.state.changes import LeaseBegun, LeaseEnded
from milepost.state.ledger import Ledger
from tests.support.prompts import prompt, text

SYSTEM = text("system", 20_000)


def entries(capacity):
    return EntryMirror(MemoryTypeEstimator([ATTENTION]), capacity)


def pages():
    return PagedMirror(MemoryTypeEstimator([ATTENTION]), 1, None, 100)


def request(system, *messages, **turn):
    tokens = system + [token for message in messages for token in message]
    message_hashes = [hash(tuple(map(tuple, messages[: end + 1]))) for end in range(len(messages))]
    whole = prompt(
        tokens, system_end=len(system), first_turn_end=len(system) + len(messages[0]), last_message_end=len(tokens)
    )
    return RoutingRequest(whole, message_hashes, **turn)


class Fleet:
    def __init__(self, n_slots=1, **mirrors):
        self.ledger, self.now, self.tickets = Ledger(100), 0.0, 0
        for name, mirror in mirrors.items():
            self.ledger.add_backend(BackendState(name, mirror, n_slots))

    def candidate(self, wanted, strategy=soonest, among=None, queues=None):
        names = [among] if among else [*self.ledger.backends]
        return self.ledger.decide(wanted, names, queues=queues or {}, strategy=strategy, now=self.now)[0]

    def start(self, wanted, among=None):
        self.tickets += 1
        lease = Lease(self.tickets, wanted, self.candidate(wanted, among=among), self.now)
        self.ledger.apply(LeaseBegun(lease), self.now)
        return lease

    def serve(self, wanted, among=None):
        lease = self.start(wanted, among)
        self.now += 1
        self.ledger.apply(LeaseEnded(lease.ticket, Usage(wanted.prompt.tokens)), self.now)
        return lease.candidate.backend


def test_a_shorter_match_with_a_checkpoint_beats_a_longer_one_without():
    story = text("story", 10_000)
    fleet = Fleet(x=StrataMirror(Retention(every=0)), y=StrataMirror(Retention(every=5_900)))
    fleet.serve(request([], story[:100], story[100:9_000] + text("x", 1_000)), "x")
    fleet.serve(request([], story[:100], story[100:6_000] + text("y", 1_000)), "y")
    for strategy in (soonest, longest_prefix):
        candidate = fleet.candidate(request([], story[:100], story[100:]), strategy)
        assert (candidate.backend, candidate.reuse) == ("y", 5_900)


def test_only_requests_that_race_for_a_slot_are_sent_apart():
    def holds(mirror, seats):
        fleet = Fleet(seats, x=mirror)
        return [fleet.start(request([], text(name, 100))).hold for name in "abc"]

    slots = ConfigEstimator(3, [SlotRules()], MemoryTypeEstimator([ATTENTION]))
    assert holds(slots, 3) == pytest.approx([0, GAP_SECONDS, 2 * GAP_SECONDS])
    assert holds(pages(), None) == [0, 0, 0]


def test_saving_a_system_prompt_does_not_destroy_a_long_chat():
    fleet = Fleet(x=entries(1), y=entries(1))
    fleet.serve(request(SYSTEM, text("long", 80_000)), "x")
    newcomer = request(SYSTEM, text("new", 50))
    assert (fleet.candidate(newcomer).backend, fleet.candidate(newcomer, longest_prefix).backend) == ("y", "x")


def test_chats_on_one_system_prompt_spread_and_then_stay():
    fleet = Fleet(n_slots=None, x=pages(), y=pages())
    openings = [text(f"chat{n}", 30) for n in range(8)]
    homes = [fleet.serve(request(SYSTEM, opening)) for opening in openings]
    assert homes == [*"xxxxyyyy"]
    assert [fleet.serve(request(SYSTEM, opening, text("more", 30))) for opening in openings] == homes


def test_a_turn_waits_for_its_backend_until_reading_again_would_be_quicker():
    fleet = Fleet(x=entries(4), y=entries(4))
    chat = text("chat", 10_000)  # ten seconds to read
    fleet.serve(request([], chat), "x")
    fleet.start(request([], text("other", 2_000)), "x")
    turn = request([], chat, text("more", 10))
    assert (fleet.candidate(turn).backend, fleet.candidate(turn).ready) == ("x", False)
    assert fleet.candidate(turn, queues={"x": Queue(3, 320.0)}).backend == "y"
    fleet.now += 900
    assert (fleet.candidate(turn).backend, fleet.candidate(turn, longest_prefix).backend) == ("y", "x")


def test_a_much_faster_backend_wins_over_a_small_match():
    fleet = Fleet(x=entries(4), y=entries(4))
    fleet.ledger.backends["x"].given_prefill_rate = 100
    fleet.ledger.backends["y"].prefill.add(5_000, 1.0)
    fleet.serve(request([], text("chat", 1_000)), "x")
    assert fleet.candidate(request([], text("chat", 1_000), text("file", 4_000))).backend == "y"
    assert fleet.candidate(request([], text("chat", 1_000), text("word", 5))).backend == "x"


def test_a_copy_that_its_conversation_has_moved_on_from_costs_nothing_to_lose():
    fleet = Fleet(x=entries(1), y=entries(1))
    chat = text("chat", 9_000)
    fleet.serve(request([], chat), "y")
    fleet.serve(request([], chat, text("more", 10)), "x")
    candidate = fleet.candidate(request([], text("title", 500)))
    assert (candidate.backend, candidate.cost.displaced) == ("y", 0)


def test_work_that_takes_no_slot_goes_by_load_and_never_waits():
    fleet = Fleet(x=entries(1), y=entries(1))
    fleet.start(request([], text("a", 10)), "x")
    assert fleet.candidate(None).backend == "y"
    assert fleet.candidate(None, among="x").ready


def test_a_backend_with_a_queue_of_prompts_does_not_look_idle_because_it_has_finished_none():
    fleet = Fleet(n_slots=None, x=pages(), y=pages())
    for number in range(40):
        fleet.serve(request([], text(f"done{number}", 30)), "y")
    for number in range(6):
        fleet.start(request([], text(f"long{number}", 10_000)), "x")  # ten seconds each
    fleet.now += 15
    assert fleet.candidate(request([], text("new", 5000)), among="x").cost.wait > 30
    assert fleet.candidate(request([], text("new", 5000))).backend == "y"


def test_a_large_fleet_prices_a_few_backends_and_still_finds_the_warm_one():
    fleet = Fleet(n_slots=None, **{f"b{number}": pages() for number in range(40)})
    chat = text("chat", 3000)
    fleet.serve(request(SYSTEM, chat), "b27")
    names = [*fleet.ledger.backends]
    for wanted in (request(SYSTEM, chat, text("more", 30)), request(SYSTEM, chat[:2000] + text("edit", 30))):
        ranked = fleet.ledger.decide(wanted, names, queues={}, strategy=soonest, now=fleet.now)
        assert (ranked[0].backend, len(ranked)) == ("b27", 4)


def test_the_same_new_tokens_cost_more_deep_in_a_conversation():
    fleet = Fleet(x=entries(4))
    fleet.serve(request([], text("short", 1_000)), "x")
    fleet.serve(request([], text("long", 60_000)), "x")
    shallow = fleet.candidate(request([], text("short", 1_000), text("file", 4_000)))
    deep = fleet.candidate(request([], text("long", 60_000), text("file", 4_000)))
    assert deep.cost.prefill / shallow.cost.prefill == pytest.approx(2.1, abs=0.1)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("n_slots", [None, 4])
def test_new_chats_spread_over_equal_backends_whose_timings_differ_by_chance(seed, n_slots):
    rng = random.Random(seed)
    fleet = Fleet(n_slots, **{name: pages() for name in "wxyz"})
    for backend in fleet.ledger.backends.values():
        backend.prefill.add(1_000, rng.uniform(0.9, 1.1))
    homes = Counter(fleet.serve(request(text("greeting", 20), text(f"chat{n}", 1_000))) for n in range(8))
    assert sorted(homes.values()) == [2, 2, 2, 2]


def test_a_move_between_servers_with_slots_is_priced_for_the_copy_that_it_leaves_behind():
    def price_of_moving(n_slots):
        fleet = Fleet(n_slots, x=entries(4), y=entries(4))
        fleet.serve(request([], text("chat", 10_000)), "x")
        fleet.serve(request([], text("other", 10)), "y")
        return fleet.candidate(request([], text("chat", 10_000), text("more", 10)), among="y").cost

    slotted, batching = price_of_moving(2), price_of_moving(None)
    assert slotted.crowding - batching.crowding == pytest.approx(tuning.MOVE_SHARE * slotted.prefill)


def test_an_empty_backend_with_one_slot_is_not_passed_over_for_a_larger_one_that_has_a_chat():
    fleet = Fleet(None, x=pages(), y=entries(1))
    fleet.ledger.backends["y"].n_slots = 1
    fleet.serve(request([], text("first", 1_000)), "x")
    assert fleet.candidate(request([], text("second", 1_000))).backend == "y"
