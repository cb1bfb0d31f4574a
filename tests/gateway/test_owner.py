"""Under `milepost run`, the engine's owner has all of its routes, and nobody else has."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest

from milepost.app import serving
from milepost.config import BackendSettings, Settings, Tenant, User
from milepost.config.engine_link import EngineLink, PublicFace
from milepost.gateway.routes import own_routes, owner
from tests.support.client import client_of
from tests.support.scripted import Scripted, hang, like_llama, replying, sending
from tests.support.wire import chat

OWNER = {"headers": {"x-api-key": "door"}}
TENANT = {"headers": {"x-api-key": "hers"}}
WITH_TENANT = {"api_key": "door", "admin_key": "admin", "tenants": (Tenant("ann", "hers"),)}


@asynccontextmanager
async def started(engine, kind="llama.cpp", public=None, **settings):
    """Yield a client of a Milepost that takes a scripted engine for the one that it has started."""
    link = EngineLink()
    link.public = public or PublicFace()
    link.open(lambda: True)
    async with engine:
        backend = BackendSettings(engine.url, "X", engine=kind, key="private", link=link)
        settings = {"port": 0, "tokenizer": "estimate", "drain_timeout": 0, "probe_interval": 600, **settings}
        async with serving(Settings((backend,), **settings)) as proxy, client_of(proxy.url) as client:
            await proxy.ready()
            client.proxy = proxy
            yield client


def calls_to(engine):
    return [(call.request.method, call.request.path_qs, call.body) for call in engine.calls]


@pytest.mark.parametrize("kind", ["llama.cpp", "vllm", "mlx-lm"])
async def test_a_route_that_milepost_does_not_know_reaches_any_engine_as_it_was_sent(kind):
    async with started(x := like_llama(Scripted()), kind) as milepost:
        x.calls.clear()
        x.script = replying({"made": "up"}, 418)
        sent = [("PUT", "/invented?a=1&a=%262", b"not json"), ("GET", "/api/tags", b""), ("POST", "/api/chat", b"{")]
        results = [await milepost.post(body or None, path, method) for method, path, body in sent]
    assert [(result.status, json.loads(result.body)) for result in results] == [(418, {"made": "up"})] * 3
    assert [call for call in calls_to(x) if call in sent] == sent
    assert x.calls[-1].request.headers["Authorization"] == "Bearer private"


async def test_a_body_over_the_limit_is_streamed_unless_it_is_a_prompt():
    async def in_chunks():
        yield b"a" * 5000

    async with started(x := like_llama(Scripted()), max_body=1000) as milepost:
        for body in (b"a" * 5000, in_chunks()):
            assert (await milepost.post(body, "/blobs")).status == 200
        assert (await milepost.post(chat("a" * 5000))).status == 413
    assert calls_to(x) == [("POST", "/blobs", b"a" * 5000)] * 2


async def test_a_tenant_and_a_stranger_are_held_to_the_allow_list():
    x = like_llama(Scripted())
    x.routes["/props"] = replying({"total_slots": 1, "model_path": "/secret/m.gguf"})
    async with started(x, **WITH_TENANT) as milepost:
        for method, path in (("GET", "/slots"), ("POST", "/models/unload"), ("POST", "/tools")):
            statuses = [(await milepost.post(None, path, method, **key)).status for key in (OWNER, TENANT, {})]
            assert statuses == [200, 403, 401], path
        shown = [b"secret" in (await milepost.get("/props", **key)).body for key in (OWNER, TENANT)]
        assert shown == [True, False]
        assert (await milepost.post({}, "/predict", **OWNER)).status == 403  # it could run in a tenant's slot
        assert (await milepost.post(None, "/tools", "OPTIONS")).status == 200
        assert "Authorization" not in x.calls[-1].request.headers


async def test_a_user_is_held_to_the_allow_list():
    async with started(like_llama(Scripted()), api_key="door", users=(User("ann", "hers"),)) as milepost:
        assert [(await milepost.post({}, "/tools", **key)).status for key in (OWNER, TENANT)] == [200, 403]
        assert (await milepost.post(chat(), **TENANT)).status == 200


async def test_the_engines_series_are_beside_mileposts_for_the_owner_alone(monkeypatch):
    monkeypatch.setattr(own_routes, "ENGINE_METRICS_TIMEOUT", 60)
    x = like_llama(Scripted())
    x.routes["/metrics"] = replying(b"llamacpp:requests_processing 0\n", headers={"Content-Type": "text/plain"})
    async with started(x, **WITH_TENANT) as milepost:
        bodies = [(await milepost.get("/metrics", **key)).body for key in (OWNER, TENANT, {})]
        assert [b"\nllamacpp:requests_processing 0" in body for body in bodies] == [True, False, False]
        assert (await milepost.get("/metrics?model=a")).status == 401
        assert (await milepost.get("/metrics?model=a", **OWNER)).body == b"llamacpp:requests_processing 0\n"
        monkeypatch.setattr(own_routes, "ENGINE_METRICS_TIMEOUT", 0.01)
        for script in (replying({"error": "no --metrics"}, 501), hang):
            x.routes["/metrics"] = script
            bodies.append((await milepost.get("/metrics", **OWNER)).body)
    assert all(b"milepost_build_info" in body and b"no --metrics" not in body for body in bodies)


async def test_without_a_key_tools_are_served_only_on_loopback_unless_the_command_opens_them():
    by_name = {"headers": {"Host": "desk.local"}}
    async with started(x := like_llama(Scripted()), allowed_hosts=("chat.example",)) as milepost:
        assert (await milepost.post({}, "/tools")).status == 200
        assert (await milepost.post({}, "/tools", headers={"Host": "chat.example"})).status == 200
        assert (await milepost.post({}, "/tools", **by_name)).status == 403
        assert (await milepost.post({}, "/tools", headers={"Origin": "https://other.example"})).status == 403
        milepost.proxy.context.settings.host = "0.0.0.0"  # as it would be; its port stays on loopback
        assert [(await milepost.get(path)).status for path in ("/tools", "/tools/", "/cors-proxy")] == [403] * 3
    assert len(x.calls) == 2
    async with started(like_llama(Scripted()), public=PublicFace(opens_tools=True)) as milepost:
        assert (await milepost.post({}, "/tools", **by_name)).status == 200


@pytest.mark.parametrize(
    ("actions", "name", "in_users_folder", "refusal"),
    [
        (["erase"], None, False, None),
        (["save"], "mine.bin", True, None),
        (["save"], "mine.bin", False, owner.SAVE_REFUSED),
        (["save"], "Milepost-0a-3.bin", True, owner.SAVE_REFUSED),
        (["save"], None, True, owner.SAVE_REFUSED),
        (["erase", "restore"], "mine.bin", True, owner.RESTORE_REFUSED),
    ],
)
def test_only_the_actions_on_a_slot_that_would_corrupt_the_store_are_refused(actions, name, in_users_folder, refusal):
    assert owner.slot_hazard(actions, name, in_users_folder=in_users_folder) == refusal


async def test_without_the_store_a_slot_can_be_restored():
    async with started(like_llama(Scripted())) as milepost:
        assert (await milepost.post({"filename": "a"}, "/slots/1?action=restore")).status == 200


async def test_a_change_of_adapters_ends_what_milepost_knows_of_the_slots():
    async with started(like_llama(Scripted())) as milepost:
        cleared = milepost.proxy.context.state.ledger.history.cleared
        cleared.clear()
        await milepost.get("/lora-adapters")
        assert not cleared
        await milepost.post([], "/lora-adapters")
        assert [*cleared] == ["X"]


@pytest.mark.parametrize("script", [replying({}), sending(b"data: done\n\n")])
async def test_a_model_that_the_owner_adds_is_known_by_the_end_of_the_answer(script):
    async with started(x := like_llama(Scripted())) as milepost:
        x.routes["/v1/models"] = replying({"data": [{"id": "new", "owned_by": "llamacpp"}]})
        x.then(script)
        await milepost.post({"model": "new"}, "/models")
        assert milepost.proxy.context.fleet.lists("new")


async def test_a_web_uis_endless_stream_does_not_hold_up_a_stop():
    x = like_llama(Scripted())
    x.routes["/models/sse"] = sending(b"data: 1\n\n", hang)
    async with started(x, drain_timeout=600) as milepost, milepost.open(None, "/models/sse", "GET") as response:
        assert await response.content.readline() == b"data: 1\n"
        await asyncio.wait_for(milepost.proxy.context.traffic.drain(close_port=None), 60)
        assert await response.read() == b"\n"


async def test_the_engines_prefix_is_served_and_taken_off():
    async with started(x := like_llama(Scripted()), public=PublicFace(api_prefix="/llm")) as milepost:
        assert (await milepost.get("/llm/health")).status == 200
        assert (await milepost.post(chat(), "/llm/v1/chat/completions")).tokens
        for path in ("/llm/", "/llm/a%20b?c=%26", "/llmx"):
            await milepost.get(path)
    assert [call.request.raw_path for call in x.calls] == ["/v1/chat/completions", "/", "/a%20b?c=%26", "/llmx"]
