"""`milepost run -- ollama serve`: on the real Ollama, and on real llama-servers under a stand-in for a later one."""

import asyncio
import os
import sys
from pathlib import Path

import pytest

from milepost.cli.welcome import welcome
from rig.make_models import model_path
from rig.ollama_server import CHATML, StandIn, home_variables, ollama_command, registry_of
from rig.run_server import engines_under
from rig.tools import find_program
from tests.support.client import client_of
from tests.support.ollama import STORE, Chat, findings, outlive_everything, running
from tests.support.supervised import supervised

pytestmark = pytest.mark.real


async def test_a_conversation_outlives_a_side_request_an_unload_a_swap_and_a_restart(tmp_path):
    await outlive_everything(tmp_path, "hybrid", "tiny")


async def test_a_runners_own_port_reaches_no_saved_conversation(tmp_path):
    stand_in = StandIn(tmp_path, {"tiny": "attention"})
    async with running(stand_in) as run:
        for seed in range(2):
            await Chat("tiny", stand_in, seed).turn(run)
        context = run.proxy.context
        names = list(context.state.ledger.store.catalogue.files)
        assert names
        (runner,) = engines_under(os.getpid())
        words = runner.cmdline()
        gate = Path(runner.environ()["LLAMA_ARG_SLOT_SAVE_PATH"])
        async with client_of(f"http://127.0.0.1:{words[words.index('--port') + 1]}") as neighbour:
            await neighbour.post({"filename": "mine.bin"}, "/slots/0?action=save")  # it works only as root
            await context.monitor.check(context.fleet.backends["ollama"])
            assert not (gate / "mine.bin").exists()
            for name in (*names, "mine.bin"):
                assert (await neighbour.post({"filename": name}, "/slots/0?action=restore")).status == 400


async def test_a_runner_that_takes_no_folder_is_left_to_ollama_and_the_user_is_told(tmp_path, log):
    stand_in = StandIn(tmp_path, {"tiny": "attention"}, old=True)
    chat = Chat("tiny", stand_in)
    async with running(stand_in) as run:
        await chat.turn(run)
        assert await chat.turn(run) >= 0.95
        assert list(await run.client.health()) == ["ollama"]
        (title,) = await findings(run)
    assert "too old to be given a folder" in title
    assert [record["event"] for record in log].count(title) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere Ollama's commands may start its application")
async def test_ollamas_own_commands_work_through_it(tmp_path, log):
    home = tmp_path / "home"
    settings = "PARAMETER num_thread 1\nPARAMETER num_predict 4\nPARAMETER temperature 0"
    (tmp_path / "Modelfile").write_text(f'FROM {model_path("attention")}\nTEMPLATE """{CHATML}"""\n{settings}\n')
    words = [find_program("ollama"), "serve"]
    async with supervised(words, STORE, "ollama", **home_variables(home), LD_LIBRARY_PATH="") as run:
        await run.ready()

        def ollama(*words):
            return ollama_command(run.proxy.url, tmp_path / "client", *words)

        async def listed(command):
            return {line.split()[0] for line in (await ollama(command)).splitlines()[1:]}

        banner = await welcome(run.sidecar, run.proxy)
        assert "before 0.30" in banner
        assert "Claude Code" not in banner  # it has no model yet
        assert await listed("list") == set()
        await ollama("create", "tiny", "-f", "Modelfile")
        await ollama("cp", "tiny", "copy")
        assert await listed("list") == {"tiny:latest", "copy:latest"}
        assert "llama" in await ollama("show", "copy")
        async with registry_of(home / "models", "tiny", tmp_path / "registry") as remote:
            await ollama("rm", "tiny", "copy")
            with pytest.raises(RuntimeError, match="model 'copy' not found"):
                await ollama("show", "copy")
            await ollama("pull", "--insecure", remote)
        assert (await ollama("run", remote, "Hello")).strip()
        assert await listed("ps") == {f"{remote}:latest"}
        await ollama("stop", remote)
        while await listed("ps"):  # noqa: ASYNC110 - it unloads after it has answered
            await asyncio.sleep(0.05)
        (title,) = await findings(run)
    assert "before 0.30" in title
    assert [record["event"] for record in log].count(title) == 1
