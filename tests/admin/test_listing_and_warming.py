"""Which conversations the admin API lists and counts as pinned, and when it can warm one."""

import asyncio

from milepost.admin import chain_views, prompts
from milepost.admin.chain_views import last_uses
from milepost.engines.settings import backend_settings
from milepost.gateway.failures.waiting import is_changing
from milepost.scheduler.sessions import Session
from milepost.state.ledger import Ledger
from tests.support.admin import admin
from tests.support.scripted import Scripted, proxying
from tests.support.wire import chat


def test_of_a_large_fleet_s_sessions_only_the_newest_and_the_pinned_are_listed(monkeypatch):
    monkeypatch.setattr(chain_views, "MAX_LISTED_SESSIONS", 3)
    ledger = Ledger(100)
    ledger.sessions.restore([(key, Session("A", key, key, 1, 0.5, chain=key)) for key in range(1, 10)], [])
    ledger.sessions.pins = {2: 100.0}
    assert list(last_uses(ledger)) == [9, 8, 7, 2]


async def test_a_pin_that_ended_while_nothing_was_served_is_no_pin(monkeypatch):
    monkeypatch.setattr("milepost.admin.chains.MAX_PINS", 1)
    async with proxying(Scripted()) as milepost:
        sessions = milepost.proxy.context.state.ledger.sessions
        chain = int((await admin(milepost, "POST", "explain", chat("a")))["chain"], 16)
        sessions.pins = {chain: 1.0}
        assert not (await admin(milepost, "POST", "warm", chat("a")))["pinned"]
        sessions.pins = {chain: 1.0}
        assert (await admin(milepost, "POST", "warm?pin=true", chat("b")))["pinned"]


async def test_warming_waits_for_a_backend_that_a_reload_has_just_added(monkeypatch):
    is_waiting = asyncio.Event()
    monkeypatch.setattr(prompts, "is_changing", lambda fleet: is_waiting.set() or is_changing(fleet))
    async with proxying(Scripted(), probe_timeout=60) as milepost, Scripted() as new:
        list_models = new.routes["/v1/models"]

        async def list_models_late(call):
            await is_waiting.wait()
            await list_models(call)

        new.routes["/v1/models"] = list_models_late
        milepost.proxy.update(backends=(backend_settings(url=new.url, name="new"),))
        assert (await admin(milepost, "POST", "warm", chat("a")))["backend"] == "new"
