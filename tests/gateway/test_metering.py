"""What a request adds to its user's usage, and where that shows."""

from datetime import date

import pytest
from playwright.async_api import expect

from milepost.admin.usage import UsageFilter, summed
from milepost.config import Tenant, User
from milepost.gateway.metering import Meter
from milepost.state.ledger import Ledger
from milepost.state.local import State
from milepost.state.usage import DAY_SECONDS, Totals
from tests.gateway.test_users import ANN, BOB, USERS, usage_of
from tests.support.admin import key_of
from tests.support.scripted import Scripted, die, proxying, replying, sending
from tests.support.wire import DONE, chat, chat_events, delta, usage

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


async def test_the_metrics_name_users_only_to_a_key_of_no_tenant():
    users = (*USERS, User("cy", "key-c", "acme"))
    async with proxying(Scripted(tenants=("",)), users=users, tenants=(Tenant("acme", "key-t"),)) as milepost:
        await milepost.post(chat(), headers=ANN)
        scrapers = (key_of(milepost.proxy), BOB, {}, {"x-api-key": "key-c"}, {"x-api-key": "key-t"})
        bodies = [(await milepost.get("/metrics", headers=headers)).body for headers in scrapers]
    series = b'milepost_user_requests_total{tenant="",user="ann"} 1.0'
    assert [series in body for body in bodies] == [True, True, False, False, False]


async def test_usage_is_kept_by_day_and_a_gateway_cannot_make_it_grow_without_bound(monkeypatch):
    monkeypatch.setattr("milepost.gateway.metering.MAX_ACCOUNTS", 2)
    now = DAY_SECONDS - 1
    state = State(Ledger(1), lambda: now)
    meter = Meter(state, lambda: now)
    for name in "abcda":
        meter.count(("", name), Totals(1))
    now += 1
    for name in "ca":
        meter.count(("", name), Totals(1))
    assert meter.render().count(b"milepost_user_requests_total{") == 3

    def listed(**wanted):
        return [(item.day, item.user, item.requests) for item in summed(state.ledger.usage, UsageFilter(**wanted), 1)]

    first, second = date(1970, 1, 1), date(1970, 1, 2)
    assert listed(days=1) == [(second, "a", 1), (second, "c", 1)]
    assert listed()[2:] == [(first, "(others)", 2), (first, "a", 2), (first, "b", 1)]
    assert listed(by_day=False, user="a") == [(None, "a", 3)]


async def test_the_dashboard_lists_each_user_s_usage_and_shows_a_name_as_text(page):
    async with proxying(Scripted(), user_header="X-User") as milepost:
        await milepost.post(chat(), headers={"X-User": "<b>ann</b>"})
        await page.goto(f"{milepost.url}/admin/")
        await expect(page.get_by_text("<b>ann</b>", exact=True)).to_be_visible(timeout=60_000)
        await page.get_by_role("button", name="By day").click()
        await expect(page.get_by_text("· <b>ann</b>")).to_be_visible(timeout=60_000)
