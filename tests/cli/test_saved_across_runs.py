"""What one `milepost run` has saved, as later runs under another name or with a cleared cache find it."""

import shutil

import pytest

from rig.dialogues import dialogue
from rig.folders import folder_size
from rig.make_models import model_path
from rig.one_server import ONE_SLOT
from rig.router import Conversation
from rig.run_server import RunServer, llama_command
from tests.support.client import client_of, until

pytestmark = pytest.mark.real

BUDGET = 4 * 1024**2


async def goes_on(conversation, run, name):
    earlier, conversation.model = conversation.tokens, name
    await conversation.turn(run.url, 50)
    return conversation.cached > 0.95 * earlier


async def test_a_conversation_goes_on_after_a_restart_under_another_alias(launch, tmp_path):
    conversation = Conversation.begin("first", 1000)
    for alias in ("first", "second"):
        command = llama_command("-m", model_path("hybrid"), "-c", 4096, "--alias", alias)
        run = await launch(RunServer(command, folder=tmp_path))
        assert await goes_on(conversation, run, alias) == (alias == "second")
        await run.press_ctrl_c()


async def test_a_conversation_goes_on_under_another_preset_of_its_model_but_not_of_other_weights(launch, tmp_path):
    presets = {"plain": "", "creative": "temp = 1.5\nctx-size = 8192", "stretched": "rope-freq-scale = 0.5"}
    model = f"model = {model_path('hybrid').absolute()}"
    sections = [f"[{name}]\n{model}\n{more}\n" for name, more in presets.items()]
    (tmp_path / "presets.ini").write_text("".join(["[*]\nctx-size = 4096\n", *sections]))
    command = llama_command("--models-preset", "presets.ini", "--models-max", 1)
    run = await launch(RunServer(command, folder=tmp_path, env={"LLAMA_CACHE": str(tmp_path / "downloads")}))
    conversation = Conversation.begin("plain", 1000)
    assert [await goes_on(conversation, run, name) for name in presets] == [False, True, False]


async def test_the_user_s_own_folder_stays_within_the_budget_when_the_cache_is_cleared(launch, tmp_path):
    (slots := tmp_path / "slots").mkdir()
    (foreign := slots / "milepost-0123456789abcdef-0.bin").touch()  # as of a `milepost serve`

    def saved():
        return {*slots.rglob("milepost-*.bin")} - {foreign}

    for kind in ("hybrid", "hybrid", "attention"):
        orphans = saved()
        command = llama_command("-m", model_path(kind), "-c", 4096, *ONE_SLOT, "--slot-save-path", slots)
        run = await launch(RunServer(command, "--prompt-cache-budget", BUDGET, folder=tmp_path))
        await until(lambda orphans=orphans: orphans.isdisjoint(saved()))
        async with client_of(run.url) as client:
            for seed in range(4):
                await client.post({"messages": dialogue(100, 2500, 1, seed), "max_tokens": 2})
        await run.press_ctrl_c()
        assert BUDGET / 4 < folder_size(slots) <= BUDGET
        shutil.rmtree(tmp_path / "cache")
    assert foreign.exists()
