"""`milepost run` gets its engine back, whatever has become of it."""

import asyncio
import json
import shutil
import signal
from dataclasses import replace
from urllib.request import Request, urlopen

import pytest

from milepost.app import Proxy
from milepost.cli import supervisor
from milepost.config import Tenant
from milepost.fleet import stalls
from rig.engines import EntryCache, PlainEngine
from rig.make_models import model_path
from rig.paced import Pace
from rig.run_server import llama_command
from tests.support.admin import admin
from tests.support.client import until
from tests.support.conversations import talk
from tests.support.supervised import script, small_llama, supervised

pytestmark = pytest.mark.real

HELLO = talk("Hello", max_tokens=1)
ENDLESS = talk("Go on and on.", max_tokens=1500, ignore_eos=True)
QUICK_PROBES = {"probe-interval": "50ms", "probe-timeout": "300ms"}


@pytest.mark.parametrize("wrapper", [[], ["timeout", "600"]])
async def test_a_frozen_engine_is_replaced_its_stream_ends_and_the_queued_request_is_served(wrapper, monkeypatch):
    async with supervised([*wrapper, *small_llama("-np", 1)], QUICK_PROBES, **Pace(step_ms=50).environment()) as run:
        async with run.client.open(ENDLESS | {"stream": True}) as response:
            await response.content.readany()
            queued = run.client.start(HELLO)
            await run.client.metric_reaches("waiting", 1)
            (frozen,) = run.engines
            frozen.suspend()
            with monkeypatch.context() as patch:
                patch.setattr(stalls, "STALL_SECONDS", 0.2)
                patch.setattr(stalls, "MUTE_FROZEN_SECONDS", 0.5)
                await until(lambda: frozen not in run.engines and not frozen.is_running())
            await asyncio.wait_for(asyncio.gather(response.read(), return_exceptions=True), 20)
        assert (await queued).status == 200


async def test_a_router_is_started_again_when_one_of_its_models_is_frozen(tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/a.gguf").symlink_to(model_path("attention"))
    async with supervised([str(word) for word in llama_command("--models-dir", "models", "-c", 2048)]) as run:
        assert (await run.client.post(HELLO | {"model": "a"})).status == 200
        _, model = run.engines
        model.suspend()
        run.proxy.context.fleet.backends["llama.cpp/a"].frozen.set()
        await until(lambda: model not in run.engines)
        assert (await run.client.post(HELLO | {"model": "a"})).status == 200


async def test_an_engine_that_closes_its_port_and_does_not_end_is_replaced(monkeypatch):
    monkeypatch.setattr(supervisor, "LINGER_TIMEOUT", 0.2)
    async with supervised(small_llama(), QUICK_PROBES, **Pace(step_ms=50).environment()) as run:
        await run.ready()
        (engine,) = run.engines
        run.client.start(ENDLESS)
        await run.client.metric_reaches("in_flight", 1)
        await until(lambda: any(slot["is_processing"] for slot in slots_of(run)))
        engine.send_signal(signal.SIGTERM)
        await until(lambda: engine not in run.engines)
        assert (await run.client.post(HELLO)).status == 200


def slots_of(run):
    request = Request(f"{run.sidecar.backend.url}/slots", headers={"x-api-key": run.sidecar.key})
    with urlopen(request) as response:
        return json.load(response)


async def test_a_script_that_outlives_its_engine_is_started_again(monkeypatch):
    monkeypatch.setattr(supervisor, "LINGER_TIMEOUT", 0)
    async with supervised(script('ENGINE "$@"; sleep 600')) as run:
        await run.ready()
        run.engines[0].kill()
        await until(lambda: not run.sidecar.link.is_open)
        assert (await run.client.post(HELLO)).status == 200


async def test_an_engine_that_takes_long_to_listen_is_left_alone(monkeypatch, tmp_path):
    monkeypatch.setattr(supervisor, "LINGER_TIMEOUT", 0)
    monkeypatch.setattr(stalls, "MUTE_FROZEN_SECONDS", 0)
    async with supervised(script('until [ -e go ]; do sleep 0.05; done; exec ENGINE "$@"'), QUICK_PROBES) as run:
        first, request = run.supervisor.engine, run.client.start(HELLO)
        await run.client.health_reaches(**{"llama.cpp": "down"})
        for _ in range(5):
            await run.proxy.context.fleet.backends["llama.cpp"].checked.wait()
        monkeypatch.undo()
        (tmp_path / "go").touch()
        assert (await request).status == 200
        assert run.supervisor.engine is first


async def test_the_engine_starts_again_after_the_cache_folder_has_been_deleted():
    async with supervised(small_llama(), {"steer": "store"}) as run:
        await run.ready()
        shutil.rmtree("cache", ignore_errors=True)
        run.engines[0].kill()
        await until(lambda: not run.sidecar.link.is_open)
        assert (await run.client.post(HELLO)).status == 200


async def test_the_last_backend_cannot_be_drained_or_removed_and_a_restart_brings_the_engine_back():
    async with PlainEngine(EntryCache()) as other, supervised(small_llama()) as run:
        await run.ready()
        for method, path in (("POST", "backends/llama.cpp/drain"), ("DELETE", "backends/llama.cpp")):
            assert (await admin(run.proxy, method, path, status=409))["error"]["code"] == "last_backend"
        await admin(run.proxy, "POST", "backends", {"url": other.url, "name": "other"})
        await admin(run.proxy, "POST", "backends/llama.cpp/drain")
        await admin(run.proxy, "DELETE", "backends/other", status=409)
        await admin(run.proxy, "DELETE", "backends/llama.cpp")
    async with supervised(small_llama()) as run:
        await run.ready()
        assert (await run.client.post(HELLO)).backend == "llama.cpp"


async def test_the_first_tenants_that_a_reload_adds_get_an_engine_that_they_can_share():
    async with supervised(small_llama()) as run:
        assert (await run.client.post(HELLO)).status == 200
        first = run.supervisor.engine
        tenants = Tenant("ann", "hers"), Tenant("bob", "his")
        await run.proxy.reconfigure(replace(run.sidecar.settings, tenants=tenants))
        await until(lambda: run.supervisor.engine is not first)
        for tenant in tenants:
            assert (await run.client.post(HELLO, headers={"x-api-key": tenant.key})).status == 200


async def test_an_engine_that_crashes_after_a_request_but_before_the_welcome_is_started_again(monkeypatch):
    monkeypatch.setattr(Proxy, "backend_up", lambda _: asyncio.Event().wait())
    async with supervised(small_llama()) as run:
        assert (await run.client.post(HELLO)).status == 200
        run.engines[0].kill()
        await until(lambda: not run.sidecar.link.is_open)
        assert (await run.client.post(HELLO)).status == 200
