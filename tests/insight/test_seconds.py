"""The seconds that Milepost claims, on a ledger whose clock the test sets."""

import json
import shutil
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest

from milepost.cli.durations import spared_sentence
from milepost.config import Settings
from milepost.core.backend_state import BackendState
from milepost.core.entry import ATTENTION
from milepost.core.file_sizes import FileSizes
from milepost.core.plan import Plan, Progress
from milepost.core.prefill_speed import PrefillSpeed, TimedPrefill
from milepost.core.request import Candidate, Cost, Lease, Usage
from milepost.engines.llamacpp.cache.estimator import ConfigEstimator
from milepost.engines.llamacpp.cache.rules import SlotRules
from milepost.engines.mirrors.memory_type import MemoryTypeEstimator
from milepost.state.changes import BackendSeen, ChainForgotten, LeaseBegun, LeaseEnded, PlanEnded
from milepost.state.history_files import forget_conversations, history_kept, read_conversations
from milepost.state.ledger import Ledger
from milepost.store.changes import FilesProbed
from milepost.store.store import CheckpointStore
from tests.state.scenes import CAPABILITIES, GROUP, RULES, turn

FIXTURES = Path(__file__).parents[1] / "state/fixtures"
SPEED = PrefillSpeed(100, 50_000)
LENGTH = 5000  # tokens of a turn
NO_CACHE = SlotRules(prompt_cache=False)
REPLY_SECONDS = 2.0


class Desk:
    """One engine, of which the test says what each request reused, and when."""

    def __init__(self, slots=1, direct=NO_CACHE, store=None, flags=None, now=0.0):
        self.ledger = Ledger(100, store)
        mirror = ConfigEstimator(slots, [NO_CACHE], MemoryTypeEstimator([ATTENTION]), direct_rules=direct)
        self.ledger.add_backend(BackendState("slots", mirror, slots, flags=flags or {}))
        self.ledger.apply(BackendSeen("slots", "pid", slotted=True), now)
        self.tickets = count(1)

    def begin(self, request, at, reuse=0, restoring=0.0):
        prefill = SPEED.seconds(reuse, request.prompt.tokens)
        candidate = Candidate(reuse, backend="slots", cost=Cost(prefill=prefill))
        if restoring:
            candidate.plan = Plan()
        lease = Lease(next(self.tickets), replace(request, arrived=at), candidate, at)
        self.ledger.apply(LeaseBegun(lease), at)
        if restoring:
            self.ledger.apply(PlanEnded(lease.ticket, Progress(complete=True)), at + restoring)
        return lease, restoring + prefill

    def end(self, begun, queued=0.0):
        """Return the request's record."""
        lease, first_token = begun
        tokens, reuse = lease.request.prompt.tokens, lease.candidate.reuse
        times = {"prefill_seconds": lease.candidate.cost.prefill, "first_token": queued + first_token}
        usage = Usage(tokens, cached=reuse, prefilled=tokens - reuse, finished=True, **times)
        self.ledger.apply(LeaseEnded(lease.ticket, usage), lease.started + queued + first_token + REPLY_SECONDS)
        return self.ledger.history.records[-1]

    def serve(self, request, at, **how):
        return self.end(self.begin(request, at, **how))

    def kept_in(self, folder, **settings):
        return history_kept(self.ledger, folder, 0, Settings((), **settings), lambda: 0.0)


def first(name):
    return turn(name, 1, LENGTH)


def again(name):
    """Return a retry of a first turn, and how much of it a cache that had it would reuse."""
    return first(name), first(name).prompt.tokens - 1


async def test_a_turn_after_a_restart_spares_its_prefill_less_its_restore_and_the_total_lasts(tmp_path):
    request, reuse = again("a")
    desk = Desk()
    async with desk.kept_in(tmp_path):
        assert desk.serve(request, 10).gain.seconds == 0
    spared = SPEED.seconds(0, reuse) - 1.5
    assert 55 < spared < 60

    for restarts in (1, 2):
        desk = Desk(now=1000 * restarts)
        async with desk.kept_in(tmp_path):
            record = desk.serve(request, 1000 * restarts + 1, reuse=reuse, restoring=1.5)
        total = desk.ledger.history.total
        assert (record.gain.seconds, record.diagnosis.cause) == (pytest.approx(spared), None)
        assert (total.seconds, total.requests) == (pytest.approx(restarts * spared), restarts + 1)
    assert total.since < 100


def test_a_request_that_waits_for_a_save_in_a_pause_counts_that_wait_against_milepost():
    desk = Desk()
    job = Lease(99, None, Candidate(backend="slots", plan=Plan()), 10.0)
    desk.ledger.apply(LeaseBegun(job), 10.0)
    desk.ledger.apply(PlanEnded(job.ticket, Progress(complete=True)), 14.0)
    desk.ledger.apply(LeaseEnded(job.ticket, Usage()), 14.0)
    assert desk.serve(first("a"), 11).gain.seconds == pytest.approx(-3)
    assert desk.serve(first("b"), 500, reuse=512).gain.seconds == 0


@pytest.mark.parametrize(
    ("apart", "pause", "least", "most"),
    [(0.5, 5, 2.8, 3), (0.5, 5000, 1, 1.1), (20, 60, 1, 1)],
    ids=["three busy agents", "three people", "one after another"],
)
def test_a_lost_prefill_counts_again_for_each_client_that_would_have_queued_behind_it(apart, pause, least, most):
    """Each turn is restored, and a direct connection would have prefilled it whole."""
    desk, names = Desk(slots=3, direct=SlotRules(prompt_cache=False, saves_idle=True, clears_idle=True)), "abc"
    for start in range(0, 6 * pause, pause):
        records, running = [], []
        for index, name in enumerate(names):
            request, reuse = again(name)
            running.append(desk.begin(request, start + index * apart, reuse=reuse))
            if apart > REPLY_SECONDS:
                records.append(desk.end(running.pop()))
        records += [desk.end(begun) for begun in running]
        desk.ledger.history.prefills.add("slots", "", [TimedPrefill(5000, 2500, SPEED.seconds(0, 5000))])
    own_seconds = SPEED.seconds(0, reuse)
    assert records[-1].gain.tokens == reuse
    assert least - 1e-6 <= records[-1].gain.seconds / own_seconds <= most + 1e-6


def test_waiting_that_a_direct_connection_would_have_too_is_neither_gained_nor_lost():
    desk = Desk(slots=2)
    for turns in range(1, 4):
        reuse = (turns > 1) * (512 + (turns - 1) * LENGTH)
        one, other = (desk.begin(turn(name, turns, LENGTH), 200 * turns, reuse) for name in "ab")
        desk.end(one)
        desk.end(other, queued=one[1])
    assert desk.ledger.history.total.seconds == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(("owns_memory", "copies"), [(True, 1), (False, 0)])
def test_the_copies_of_a_prompt_cache_that_milepost_has_turned_off_are_spared(owns_memory, copies):
    store = CheckpointStore(replace(RULES, owns_memory=owns_memory))
    desk = Desk(direct=SlotRules(cache_bytes=10**12), store=store)
    group = replace(GROUP, sizes=FileSizes(0, 1e6))
    desk.ledger.apply(FilesProbed("slots", replace(CAPABILITIES, resumes="anywhere"), group), 0)
    desk.serve(first("a"), 0)
    one_save = store.backends["slots"].save_seconds(5_500 * 10**6)
    assert desk.serve(first("b"), 100, reuse=512).gain.seconds == pytest.approx(copies * one_save, rel=0.02)


async def test_a_miss_after_a_restart_names_the_flag_that_changed_and_is_no_finding(tmp_path):
    desk = Desk(flags={"-ctk": 1, "-fa": 1})
    async with desk.kept_in(tmp_path):
        desk.serve(first("a"), 0)
    desk = Desk(flags={"-ctk": 2, "-fa": 1}, now=1000)
    async with desk.kept_in(tmp_path):
        diagnosis = desk.serve(turn("a", 2, LENGTH), 1001).diagnosis
    assert (diagnosis.cause, diagnosis.part, diagnosis.detail) == ("backend_restarted", "-ctk", "flags_changed")
    assert desk.ledger.history.tally.recurrences == {}


async def test_a_deleted_conversation_leaves_the_file_whether_or_not_milepost_runs(tmp_path):
    a, b, c = (first(name).prompt.chain for name in "abc")
    desk = Desk()
    async with desk.kept_in(tmp_path):
        for at, name in enumerate("abc"):
            desk.serve(first(name), 100 * at)
    desk = Desk()
    async with desk.kept_in(tmp_path):
        desk.ledger.apply(ChainForgotten(a), 0)
    forget_conversations(tmp_path, [b])
    assert list(read_conversations(tmp_path)) == [c]
    desk = Desk()
    async with desk.kept_in(tmp_path):
        assert [kept.prompt.chain for kept in desk.ledger.history.turns] == [c]
    forget_conversations(tmp_path, None)
    assert [path.name for path in tmp_path.iterdir()] == ["spared-0.json"]


async def test_version_1_of_the_total_and_version_4_of_the_conversations_open_whole(tmp_path):
    shutil.copy(FIXTURES / "spared-1.json", tmp_path / "spared-0.json")
    shutil.copy(FIXTURES / "conversations-4.msgpack", tmp_path / "conversations-0.msgpack")
    desk = Desk(now=1000)
    async with desk.kept_in(tmp_path):
        request, reuse = again("a")
        record = desk.serve(request, 1001, reuse=reuse)
    assert desk.ledger.history.total.seconds == pytest.approx(100 + SPEED.seconds(0, reuse))
    assert desk.ledger.history.conversations.get(record.chain).turns == 2


@pytest.mark.parametrize(
    ("content", "is_kept"),
    [(b'{"version": 2}', True), (b"\xff junk", False), (b'{"prefills": [{"timings": [[1, 1, 0]]}]}', False)],
)
async def test_a_later_release_s_total_is_left_alone_and_a_damaged_one_replaced(tmp_path, content, is_kept):
    for name in ("spared-0.json", "conversations-0.msgpack"):
        (tmp_path / name).write_bytes(content)
    desk = Desk()
    async with desk.kept_in(tmp_path):
        desk.serve(first("a"), 0)
    assert ("requests" not in json.loads((tmp_path / "spared-0.json").read_bytes())) == is_kept
    assert len(read_conversations(tmp_path)) == 1


@pytest.mark.parametrize(
    ("total", "since_start", "says"),
    [(200, 200, "spared you about 3 min 20 s"), (-4.26, -4.26, "cost you about 4.3 s"), (7500, -2, "has cost 2 s")],
)
def test_a_loss_is_called_a_loss(total, since_start, says):
    assert says in spared_sentence(total, 1e9, since_start)
