"""Each data-parallel rank is a backend of its own."""

from contextlib import asynccontextmanager

import pytest

from rig.engines import PagedCache, SglangEngine, VllmEngine
from rig.engines.publisher import Publisher
from rig.simulated import conversation, rigged
from tests.support.client import until

TURNS = conversation(500, [300] * 4, "agent")
both = pytest.mark.parametrize("kind", [VllmEngine, SglangEngine])


@asynccontextmanager
async def two_ranks(kind, events=False, **settings):
    other = kind(PagedCache(), publisher=Publisher() if events else None)
    server = kind(PagedCache(), publisher=Publisher() if events else None, other_ranks=[other])
    async with rigged(server, **settings) as rig:
        rig.engines.update({"A/0": server, "A/1": other})
        yield rig


@both
async def test_a_conversation_keeps_its_rank(kind):
    async with two_ranks(kind) as rig:
        served = [await rig.chat(messages) for messages in TURNS]
        assert sorted(len(rank.served) for rank in rig.engines["A"].ranks) == [0, len(TURNS)]
    assert all(min(each.predicted, each.reused) > 750 for each in served[1:])


@pytest.mark.parametrize(("path", "steer"), [("/v1/messages", "hints"), ("/v1/chat/completions", "off")])
async def test_a_conversation_keeps_its_sglang_rank_where_no_field_can_name_it(path, steer):
    async with two_ranks(SglangEngine, steer=steer) as rig:
        for messages in TURNS:
            await rig.chat(messages, path=path)
        assert sorted(len(rank.served) for rank in rig.engines["A"].ranks) == [0, len(TURNS)]


@pytest.mark.parametrize(
    ("kind", "choice"),
    [
        (VllmEngine, {"headers": {"x-data-parallel-rank": "1"}}),
        (SglangEngine, {"routed_dp_rank": 1}),
        (SglangEngine, {"headers": {"x-data-parallel-rank": "1"}, "routed_dp_rank": 0}),
    ],
)
async def test_a_clients_own_choice_of_rank_wins(kind, choice):
    async with two_ranks(kind) as rig:
        served = [await rig.chat(TURNS[0]), await rig.chat(TURNS[1], **choice)]
    assert [(each.backend, each.predicted, each.reused) for each in served] == [("A/0", 0, 0), ("A/1", 0, 0)]


@pytest.mark.parametrize(("kind", "path"), [(VllmEngine, "/metrics"), (SglangEngine, "/v1/loads")])
async def test_one_probe_gives_each_rank_its_own_load(kind, path):
    async with two_ranks(kind, probe_interval=3600) as rig:
        rig.engines["A/0"].other_load = (8, 40)
        await rig.probe()
        assert rig.engines["A"].calls[path] == 2  # one was at the start
        assert (await rig.chat(TURNS[0])).backend == "A/1"


async def test_each_rank_follows_its_own_publisher():
    async with two_ranks(VllmEngine, events=True) as rig:
        engines = {name: backend.engine for name, backend in rig.proxy.context.fleet.backends.items()}
        await until(lambda: engines["A/0"].follows_events and engines["A/1"].follows_events)
        await rig.chat(TURNS[0], {"x-data-parallel-rank": "1"})
        await until(lambda: engines["A/1"].feed.log.index.tiers)
        assert (engines["A"].feed, engines["A/0"].feed.log.index.tiers) == (None, {})


async def test_the_ranks_go_down_with_their_server_and_come_back_empty():
    async with two_ranks(VllmEngine, probe_interval=0.02) as rig:
        backends = rig.proxy.context.fleet.backends.values()
        await rig.chat(TURNS[0])
        await rig.engines["A"].__aexit__()
        await until(lambda: not any(each.usable for each in backends))
        await rig.engines["A"].__aenter__()
        await until(lambda: all(each.usable for each in backends))
        assert (await rig.chat(TURNS[1])).predicted == 0
