"""The store's decisions, with no engine."""

import time
from dataclasses import replace

import pytest
from hypothesis import given, settings, strategies

from milepost.cache.beliefs import Habits
from milepost.cache.entry import HYBRID, Entry
from milepost.cache.mirror import Outcome
from milepost.cache.rivals import RivalMirrors
from milepost.cache.slot_rules import SlotRules
from milepost.gateway.pressure import Gauges, level
from milepost.routing.choice import soonest
from milepost.routing.standing import Standing
from milepost.state.changes import Prepared, Sighted, Started, Tried
from milepost.state.claims import Report
from milepost.state.ledger import Ledger
from milepost.state.local import LocalState
from milepost.steering.catalogue import Catalogue
from milepost.steering.saved import Saved
from milepost.steering.steps import Fork, Plan, Progress, Scrub
from milepost.steering.store import Store
from tests.state.scenes import FINDING, RULES, VAULT, bid, claim, enrol, files, finish, serve, turn
from tests.support.prompts import prompt, text

GIB = 1024**3


def fleet(**rules):
    enrol(state := LocalState(Ledger(100, Store(replace(RULES, **rules))), time.time))
    return state


async def test_a_restore_that_brings_no_reuse_counts_as_no_hit_and_switches_the_store_off_with_one_warning():
    state = fleet()
    for name in "ab":
        await serve(state, turn(name), "slots")
    granted = await claim(state, turn("a", 2), "slots")
    state.record(Prepared("slots", granted.ticket, Progress(restored=True, cached=0, complete=True)))
    state.release(granted, Report(Outcome(2514, 4, cached=0), own_cached=0, finished=True, first_token=1.0))

    assert state.ledger.history.records[-1].cached == 0
    assert ["read again all the same" in warning for _, warning in state.ledger.store.notices] == [True]
    assert not bid(state, turn("b", 2), "slots").plan.touches_files


def default_flags(**rules):
    state, engine = fleet(**rules), SlotRules(parks_idle=True, empties_idle=True)
    state.enrol(Standing("slots", RivalMirrors(4, [engine], Habits([HYBRID])), 4))
    return state


def in_slots(state):
    return {held.tip for _, held in state.ledger.standings["slots"].mirror.idle() if held}


@pytest.mark.parametrize("seen_starting", [True, False])
async def test_with_default_flags_a_slot_that_falls_idle_during_a_plan_is_emptied_by_its_later_steps(seen_starting):
    state = default_flags()
    first = await claim(state, turn("a"), "slots")
    state.record(Started(first.ticket))
    second = await claim(state, turn("b"), "slots")
    finish(state, first)
    if seen_starting:
        state.record(Started(second.ticket))
    finish(state, second)
    assert in_slots(state) == {turn("b").ask.tip}


async def test_with_default_flags_a_slot_that_falls_idle_after_the_last_request_started_keeps_its_chat():
    state, claims = default_flags(), []
    for name in "ab":
        claims.append(await claim(state, turn(name), "slots"))
        state.record(Started(claims[-1].ticket))
    for granted in claims:
        finish(state, granted)
    assert in_slots(state) == {turn("a").ask.tip, turn("b").ask.tip}


@pytest.mark.parametrize(("steps", "kept"), [((Scrub(3),), 0), ((), 1)], ids=["scrub", "no task"])
async def test_with_default_flags_a_chore_that_runs_a_task_empties_the_other_slots(steps, kept):
    state = default_flags()
    await serve(state, turn("a"), "slots")
    state.release(await state.claim(*state.ledger.errand("slots", Plan(steps))), Report())
    assert len(in_slots(state)) == kept


async def test_a_saved_chat_moves_to_an_idle_backend_rather_than_stall_a_reply_at_home():
    state = fleet()
    for name in ("home", "other"):
        state.enrol(Standing(name, RivalMirrors(2, [SlotRules(host_cache=False)], Habits([HYBRID])), 2))
        state.record(Sighted(name, name, slotted=True))
        state.record(Tried(name, FINDING, VAULT))

    def choice():
        # Late enough for every prompt to have been read, so that nothing but replies is running.
        return state.ledger.decide(turn("a", 2), ["home", "other"], {}, soonest, time.time() + 10).bid

    await serve(state, turn("a"), "home")
    assert (choice().backend, choice().plan.restore) == ("home", None)
    state.record(Started((await claim(state, turn("b"), "home")).ticket))
    assert (choice().backend, choice().plan.restore.file.position) == ("other", 1512)


def asking(demand, other_prompt):
    return replace(demand, ask=replace(demand.ask, prompt=other_prompt))


@pytest.mark.parametrize(("reply", "restores"), [(300, True), (700, False)])
async def test_a_file_is_preferred_to_the_host_cache_unless_a_long_reply_would_be_read_again(reply, restores):
    state = fleet()
    state.enrol(Standing("slots", RivalMirrors(1, [SlotRules()], Habits([HYBRID])), 1))
    finish(state, await claim(state, turn("a", length=8000), "slots"), reply)
    await serve(state, turn("b"), "slots")
    tokens = [*text("system", 512), *text("a0", 8000), 1, 2, *text("a1", 1000)]
    echoed = asking(turn("a", 2), prompt([*tokens, 1, 2], root=512, settled=len(tokens)))
    assert (bid(state, echoed, "slots").plan.restore is not None) == restores


@pytest.mark.parametrize(("host_cache", "forks"), [(True, True), (False, False)])
async def test_a_hybrid_is_given_a_wrong_ending_first_wherever_it_will_search_its_host_cache(host_cache, forks):
    state = fleet()
    state.enrol(Standing("slots", RivalMirrors(1, [SlotRules(host_cache=host_cache)], Habits([HYBRID])), 1))
    await serve(state, turn("a", length=3000), "slots")
    next_turn, stranger = turn("a", 2, length=3000), asking(turn("b"), prompt(text("ping", 20)))
    assert Fork not in map(type, bid(state, next_turn, "slots").plan.steps)
    assert (Fork in map(type, bid(state, stranger, "slots").plan.steps)) == forks


@pytest.mark.parametrize("terse", [True, False])
async def test_a_request_that_cannot_name_its_slot_waits_only_for_a_twin_that_asks_for_one_token(terse):
    state, twin = fleet(), turn("a")
    state.enrol(Standing("slots", RivalMirrors(2, [SlotRules(host_cache=False)], Habits([HYBRID])), 2))
    twin = replace(twin, ask=replace(twin.ask, may_hint=False, terse=terse))
    state.record(Started((await claim(state, twin, "slots")).ticket))
    assert bid(state, twin, "slots").ready != terse


async def test_nothing_is_saved_where_the_disk_is_no_faster_than_reading():
    state = fleet()
    for _ in range(10):
        state.ledger.store.stances["slots"].measure(10_000, 1.0, time.time())
    assert not (await serve(state, turn("a"), "slots")).bid.plan.touches_files


async def test_the_hourly_allowance_stops_saves():
    state = fleet(writes=40_000)
    for name in "abcd":
        await serve(state, turn(name), "slots")
    assert 25_000 < sum(size for _, size in files(state).values()) <= 40_000


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    strategies.lists(strategies.tuples(strategies.sampled_from("abcde"), strategies.integers(1, 4)), max_size=15),
    strategies.booleans(),
)
async def test_the_budget_holds_during_and_after_every_plan(turns, mounted):
    state = fleet(budget=60_000, mounted=mounted)
    for name, number in turns:
        plan = bid(state, turn(name, number), "slots").plan
        assert state.ledger.store.catalogue.size + plan.reserved <= 60_000
        await serve(state, turn(name, number), "slots")
        assert state.ledger.store.catalogue.size <= 60_000


words = strategies.lists(strategies.integers(1, 3), min_size=1, max_size=6)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(strategies.lists(words, unique_by=tuple, max_size=12), words, strategies.booleans())
def test_the_index_finds_what_looking_at_every_file_would(saved, tokens, trimmable):
    catalogue, asked = Catalogue(), prompt(tokens)
    for number, each in enumerate(saved):
        catalogue.put(Saved(str(number), "v", Entry(prompt(each, settled=len(each)), 0.0), 1, len(each), trimmable))
    assert catalogue.best("v", asked)[1] == max((file.reuse(asked) for file in catalogue.files.values()), default=0)
    assert [file.position for file in catalogue.chain("v", asked)] == sorted(
        len(e) for e in saved if tokens[: len(e)] == e
    )


@pytest.mark.parametrize(
    ("free", "total", "found"), [(100, 4000, None), (1, 20, "warning"), (0.1, 20, "critical"), (1, 2, None)]
)
def test_space_is_short_only_as_both_a_share_and_a_size(free, total, found):
    assert level(free * GIB, total * GIB) == found


def test_low_memory_drops_files_only_if_they_are_in_it():
    assert (Gauges(memory="warning").pressure, Gauges(memory="warning").pause) == (None, True)
    assert Gauges(memory="warning", in_ram=True).pressure == "warning"
