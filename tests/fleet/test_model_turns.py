"""Models take turns on a real router that has room for one, although clients overlap on the loaded one."""

import json
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from milepost.app import serving
from milepost.config import BackendSettings, Settings
from rig.paced import Pace
from rig.router import LlamaRouter
from tests.support.client import client_of, until
from tests.support.wire import chat

pytestmark = pytest.mark.real

FLAGS = ("--models-max", 1, "-c", 65_536, "-np", 4)


@asynccontextmanager
async def in_front_of(*routers):
    backends = tuple(BackendSettings(router.url, name) for name, router in zip("RS", routers, strict=False))
    settings = Settings(backends, port=0, drain_timeout=0, probe_interval=0.2)
    async with serving(settings) as proxy, client_of(proxy.url) as milepost, AsyncExitStack() as stack:
        await proxy.ready()
        milepost.context, milepost.stack = proxy.context, stack
        yield milepost


@pytest.fixture
def router(launch, tmp_path, monkeypatch):
    monkeypatch.setattr("milepost.fleet.swaps.LOADS_IN_A_TURN", 0)

    def start(models):
        (tmp_path / models).mkdir()
        server = LlamaRouter(dict.fromkeys(models, "attention"), *FLAGS, folder=tmp_path / models)
        server.env |= Pace(step_ms=30).environment()
        return launch(server)

    return start


async def endless_reply(milepost, topic):
    """Start a reply of model a that lasts until it is closed."""
    body = chat(topic, model="a", stream=True, max_tokens=16_000, ignore_eos=True)
    response = await milepost.stack.enter_async_context(milepost.open(body))
    assert (await response.content.readline()).startswith(b"data: ")
    return response


async def ask_for_b(milepost):
    for_b = milepost.start(chat(model="b", max_tokens=1))
    await milepost.metric_reaches("waiting_by_reason", 1, reason="model")
    return for_b


def gives_way(milepost):
    return milepost.context.swaps.is_leaving(milepost.context.fleet.backends["R/a"])


async def overlap_until_a_gives_way(milepost):
    """Return a reply of a that still runs, a request for b, and a later one for a. Both requests wait."""
    first = await endless_reply(milepost, "first")
    for_b = await ask_for_b(milepost)
    second = await endless_reply(milepost, "second")  # b could not have been loaded yet, so this does not wait
    first.close()
    await until(lambda: gives_way(milepost))
    for_a = milepost.start(chat(model="a", max_tokens=1))
    await milepost.metric_reaches("waiting_by_reason", 2, reason="model")
    return second, for_b, for_a


async def test_a_waiting_model_gets_its_turn_once_the_running_replies_have_ended(router):
    async with in_front_of(await router("ab")) as milepost:
        running, for_b, for_a = await overlap_until_a_gives_way(milepost)
        rows = json.loads((await milepost.get("/admin/queue")).body)["items"]
        assert [(row["backend"], row["reason"]) for row in rows] == [("R/b", "model"), ("R/a", "model")]
        assert not running.content.at_eof()
        running.close()
        assert (await for_b).status == 200
        assert not for_a.done()
        assert (await for_a).status == 200
        assert await milepost.metric("waiting") == 0


async def test_a_model_goes_on_when_nobody_waits_for_the_other_any_more(router):
    async with in_front_of(await router("ab")) as milepost:
        _, for_b, for_a = await overlap_until_a_gives_way(milepost)
        for_b.cancel()
        assert (await for_a).status == 200


async def test_requests_go_to_another_copy_of_a_model_that_gives_way(router):
    busy, spare = await router("ab"), await router("a")
    async with in_front_of(busy, spare) as milepost:
        async with client_of(busy.url) as direct:  # or either router might be asked to load it
            await direct.post(chat(model="a", max_tokens=1))
        await milepost.health_reaches(**{"R/a": "up"})
        first = await endless_reply(milepost, "first")
        assert first.headers["x-milepost-backend"] == "R/a"
        await ask_for_b(milepost)
        await endless_reply(milepost, "second")
        first.close()
        await until(lambda: gives_way(milepost))
        async with client_of(spare.url) as direct:
            await direct.post(chat(model="a", max_tokens=1))
        await milepost.health_reaches(**{"S/a": "up"})
        assert (await milepost.post(chat("first", model="a", max_tokens=1))).backend == "S/a"


async def test_a_model_in_use_keeps_its_turn_until_that_has_repaid_its_load(router, monkeypatch):
    monkeypatch.setattr("milepost.fleet.swaps.LOADS_IN_A_TURN", 10**6)
    monkeypatch.setattr("milepost.fleet.swaps.MAX_TURN_SECONDS", 10**6)
    async with in_front_of(await router("ab")) as milepost:
        first = await endless_reply(milepost, "first")
        for_b = await ask_for_b(milepost)
        second = await endless_reply(milepost, "second")
        first.close()
        await until(lambda: len(milepost.context.state.ledger.leases) == 1)
        assert (await milepost.post(chat(model="a", max_tokens=1))).status == 200
        second.close()  # an idle model goes at once, as it would without Milepost
        assert (await for_b).status == 200
