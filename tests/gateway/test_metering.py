"""What a request adds to its user's usage, and where that shows."""

from datetime import date
from functools import partial

import pytest
from aiohttp import web
from playwright.async_api import expect

from milepost.admin.usage import UsageFilter, summed
from milepost.config import Tenant
from milepost.gateway.exchange import Caller
from milepost.gateway.metering import Meter
from milepost.state.ledger import Ledger
from milepost.state.local import State
from milepost.state.usage import DAY_SECONDS, Totals
from rig.engines import MlxEngine, PagedCache, SglangEngine, TypedCache, VllmEngine
from rig.simulated import rigged, say
from tests.gateway.test_users import ANN, BOB, SHARED, USERS, usage_of
from tests.support.admin import key_of
from tests.support.client import client_of, until
from tests.support.scripted import Scripted, die, hang, proxying, replying, sending
from tests.support.wire import DONE, chat, chat_events, delta, prose, usage

COUNTS = ("requests", "failed_requests", "estimated_requests", "cached_tokens", "output_tokens")


@pytest.mark.parametrize(
    ("script", "counts"),
    [
        (sending(*chat_events("a", usage(70, 64))), (1, 0, 0, 64, 1)),
        (sending(delta("a"), delta("b", "stop"), DONE), (1, 0, 1, 0, 3)),
        (replying({"error": {"message": "no"}}, 400), (1, 1, 0, 0, 0)),
        (die, (1, 1, 0, 0, 0)),
    ],
    ids=["counted", "not counted by the engine", "refused", "dropped"],
)
async def test_each_ending_of_a_request_is_counted_as_what_it_is(script, counts):
    x = Scripted()
    x.script = script
    async with proxying(x, users=USERS) as milepost:
        await milepost.post(chat(stream=True), headers=ANN)
        await milepost.get("/v1/models", headers=ANN)
        await milepost.post(chat())
        (counted,) = (await usage_of(milepost.proxy)).values()
    assert tuple(counted[name] for name in COUNTS) == counts


async def test_nothing_is_counted_or_stored_where_there_are_no_users(tmp_path):
    async with proxying(Scripted(), api_key="key-a", state_dir=tmp_path) as milepost:
        await milepost.post(chat(), headers=ANN)
        assert await usage_of(milepost.proxy) == {}
    assert not [*tmp_path.glob("usage*"), *tmp_path.glob("keys*")]


@pytest.mark.parametrize(
    "make_engine",
    [partial(VllmEngine, PagedCache()), partial(SglangEngine, PagedCache()), partial(MlxEngine, TypedCache())],
)
async def test_a_stream_that_asks_for_no_usage_is_counted_by_its_engine_and_shows_its_client_none(make_engine):
    body = chat([say("user", 300, "long")], model="sim", stream=True)
    asking = body | {"stream_options": {"include_usage": True}}
    async with rigged(engine := make_engine(), users=USERS) as rig, client_of(rig.proxy.url) as milepost:
        answers = [await milepost.post(sent, headers=ANN) for sent in (body, body, asking)]
        (counted,) = (await usage_of(rig.proxy)).values()
    assert [b"usage" in answer.body for answer in answers] == [False, False, True]
    assert all(answer.body.endswith(DONE) for answer in answers)
    assert counted["estimated_requests"] == 0
    assert counted["prompt_tokens"] - counted["cached_tokens"] == engine.tokens_read
    assert counted["output_tokens"] == sum(run.completion_tokens for run in engine.served)


@pytest.mark.parametrize("settings", [{"api_key": "key-a"}, {"users": USERS, "steer": "off"}], ids=str)
async def test_no_usage_is_asked_for_without_users_or_with_steering_off(settings):
    async with rigged(engine := VllmEngine(PagedCache()), **settings) as rig:
        await rig.chat([say("user", 30, "short")], ANN, stream=True)
    assert b"stream_options" not in engine.last_body


async def test_a_prompt_counts_although_its_client_has_left_before_the_answer_s_status():
    x = Scripted()
    x.script = hang
    async with proxying(x, users=USERS) as milepost:
        request = milepost.start(chat(prose("long")), headers=ANN)
        await until(lambda: x.calls)
        request.cancel()
        await until(lambda: not milepost.proxy.context.traffic.exchanges)
        (counted,) = (await usage_of(milepost.proxy)).values()
    assert tuple(counted[name] for name in COUNTS) == (1, 0, 1, 0, 0)
    assert counted["prompt_tokens"] > 1000


async def test_each_line_of_a_cancelled_stream_of_ollama_s_counts_as_output():
    async def two_lines(call):
        call.response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
        await call.response.prepare(call.request)
        await call.send(b'{"message": {"content": "a"}, "done": false}\n' * 2)
        await hang(call)

    x = Scripted()
    x.script = two_lines
    async with proxying(x, users=USERS) as milepost:
        async with milepost.open(chat(), "/api/chat", headers=ANN) as response:
            await response.content.readline()
            await response.content.readline()
        await until(lambda: not milepost.proxy.context.traffic.exchanges)
        (counted,) = (await usage_of(milepost.proxy)).values()
    assert tuple(counted[name] for name in COUNTS) == (1, 0, 1, 0, 2)


async def test_the_metrics_name_users_to_no_client_s_key_and_their_own_key_opens_nothing_else():
    keys = {"users": USERS, "api_key": "shared", "tenants": (Tenant("acme", "key-t"),), "metrics_key": "scrape"}
    prometheus = {"Authorization": "Bearer scrape", "Host": "llm.example.com"}
    async with proxying(Scripted(tenants=("",)), **keys) as milepost:
        await milepost.post(chat(), headers=ANN)
        scrapers = (key_of(milepost.proxy), prometheus, BOB, SHARED, {}, {"x-api-key": "key-t"})
        bodies = [(await milepost.get("/metrics", headers=headers)).body for headers in scrapers]
        assert (await milepost.post(chat(), headers=prometheus)).status == 401
        assert (await milepost.get("/admin/usage", headers=prometheus)).status == 401
    series = b'milepost_user_requests_total{tenant="",user="ann"} 1.0'
    assert [series in body for body in bodies] == [True, True, False, False, False, False]


@pytest.mark.parametrize(("keys", "is_shown"), [({}, True), ({"admin_key": "root"}, False)])
async def test_where_clients_need_no_key_the_metrics_name_users_unless_the_admin_api_has_one(keys, is_shown):
    async with proxying(Scripted(), user_header="X-User", **keys) as milepost:
        await milepost.post(chat(), headers={"X-User": "ann"})
        assert await milepost.metric("user_requests_total", user="ann") == is_shown


async def test_a_gateway_s_many_users_crowd_out_nobody_who_has_a_key_and_stay_their_tenant_s(monkeypatch):
    monkeypatch.setattr("milepost.gateway.metering.MAX_ACCOUNTS", 2)
    gateway = {"x-api-key": "key-t"}
    async with rigged(
        VllmEngine(PagedCache()), users=USERS, tenants=(Tenant("acme", "key-t"),), user_header="X-User"
    ) as rig:
        for headers in (*(gateway | {"X-User": name} for name in ("a", "(others)", "c", "d")), ANN):
            await rig.chat([say("user", 30, "short")], headers)
        usage = await usage_of(rig.proxy)
    requests = {(tenant, user[0]): item["requests"] for (tenant, user), item in usage.items()}
    assert requests == {("acme", "a"): 1, ("acme", "~"): 1, ("acme", "("): 2, (None, "a"): 1}


async def test_usage_is_kept_by_day_and_a_gateway_cannot_make_it_grow_without_bound(monkeypatch):
    monkeypatch.setattr("milepost.gateway.metering.MAX_ACCOUNTS", 2)
    now = DAY_SECONDS - 1
    state = State(Ledger(1), lambda: now)
    meter = Meter(state, lambda: now)
    for name in "abcda":
        meter.count(Caller(user=name, by_header=True), Totals(1))
    now += 1
    for name in "ca":
        meter.count(Caller(user=name, by_header=True), Totals(1))
    assert meter.render().count(b"milepost_user_requests_total{") == 3
    meter.flush()

    def listed(**wanted):
        return [(item.day, item.user, item.requests) for item in summed(state.ledger.usage, UsageFilter(**wanted), 1)]

    first, second = date(1970, 1, 1), date(1970, 1, 2)
    assert listed(days=1) == [(second, "a", 1), (second, "c", 1)]
    assert listed()[2:] == [(first, "(others)", 2), (first, "a", 2), (first, "b", 1)]
    assert listed(by_day=False, user="a") == [(None, "a", 3)]


async def test_the_dashboard_lists_each_user_s_usage_and_shows_a_name_as_text_that_hides_no_figure(page):
    async with proxying(Scripted(), user_header="X-User") as milepost:
        await milepost.post(chat(), headers={"X-User": "<b>ann</b>"})
        await milepost.post(chat(), headers={"X-User": "W" * 128})
        await page.goto(f"{milepost.url}/admin/")
        await expect(page.get_by_text("<b>ann</b>", exact=True)).to_be_visible(timeout=60_000)
        assert await page.locator("#usage .table").evaluate("table => table.scrollWidth <= table.clientWidth")
        await page.get_by_role("button", name="By day").click()
        await expect(page.get_by_text("· <b>ann</b>")).to_be_visible(timeout=60_000)
