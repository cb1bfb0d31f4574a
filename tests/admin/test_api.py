import asyncio
import json
import stat
from dataclasses import replace

import pytest

from rig.engines import LlamaEngine, PagedCache, SglangEngine, SlotCache, VllmEngine
from rig.redis_servers import RedisServer
from rig.simulated import conversation, rigged
from tests.support.admin import admin, findings, latest

TURNS = conversation(1000, [500] * 3, "agent")


def engine(slots=1):
    return LlamaEngine(SlotCache(slots, hybrid=True)), {"cache_ram": 0, "model_kind": "hybrid"}


async def names(proxy):
    return {each["name"]: each["state"] for each in (await admin(proxy, "GET", "backends"))["items"]}


async def test_a_backend_is_added_drained_resumed_and_removed():
    async with rigged(engine()) as rig, VllmEngine(PagedCache(), name="sim") as extra:
        rig.engines["a b/c"] = extra
        added = await admin(rig.proxy, "POST", "backends", {"url": extra.url, "name": "a b/c", "key": "hush"}, 201)
        assert (added["state"], added["engine"], added["models"]) == ("up", "vllm", ["sim"])
        await admin(rig.proxy, "POST", "backends", {"url": extra.url}, 409)

        assert (await admin(rig.proxy, "POST", "backends/A/drain"))["state"] == "drained"
        assert (await rig.chat(TURNS[0])).backend == "a b/c"
        await admin(rig.proxy, "POST", "backends/A/resume")
        assert "hush" not in json.dumps(await admin(rig.proxy, "DELETE", "backends/a%20b%2Fc"))
        assert (await rig.chat(TURNS[1])).backend == "A"
        assert await names(rig.proxy) == {"A": "up"}


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "says"),
    [
        ("POST", "backends", {"url": "ftp://127.0.0.1"}, 400, "url"),
        ("POST", "backends", {"url": "127.0.0.1:1", "slotz": 2}, 400, "did you mean slots"),
        ("POST", "backends", [], 400, "object"),
        ("POST", "backends/nobody/drain", None, 404, "'nobody'"),
        ("POST", "backends/A/pressure", {"level": "mild"}, 400, "level"),
        ("GET", "chains?limit=0", None, 400, "limit"),
        ("PUT", "chains/0123456789abcdef/pin", None, 404, "No chain"),
        ("POST", "explain", {"messages": 3}, 400, "messages"),
        ("POST", "warm?path=/slots", {}, 400, "/v1/messages"),
        ("PUT", "stats", None, 405, "GET"),
        ("GET", "statz", None, 404, "openapi.json"),
    ],
)
async def test_a_wrong_admin_call_gets_an_error_that_says_why(method, path, body, status, says):
    async with rigged(engine()) as rig:
        assert says in (await admin(rig.proxy, method, path, body, status))["error"]["message"]


async def test_overrides_outlive_a_restart_in_a_private_file(tmp_path):
    first, second = engine(), engine()
    async with VllmEngine(PagedCache()) as extra:
        async with rigged(first, second, state_dir=tmp_path) as rig:
            await rig.chat(TURNS[0])
            chain = (await latest(rig.proxy))["chain"]
            await admin(rig.proxy, "PUT", f"chains/{chain}/pin")
            await admin(rig.proxy, "POST", "backends", {"url": extra.url, "name": "C"})
            await admin(rig.proxy, "POST", "backends/A/drain")
            await admin(rig.proxy, "DELETE", "backends/B")
        async with rigged(first, second, state_dir=tmp_path) as rig:
            assert await names(rig.proxy) == {"A": "drained", "C": "up"}
            assert (await admin(rig.proxy, "GET", f"chains/{chain}"))["pinned"]
    assert stat.S_IMODE((tmp_path / "orders-0.json").stat().st_mode) == 0o600


@pytest.mark.real
async def test_replicas_show_the_same_state_and_obey_the_same_overrides(launch, milepost_process, tmp_path):
    redis = await launch(RedisServer(folder=tmp_path))
    async with LlamaEngine(SlotCache()) as first, VllmEngine(PagedCache()) as second:
        flags = ("--backend", first.url, "--redis", redis.url)
        one, other = await milepost_process(*flags), await milepost_process(*flags)
        await admin(one, "POST", "backends", {"url": second.url, "name": "new"})
        await admin(other, "POST", f"backends/127.0.0.1:{first.port}/drain")
        warmed = await admin(one, "POST", "warm", {"messages": TURNS[0], "pin": True})
        late = await milepost_process(*flags)
        explained = await admin(late, "POST", "explain", {"messages": TURNS[1]})
        assert (explained["choice"], explained["chain"]) == ("new", warmed["chain"])
        assert explained["backends"][0]["reuse"] > 1400
        assert (await admin(other, "GET", f"requests/{warmed['request']}"))["backend"] == "new"
        assert (await admin(other, "GET", f"chains/{warmed['chain']}"))["pinned"]
        assert (await admin(late, "GET", "stats"))["replicas"] == 3


async def test_a_replica_that_hears_of_a_removal_and_a_return_at_once_still_uses_the_backend():
    async with rigged(engine()) as rig, VllmEngine(PagedCache()) as extra:
        rig.engines["B"] = extra
        await admin(rig.proxy, "POST", "backends", {"url": extra.url, "name": "B"})
        await admin(rig.proxy, "POST", "backends/A/drain")
        ledger = rig.proxy.context.state.ledger
        added = ledger.overrides.of("member")["B"]
        ledger.apply(replace(added, value=None, at=added.at + 1), added.at)
        rig.proxy.context.state.record(replace(added, at=added.at + 2))
        assert (await rig.chat(TURNS[0])).backend == "B"


async def test_explain_gives_the_choice_that_is_then_made_and_changes_nothing():
    async with rigged(engine(), engine()) as rig:
        affinity_backend = (await rig.chat(TURNS[0])).backend
        explained = [await admin(rig.proxy, "POST", "explain", {"messages": TURNS[1]}) for _ in range(2)]
        assert sum(len(each.served) for each in rig.engines.values()) == 1
        served = await rig.chat(TURNS[1])
    chosen, passed = explained[1]["backends"]
    assert explained[0]["choice"] == chosen["backend"] == served.backend == affinity_backend
    assert (chosen["reuse"], passed["reuse"]) == (served.predicted, 0)
    assert chosen["cost"]["total"] < passed["cost"]["total"]


async def test_chains_are_paged_shown_and_forgotten():
    async with rigged(engine(slots=4)) as rig:
        for number in range(3):
            served = [await rig.chat(messages) for messages in conversation(1000, [700, 700], number)]
        first = await admin(rig.proxy, "GET", "chains?limit=2")
        rest = await admin(rig.proxy, "GET", f"chains?limit=2&offset={first['next']}")
        assert (first["total"], len(first["items"]), len(rest["items"]), rest["next"]) == (3, 2, 1, None)

        newest = first["items"][0]
        assert newest["id"] == (await latest(rig.proxy))["chain"]
        assert ([each["backend"] for each in newest["holders"]], newest["root"]) == (["A"], 1000)
        assert newest["checkpoints"][-1] == served[-1].tokens - 4
        await admin(rig.proxy, "DELETE", f"chains/{newest['id']}")
        await admin(rig.proxy, "GET", f"chains/{newest['id']}", status=404)


@pytest.mark.parametrize(("pin", "survives"), [({}, True), ({"ttl": 0.05}, False), (None, False)])
async def test_a_pinned_chain_survives_a_flood_for_as_long_as_its_pin(pin, survives):
    async with rigged(engine(slots=2)) as rig:
        first = await rig.chat(TURNS[0])
        if pin is not None:
            await admin(rig.proxy, "PUT", f"chains/{(await latest(rig.proxy))['chain']}/pin", pin)
        await asyncio.sleep(0.06)
        for turns in zip(*(conversation(2000, [2000] * 4, f"flood {number}") for number in range(6)), strict=True):
            for messages in turns:
                await rig.chat(messages)
        assert ((await rig.chat(TURNS[1])).reused >= first.tokens - 4) == survives


async def test_stats_add_up_to_the_engine_s_own_counts_and_metrics_have_the_causes():
    async with rigged(engine()) as rig:
        served = [await rig.chat(messages) for messages in TURNS]
        stats = await admin(rig.proxy, "GET", "stats")
        metrics = await (await rig.http.get(f"{rig.proxy.url}/metrics")).text()
    assert stats["tokens_reused"] == sum(each.reused for each in served)
    assert stats["reuse"] == stats["tokens_reused"] / sum(each.tokens for each in served)
    assert (stats["requests"], stats["misses"]) == (3, {"new_conversation": 1})
    assert stats["prediction_error"] < 0.01
    assert 'milepost_cache_misses_total{backend="A",cause="new_conversation"} 1.0' in metrics


async def test_a_missing_engine_flag_is_a_finding():
    async with rigged(SglangEngine(PagedCache(), flags={"enable_cache_report": False})) as rig:
        assert "--enable-cache-report" in (await findings(rig.proxy))["engine_flag"]["fix"]
