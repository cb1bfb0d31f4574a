import pytest

from milepost.cache.beliefs import Habits
from milepost.cache.chain_mirror import ChainMirror
from milepost.cache.entry import ATTENTION
from milepost.cache.entry_mirror import EntryMirror
from milepost.cache.mirror import Ask, Outcome
from milepost.cache.paged_mirror import PagedMirror
from milepost.core.retention import Retention
from milepost.engines.llamacpp.mirror import LlamaMirror
from milepost.engines.llamacpp.rules import SlotRules
from milepost.routing.arrival import GAP_SECONDS
from milepost.routing.choice import Demand, choose, longest_prefix, soonest
from milepost.routing.speed import Speed
from milepost.routing.standing import Queue, Standing
from milepost.routing.threads import Turn
from milepost.state.changes import Begun, Ended
from milepost.state.claims import Claim, Report
from milepost.state.ledger import Ledger
from tests.support.prompts import prompt, text

SYSTEM = text("system", 20_000)


def entries(capacity):
    return EntryMirror(Habits([ATTENTION]), capacity)


def pages():
    return PagedMirror(Habits([ATTENTION]), 1, None, 100)


def demand(system, *messages, **turn):
    tokens = system + [token for message in messages for token in message]
    message_hashes = [hash(tuple(map(tuple, messages[: end + 1]))) for end in range(len(messages))]
    whole = prompt(
        tokens, system_end=len(system), first_turn_end=len(system) + len(messages[0]), last_message_end=len(tokens)
    )
    return Demand(Ask(whole, message_hashes[-1]), Turn(message_hashes, **turn))


class Fleet:
    def __init__(self, seats=1, **mirrors):
        self.ledger, self.now, self.tickets = Ledger(100), 0.0, 0
        for name, mirror in mirrors.items():
            self.ledger.enrol(Standing(name, mirror, seats))

    def bid(self, wanted, strategy=soonest, among=None, queues=None):
        standings = [each for name, each in self.ledger.standings.items() if among in (None, name)]
        return choose(wanted, standings, queues or {}, self.ledger.threads, strategy, self.now).bid

    def start(self, wanted, among=None):
        self.tickets += 1
        claim = Claim(self.tickets, wanted, self.bid(wanted, among=among), self.now)
        self.ledger.apply(Begun(claim), self.now)
        return claim

    def serve(self, wanted, among=None):
        claim = self.start(wanted, among)
        self.now += 1
        self.ledger.apply(Ended(claim.ticket, Report(Outcome(wanted.ask.prompt.tokens))), self.now)
        return claim.bid.backend


def test_a_shorter_match_with_a_checkpoint_beats_a_longer_one_without():
    """Field report A10."""
    story = text("story", 10_000)
    fleet = Fleet(x=ChainMirror(Retention(every=0)), y=ChainMirror(Retention(every=5_900)))
    fleet.serve(demand([], story[:100], story[100:9_000] + text("x", 1_000)), "x")
    fleet.serve(demand([], story[:100], story[100:6_000] + text("y", 1_000)), "y")
    for strategy in (soonest, longest_prefix):
        bid = fleet.bid(demand([], story[:100], story[100:]), strategy)
        assert (bid.backend, bid.offer.reuse) == ("y", 5_900)


def test_only_requests_that_race_for_a_slot_are_sent_apart():
    def holds(mirror, seats):
        fleet = Fleet(seats, x=mirror)
        return [fleet.ledger.hold(fleet.start(demand([], text(name, 100)))) for name in "abc"]

    slots = LlamaMirror(3, SlotRules(), Habits([ATTENTION]))
    assert holds(slots, 3) == pytest.approx([0, GAP_SECONDS, 2 * GAP_SECONDS])
    assert holds(pages(), None) == [0, 0, 0]


def test_saving_a_system_prompt_does_not_destroy_a_long_chat():
    fleet = Fleet(x=entries(1), y=entries(1))
    fleet.serve(demand(SYSTEM, text("long", 80_000)), "x")
    newcomer = demand(SYSTEM, text("new", 50))
    assert (fleet.bid(newcomer).backend, fleet.bid(newcomer, longest_prefix).backend) == ("y", "x")


def test_chats_on_one_system_prompt_spread_and_then_stay():
    fleet = Fleet(seats=None, x=pages(), y=pages())
    openings = [text(f"chat{n}", 30) for n in range(8)]
    homes = [fleet.serve(demand(SYSTEM, opening)) for opening in openings]
    assert homes == [*"xxxxyyyy"]
    assert [fleet.serve(demand(SYSTEM, opening, text("more", 30))) for opening in openings] == homes


def test_a_turn_waits_for_its_backend_until_reading_again_would_be_quicker():
    fleet = Fleet(x=entries(4), y=entries(4))
    chat = text("chat", 10_000)  # ten seconds to read
    fleet.serve(demand([], chat), "x")
    fleet.start(demand([], text("other", 2_000)), "x")
    turn = demand([], chat, text("more", 10))
    assert (fleet.bid(turn).backend, fleet.bid(turn).ready) == ("x", False)
    assert fleet.bid(turn, queues={"x": Queue(3, 32.0)}).backend == "y"
    fleet.now += 90
    assert (fleet.bid(turn).backend, fleet.bid(turn, longest_prefix).backend) == ("y", "x")


def test_a_much_faster_backend_wins_over_a_small_match():
    fleet = Fleet(x=entries(4), y=entries(4))
    fleet.ledger.standings["x"].speed = Speed(100)
    fleet.ledger.standings["y"].speed.learn_prefill(5_000, 1.0)
    fleet.serve(demand([], text("chat", 1_000)), "x")
    assert fleet.bid(demand([], text("chat", 1_000), text("file", 4_000))).backend == "y"
    assert fleet.bid(demand([], text("chat", 1_000), text("word", 5))).backend == "x"


def test_a_copy_that_its_conversation_has_moved_on_from_costs_nothing_to_lose():
    fleet = Fleet(x=entries(1), y=entries(1))
    chat = text("chat", 9_000)
    fleet.serve(demand([], chat), "y")
    fleet.serve(demand([], chat, text("more", 10)), "x")
    bid = fleet.bid(demand([], text("title", 500)))
    assert (bid.backend, bid.cost.displaced) == ("y", 0)


def test_work_that_takes_no_slot_goes_by_load_and_never_waits():
    fleet = Fleet(x=entries(1), y=entries(1))
    fleet.start(demand([], text("a", 10)), "x")
    assert fleet.bid(Demand()).backend == "y"
    assert fleet.bid(Demand(), among="x").ready


def test_a_backend_with_a_queue_of_prompts_does_not_look_idle_because_it_has_finished_none():
    fleet = Fleet(seats=None, x=pages(), y=pages())
    for number in range(40):
        fleet.serve(demand([], text(f"done{number}", 30)), "y")
    for number in range(6):
        fleet.start(demand([], text(f"long{number}", 10_000)), "x")  # ten seconds each
    fleet.now += 15
    assert fleet.bid(demand([], text("new", 5000)), among="x").cost.wait > 30
    assert fleet.bid(demand([], text("new", 5000))).backend == "y"


def test_a_large_fleet_prices_a_few_backends_and_still_finds_the_warm_one():
    fleet = Fleet(seats=None, **{f"b{number}": pages() for number in range(40)})
    chat = text("chat", 3000)
    fleet.serve(demand(SYSTEM, chat), "b27")
    names = [*fleet.ledger.standings]
    for wanted in (demand(SYSTEM, chat, text("more", 30)), demand(SYSTEM, chat[:2000] + text("edit", 30))):
        decision = fleet.ledger.decide(wanted, names, {}, soonest, fleet.now)
        assert (decision.bid.backend, len(decision.bids)) == ("b27", 4)
