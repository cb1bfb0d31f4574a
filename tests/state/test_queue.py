"""How long requests wait in the queue, and for what. Time is virtual, so every figure is exact on any machine."""

import asyncio
from functools import wraps
from itertools import pairwise

import pytest

from milepost.config import Settings
from milepost.core import tuning
from milepost.core.backend_state import BackendState
from milepost.core.entry import ATTENTION
from milepost.core.errors import ProxyError
from milepost.core.protocols import Capacity, NullMirror
from milepost.core.request import SLOTS, Origin, RoutingRequest, Usage
from milepost.engines.llamacpp.cache.estimator import ConfigEstimator
from milepost.engines.llamacpp.cache.rules import SlotRules
from milepost.engines.mirrors.entries import EntryMirror
from milepost.engines.mirrors.memory_type import MemoryTypeEstimator
from milepost.engines.mirrors.paged import PagedMirror
from milepost.metrics import Metrics
from milepost.scheduler.admission import MIN_TURN_SECONDS
from milepost.scheduler.patience import MAX_UNMEASURED_WAIT
from milepost.sim.clock import in_virtual_time, now
from milepost.state.ledger import Ledger
from milepost.state.local import State
from milepost.state.queue import FRONT, AdmissionQueue
from milepost.state.waiter import MAX_PRICED
from tests.support.prompts import prompt, text

CLIENT_TIMEOUT = 30
PREFILL_OF_8000 = 8.64  # seconds, for a backend that starts at 1,000 tokens a second and slows with depth
INSTANT = 0.01  # seconds; less than any of the queue's timers


def virtual(test):
    @wraps(test)
    def run(*arguments, **options):
        in_virtual_time(test(*arguments, **options))

    return run


def turn(name, tokens, number=1, **fields):
    """A conversation's turn that arrives now. Its prompt does not grow, so that a cache stays exactly as full."""
    whole = prompt(text(name, tokens), first_turn_end=tokens // 2, last_message_end=tokens)
    hashes = [hash((name, earlier)) for earlier in range(max(number - 2, 0), number)]
    return RoutingRequest(whole, hashes, steer=True, dialect="chat", arrived=now(), **fields)


def paged():
    return BackendState("x", PagedMirror(MemoryTypeEstimator([ATTENTION]), 1, 1_000, 100))


def pooled():
    mirror = NullMirror()
    mirror.capacity = Capacity(pooled=True)
    return BackendState("x", mirror, 4, context=800)


def slotted(n_slots, rate):
    mirror = ConfigEstimator(n_slots, [SlotRules(prompt_cache=False)], MemoryTypeEstimator([ATTENTION]))
    return BackendState("x", mirror, n_slots, given_prefill_rate=rate)


def single(name, rate=None):
    return BackendState(name, EntryMirror(MemoryTypeEstimator([ATTENTION]), 200), 1, given_prefill_rate=rate)


class Proxy:
    def __init__(self, *backends, **settings):
        self.stood_still = 0.0
        self.state = State(Ledger(1_000), self.clock)
        for backend in backends:
            self.state.add_backend(backend)
        self.queue = AdmissionQueue(Settings((), **settings), self.state, self.clock, Metrics())
        self.names = [backend.name for backend in backends]

    def clock(self):
        return now() + self.stood_still

    def admit(self, request, among=None):
        return asyncio.create_task(self.queue.admit(request, lambda: among or self.names))

    def end(self, lease):
        self.state.release(lease, Usage(lease.request.prompt.tokens))

    async def serve(self, request, seconds, among=None):
        """Return the seconds that the request waited."""
        lease = await self.admit(request, among)
        await asyncio.sleep(seconds)
        self.end(lease)
        return lease.started - request.arrived

    def reasons(self):
        return [waiting.reason for waiting in self.queue.waiting()]


async def admitted(*tasks):
    await asyncio.sleep(INSTANT)
    return [task.done() for task in tasks]


async def filled(**settings):
    """Return a proxy whose cache is filled by replies that never end, so that only a limit lets a request in."""
    proxy = Proxy(paged(), **settings)
    for name in "ab":
        await proxy.admit(turn(name, 490))
    return proxy


def start_agents(proxy, names):
    """Start agents of which four fill the cache. Return a list for each, to which its waits are added."""
    waits = {name: [] for name in names}

    async def work(name, offset):
        await asyncio.sleep(offset)
        while True:
            waits[name].append(await proxy.serve(turn(name, 220, len(waits[name]) + 1), 0.5))
            await asyncio.sleep(0.1)

    proxy.agents = [asyncio.create_task(work(name, 0.13 * index)) for index, name in enumerate(names)]
    return waits


@virtual
async def test_by_default_a_hold_leaves_half_of_a_thirty_second_timeout():
    proxy = await filled()
    assert 1 < await proxy.serve(turn("person", 400), 0) <= CLIENT_TIMEOUT / 2 + INSTANT


@pytest.mark.parametrize(("people", "prefill_seconds"), [(1, 20), (1, 28), (6, 4)])
@virtual
async def test_a_hold_leaves_time_for_the_prefills_of_all_who_are_held(people, prefill_seconds):
    proxy = await filled()
    timed = await proxy.admit(turn("timed", 100))
    proxy.state.release(timed, Usage(prefilled=100, prefill_seconds=prefill_seconds / 4))
    waits = await asyncio.gather(*(proxy.serve(turn(f"person{n}", 400), 60) for n in range(people)))
    engine_free = 0
    for wait in sorted(waits):
        engine_free = max(engine_free, wait) + prefill_seconds
    assert engine_free < CLIENT_TIMEOUT


@pytest.mark.parametrize(("answer_seconds", "wait"), [(20, 2.5), (28, 0), (120, 15)])
@virtual
async def test_a_hold_leaves_time_for_a_usual_answer_unless_that_outlasts_short_timeouts_anyway(answer_seconds, wait):
    proxy = await filled()
    proxy.state.ledger.backends["x"].outputs.add(1, answer_seconds)
    assert await proxy.serve(turn("person", 400), 0) == pytest.approx(wait, abs=INSTANT)


@pytest.mark.parametrize(("retried", "wait"), [("person", 3), ("another", 15)])
@virtual
async def test_a_retry_keeps_the_age_of_its_first_try(retried, wait):
    proxy = await filled(admission_wait=15)
    for _ in range(2):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(proxy.admit(turn("person", 400)), 5)
        await asyncio.sleep(1)
    assert await proxy.serve(turn(retried, 400), 0) == pytest.approx(wait, abs=INSTANT)


@virtual
async def test_agents_that_have_had_their_turn_give_way_to_a_newcomer_and_then_go_on():
    proxy = Proxy(paged(), admission_wait=600)
    waits = start_agents(proxy, "abcd")
    await asyncio.sleep(2)
    assert MIN_TURN_SECONDS - 3 < await proxy.serve(turn("early", 400), 1) < MIN_TURN_SECONDS
    await asyncio.sleep(3 * MIN_TURN_SECONDS)
    assert await proxy.serve(turn("late", 400), 1) == 0
    await asyncio.sleep(MIN_TURN_SECONDS)
    assert not len(proxy.queue)
    assert 0 < max(map(max, waits.values())) < 5


@virtual
async def test_a_newcomer_keeps_its_room_for_a_whole_turn():
    proxy = Proxy(paged(), admission_wait=600)
    start_agents(proxy, "abcd")
    await asyncio.sleep(2 * MIN_TURN_SECONDS)
    assert [await proxy.serve(turn("new", 400, number), 0.01) for number in range(1, 9)] == [0] * 8


@virtual
async def test_a_person_who_returns_after_a_break_counts_as_a_newcomer():
    proxy = Proxy(paged(), admission_wait=600)
    await proxy.serve(turn("person", 400), 1)
    start_agents(proxy, "abcd")
    await asyncio.sleep(3 * MIN_TURN_SECONDS)
    assert await proxy.serve(turn("person", 400, 2), 1) == 0


@virtual
async def test_turns_are_longer_where_the_cache_is_slow_to_fill():
    proxy = Proxy(paged(), admission_wait=600)
    proxy.state.ledger.backends["x"].peak_prefill_rate = 1_000 / MIN_TURN_SECONDS
    start_agents(proxy, "abcd")
    await asyncio.sleep(2)
    assert 2 * MIN_TURN_SECONDS < await proxy.serve(turn("person", 400), 1) < 5 * MIN_TURN_SECONDS


@virtual
async def test_a_session_that_has_waited_for_its_turn_is_not_the_one_to_give_way():
    proxy = Proxy(paged())
    waits = start_agents(proxy, "abcdefgh")
    await asyncio.sleep(90)
    for own in waits.values():
        held = [number for number, wait in enumerate(own) if wait > 1]
        assert held
        assert min((later - earlier for earlier, later in pairwise(held)), default=10) >= 10
        assert max(own) <= CLIENT_TIMEOUT / 2 + INSTANT


@virtual
async def test_room_to_grow_is_kept_only_once_requests_wait():
    proxy = Proxy(paged())
    _, leaving = await proxy.admit(turn("a", 490)), await proxy.admit(turn("b", 490, origin=Origin(side=True)))
    assert now() == 0
    held = proxy.admit(turn("c", 490))
    assert await admitted(held) == [False]
    proxy.end(leaving)
    assert await admitted(held) == [False]


@virtual
async def test_a_small_request_passes_large_ones_that_wait_for_the_pool():
    proxy = Proxy(pooled())
    await proxy.admit(turn("writing", 620))
    large = [proxy.admit(turn(f"large{n}", 500)) for n in range(2 * FRONT)]
    assert await admitted(proxy.admit(turn("hello", 10, max_output=32_000))) == [True]
    assert proxy.reasons() == ["kv_pool"] * len(large)


@virtual
async def test_requests_that_pass_a_large_one_never_delay_it():
    proxy = Proxy(pooled())
    writing = await proxy.admit(turn("writing", 400))
    large = proxy.admit(turn("large", 500))
    await asyncio.sleep(1)
    assert await admitted(proxy.admit(turn("one", 190)), proxy.admit(turn("two", 190))) == [True, False]
    proxy.end(writing)
    assert await admitted(large) == [True]


@virtual
async def test_a_freed_slot_reaches_a_request_behind_many_that_cannot_use_it():
    proxy = Proxy(pooled())
    running = [await proxy.admit(turn(name, 100)) for name in "abcd"]
    for number in range(2 * FRONT):
        proxy.admit(turn(f"large{number}", 700))
    hello = proxy.admit(turn("hello", 10))
    assert await admitted(hello) == [False]
    proxy.end(running[0])
    assert await admitted(hello) == [True]


@virtual
async def test_a_freed_slot_that_the_first_in_line_takes_wakes_none_further_back():
    proxy = Proxy(slotted(1, 1_000))
    running = await proxy.admit(turn("running", 10))
    looked = []

    def admit(name):
        return asyncio.create_task(proxy.queue.admit(turn(name, 10), lambda: looked.append(name) or ["x"]))

    waiting = [admit(name) for name in "abcde"]
    await admitted()
    looked.clear()
    proxy.end(running)
    assert await admitted(*waiting) == [True, False, False, False, False]
    assert looked == ["a", "b"]


@virtual
async def test_a_freed_slot_that_the_first_in_line_may_not_use_goes_at_once_to_one_behind():
    proxy = Proxy(single("x"), single("y", rate=0.001))
    await proxy.admit(turn("a", 10), ["x"])
    other = await proxy.admit(turn("b", 10), ["y"])
    proxy.state.ledger.backends["x"].given_prefill_rate = 1_000
    waiting = [proxy.admit(turn("only x", 10), ["x"]), proxy.admit(turn("either", 10))]
    assert await admitted(*waiting) == [False, False]
    proxy.state.ledger.backends["y"].given_prefill_rate = 1_000
    proxy.end(other)
    assert await admitted(*waiting) == [False, True]


@virtual
async def test_a_request_for_two_completions_waits_for_two_slots_while_others_use_the_free_one():
    proxy = Proxy(slotted(2, 1_000))
    writing = await proxy.admit(turn("writing", 100))
    both = proxy.admit(turn("both", 100, engine={SLOTS: 2}))
    assert await admitted(both) == [False]
    assert await asyncio.wait_for(proxy.serve(turn("hello", 10), 1), 5) == 0
    proxy.end(writing)
    later = proxy.admit(turn("later", 10))
    assert await admitted(both, later) == [True, False]
    proxy.end(both.result())
    assert await admitted(later, proxy.admit(turn("too many", 10, engine={SLOTS: 3}))) == [True, True]


@virtual
async def test_a_request_far_back_in_one_backends_line_finds_another_that_has_come_free():
    proxy = Proxy(single("x"), single("y", rate=0.001))
    await proxy.admit(turn("a", 10), ["x"])
    other = await proxy.admit(turn("b", 10), ["y"])
    for number in range(2 * MAX_PRICED):
        proxy.admit(turn(f"only x {number}", 10), ["x"])
    proxy.state.ledger.backends["x"].given_prefill_rate = 1_000
    either = proxy.admit(turn("either", 10))
    await asyncio.sleep(1)
    proxy.state.ledger.backends["y"].given_prefill_rate = 1_000
    proxy.end(other)
    assert (await asyncio.wait_for(either, 5)).candidate.backend == "y"


@pytest.mark.parametrize(("rate", "limit"), [(1_000, PREFILL_OF_8000 / 2), (None, MAX_UNMEASURED_WAIT)])
@virtual
async def test_beside_an_idle_slot_a_turn_waits_for_its_own_for_half_of_what_that_spares(rate, limit):
    proxy = Proxy(slotted(2, rate))
    await proxy.serve(turn("chat", 8_000), 1)
    await proxy.admit(turn("chat", 8_000, 2))
    assert await proxy.serve(turn("chat", 8_000, 2), 0) == pytest.approx(limit, abs=INSTANT)


@virtual
async def test_a_turn_gets_its_own_slot_if_that_comes_free_in_time_and_leaves_the_idle_one_to_others():
    proxy = Proxy(slotted(2, 1_000))
    await proxy.serve(turn("chat", 8_000), 1)
    side = await proxy.admit(turn("chat", 8_000, 2))
    following = proxy.admit(turn("chat", 8_000, 2))
    assert await asyncio.wait_for(proxy.serve(turn("hello", 10), 1), 5) == 0
    proxy.end(side)
    assert (await following).candidate.reuse > 7_900


@virtual
async def test_beside_an_idle_backend_a_turn_does_not_wait_out_a_long_reply_on_its_own():
    proxy = Proxy(single("x", 1_000), single("y", 1_000))
    await proxy.serve(turn("chat", 8_000), 1, ["x"])
    await proxy.admit(turn("essay", 10), ["x"])
    assert 0 < await proxy.serve(turn("chat", 8_000, 2), 0) <= PREFILL_OF_8000


@virtual
async def test_a_greeting_waits_only_briefly_to_spare_the_conversation_on_an_idle_backend():
    backends = [BackendState(name, EntryMirror(MemoryTypeEstimator([ATTENTION]), 1), 1, 100) for name in "xy"]
    proxy = Proxy(*backends)
    await proxy.serve(turn("chat", 8_000), 1, ["y"])
    await proxy.admit(turn("essay", 10), ["x"])
    assert await proxy.serve(turn("hello", 10), 0) == pytest.approx(tuning.MAX_WAIT_FOR_OTHERS, abs=0.5)


@virtual
async def test_a_waiter_that_has_passed_over_a_free_backend_prices_it_again_only_once_a_request_there_ends(monkeypatch):
    proxy = Proxy(single("x", 1_000), single("y", 1_000), single("z"))
    await proxy.serve(turn("chat", 8_000), 1, ["x"])
    await proxy.admit(turn("essay", 10), ["x"])
    on_y, on_z = [await proxy.admit(turn(name, 10), [name]) for name in "yz"]
    waiting = proxy.admit(turn("chat", 8_000, 2), ["x", "y"])
    await admitted()
    priced = []
    mirror = proxy.state.ledger.backends["y"].mirror
    match = mirror.match
    monkeypatch.setattr(mirror, "match", lambda request: priced.append(request) or match(request))
    proxy.end(on_y)
    assert (await admitted(waiting), len(priced)) == ([False], 1)
    proxy.end(on_z)
    assert (await admitted(waiting), len(priced)) == ([False], 1)


@virtual
async def test_a_full_queue_does_not_refuse_a_request_that_a_free_slot_could_take():
    proxy = Proxy(slotted(2, 1_000), max_queue=0)
    await proxy.serve(turn("chat", 8_000), 1)
    await proxy.admit(turn("chat", 8_000, 2))
    assert await proxy.serve(turn("chat", 8_000, 2), 0) == 0


@virtual
async def test_by_default_a_request_waits_for_a_slot_as_long_as_it_would_in_the_engine():
    proxy = Proxy(single("x"))
    waits = await asyncio.gather(*(proxy.serve(turn(name, 10), 1_000) for name in "abc"))
    assert waits == pytest.approx([0, 1_000, 2_000])


@pytest.mark.parametrize("stall", [0, 3_600])
@virtual
async def test_time_in_which_the_process_stood_still_does_not_count_towards_the_queues_timeout(stall):
    proxy = Proxy(single("x"), queue_timeout=60)
    await proxy.admit(turn("a", 10))
    waiting = [proxy.admit(turn(f"b{number}", 10)) for number in range(2 * FRONT)]
    await asyncio.sleep(10)
    proxy.stood_still += stall
    await asyncio.sleep(45)
    assert not any(await admitted(*waiting))
    await asyncio.sleep(6)
    assert all(isinstance(task.exception(), ProxyError) for task in waiting)
