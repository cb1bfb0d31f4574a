"""A server with several caches becomes one backend for each."""

import pytest

from milepost.engines.base import BackendInfo
from milepost.engines.generic import Generic
from tests.support.admin import admin
from tests.support.client import until
from tests.support.scripted import Scripted, proxying
from tests.support.wire import chat


@pytest.fixture
def parts(monkeypatch):
    async def describe(engine, cards):
        return BackendInfo(cards, parts=() if engine.settings.part else tuple(listed))

    listed = ["0", "1"]
    monkeypatch.setattr(Generic, "describe", describe)
    return listed


async def test_a_servers_parts_serve_in_its_place_and_come_and_go_with_what_it_lists(parts):
    async with proxying(Scripted(), probe_interval=0.02) as milepost:
        assert {(await milepost.post(chat(word))).backend for word in "abcd"} == {"X/0", "X/1"}
        parts[0] = "2"
        await until(lambda: set(milepost.proxy.context.fleet.backends) == {"X", "X/1", "X/2"})


@pytest.mark.usefixtures("parts")
async def test_draining_a_server_drains_its_parts():
    async with proxying(Scripted(), Scripted()) as milepost:
        await admin(milepost.proxy, "POST", "backends/X/drain")
        assert {(await milepost.post(chat(word))).backend for word in "abcd"} == {"Y/0", "Y/1"}
