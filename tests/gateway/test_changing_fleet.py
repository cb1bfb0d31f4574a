"""While backends start, change and drain, no request is lost, and no model answers for another."""

import asyncio
from dataclasses import replace

import pytest

from milepost.admin.calls import override
from milepost.engines.settings import backend_settings
from tests.support.admin import admin, findings
from tests.support.client import until
from tests.support.scripted import Scripted, answer, hang, like_llama, proxying, replying, sending
from tests.support.wire import chat


def reload(milepost, *tables):
    milepost.proxy.update(backends=tables)


def tables(milepost):
    return milepost.proxy.context.settings.backends


async def queue_behind_one(milepost, backend, count=3):
    """Returns the event that ends the running request, and the requests that wait for its slot."""
    backend.then(sending(finish := asyncio.Event(), answer))
    milepost.start(chat("running"))
    await until(lambda: backend.calls)
    queued = [milepost.start(chat(f"{number}")) for number in range(count)]
    await milepost.metric_reaches("waiting", count)
    return finish, asyncio.gather(*queued)


@pytest.mark.parametrize("edit", [{"prefill_rate": 500.0}, {"name": "renamed"}, {"models": ("mock", "more")}])
@pytest.mark.parametrize("beside", [(), ("other",)], ids=["alone", "beside another model"])
async def test_a_backend_whose_table_is_edited_serves_its_queue_and_what_comes_just_after(edit, beside):
    async with proxying(x := Scripted(slots=1), *map(Scripted, beside)) as milepost:
        finish, queued = await queue_behind_one(milepost, x)
        listed = x.routes["/v1/models"]
        x.routes["/v1/models"] = sending(probed := asyncio.Event(), listed)
        first, *others = tables(milepost)
        reload(milepost, replace(first, **edit), *others)
        late = milepost.start(chat("late"))
        await until(lambda: len(milepost.proxy.context.traffic._requests) == 5 or late.done())
        probed.set()
        finish.set()
        assert [result.status for result in [*await queued, await late]] == [200] * 4
    assert len(x.calls) == 5


async def test_a_backend_that_is_removed_and_added_again_serves_its_queue():
    async with proxying(x := Scripted(slots=1), Scripted("other")) as milepost:
        finish, queued = await queue_behind_one(milepost, x)
        await admin(milepost, "DELETE", "backends/X")
        await milepost.metric_reaches("waiting", 0)
        await admin(milepost, "POST", "backends", {"url": x.url, "name": "X"})
        finish.set()
        assert [result.backend for result in await queued] == ["X"] * 3


async def test_a_backend_that_is_added_serves_those_that_wait():
    async with proxying(x := Scripted(slots=1)) as milepost, Scripted() as new:
        _, queued = await queue_behind_one(milepost, x)
        reload(milepost, *tables(milepost), backend_settings(url=new.url, name="new"))
        assert [result.backend for result in await queued] == ["new"] * 3


async def test_a_queued_request_is_not_answered_by_the_model_that_its_backend_changes_to():
    async with proxying(x := Scripted("large", slots=1), Scripted("small"), probe_interval=0.02) as milepost:
        x.then(sending(finish := asyncio.Event(), answer))
        milepost.start(chat("running", model="large"))
        await until(lambda: x.calls)
        queued = milepost.start(chat(model="large"))
        await milepost.metric_reaches("waiting", 1)
        x.routes["/v1/models"] = replying({"data": [{"id": "small"}]})
        await until(lambda: not milepost.proxy.context.fleet.lists("large"))
        finish.set()
        assert ((await queued).status, len(x.calls)) == (503, 1)


async def absent(model, **told):
    backend = await Scripted(model, **told).start()
    await backend.stop()
    return backend


async def loading(model):
    backend = Scripted(model)
    backend.routes["/health"] = replying({}, 503)
    return backend


async def mute(model):
    backend = Scripted(model)
    backend.routes["/v1/models"] = hang
    return backend


def listing_nothing():
    backend = Scripted()
    backend.routes["/v1/models"] = replying({"data": []})
    return backend


@pytest.mark.parametrize("large", [absent, loading, mute, lambda model: absent("", models=(model,))])
@pytest.mark.parametrize("small", [Scripted, lambda: like_llama(Scripted()), listing_nothing])
async def test_no_model_answers_for_one_that_has_yet_to_come_up(small, large):
    aliases = (("claude-*", "large"),)
    async with proxying(x := small(), await large("large"), aliases=aliases, probe_timeout=0.2) as milepost:
        results = await asyncio.gather(*(milepost.post(chat(model=name)) for name in ("large", "claude-opus")))
    assert ([result.status for result in results], x.calls) == ([503, 503], [])


async def test_a_request_waits_for_its_own_model_to_start_and_holds_up_no_other():
    large = await absent("large")
    async with proxying(Scripted("small"), large, backend_wait=1800) as milepost:
        waiting = milepost.start(chat(model="large"))
        assert (await milepost.post(chat(model="small"))).backend == "X"
        await large.start()
        assert (await waiting).backend == "Y"


async def test_a_backend_that_has_just_been_added_is_waited_for_only_by_what_may_be_its_own():
    async with proxying(Scripted("small"), backend_wait=1800, probe_timeout=60) as milepost, Scripted("large") as new:
        new.routes["/v1/models"] = sending(probed := asyncio.Event(), new.routes["/v1/models"])
        reload(milepost, *tables(milepost), backend_settings(url=new.url, name="new"))
        waiting = milepost.start(chat(model="large"))
        assert (await milepost.post(chat(model="small"))).backend == "X"
        probed.set()
        assert (await waiting).backend == "new"


async def test_no_model_answers_for_one_whose_name_in_dns_has_no_address_yet(monkeypatch):
    async def nothing(_settings):
        return []

    monkeypatch.setattr("milepost.fleet.discovery.look_up", nothing)
    async with proxying(Scripted("small")) as milepost:
        reload(milepost, *tables(milepost), backend_settings(url="dns+http://localhost:1", name="pods"))
        assert (await milepost.post(chat(model="large"))).status == 503


async def test_no_model_answers_for_one_that_has_been_removed():
    async with proxying(x := like_llama(Scripted()), Scripted("large")) as milepost:
        await admin(milepost, "DELETE", "backends/Y")
        assert [(await milepost.post(chat(model=name))).status for name in ("large", "any")] == [404, 200]
    assert [call.fields.get("model") for call in x.calls if call.fields] == ["any"]


async def test_no_model_answers_for_an_aliass_target_that_nobody_lists():
    async with proxying(like_llama(Scripted()), like_llama(Scripted()), aliases=(("claude-*", "large"),)) as milepost:
        assert (await milepost.post(chat(model="claude-opus"))).status == 404


async def test_a_backend_that_stops_listing_its_model_still_gets_its_requests():
    async with proxying(listing_nothing(), y := Scripted("large"), probe_interval=0.02) as milepost:
        y.routes["/v1/models"] = replying({"data": []})
        await until(lambda: not milepost.proxy.context.fleet.lists("large"))
        assert {(await milepost.post(chat(f"{number}", model="large"))).backend for number in range(4)} == {"Y"}


async def test_the_only_backend_still_takes_any_name_after_it_has_changed_its_model():
    async with proxying(x := Scripted("old"), probe_interval=0.02) as milepost:
        x.routes["/v1/models"] = replying({"data": [{"id": "new"}]})
        await until(lambda: milepost.proxy.context.fleet.lists("new"))
        assert (await milepost.post(chat(model="old"))).status == 200


async def drain(milepost, name):
    """Drains a backend as a stored override does, which the admin API's refusal of the last one does not reach."""
    await override(milepost.proxy.context, "drain", name, 1.0)


@pytest.mark.parametrize("beside", [(), ("other",)], ids=["alone", "beside another model"])
async def test_requests_whose_backends_are_all_drained_get_an_error_at_once_and_a_finding_says_so(beside):
    async with proxying(x := Scripted(slots=1), *map(Scripted, beside), backend_wait=1800) as milepost:
        _, queued = await queue_behind_one(milepost, x, count=1)
        await drain(milepost, "X")
        results = [*await queued, await milepost.post(chat())]
        assert [(result.status, result.error["code"]) for result in results] == [(503, "backends_drained")] * 2
        assert (await findings(milepost))["backends_drained"]["backend"] == "X"


async def test_a_request_does_not_wait_for_a_drained_backend_to_start():
    async with proxying(await absent("mock"), backend_wait=1800) as milepost:
        await drain(milepost, "X")
        assert (await milepost.post(chat())).error["code"] == "backends_drained"
