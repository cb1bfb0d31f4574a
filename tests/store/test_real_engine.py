"""The checkpoint store on real llama-servers: the experiments of `rig.dialogues` at a small size, and its faults."""

import asyncio
import random
import signal
from itertools import product

import aiohttp
import pytest

from milepost.app import serving
from milepost.config import BackendSettings, Settings
from milepost.engines.settings import backend_settings
from milepost.engines.slots.routes import SlotRoutes
from milepost.store.upkeep.steering import Steering
from rig.agents import say
from rig.dialogues import branch, compaction, dialogue, extended, side_request
from rig.folders import FolderGauge, folder_size
from rig.make_models import model_path
from rig.one_server import MOUNTED, ONE_SLOT, STORE, Rig, probed, rig
from rig.redis_servers import until
from rig.servers import counter
from tests.state.scenes import eventually
from tests.store.weights import measured
from tests.support.resuming import resumed_limit

pytestmark = pytest.mark.real

KINDS = ["hybrid", "window", "attention"]
ROOMY = ("-np", 2, "--cache-ram", 4096)
CHAT, OTHER = dialogue(600, 2000, 3), dialogue(60, 700, 1, seed=3)
PING = [say("user", 300, random.Random(5))]


@pytest.mark.parametrize(
    ("kind", "route", "restart"),
    [("hybrid", "chat", False), ("window", "responses", False), *((kind, "messages", True) for kind in KINDS)],
)
async def test_with_the_store_a_side_request_costs_the_conversation_nothing(tmp_path, kind, route, restart):
    async with rig(kind, tmp_path) as made:
        made.route, made.stream = route, route != "chat"
        first, last = await side_request(made, scale=0.2, restart=restart)
    assert last.reused >= 0.99 * first.prompt


async def test_without_steering_a_side_request_costs_the_whole_conversation(tmp_path):
    async with rig("hybrid", tmp_path, flags=("--steer", "off")) as made:
        _, last = await side_request(made, scale=0.2)
    assert last.reused < 10


@pytest.mark.parametrize(("policy", "least", "most"), [("log", 0.6, 1), ("lru", 0.1, 0.25)])
async def test_a_branch_resumes_from_what_its_policy_kept_and_spares_the_chain_that_it_left(
    tmp_path, policy, least, most
):
    async with rig(
        "hybrid", tmp_path, (*ONE_SLOT, "--checkpoint-min-step", 512), (*MOUNTED, "--prompt-cache-policy", policy)
    ) as made:
        branched, returned = await branch(made, scale=0.5)
    assert least <= branched.reused / branched.prompt <= most
    assert returned.reused >= 0.98 * returned.prompt


async def test_spread_keeps_a_checkpoint_near_a_compaction(tmp_path):
    flags = (*MOUNTED, "--prompt-cache-policy", "spread", "--prompt-cache", 14)
    async with rig("hybrid", tmp_path, (*ONE_SLOT, "--checkpoint-min-step", 384), flags) as made:
        compacted, turn = await compaction(made, scale=0.375)
    assert compacted.read <= 384 + 3 * turn


@pytest.mark.parametrize("flags", [STORE, MOUNTED], ids=["blanked", "deleted"])
async def test_one_saved_system_prompt_serves_every_chat_and_the_folder_keeps_within_its_budget(tmp_path, flags):
    budget, reads = 1_500_000, []
    async with rig("hybrid", tmp_path, flags=(*flags, "--prompt-cache-budget", budget)) as made:
        for seed in range(10):
            reads.append((await made.send([CHAT[0], say("user", 800, random.Random(seed))])).read)
            await made.send(dialogue(60, 400, 1, seed=100 + seed))
            assert folder_size(made.slots) <= budget
    assert max(reads[1:]) < resumed_limit(800)


@pytest.mark.parametrize("flags", [STORE, MOUNTED], ids=["unthinned", "thinned"])
async def test_a_window_model_s_files_keep_within_the_budget_at_every_moment(tmp_path, flags):
    budget, gauge, chats = 2 * 1024**2, FolderGauge(), [dialogue(300, 2_000, 12, seed=seed) for seed in (1, 2)]
    async with rig("window", tmp_path, flags=(*flags, "--prompt-cache-budget", budget)) as made:
        watching = asyncio.create_task(gauge.watch(made.slots, seconds=0.001))
        for turns, chat in product(range(1, 13), chats):
            await made.send(chat[: 2 * turns])
        watching.cancel()
        assert await counter(made.proxy.url, "milepost_steps_total", step="restore") >= 3
    assert budget / 3 < gauge.peak <= budget


async def test_a_turn_whose_conversation_is_in_a_slot_adds_no_call(llama, tmp_path, monkeypatch):
    engine, calls = await llama("hybrid", "-np", 2, "--slot-save-path", tmp_path), []
    settings = Settings((BackendSettings(engine.url, "A"),), port=0, steer="store", checkpoint_dir=tmp_path)
    async with serving(settings) as proxy:
        await measured(proxy)
        client, chats, call = Rig(engine, proxy, tmp_path), [CHAT, OTHER], SlotRoutes.call
        for chat in chats:
            await client.send(chat)
        await eventually(lambda: not proxy.context.state.ledger.leases)
        monkeypatch.setattr(SlotRoutes, "call", lambda *arguments: calls.append(arguments[1]) or call(*arguments))
        for seed in range(3):
            chats = [extended(chat, 100, seed) for chat in chats]
            assert max([(await client.send(chat)).read for chat in chats]) < resumed_limit(100)
        assert calls == []


@pytest.mark.parametrize("kind", KINDS)
async def test_with_default_flags_chats_that_empty_each_other_s_slots_stay_warm(tmp_path, kind):
    async with rig(kind, tmp_path, ("--cache-ram", 1), MOUNTED) as made:
        chats = [[CHAT[0], *dialogue(0, 2_000, 2, seed=seed)[1:]] for seed in range(3)]
        for chat in chats:
            await made.send(chat)
        assert max([(await made.send(extended(chat, 100))).read for chat in chats]) < resumed_limit(100)


async def test_a_conversation_resumes_on_another_backend_of_the_same_folder(llama, milepost_process, tmp_path):
    engines = [await llama("hybrid", *ONE_SLOT, "--slot-save-path", tmp_path) for _ in range(2)]
    proxy = await milepost_process(*engines, *STORE, "--checkpoint-dir", tmp_path)
    await probed(proxy, backends=2)
    await eventually(lambda: "shares saved" in proxy.log() or len([*tmp_path.glob("*marker*")]) == 1)
    served = await Rig(engines[0], proxy, tmp_path).send(CHAT)
    first, second = engines if served.read >= served.prompt else engines[::-1]  # a probe may have read a few
    async with aiohttp.request("POST", f"{proxy.url}/admin/backends/{first.name}/drain", raise_for_status=True):
        assert 0 < (await Rig(second, proxy, tmp_path).send(extended(CHAT, 100))).read < resumed_limit(100)


@pytest.mark.parametrize("damage", ["missing", "truncated"])
async def test_a_damaged_file_costs_one_miss(tmp_path, damage):
    async with rig("hybrid", tmp_path, flags=MOUNTED) as made:
        for messages in (CHAT, OTHER):
            await made.send(messages)
        await made.proxy.stop()  # which leaves only the pieces
        for path in made.slots.glob("*/pieces/*"):
            path.unlink() if damage == "missing" else path.write_bytes(path.read_bytes()[:-3])
        await made.proxy.start()
        longer = extended(CHAT, 100)
        assert (await made.send(longer)).read > 1000
        await made.send(OTHER)
        assert (await made.send(extended(longer, 100))).read < resumed_limit(100)


async def test_a_request_whose_file_is_lost_keeps_its_turn_although_the_queue_is_full(llama, tmp_path, monkeypatch):
    engine = await llama("hybrid", *ONE_SLOT, "--slot-save-path", tmp_path)
    settings = Settings((backend_settings(url=engine.url, name="A", cache_ram=0),), port=0, steer="store", max_queue=1)
    async with serving(settings) as proxy:
        await measured(proxy)
        client = Rig(engine, proxy, tmp_path)
        for messages in (CHAT, OTHER):
            await client.send(messages)
        for path in tmp_path.glob("*.bin"):
            path.unlink()
        preparing, waiting = asyncio.Event(), asyncio.Event()
        run = Steering.run

        async def until_another_waits(*arguments):
            preparing.set()
            await waiting.wait()
            return await run(*arguments)

        monkeypatch.setattr(Steering, "run", until_another_waits)
        first = asyncio.create_task(client.send(extended(CHAT, 100)))
        await preparing.wait()
        second = asyncio.create_task(client.send(OTHER))
        await until(lambda: counter(proxy.url, "milepost_waiting"))
        waiting.set()
        done, _ = await asyncio.wait([first, second], return_when=asyncio.FIRST_COMPLETED)
        await asyncio.gather(first, second)
        assert first in done


async def test_saves_that_fail_cost_nothing_and_are_given_up_with_a_reason(tmp_path):
    async with rig("hybrid", tmp_path) as made:
        made.slots.rename(tmp_path / "gone")
        for seed in range(4):
            await made.send(chat := dialogue(300, 900, 2, seed=seed))
        assert (await made.send(extended(chat, 100))).read < resumed_limit(100)
        await eventually(lambda: "saves keep failing" in made.proxy.log())


async def test_a_cancel_in_the_middle_of_a_plan_leaves_the_engine_and_the_store_usable(tmp_path):
    long = dialogue(600, 6000, 12)
    async with rig("hybrid", tmp_path, flags=MOUNTED) as made:
        for patience in (0.01, 0.03, 0.1, 0.2):
            await made.send(OTHER)
            sending = asyncio.create_task(made.send(long))
            await asyncio.sleep(patience)
            sending.cancel()
        await made.send(long)
        await made.send(OTHER)
        assert (await made.send(extended(long, 100))).read < resumed_limit(100)


async def test_a_changed_model_is_never_given_an_old_file(tmp_path):
    async with rig("attention", tmp_path) as made:
        await made.send(CHAT)
        await made.send(OTHER)
        await made.engine.stop(signal.SIGKILL)
        made.engine.command[2] = str(model_path("hybrid").absolute())
        await made.engine.start()
        await made.settled()
        assert (await made.send(extended(CHAT, 100))).reused <= 0
        await made.proxy.stop()
        assert '"restore"' not in made.proxy.log()


async def test_a_slot_that_another_client_has_used_is_not_saved_and_that_is_reported(tmp_path):
    async with rig("hybrid", tmp_path) as made:
        await made.send(CHAT)
        await made.send(OTHER, direct=True)
        before = made.files()
        await made.send(PING)
        await eventually(lambda: "is another client using the engine" in made.proxy.log())
        assert made.files() == before


async def return_to_a_cached_chat(made, length, direct):
    chats = [dialogue(100, length, 2, seed=seed) for seed in range(4)]
    for chat in chats:
        await made.send(chat, direct=direct)
    return await made.send(extended(chats[0], 100), direct=direct)


@pytest.mark.parametrize("steer", ["hints", "store"])
async def test_a_chat_in_the_prompt_cache_is_reused_no_worse_than_directly(tmp_path, steer):
    reused = {}
    for direct in (True, False):
        async with rig("attention", tmp_path / str(direct), ROOMY, ("--steer", steer)) as made:
            reused[direct] = (await return_to_a_cached_chat(made, 900, direct)).reused
            await made.send(OTHER, id_slot=1, max_tokens=7)
            async with aiohttp.ClientSession() as http, http.get(f"{made.engine.url}/slots") as slots:
                assert (await slots.json())[1]["params"]["n_predict"] == 7
    assert reused[False] >= reused[True] > 800


@pytest.mark.parametrize(("kind", "flags"), [("hybrid", ROOMY), ("window", (*ROOMY, "--kv-unified"))])
async def test_against_a_roomy_prompt_cache_the_store_prefills_no_more_than_a_direct_connection(tmp_path, kind, flags):
    read = {}
    for direct in (True, False):
        async with rig(kind, tmp_path / str(direct), flags) as made:
            read[direct] = (await return_to_a_cached_chat(made, 1500, direct)).read
    assert read[False] <= 1.05 * read[True] < resumed_limit(100)


async def test_a_replica_that_has_lost_its_lease_touches_no_file_and_still_answers(llama, tmp_path, monkeypatch):
    engine = await llama("hybrid", *ONE_SLOT, "--slot-save-path", tmp_path)
    async with serving(
        Settings((backend_settings(url=engine.url, name="A", cache_ram=0),), port=0, steer="store")
    ) as proxy:
        await measured(proxy)
        client = Rig(engine, proxy, tmp_path)
        for messages in (CHAT, OTHER):
            await client.send(messages)
        before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*.bin")}
        monkeypatch.setattr(proxy.context.state, "holds", lambda _: False)
        assert (await client.send(extended(CHAT, 500))).read > 2000
        assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("*.bin")} == before
