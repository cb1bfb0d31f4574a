"""What every kind of state does. In the process, the "other" replica is the same one."""

import asyncio
import time

import pytest

from milepost.core.request import Usage
from milepost.state.changes import BackendSeen, CacheLost, ChainForgotten, ResponseStored
from milepost.state.overrides import Override
from milepost.store.changes import PressureReported
from tests.state.scenes import candidate, eventually, files, finish, lease, load, serve, turn


@pytest.fixture
async def one(topology, join):
    return await join(topology)


@pytest.fixture
async def other(topology, join, one):
    return await join(topology) if topology else one


@pytest.mark.parametrize(("backend", "reuse"), [("slots", 1510), ("paged", 1504)])
async def test_what_one_replica_served_another_expects_to_reuse(one, other, backend, reuse):
    await serve(one, turn("a"), backend)
    await eventually(lambda: candidate(other, turn("a", 2), backend).reuse >= reuse and not load(other)[backend])
    assert candidate(other, turn("b"), backend).reuse == 512


async def test_load_is_counted_everywhere_from_the_claim_to_the_release(one, other):
    claims = [
        await lease(one, turn(name), backend) for name, backend in zip("abc", ("slots", "paged", "paged"), strict=True)
    ]
    await eventually(lambda: load(other) == {"slots": 1, "paged": 2})
    assert not candidate(other, turn("d"), "slots").ready
    for each in claims:
        finish(one, each)
    await eventually(lambda: load(other) == {"slots": 0, "paged": 0})


async def test_a_slot_is_never_held_twice(one, other):
    holders, most = set(), 0

    async def contend(state, name):
        nonlocal most
        for number in range(1, 6):
            request, granted = turn(name, number, 64), None
            while granted is None:
                wanted = candidate(state, request, "slots")
                granted = await state.acquire(request, wanted) if wanted.ready else await asyncio.sleep(0.001)
            holders.add(name)
            await asyncio.sleep(0.002)
            most = max(most, len(holders))
            holders.remove(name)
            finish(state, granted)

    await asyncio.gather(*(contend(state, name) for state, name in zip((one, other) * 2, "abcd", strict=True)))
    await one.sync()
    await other.sync()
    await one.sync()
    assert most == 1
    assert files(one) == files(other)
    assert other.ledger.history.tally.total.requests == 20


async def test_a_file_that_one_replica_saved_another_restores(one, other):
    await serve(one, turn("a"), "slots")
    await serve(one, turn("b"), "slots")
    await other.sync()
    assert candidate(other, turn("a", 2), "slots").plan.restore.file.position == 1514


async def test_a_plan_that_is_never_reported_spoils_its_files(one, other):
    await serve(one, turn("a"), "slots")
    granted = await lease(one, turn("b"), "slots")
    one.release(granted, Usage())
    await one.sync()
    await other.sync()
    assert files(other) == {}
    assert (
        set(other.ledger.store.catalogue.tombstones)
        == {save.file.name for save in granted.candidate.plan.saves}
        != set()
    )
    assert not one.holds(granted)


async def test_a_restart_that_both_report_clears_the_backend_once(one, other):
    await serve(one, turn("a"), "paged")
    one.record(BackendSeen("paged", "pid 3"))
    assert candidate(one, turn("a", 2), "paged").reuse == 0
    await serve(one, turn("b"), "paged")
    await other.sync()
    other.record(BackendSeen("paged", "pid 3"))
    assert candidate(other, turn("b", 2), "paged").reuse == 1504
    other.record(CacheLost("paged"))
    await eventually(lambda: candidate(one, turn("b", 2), "paged").reuse == 0)


async def test_a_response_id_is_known_everywhere(one, other):
    one.record(ResponseStored("resp_1", "paged"))
    await eventually(lambda: other.ledger.responses.get("resp_1") == ResponseStored("resp_1", "paged"))


async def test_the_latest_order_stands_whichever_is_heard_first(one, other):
    one.record(Override("drain", "slots", None, 2.0))
    other.record(Override("drain", "slots", 1.0, 1.0))
    other.record(Override("member", "new", '{"url": "127.0.0.1:1"}', 1.0))
    await eventually(lambda: one.ledger.overrides.value("member", "new"))
    await eventually(lambda: other.ledger.overrides.value("drain", "slots") is None)
    assert one.ledger.overrides.value("drain", "slots") is None


async def test_a_pin_spares_a_conversation_from_a_warning_and_forgetting_drops_it(one, other):
    for name in "abcd":
        await serve(one, turn(name), "slots")
    chain = turn("a").prompt.chain
    other.record(Override("pin", f"{chain:016x}", time.time() + 60, time.time()))
    await eventually(lambda: chain in one.ledger.sessions.pins)
    assert one.record(PressureReported("warning")) == 1
    assert one.record(ChainForgotten(chain)) == 1
    await eventually(lambda: sorted(position for position, _ in files(other).values()) == [1514])


async def test_a_newcomer_knows_everything_before_it_is_ready(topology, join, one):
    for name, backend in (("a", "slots"), ("b", "slots"), ("c", "paged")):
        await serve(one, turn(name), backend)
    running = await lease(one, turn("d"), "paged")
    one.record(ResponseStored("resp_1", "paged"))
    await one.sync()
    newcomer = await join(topology) if topology else one
    assert candidate(newcomer, turn("c", 2), "paged").reuse == 1504
    assert len(files(newcomer)) == 1
    assert load(newcomer) == {"slots": 0, "paged": 1}
    assert newcomer.ledger.responses["resp_1"].backend == "paged"
    assert [record.id for record in newcomer.ledger.history.records] == ["a-1", "b-1", "c-1"]
    finish(one, running)
    await eventually(lambda: load(newcomer)["paged"] == 0)
