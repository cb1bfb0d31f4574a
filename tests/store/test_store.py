"""The store's decisions, with no engine."""

import time
from dataclasses import replace

import pytest
from hypothesis import given, settings, strategies

from milepost.admin.advice import store_advice
from milepost.core.backend_state import BackendState
from milepost.core.entry import HYBRID, Entry
from milepost.core.file_sizes import FileSizes
from milepost.core.plan import Progress, Thinned, Transfer
from milepost.core.request import Usage
from milepost.core.slot_files import SlotFile
from milepost.engines.llamacpp.cache.estimator import ConfigEstimator
from milepost.engines.llamacpp.cache.rules import SlotRules
from milepost.engines.mirrors.memory_type import MemoryTypeEstimator
from milepost.scheduler.choice import soonest
from milepost.state.changes import BackendSeen, PlanEnded
from milepost.state.ledger import Ledger
from milepost.state.local import State
from milepost.store.catalogue import Catalogue
from milepost.store.changes import FilesProbed
from milepost.store.io.pressure import Gauges, level
from milepost.store.limits import DAILY_BYTES, DAY, Spent, WriteLimit
from milepost.store.store import CheckpointStore
from tests.state.scenes import CAPABILITIES, GROUP, RULES, candidate, enrol, files, finish, lease, serve, turn
from tests.support.prompts import prompt

GIB = 1024**3
HYBRID_9B = FileSizes(52_000_000, 32_768, 52_000_000)


def fleet(**rules):
    enrol(state := State(Ledger(100, CheckpointStore(replace(RULES, **rules))), time.time))
    return state


def add(state, name, n_slots=1, sizes=GROUP.sizes, rate=None, engine=None, **capabilities):
    backend = BackendState(
        name,
        ConfigEstimator(n_slots, [engine or SlotRules(prompt_cache=False)], MemoryTypeEstimator([HYBRID])),
        n_slots,
    )
    if rate:
        backend.prefill.add(100 * rate, 100)
    state.add_backend(backend)
    state.record(BackendSeen(name, name, slotted=True))
    state.record(FilesProbed(name, replace(CAPABILITIES, **capabilities), replace(GROUP, sizes=sizes)))
    return state


def steps(state, request, backend="slots"):
    plan = candidate(state, request, backend).plan
    return plan.step_names if plan else ()


async def test_a_conversation_is_saved_as_it_leaves_its_slot_and_its_next_file_replaces_the_last():
    state = fleet()
    assert [(await serve(state, turn("a", number), "slots")).candidate.plan for number in (1, 2)] == [None, None]
    assert (await serve(state, turn("b"), "slots")).candidate.plan.step_names == ("save",)
    assert (await serve(state, turn("a", 3), "slots")).candidate.plan.step_names == ("save", "restore")
    await serve(state, turn("b", 2), "slots")
    assert sorted(position for position, _ in files(state).values()) == [1514, 3514]


async def test_a_file_that_has_all_of_a_slot_is_not_written_again():
    state = fleet()
    for name in "aba":
        await serve(state, turn(name), "slots")
    assert steps(state, turn("b")) == ("restore",)


async def test_a_branch_saves_the_conversation_that_it_cuts_back():
    state = fleet()
    await serve(state, turn("a", 4), "slots")
    await serve(state, turn("a", 2), "slots")
    assert candidate(state, turn("a", 5), "slots").reuse >= 4510


async def test_a_conversation_that_returns_while_it_is_being_saved_waits_for_its_file():
    state = add(fleet(), "other")
    await serve(state, turn("a"), "slots")
    saving = await lease(state, turn("b"), "slots")
    waiting = candidate(state, turn("a", 2), "other")
    assert (waiting.ready, waiting.reuse >= 1510) == (False, True)
    finish(state, saving)
    assert steps(state, turn("a", 2), "other") == ("restore",)


async def test_no_request_starts_on_a_backend_while_a_plan_s_steps_run_there():
    state = add(fleet(), "slots", n_slots=2, engine=SlotRules(saves_idle=True, clears_idle=True))
    await serve(state, turn("a"), "slots")
    saving = await lease(state, turn("b"), "slots")
    assert not candidate(state, turn("c"), "slots").ready
    state.record(PlanEnded(saving.ticket, Progress(complete=True)))
    assert candidate(state, turn("c"), "slots").ready


@pytest.mark.parametrize(("length", "saved"), [(10, False), (2_000, True)])
async def test_at_a_real_size_a_full_list_is_saved_only_if_that_costs_less_than_the_prefill(length, saved):
    state = add(fleet(budget=20 * GIB), "slots", sizes=HYBRID_9B, rate=10_000)
    for number in range(1, 15):
        await serve(state, turn("a", number, length), "slots")
    assert len(state.ledger.backends["slots"].mirror.idle()[0][1].checkpoints) > 25
    assert ("save" in steps(state, turn("b"))) == saved


async def test_nothing_is_saved_where_the_disk_is_no_faster_than_prefill():
    state = add(fleet(), "slots", sizes=FileSizes(0, 100_000))
    for _ in range(20):
        state.ledger.store.backends["slots"].measure_save(10**8, 2.0, time.time())
    await serve(state, turn("a"), "slots")
    assert steps(state, turn("b")) == ()


async def test_the_time_that_a_tiny_file_took_does_not_pass_for_the_disk_s_speed():
    state = add(fleet(), "slots", sizes=FileSizes(0, 300), rate=30_000)
    state.ledger.store.backends["slots"].measure_save(10_000, 0.004, time.time())
    await serve(state, turn("a"), "slots")
    assert steps(state, turn("b")) == ("save",)


@pytest.mark.parametrize(
    ("resumes", "adapters", "scrubs"), [("checkpoints", False, 0), ("checkpoints", True, 1), ("end", False, 1)]
)
async def test_only_adapters_and_older_builds_need_a_scrub_before_a_restore(resumes, adapters, scrubs):
    state = add(fleet(), "slots", resumes=resumes, adapters=adapters)
    for name in "ab":
        finish(state, await lease(state, turn(name), "slots"), reply=1)
    longer = turn("a", 2)
    longer = replace(longer, prompt=prompt([*memoryview(turn("a").prompt.keys).cast("I")[1:], 7]))
    assert steps(state, longer) == ("save", *["scrub"] * scrubs, "restore")
    assert ("restore" in steps(state, turn("a"))) == (resumes != "end")


@pytest.mark.parametrize(("probe_restored", "switched_off"), [(False, True), (True, False)])
async def test_a_restore_that_brings_no_reuse_switches_the_store_off_only_where_none_has_worked(
    probe_restored, switched_off
):
    state = fleet()
    state.ledger.store.backends["slots"].restores_work = probe_restored
    for name in "ab":
        await serve(state, turn(name), "slots")
    granted = await lease(state, turn("a", 2), "slots")
    state.record(PlanEnded(granted.ticket, Progress(restored=True, complete=True)))
    state.release(granted, Usage(2514, 4, cached=0, reported_cached=0, finished=True, first_token=1.0))
    assert ["read again all the same" in warning for _, warning in state.ledger.store.notices] == [True] * switched_off
    assert (steps(state, turn("c")) == ()) == switched_off


async def test_the_slots_are_inspected_only_after_a_longer_pause_than_they_have_outlasted():
    state = fleet()
    for request in (turn("a"), turn("b"), turn("a", 2)):
        await serve(state, request, "slots")

    def after(seconds):
        return state.ledger.decide(turn("a", 3), ["slots"], queues={}, strategy=soonest, now=time.time() + seconds)[0]

    assert (after(0.5).plan, after(30).plan.step_names) == (None, ("inspect",))
    finish(state, await state.acquire(turn("a", 3), after(30)))
    assert (after(20).plan, after(40).plan.step_names) == (None, ("inspect",))


async def test_the_hourly_limit_counts_what_thinning_wrote():
    state = fleet(writes=200_000)
    await serve(state, turn("a"), "slots")
    granted = await lease(state, turn("b"), "slots")
    name = granted.candidate.plan.saves[0].file.name
    thinned = Thinned((512, 998, 1510), (512, 1510), 15_000, 190_000, 0.001)
    progress = Progress([name], {name: Transfer(1517, 15_600, 0.001)}, thinned={name: thinned}, complete=True)
    state.record(PlanEnded(granted.ticket, progress))
    state.release(granted, Usage(1514, 4))
    assert (files(state), steps(state, turn("c"))) == ({name: (1514, 15_000)}, ())


def test_the_default_limit_lets_no_24_hours_write_more_than_400_gb():
    limit, spent, writes = WriteLimit.daily(), Spent(), []
    for minute in range(3 * 24 * 60):
        writes.append(int(limit.left(spent, 60.0 * minute)))
        spent = limit.spend(spent, writes[-1], 60.0 * minute)
    assert 0.99 * 400e9 < sum(writes[: 24 * 60]) <= 400e9
    assert max(sum(writes[start : start + 24 * 60]) for start in range(0, 2 * 24 * 60, 60)) <= 400e9


@pytest.mark.parametrize(("length", "in_ram", "saved"), [(200, False, False), (8_000, False, True), (200, True, True)])
async def test_as_the_daily_limit_runs_low_it_goes_to_the_best_saves_and_ram_has_none(length, in_ram, saved):
    state = add(fleet(writes=None, budget=20 * GIB), "slots", sizes=HYBRID_9B, rate=1_000)
    store, now = state.ledger.store, time.time()
    store.in_ram, store.catalogue.spent[""] = in_ram, Spent(0.2 * DAILY_BYTES + 5e9, now)
    await serve(state, turn("a", 1, length), "slots")
    assert ("save" in steps(state, turn("b"))) == saved
    assert [each.kind for each in store_advice(store, "slots", now)] == ["write_limit"] * (not in_ram)
    assert [*store_advice(store, "slots", now + DAY)] == []


async def test_backends_on_one_disk_share_its_daily_limit():
    state = add(fleet(writes=None), "other")
    for name in "ab":
        await serve(state, turn(name), "slots")
    store, now = state.ledger.store, time.time()
    left = {store.allowance(backend, now)[0] for backend in store.backends.values()}
    assert len(left) == 1
    assert left.pop() < WriteLimit.daily().capacity


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    strategies.lists(strategies.tuples(strategies.sampled_from("abcde"), strategies.integers(1, 4)), max_size=15),
    strategies.booleans(),
)
async def test_the_budget_holds_during_and_after_every_plan(turns, mounted):
    state = fleet(budget=60_000, mounted=mounted)
    for name, number in turns:
        plan = candidate(state, turn(name, number), "slots").plan
        assert state.ledger.store.catalogue.size + (plan.reserved if plan else 0) <= 60_000
        await serve(state, turn(name, number), "slots")
        assert state.ledger.store.catalogue.size <= 60_000


words = strategies.lists(strategies.integers(1, 3), min_size=1, max_size=6)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(strategies.lists(words, unique_by=tuple, max_size=16), words, strategies.booleans())
def test_the_index_finds_what_looking_at_every_file_would(saved, tokens, trimmable):
    catalogue, incoming = Catalogue(), prompt(tokens)
    for number, each in enumerate(saved):
        catalogue.put(
            SlotFile(str(number), "v", Entry(prompt(each, last_message_end=len(each)), 0.0), 1, len(each), trimmable)
        )
    found, every = (
        [file.reuse(incoming) for file in among]
        for among in (catalogue.matching("v", incoming), catalogue.files.values())
    )
    assert max(found, default=0) == max(every, default=0)
    assert [file.position for file in catalogue.chain("v", incoming)] == sorted(
        len(e) for e in saved if tokens[: len(e)] == e
    )


@pytest.mark.parametrize(
    ("free", "total", "found"), [(100, 4000, None), (1, 20, "warning"), (0.1, 20, "critical"), (1, 2, None)]
)
def test_space_is_short_only_as_both_a_share_and_a_size(free, total, found):
    assert level(free * GIB, total * GIB) == found


def test_low_memory_drops_slot_files_only_if_their_folder_is_in_ram():
    assert (Gauges(memory="warning").pressure, Gauges(memory="warning").pause) == (None, True)
    assert Gauges(memory="warning", in_ram=True).pressure == "warning"


async def test_a_request_that_can_name_no_slot_may_take_a_free_one_beside_a_running_request():
    state = add(fleet(), "slots", n_slots=4, adapters=True)
    running = await lease(state, turn("a"), "slots")
    state.record(PlanEnded(running.ticket, Progress(complete=True)))
    several_completions = replace(turn("b"), engine={"id_slot": None})
    ranked = state.ledger.decide(several_completions, ["slots"], queues={}, strategy=soonest, now=time.time())
    assert any(each.ready for each in ranked)
