"""Repairs, pins, warming, draining and pressure on real llama-servers, by their own counters."""

import random

import pytest

from milepost.admin.checkup import checkup
from milepost.config import BackendSettings, Settings
from rig.agents import say
from rig.dialogues import dialogue, extended
from rig.folders import file_sizes
from rig.one_server import MOUNTED, ONE_SLOT, STORE, Rig, probed, rig
from tests.support.admin import admin, findings, latest
from tests.support.client import until
from tests.support.resuming import resumed_limit

pytestmark = pytest.mark.real

CHAT = dialogue(600, 1800, 3)


def attributed(messages, suffix):
    line = f"x-anthropic-billing-header: cc_version=2.1.200.{suffix}; cc_entrypoint=cli;"
    return [{"role": "system", "content": line + messages[0]["content"]}, *messages[1:]]


def tools(names):
    described = {name: say("", 80, random.Random(name))["content"] for name in names}
    return [
        {"type": "function", "function": {"name": n, "description": d, "parameters": {}}} for n, d in described.items()
    ]


@pytest.mark.parametrize("repaired", [False, True])
async def test_repairing_the_attribution_line_or_the_tool_order_turns_a_miss_into_a_hit(tmp_path, repaired):
    flags = ("--repair", "attribution-line", "--repair", "tool-order") if repaired else ()
    async with rig("attention", tmp_path, flags=flags) as made:
        for route in ("chat", "messages"):
            made.route, chat = route, dialogue(600, 1800, 3, seed=len(route))
            await made.send(attributed(chat, "a1b"))
            assert ((await made.send(attributed(extended(chat, 100), "c2d"))).reused > 1700) == repaired
            assert (await latest(made.proxy))["pattern"] == (None if repaired else "attribution_line")
        made.route = "chat"
        await made.send(CHAT, tools=tools("abc"))
        assert ((await made.send(extended(CHAT, 100), tools=tools("cab"))).reused > 1700) == repaired
        assert (await latest(made.proxy))["pattern"] == (None if repaired else "tools_reordered")


@pytest.mark.parametrize("kind", ["hybrid", "attention"])
async def test_a_pinned_chain_and_a_warmed_prompt_survive_a_flood_that_overruns_the_store(tmp_path, kind):
    system = say("system", 900, random.Random("warm"))
    async with rig(kind, tmp_path, flags=(*STORE, "--prompt-cache-entries", 3)) as made:
        await admin(made.proxy, "POST", "warm?pin=true", {"messages": [system]})
        await made.send(CHAT)
        await admin(made.proxy, "PUT", f"chains/{(await latest(made.proxy))['chain']}/pin")
        await made.send(unpinned := dialogue(600, 1200, 2, seed=9))
        for seed in range(10, 18):
            await made.send(dialogue(300, 900, 2, seed=seed))

        assert (await made.send(extended(CHAT, 100))).read < resumed_limit(100)
        assert (await made.send([system, say("user", 30, random.Random(1))])).read < resumed_limit(30)
        assert (await latest(made.proxy))["cause"] is None
        assert (await made.send(extended(unpinned, 100))).reused < 50


@pytest.mark.parametrize("kind", ["hybrid", "attention"])
async def test_draining_a_backend_that_shares_its_folder_loses_no_conversation(llama, milepost_process, tmp_path, kind):
    (slots := tmp_path / "slots").mkdir()
    leaving, staying = [await llama(kind, "-np", 2, "--cache-ram", 0, "--slot-save-path", slots) for _ in range(2)]
    proxy = await milepost_process(leaving, staying, *STORE)
    await probed(proxy, backends=2)  # or one that is still busy with that may be sent no conversation
    client, chats = Rig(staying, proxy, slots), [dialogue(500, 1500, 2, seed=seed) for seed in range(4)]
    for chat in chats:
        await client.send(chat)
    assert await leaving.tokens_read() > 1500

    assert (await admin(proxy, "POST", f"backends/{leaving.name}/drain"))["state"] == "drained"
    await leaving.stop()

    assert max([(await client.send(extended(chat, 100))).read for chat in chats]) < resumed_limit(100)


@pytest.mark.parametrize("flags", [STORE, MOUNTED], ids=["blanked", "deleted"])
async def test_forgetting_a_chain_and_memory_pressure_free_slot_files(tmp_path, flags):
    async with rig("hybrid", tmp_path, ONE_SLOT, flags) as made:

        def on_disk():
            return sum(
                size for path, size in file_sizes(made.slots).items() if size > 1024 and "marker" not in path.name
            )

        for seed in range(4):
            await made.send(dialogue(300, 1000, 2, seed=seed))
        name = (await latest(made.proxy))["chain"]
        await made.send([say("user", 1, random.Random(1))])
        await until(lambda: not [*made.slots.glob("*/overflow/*/*.unwritten")])
        chain, before = await admin(made.proxy, "GET", f"chains/{name}"), on_disk()
        assert await admin(made.proxy, "DELETE", f"chains/{chain['id']}") == {"dropped": len(chain["saved"])}
        assert before - on_disk() >= 0.9 * chain["bytes"] > 0  # a split file's size is an upper bound

        pressure = f"backends/{made.engine.name}/pressure"
        assert await admin(made.proxy, "POST", pressure, {"level": "warning"}) == {"dropped": 2}
        assert await admin(made.proxy, "POST", pressure, {"level": "critical"}) == {"dropped": 1}
        assert on_disk() == 0


async def test_an_engine_without_a_save_path_is_a_finding(llama, milepost_process):
    proxy = await milepost_process(await llama("hybrid"), *STORE)
    await admin(proxy, "POST", "warm", {"messages": CHAT})
    assert "--slot-save-path" in (await findings(proxy))["engine_flag"]["fix"]


@pytest.mark.parametrize("own", [True, False])
async def test_a_trial_finds_a_checkpoint_dir_that_is_not_the_engine_s(llama, tmp_path, own):
    (other := tmp_path / "other").mkdir()
    engine = await llama("hybrid", "--slot-save-path", tmp_path)
    settings = Settings((BackendSettings(engine.url, "A"),), steer="store", checkpoint_dir=tmp_path if own else other)
    problems = [check.message async for check in checkup(settings, trial=True) if check.level == "problem"]
    assert problems == ["--checkpoint-dir is not this backend's --slot-save-path"] * (not own)


@pytest.mark.parametrize("old", [True, False])
async def test_doctor_tells_the_user_of_an_old_build_to_upgrade(llama, old):
    settings = Settings((BackendSettings((await llama("hybrid", old=old)).url, "A"),))
    assert any(["Upgrade llama.cpp" in (check.fix or "") async for check in checkup(settings, trial=False)]) == old
