"""What is running, what is held and what has failed, and what a real `milepost run` says of its own worth."""

import asyncio
import random

import aiohttp
import pytest
from rich.console import Console

from milepost.cli.admin_client import AdminClient
from milepost.cli.status import fetch
from milepost.cli.status_text import show
from rig.agents import say
from rig.make_models import model_path
from rig.one_server import probed
from rig.paced import Pace
from rig.router import Conversation
from rig.run_server import RunServer, llama_command, user_environment
from rig.servers import LlamaServer
from rig.simulated import rigged
from tests.cli.test_operating import milepost
from tests.support.admin import admin, latest
from tests.support.client import client_of
from tests.support.scripted import Scripted, hang, proxying, replying, sending
from tests.support.wire import chat, chat_events

NO_TIMEOUT = aiohttp.ClientTimeout()


async def once(proxy, path, condition):
    """Return the answer of an admin route, as soon as it meets a condition."""
    async with asyncio.timeout(60):
        while not condition(answer := await admin(proxy, "GET", path)):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    return answer


async def status_text(proxy):
    console = Console(width=200, record=True, markup=False)
    show(console, await fetch(AdminClient(proxy.url)))
    return console.export_text()


@pytest.mark.real
async def test_a_long_prefill_shows_its_progress_and_its_time_left(tmp_path):
    engine = LlamaServer("attention", "-np", 1, "-b", 64, "-ub", 64, folder=tmp_path, pace=Pace(prefill=200))
    async with rigged(engine) as rig, client_of(rig.proxy.url) as client:
        body = {"messages": [say("user", 15_000, random.Random(1))], "max_tokens": 1}
        client.start(body, headers={"User-Agent": "opencode/1.19"}, timeout=NO_TIMEOUT)
        answer = await once(rig.proxy, "running", lambda page: page["items"] and page["items"][0]["progress"])
        (request,) = answer["items"]
        assert (request["phase"], request["client"], request["measured"]) == ("prefilling", "OpenCode", True)
        assert request["progress"] < 1
        assert request["seconds_left"] > 0
        assert "prefilling" in await status_text(rig.proxy)


async def test_a_stream_is_writing_from_its_first_output_and_gone_once_it_ends():
    backend, go_on = Scripted(), asyncio.Event()
    opening, *rest = chat_events("hello")
    backend.then(sending(opening, go_on, *rest))
    async with proxying(backend) as client:
        answering = client.start(chat(stream=True), timeout=NO_TIMEOUT)
        await once(client.proxy, "running", lambda page: [item["phase"] for item in page["items"]] == ["writing"])
        go_on.set()
        await answering
        await once(client.proxy, "stats", lambda stats: stats["running"] == 0)


async def test_failures_are_counted_without_their_text_but_reads_and_cancellations_are_not():
    backend = Scripted()
    backend.then(replying({"error": {"message": "secret words"}}, 400), hang)
    backend.routes["/favicon.ico"] = replying({}, 404)
    async with proxying(backend) as client:
        await client.post(chat())
        await client.post(b"{")
        await client.get("/favicon.ico")
        hanging = client.start(chat(), timeout=NO_TIMEOUT)
        await once(client.proxy, "stats", lambda stats: stats["running"] == 1)
        hanging.cancel()
        stats = await once(client.proxy, "stats", lambda stats: stats["running"] == 0)
        failures = (await admin(client.proxy, "GET", "failures"))["items"]
    assert (stats["failed"], stats["outage"]) == (2, None)
    assert [(failure["code"], failure["backend"]) for failure in failures] == [
        ("invalid_json", None),
        ("backend_error", "X"),
    ]
    assert "secret" not in str(failures)


async def test_a_request_that_is_held_for_a_backend_is_counted_and_the_outage_is_named():
    backend = Scripted()
    async with proxying(backend, backend_wait=600) as client:
        await backend.stop()
        held = client.start(chat(), timeout=NO_TIMEOUT)
        stats = await once(client.proxy, "stats", lambda stats: stats["waiting"] and stats["outage"])
        assert stats["outage"] == "Nothing can be served: X is down."
        await once(client.proxy, "queue", lambda page: [item["reason"] for item in page["items"]] == ["backend"])
        assert stats["outage"] in await status_text(client.proxy)

        await admin(client.proxy, "POST", "backends/X/drain")
        assert (await held).status == 503
        stats = await admin(client.proxy, "GET", "stats")
        assert (stats["waiting"], stats["failed"], stats["outage"]) == (0, 1, "Nothing can be served: X is drained.")


@pytest.mark.real
async def test_under_run_a_restored_turn_is_a_hit_in_its_own_row_and_a_deleted_one_stays_deleted(launch, tmp_path):
    command = llama_command("-m", model_path("hybrid"), "-c", 4096)
    conversation = Conversation.begin("tiny", 1500)
    run = await launch(RunServer(command, folder=tmp_path))
    await probed(run)
    await conversation.turn(run.url, 50)
    await run.press_ctrl_c()
    assert "of waiting since" in run.log()

    run = await launch(RunServer(command, folder=tmp_path))
    await conversation.turn(run.url, 50)
    stats = await once(run, "stats", lambda stats: stats["requests"])
    assert ((await latest(run))["cause"], stats["total"]["requests"]) == (None, 2)
    assert stats["total"]["tokens"] > 1400
    _, printed = await milepost("status", **user_environment(tmp_path))  # which finds the run by itself
    assert "of waiting since" in printed.splitlines()[0]
    (row,) = (await admin(run, "GET", "chains"))["items"]
    assert (row["turns"], row["client"], row["bytes"] > 0) == (2, "Python", True)

    assert (await admin(run, "DELETE", f"chains/{row['id'][:8]}"))["dropped"]
    await run.press_ctrl_c()  # which saves what is in the slots
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size > row["bytes"] // 4]
