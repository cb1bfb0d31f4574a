"""The checkpoint store on real llama-servers: small versions of `benchmarks.store`, and its faults."""

import asyncio
import random
import signal

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from benchmarks.agents import say
from benchmarks.make_models import model_path
from benchmarks.redis_servers import until
from benchmarks.rig import ONE_SLOT, STORE, Rig, rig
from benchmarks.servers import MilepostServer, counter, free_port
from benchmarks.store import FEW_CHECKPOINTS, branch, compaction, dialogue, extended, side_request
from milepost.app import serving
from milepost.config import BackendSettings, Settings
from milepost.gateway.preparing import Preparer
from tests.state.scenes import eventually

KINDS = ["hybrid", "window", "attention"]
MOUNTED = (*STORE, "--checkpoint-dir", "{slots}")
ROOMY = ("-np", 2, "--cache-ram", 4096)
CHAT, OTHER = dialogue(600, 2000, 3), dialogue(60, 700, 1, seed=3)
PING = [say("user", 300, random.Random(5))]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("route", "restart"), [("chat", False), ("messages", True), ("responses", False)])
async def test_a_side_request_costs_the_conversation_nothing(tmp_path, kind, route, restart):
    async with rig(kind, tmp_path) as made:
        made.route, made.stream = route, route != "chat"
        first, last = await side_request(made, scale=0.2, restart=restart)
    assert last.reused >= 0.99 * first.prompt


async def test_without_steering_the_side_request_costs_all_of_it(tmp_path):
    async with rig("hybrid", tmp_path, flags=("--steer", "off")) as made:
        _, last = await side_request(made, scale=0.2)
    assert last.reused < 10


@pytest.mark.parametrize(("policy", "least", "most"), [("log", 0.6, 1), ("lru", 0.1, 0.25)])
async def test_a_branch_resumes_from_what_its_policy_kept_and_spares_the_chain_that_it_left(
    tmp_path, policy, least, most
):
    flags = (*STORE, "--prompt-cache-policy", policy, "--prompt-cache-every", 512)
    async with rig("hybrid", tmp_path, FEW_CHECKPOINTS, flags) as made:
        branched, returned = await branch(made, scale=0.5)
    assert least <= branched.reused / branched.prompt <= most
    assert returned.reused >= 0.98 * returned.prompt


async def test_spread_keeps_a_checkpoint_near_a_compaction(tmp_path):
    flags = (*STORE, "--prompt-cache-policy", "spread", "--prompt-cache", 14, "--prompt-cache-every", 384)
    async with rig("hybrid", tmp_path, FEW_CHECKPOINTS, flags) as made:
        compacted, turn = await compaction(made, scale=0.375)
    assert compacted.read <= 384 + 2 * turn


@pytest.mark.parametrize("flags", [STORE, MOUNTED], ids=["blanked", "deleted"])
async def test_one_root_serves_all_and_the_folder_keeps_within_its_budget(tmp_path, flags):
    budget, reads = 1_500_000, []
    async with rig("hybrid", tmp_path, flags=(*flags, "--prompt-cache-budget", budget)) as made:
        for seed in range(10):
            reads.append((await made.send([CHAT[0], say("user", 800, random.Random(seed))])).read)
            await made.send(dialogue(60, 400, 1, seed=100 + seed))
            assert sum(path.stat().st_size for path in made.slots.iterdir()) <= budget
    assert max(reads[1:]) < 830


async def test_an_attention_model_s_first_long_prompt_stops_only_at_its_root_and_its_end(tmp_path):
    async with rig("attention", tmp_path, flags=(*STORE, "--prompt-cache-every", 512)) as made:
        await made.send(dialogue(600, 3000, 6))
        assert len(made.files()) == 2


async def test_with_default_flags_a_chat_that_ends_while_another_is_being_primed_stays_warm(tmp_path):
    async with rig("hybrid", tmp_path, (), (*STORE, "--prompt-cache-every", 512)) as made:
        ending = asyncio.create_task(made.send(CHAT))
        await eventually(made.files)
        await made.send(dialogue(60, 5000, 10, seed=3))
        await ending
        assert (await made.send(extended(CHAT, 100))).read < 150


@pytest.mark.parametrize("damage", ["missing", "truncated"])
async def test_a_damaged_file_costs_one_miss(tmp_path, damage):
    async with rig("hybrid", tmp_path, flags=MOUNTED) as made:
        await made.send(CHAT)
        largest = max(made.files(), key=lambda path: path.stat().st_size)
        await made.send(OTHER)
        largest.unlink() if damage == "missing" else largest.write_bytes(largest.read_bytes()[:-3])
        longer = extended(CHAT, 100)
        assert (await made.send(longer)).read > 1000
        await made.send(OTHER)
        assert (await made.send(extended(longer, 100))).read < 150


@pytest.mark.parametrize(("lost", "reused"), [(1, 600), (3, 0)], ids=["the latest", "all"])
async def test_a_lost_file_gives_way_to_the_one_before_it_and_is_saved_anew(llama, tmp_path, lost, reused):
    engine = await llama("hybrid", *ONE_SLOT, "--slot-save-path", tmp_path)
    async with serving(Settings((BackendSettings(engine.url, "A", cache_ram=0),), port=0, steer="store")) as proxy:
        client = Rig(engine, proxy, tmp_path)
        for messages in (CHAT, OTHER):
            await client.send(messages)
        for path in sorted(tmp_path.glob("*.bin"), key=lambda path: -path.stat().st_size)[:lost]:
            path.unlink()
        assert (await client.send(longer := extended(CHAT, 100))).reused == pytest.approx(reused, abs=10)
        await client.send(OTHER)
        assert (await client.send(extended(longer, 100))).read < 150


async def test_a_request_whose_file_is_lost_keeps_its_turn_although_the_queue_is_full(llama, tmp_path, monkeypatch):
    engine = await llama("hybrid", *ONE_SLOT, "--slot-save-path", tmp_path)
    settings = Settings((BackendSettings(engine.url, "A", cache_ram=0),), port=0, steer="store", max_queue=1)
    async with serving(settings) as proxy:
        client = Rig(engine, proxy, tmp_path)
        for messages in (CHAT, OTHER):
            await client.send(messages)
        for path in tmp_path.glob("*.bin"):
            path.unlink()
        preparing, waiting = asyncio.Event(), asyncio.Event()
        run = Preparer.run

        async def until_another_waits(*arguments):
            preparing.set()
            await waiting.wait()
            return await run(*arguments)

        monkeypatch.setattr(Preparer, "run", until_another_waits)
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
        assert (await made.send(extended(chat, 100))).read < 150
        await eventually(lambda: "saves keep failing" in made.proxy.log())


async def test_a_cancel_in_the_middle_of_a_plan_leaves_the_engine_and_the_store_usable(tmp_path):
    long = dialogue(600, 6000, 12)
    async with rig("hybrid", tmp_path, flags=(*STORE, "--prompt-cache-every", 512)) as made:
        for patience in (0.03, 0.1, 0.2):
            sending = asyncio.create_task(made.send(long))
            await asyncio.sleep(patience)
            sending.cancel()
        await made.send(long)
        await made.send(OTHER)
        assert (await made.send(extended(long, 100))).read < 150


@pytest.mark.parametrize("save_path", [True, False])
async def test_a_repeated_prompt_that_would_abort_the_engine_does_not(llama, milepost_process, tmp_path, save_path):
    engine = await llama("hybrid", *ONE_SLOT, *(("--slot-save-path", tmp_path) if save_path else ()))
    client = Rig(engine, await milepost_process(engine, *STORE), tmp_path)
    for _ in range(3):
        await client.send(CHAT, max_tokens=1)
    assert engine.alive


@pytest.mark.parametrize(("route", "tokenizer"), [("chat", "engine"), ("messages", "engine"), ("chat", "estimate")])
async def test_nor_does_one_that_went_to_the_host_cache_before_milepost_started(tmp_path, route, tokenizer):
    async with rig("hybrid", tmp_path, ("-np", 1), (*STORE, "--tokenizer", tokenizer)) as made:
        made.route = route
        await made.proxy.stop()
        for messages in (PING, OTHER):
            await made.send(messages, direct=True, max_tokens=1)
        await made.proxy.start()
        await made.send(CHAT)
        await made.send(PING, max_tokens=1)
        assert made.engine.alive


async def test_nor_does_one_in_the_host_cache_whose_token_ids_are_unknown(tmp_path):
    async with rig("hybrid", tmp_path, ("-np", 1), (*STORE, "--tokenizer", "estimate")) as made:
        for messages in (PING, OTHER):
            await made.send(messages, max_tokens=1)
        await made.send(PING)
        assert made.engine.alive


@pytest.mark.parametrize("slot", [0, 1, 2])
async def test_nor_does_one_on_messages_that_an_unknown_slot_holds(tmp_path, slot):
    async with rig("hybrid", tmp_path, ("-np", 3, "--cache-ram", 0)) as made:
        await made.send(CHAT)
        await made.proxy.stop()
        await made.send(longer := extended(CHAT, 100), direct=True, id_slot=slot, max_tokens=1)
        await made.proxy.start()
        made.route = "messages"
        await made.send(longer, max_tokens=1)
        assert made.engine.alive


async def test_nor_do_twins_through_two_replicas_that_have_no_redis(llama, tmp_path):
    engine = await llama("hybrid", *ONE_SLOT)
    flags = (*STORE, "--redis", f"redis://127.0.0.1:{free_port()}")
    async with (
        MilepostServer([engine.url], *flags, folder=tmp_path) as one,
        MilepostServer([engine.url], *flags, folder=tmp_path) as other,
    ):
        for _ in range(10):
            await asyncio.gather(*(Rig(engine, each, tmp_path).send(PING, max_tokens=1) for each in (one, other)))
    assert engine.alive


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


async def test_a_client_that_bypasses_milepost_is_reported(tmp_path):
    async with rig("hybrid", tmp_path) as made:
        await made.send(CHAT)
        await made.send(OTHER, direct=True)
        await made.send(extended(CHAT, 100))
        await eventually(lambda: "no other client may use the engine" in made.proxy.log())


async def return_to_a_parked_chat(made, length, direct):
    chats = [dialogue(100, length, 2, seed=seed) for seed in range(4)]
    for chat in chats:
        await made.send(chat, direct=direct)
    return await made.send(extended(chats[0], 100), direct=direct)


@pytest.mark.parametrize("steer", ["hints", "store"])
async def test_a_chat_parked_in_the_host_cache_is_reused_no_worse_than_directly(tmp_path, steer):
    reused = {}
    for direct in (True, False):
        async with rig("attention", tmp_path / str(direct), ROOMY, ("--steer", steer)) as made:
            reused[direct] = (await return_to_a_parked_chat(made, 900, direct)).reused
            await made.send(OTHER, id_slot=1, max_tokens=7)
            async with aiohttp.ClientSession() as http, http.get(f"{made.engine.url}/slots") as slots:
                assert (await slots.json())[1]["params"]["n_predict"] == 7
    assert reused[False] >= reused[True] > 800


@pytest.mark.parametrize(
    ("kind", "length", "extra"),
    [("hybrid", 250, 8), ("hybrid", 1500, 1), ("window", 250, 9), ("window", 1500, 5), ("attention", 1500, 5)],
)
async def test_against_a_roomy_host_cache_the_store_reads_only_a_few_tokens_more(tmp_path, kind, length, extra):
    read = {}
    for direct in (True, False):
        async with rig(kind, tmp_path / str(direct), ROOMY) as made:
            read[direct] = (await return_to_a_parked_chat(made, length, direct)).read
    assert read[True] < 110
    assert read[False] <= read[True] + extra


async def test_a_replica_that_has_lost_its_claim_touches_no_file_and_still_answers(llama, tmp_path, monkeypatch):
    engine = await llama("hybrid", *ONE_SLOT, "--slot-save-path", tmp_path)
    async with serving(Settings((BackendSettings(engine.url, "A", cache_ram=0),), port=0, steer="store")) as proxy:
        client = Rig(engine, proxy, tmp_path)
        for messages in (CHAT, OTHER):
            await client.send(messages)
        before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*.bin")}
        monkeypatch.setattr(proxy.state, "holds", lambda _: False)
        assert (await client.send(extended(CHAT, 500))).read > 2000
        assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("*.bin")} == before


async def test_a_request_that_reaches_the_engine_after_its_client_left_does_not_make_the_retry_abort_it(
    llama, milepost_process, tmp_path
):
    engine, arrived = await llama("hybrid", *ONE_SLOT), asyncio.Event()

    async def deliver(request, body):
        if request.path == "/v1/chat/completions":
            arrived.set()
            await asyncio.sleep(0.1)  # as the engine takes to parse it, and cannot be stopped
        async with aiohttp.request(request.method, engine.url + request.path_qs, data=body) as reply:
            return web.Response(status=reply.status, body=await reply.read(), content_type=reply.content_type)

    async def slowly(request):
        return await asyncio.shield(deliver(request, await request.read()))

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", slowly)
    async with TestServer(app) as way, MilepostServer([str(way.make_url(""))], *STORE, folder=tmp_path) as proxy:
        client = Rig(engine, proxy, tmp_path)
        await client.send(CHAT)
        arrived.clear()
        leaving = asyncio.create_task(client.send(CHAT, max_tokens=1))
        await arrived.wait()
        leaving.cancel()
        await client.send(CHAT, max_tokens=1)
    assert engine.alive
