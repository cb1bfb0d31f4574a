"""Under `milepost run` the engine's memory is Milepost's: slots, then files in RAM, and each token once on disk."""

import asyncio
import json
import shutil
import signal
import sys
from pathlib import Path

import pytest

from rig.dialogues import dialogue, extended
from rig.make_models import model_path
from rig.paced import Pace
from rig.run_server import RunServer, llama_command
from rig.servers import counter
from tests.support.client import client_of, until

pytestmark = [pytest.mark.real, pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a RAM file system")]

PACE = Pace(prefill=50_000, step_ms=1)
ROOMY = ("--prompt-cache-budget", "8GiB")  # whatever the disk has free


@pytest.fixture
def start(launch, tmp_path):
    def run(kind, *engine_flags, flags=ROOMY):
        command = llama_command("-m", model_path(kind), *engine_flags)
        return launch(RunServer(command, *flags, folder=tmp_path, env=PACE.environment()))

    return run


def slot_folder(run):
    words = run.engines[0].cmdline()
    return Path(words[words.index("--slot-save-path") + 1])


async def prefilled(client, messages):
    result = await client.post({"messages": messages, "max_tokens": 2})
    assert result.status == 200, result.body
    return json.loads(result.body)["timings"]["prompt_n"]


async def measured(run):
    await until(lambda: "bytes_per_token" in run.log())
    return run


@pytest.mark.parametrize("kind", ["hybrid", "attention", "window"])
async def test_conversations_that_outgrow_the_pool_take_turns_in_it_and_outlive_a_restart(start, kind):
    chats = [dialogue(300, 3000, 2, seed) for seed in range(3)]
    run = await measured(await start(kind, "-c", 8192))
    folder = slot_folder(run)
    assert "--cache-ram 0" in " ".join(run.engines[0].cmdline())
    async with client_of(run.url) as client:
        for chat in chats:
            await prefilled(client, chat)
        for turn in range(2):
            chats = [extended(chat, 100, seed=turn) for chat in chats]
            assert max([await prefilled(client, chat) for chat in chats]) < 150
        assert await counter(run.url, "milepost_steps_total", step="erase")
        assert "purging slot" not in run.log()
    assert await run.press_ctrl_c() == 0
    assert not folder.exists()

    async with client_of((await start(kind, "-c", 8192)).url) as client:
        assert max([await prefilled(client, extended(chat, 100)) for chat in chats]) < 150


async def test_an_edit_resumes_at_a_checkpoint_that_only_the_store_still_has(start):
    run = await measured(await start("hybrid", "-np", 1, "-c", 32768, "--ctx-checkpoints", 2))
    chat = dialogue(300, 1500, 1)
    async with client_of(run.url) as client:
        for turn in range(4):
            await prefilled(client, chat)
            await prefilled(client, dialogue(20, 200, 1, seed=turn + 2))  # which has the conversation saved
            chat = extended(chat, 1000, seed=turn)
        assert await prefilled(client, extended(chat[:4], 100, seed=9)) < 700  # of 2,600


async def test_nothing_is_left_in_ram_after_kill_9(start):
    run = await measured(await start("hybrid", "-np", 1, "-c", 8192))
    async with client_of(run.url) as client:
        for seed in range(2):
            await prefilled(client, dialogue(300, 1500, 1, seed))
    folder = slot_folder(run)
    assert any(path.stat().st_size > 100_000 for path in folder.iterdir())
    run.process.send_signal(signal.SIGKILL)
    await asyncio.to_thread(run.process.wait)
    await until(lambda: not folder.exists())


async def test_conversations_are_saved_again_after_the_folder_in_ram_has_been_deleted(start):
    run = await measured(await start("hybrid", "-np", 1, "-c", 8192))
    shutil.rmtree(slot_folder(run))
    chats = [dialogue(300, 1500, 1, seed) for seed in range(2)]
    async with client_of(run.url) as client:
        for chat in chats:
            await prefilled(client, chat)
        assert await prefilled(client, extended(chats[0], 100)) < 150


@pytest.mark.parametrize(
    ("engine_flags", "flags"),
    [(("--cache-ram", 100), ROOMY), ((), ("--prompt-cache-budget", "1GiB")), ((), (*ROOMY, "--steer", "hints"))],
)
async def test_the_engine_keeps_its_prompt_cache_where_the_store_would_not_replace_it(start, engine_flags, flags):
    run = await start("hybrid", "-c", 8192, *engine_flags, flags=flags)
    words = " ".join(run.engines[0].cmdline())
    assert "--cache-ram 0" not in words
    assert "milepost-slots-" not in words


async def test_conversations_outlive_a_switch_between_ram_and_the_engine_s_own_prompt_cache(start, tmp_path):
    chats = []
    for seed, engine_flags in enumerate([(), ("--cache-ram", 0), ()]):
        run = await measured(await start("hybrid", "-np", 1, "-c", 8192, *engine_flags))
        assert ("milepost-slots-" in str(slot_folder(run))) == (not engine_flags)
        async with client_of(run.url) as client:
            chats = [extended(chat, 100, seed=seed) for chat in chats]
            assert all([await prefilled(client, chat) < 300 for chat in chats])
            chats.append(dialogue(300, 3000, 1, seed))
            await prefilled(client, chats[-1])
        await run.press_ctrl_c()
        assert [path for path in tmp_path.glob("cache/milepost/models/*/*.bin") if "marker" not in path.name] == []


async def test_a_probe_that_comes_after_the_first_request_leaves_its_conversation_in_its_slot(start):
    chat = dialogue(300, 3000, 1)
    run = await start("hybrid", "-c", 8192)
    async with client_of(run.url) as client:
        await prefilled(client, chat)
        await measured(run)
        assert await prefilled(client, extended(chat, 100)) < 150
        assert not await counter(run.url, "milepost_steps_total", step="restore")
