"""What a tenant makes, a tenant owns, and no tenant's cache serves another."""

import asyncio
import json
import re
import signal
from dataclasses import replace

import pytest

from milepost.config import Tenant
from milepost.state.overrides import Override
from rig.dialogues import dialogue, extended
from rig.engines import PagedCache, SglangEngine, VllmEngine
from rig.one_server import MOUNTED
from rig.paced import Pace
from rig.redis_servers import RedisServer
from rig.servers import MilepostServer
from rig.simulated import rigged
from tests.support.client import client_of, until
from tests.support.scripted import Scripted, proxying
from tests.support.wire import chat

TENANTS = (Tenant("ann", "key-a"), Tenant("bob", "key-b"))
FLAGS = ("--tenant", "ann=key-a", "--tenant", "bob=key-b")
ANN, BOB = {"x-api-key": "key-a"}, {"x-api-key": "key-b"}
RESPONSES = "/v1/responses"
SECRET = dialogue(300, 1200, 2)


async def respond(milepost, headers, **fields):
    result = await milepost.post({"input": "Go on.", **fields}, RESPONSES, headers=headers)
    return re.search(rb"resp_\w+", result.body)[0].decode()


async def uses_of(milepost, name, headers):
    """The status of each way to name a stored response."""
    calls = [("GET", f"/{name}", None), ("GET", f"/{name}/input_items", None), ("POST", f"/{name}/cancel", None)]
    calls += [("DELETE", f"/{name}", None)]
    calls += [("POST", path, {"input": "More.", "previous_response_id": name}) for path in ("", "/compact")]
    calls += [("POST", "", {"input": "Mine now.", "request_id": name})]
    return {
        (await milepost.post(body, RESPONSES + path, method, headers=headers)).status for method, path, body in calls
    }


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
async def test_a_stored_response_is_its_tenant_s_alone_and_stays_so_after_a_restart(tmp_path, stream):
    settings = {"tenants": TENANTS, "api_key": "key-c", "state_dir": tmp_path}
    async with Scripted(tenants=("ann", "bob")) as x:
        async with proxying(x, **settings) as milepost:
            name = await respond(milepost, ANN, stream=stream)
            assert await uses_of(milepost, name, BOB) == {404}
        await x.start()
        async with proxying(x, **settings) as milepost:
            assert await uses_of(milepost, name, BOB) == {404}
            assert await uses_of(milepost, name, {"x-api-key": "key-c"}) == {404}
            assert (await milepost.get(f"{RESPONSES}/resp_nobodys", headers=BOB)).status == 404
            assert len(x.calls) == 1
            assert await uses_of(milepost, name, ANN) == {200}


async def restarted(milepost, backend):
    await backend.stop()
    await milepost.health_reaches(**{backend.name: "down"})
    await backend.start()
    await milepost.health_reaches(**{backend.name: "up"})


async def statuses(milepost, *callers):
    return [(await milepost.post(chat(), headers=caller)).status for caller in callers]


async def test_an_engine_that_cannot_show_its_past_is_granted_only_once_it_was_seen_to_start(tmp_path, log):
    settings = {"tenants": TENANTS, "state_dir": tmp_path, "probe_interval": 0.02}
    async with Scripted() as x:
        async with proxying(x, **settings) as milepost:
            assert await statuses(milepost, ANN, BOB) == [403, 403]
            await until(lambda: any(line["event"] == "some tenants cannot be served" for line in log))
            await restarted(milepost, x)
            assert await statuses(milepost, BOB, ANN) == [200, 403]
            await restarted(milepost, x)  # a port can close while the cache behind it lives on
            assert await statuses(milepost, ANN, BOB) == [403, 200]
        await x.start()
        async with proxying(x, **settings) as milepost:
            refused = await milepost.post(chat(), headers=ANN)
            embedding = await milepost.post({"input": "x"}, "/v1/embeddings", headers=ANN)
            counted = await milepost.post(chat(), "/v1/messages/count_tokens", headers=ANN)
            assert await statuses(milepost, BOB) == [200]
    assert (refused.status, embedding.status, counted.status) == (403, 403, 200)
    assert refused.error["code"] == "no_backend_for_tenant"
    assert "restart the engine" in refused.error["message"]


async def test_a_backend_that_is_listed_for_another_tenant_serves_it_only_after_a_restart():
    async with proxying(x := Scripted(tenants=("ann",)), tenants=TENANTS, probe_interval=0.02) as milepost:
        assert await statuses(milepost, ANN, BOB) == [200, 403]
        (table,) = milepost.proxy.context.settings.backends
        milepost.proxy.update(backends=(replace(table, tenants=("bob",)),))
        await milepost.health_reaches(X="up")
        assert await statuses(milepost, ANN, BOB) == [403, 403]
        await restarted(milepost, x)
        assert await statuses(milepost, ANN, BOB) == [403, 200]


async def test_what_was_sent_before_there_were_tenants_is_not_open_to_a_listed_one(tmp_path):
    async with Scripted() as x:
        async with proxying(x, state_dir=tmp_path) as milepost:
            assert await statuses(milepost, {}) == [200]
        await x.start()
        x.told = {"tenants": ("ann",)}
        async with proxying(x, tenants=TENANTS, state_dir=tmp_path) as milepost:
            assert await statuses(milepost, ANN) == [403]


async def test_the_last_tenant_s_cache_does_not_pass_to_the_api_key():
    async with proxying(x := Scripted(), tenants=TENANTS[:1], api_key="key-b", probe_interval=0.02) as milepost:
        await restarted(milepost, x)
        assert await statuses(milepost, ANN) == [200]
        milepost.proxy.update(tenants=())
        assert await statuses(milepost, BOB) == [403]
        await restarted(milepost, x)
        assert await statuses(milepost, BOB) == [200]


async def test_a_grant_that_an_earlier_release_made_by_name_still_holds():
    async with proxying(Scripted(), tenants=TENANTS, probe_interval=0.02) as milepost:
        overrides = milepost.proxy.context.state.ledger.overrides
        milepost.proxy.context.state.record(Override("tenant", "X\nbob", 1.0, 1.0))
        await until(lambda: overrides.value("tenant", "X\nbob") is None)
        assert await statuses(milepost, ANN, BOB) == [403, 200]


@pytest.mark.parametrize("path", ["/api/chat", "/api/generate", "/v1/embeddings", "/v1/score"])
async def test_sglang_s_routes_that_ignore_the_salt_are_refused(path):
    async with rigged(SglangEngine(PagedCache()), tenants=TENANTS) as rig:
        async with rig.http.post(rig.proxy.url + path, json=chat(), headers=ANN) as refused:
            assert refused.status == 403
        assert (await rig.chat(SECRET, ANN)).reused == 0


async def test_the_api_key_is_salted_beside_tenants_and_an_upload_that_takes_no_salt_is_refused():
    async with rigged(engine := VllmEngine(PagedCache()), tenants=TENANTS[:1], api_key="key-b") as rig:
        await rig.chat(SECRET, BOB)
        assert json.loads(engine.last_body)["cache_salt"]
        async with rig.http.post(f"{rig.proxy.url}/v1/audio/transcriptions", json={}, headers=ANN) as refused:
            assert refused.status == 403


def body_for(messages, dialect="chat", **fields):
    path, body = "/v1/chat/completions", {"messages": messages, "max_tokens": 4}
    if dialect == "messages":
        path, body = "/v1/messages", {"system": messages[0]["content"], "messages": messages[1:], "max_tokens": 4}
    elif dialect == "responses":
        path, body = RESPONSES, {"input": [{"type": "message", **each} for each in messages], "max_output_tokens": 4}
    return {"model": "tiny", **body, **fields}, path


async def cached(milepost, headers, messages, dialect="chat", **fields):
    """How many tokens the engine says that it reused, or None if the request is refused."""
    result = await milepost.post(*body_for(messages, dialect, **fields), headers=headers)
    if result.status == 403:
        return None
    assert result.status == 200, result.body
    found = re.findall(r'"(?:cached_tokens|cache_read_input_tokens|cache_n)":(\d+)', result.body.decode())
    return max(map(int, found))


@pytest.fixture
def shareable(llama, tmp_path):
    """A paced llama-server with no prompt cache, whose slots can be erased."""

    def start(kind, *flags, prefill=50_000):
        return llama(kind, "--cache-ram", 0, "--slot-save-path", tmp_path, *flags, pace=Pace(prefill, step_ms=1))

    return start


@pytest.mark.parametrize(
    ("engine_flags", "steer"), [(("-np", 1), "hints"), (("-np", 2), "hints"), ((), "hints"), (("-np", 2), "off")]
)
async def test_on_one_llama_cpp_a_tenant_matches_nothing_of_another_s(shareable, milepost_process, engine_flags, steer):
    proxy = await milepost_process(await shareable("attention", *engine_flags), *FLAGS, "--steer", steer)
    tries = [("chat", {}), ("chat", {"id_slot": -1}), ("chat", {"cache_prompt": True}), ("messages", {})]
    tries += [("chat", {"id_slot": slot}) for slot in (0, 1, 7)]
    tries += [(route, {"extra_params": {"id_slot": slot}}) for route in ("messages", "responses") for slot in (-1, 0)]
    tries += [("chat", {"n": 2})] * (engine_flags != ("-np", 1))
    async with client_of(proxy.url) as milepost:
        for number, (route, fields) in enumerate(tries):
            secret = dialogue(200, 600, 2, seed=number)
            await cached(milepost, ANN, secret, route)
            assert await cached(milepost, BOB, secret, route, **fields) < 10  # the header of its own last prompt
        assert (await milepost.post({"input": "x"}, "/v1/systemone", headers=BOB)).status == 403


async def test_a_guess_that_is_cancelled_behind_a_prefill_leaves_nothing_of_the_slot(shareable, milepost_process):
    engine = await shareable("attention", "-np", 2, prefill=2000)
    proxy = await milepost_process(engine, *FLAGS)
    async with client_of(proxy.url) as milepost:
        await cached(milepost, ANN, SECRET, id_slot=1)
        long = milepost.start(*body_for(dialogue(50, 6000, 1, seed=5), id_slot=0), headers=BOB)
        await milepost.metric_reaches("in_flight", 1)
        guess = milepost.start(*body_for(SECRET[:2]), headers=BOB)
        await milepost.metric_reaches("in_flight", 2)
        guess.cancel()
        reused = await cached(milepost, BOB, SECRET)
        await long
    assert reused < 700  # at most what its own first try held


@pytest.mark.parametrize("replicas", [1, 2])
async def test_tenants_who_race_for_one_slot_with_one_prompt_never_reuse_each_other_s(
    shareable, milepost_process, launch, tmp_path, replicas
):
    engine, flags = await shareable("attention", "-np", 2), [*FLAGS, "--admin-key", "root"]
    if replicas > 1:
        flags += ["--redis", (await launch(RedisServer(folder=tmp_path))).url]
    proxies = [await milepost_process(engine, *flags) for _ in range(replicas)]
    async with client_of(proxies[0].url) as first, client_of(proxies[-1].url) as last:
        for seed in range(12):
            secret, fields = dialogue(100, 400, 1, seed=seed), {"id_slot": 0} if seed % 2 else {}
            counts = await asyncio.gather(cached(first, ANN, secret, **fields), cached(last, BOB, secret, **fields))
            assert max(counts) < 10  # each may reuse the header of its own last prompt
        await cached(first, ANN, SECRET)
        assert await cached(last, ANN, extended(SECRET, 100)) > 1150


@pytest.mark.parametrize("store", [False, True])
async def test_each_tenant_of_one_llama_cpp_resumes_its_own_conversation(shareable, milepost_process, tmp_path, store):
    engine = await shareable("hybrid", "-np", 1 if store else 2, prefill=2000)
    proxy = await milepost_process(engine, *FLAGS, *[*MOUNTED[:-1], tmp_path] * store)
    async with client_of(proxy.url) as milepost:
        await until(lambda: not store or "backend saves checkpoints" in proxy.log())
        assert [await cached(milepost, who, SECRET) for who in (ANN, BOB)] == [0, 0]
        for who in (ANN, BOB):
            assert await cached(milepost, who, extended(SECRET, 100)) > 1150


@pytest.mark.parametrize("kind", ["attention", "hybrid"])
async def test_a_llama_cpp_with_a_prompt_cache_serves_one_tenant_and_says_so(llama, milepost_process, tmp_path, kind):
    proxy = await milepost_process(await llama(kind, "--slot-save-path", tmp_path, pace=Pace(50_000)), *FLAGS)
    await until(lambda: "some tenants cannot be served" in proxy.log())
    async with client_of(proxy.url) as milepost:
        assert [await cached(milepost, who, SECRET) for who in (ANN, BOB)] == [0, None]


async def test_a_shared_engine_that_comes_back_with_a_prompt_cache_is_shared_no_longer(shareable, milepost_process):
    engine = await shareable("attention", "-np", 1)
    proxy = await milepost_process(engine, *FLAGS, "--probe-interval", 600)
    async with client_of(proxy.url) as milepost:
        assert [await cached(milepost, who, SECRET) for who in (ANN, BOB)] == [0, 0]
        engine.command += ["--cache-ram", "64"]
        await engine.restart()
        assert [await cached(milepost, who, SECRET) for who in (ANN, BOB)] == [0, None]


async def test_a_llama_cpp_that_was_used_before_is_given_to_no_tenant_until_it_restarts(llama, milepost_process):
    engine = await llama("attention", pace=Pace(50_000))
    async with client_of(engine.url) as direct:
        await cached(direct, {}, SECRET)
    proxy = await milepost_process(engine, *FLAGS)
    async with client_of(proxy.url) as milepost:
        assert await cached(milepost, ANN, SECRET) is None
        await engine.restart()
        await until(lambda: "backend lost its cache" in proxy.log())
        assert await cached(milepost, ANN, SECRET) == 0


async def test_a_reload_that_adds_a_tenant_or_renames_backends_opens_no_cache(llama, launch, tmp_path):
    engines = [await llama("attention", pace=Pace(50_000)) for _ in range(2)]
    config, reloads = tmp_path / "milepost.toml", 0

    def configure(tenants, names):
        tables = [f'[[backend]]\nurl = "{e.url}"\nname = "{name}"' for e, name in zip(engines, names, strict=True)]
        config.write_text("\n".join(['api-key = "key-a"', tenants, *tables]))

    async def reload(tenants, names):
        nonlocal reloads
        configure(tenants, names)
        proxy.process.send_signal(signal.SIGHUP)
        reloads += 1
        await until(lambda: proxy.log().count("settings reloaded") == reloads)
        await milepost.health_reaches(**dict.fromkeys(names, "up"))

    configure("", "ab")
    proxy = await launch(MilepostServer([], "--config", config, folder=tmp_path))
    async with client_of(proxy.url) as milepost:
        await cached(milepost, ANN, SECRET)
        await reload('tenant = ["bob=key-b"]', "ab")
        assert await cached(milepost, BOB, SECRET) == 0
        for seed, names in enumerate(["ba", "cd"], 2):
            secret = dialogue(200, 600, 2, seed=seed)
            await cached(milepost, ANN, secret)
            await reload('tenant = ["bob=key-b"]', names)
            assert await cached(milepost, BOB, secret) < 10


async def test_a_completion_is_controlled_by_its_tenant_alone(shareable, milepost_process):
    proxy = await milepost_process(await shareable("attention"), *FLAGS)
    body = {"messages": SECRET[:2], "stream": True, "reasoning_control": True, "max_tokens": 4}
    async with client_of(proxy.url) as milepost:
        first = json.loads((await milepost.post(body, headers=ANN)).body.splitlines()[0].removeprefix(b"data: "))
        order = {"id": first["id"], "action": "reasoning_end"}
        answers = [await milepost.post(order, "/v1/chat/completions/control", headers=who) for who in (ANN, BOB)]
    assert [answer.status for answer in answers] == [200, 404]
