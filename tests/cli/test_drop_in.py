"""What the user's own command turns on in a real llama-server works through `milepost run`."""

import asyncio
import json
import os
import stat

import pytest

from milepost.cli import main, welcome
from milepost.cli.running import Running, RunRecord, find_running
from milepost.gateway.routes import own_routes
from rig.make_models import model_path
from rig.run_server import llama_command
from rig.tools import llama_server
from tests.cli.test_run import turn, usage
from tests.support.conversations import talk
from tests.support.supervised import script, small_llama, supervised

STORE = {"steer": "store"}
NO_RAM_TIER = ("--cache-ram", 64)  # `supervised` gives the proxy no folder in RAM
PAGE = "https://chat.example"


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(welcome, "PROBE_TIMEOUT", 60)
    monkeypatch.setattr(welcome, "LOG_SECONDS", 0)
    monkeypatch.setattr(own_routes, "ENGINE_METRICS_TIMEOUT", 60)
    monkeypatch.setattr("milepost.engines.llamacpp.probe.MAX_STEP_SECONDS", 60)
    monkeypatch.setattr("milepost.logs.configure", lambda *_: None)  # the log is the whole process's


async def document(client, path):
    result = await client.get(path)
    assert result.status == 200, result.body
    return json.loads(result.body)


@pytest.mark.real
async def test_tools_origins_metrics_and_slots_work_and_the_doctor_finds_the_run(capsys, tmp_path):
    (tmp_path / "slots").mkdir()
    (tmp_path / "note").write_text("from a file")
    flags = "--tools", "read_file", "--cors-origins", PAGE, "--slot-save-path", "slots", "--api-prefix", "/llm"
    async with supervised(small_llama(*flags), STORE) as run:
        await run.ready()
        text = await welcome.welcome(run.sidecar, run.proxy)
        assert run.proxy.context.state.ledger.store.backends["llama.cpp"].capabilities.resumes  # the probe is over
        assert f"ANTHROPIC_BASE_URL={run.proxy.url}/llm " in text
        assert f"serving at {run.proxy.url}/llm/v1," in text.splitlines()[-2]

        client = run.client
        call = {"tool": "read_file", "params": {"path": "note"}}
        read = await client.post(call, "/llm/tools", headers={"Origin": PAGE})
        assert (b"from a file" in read.body, read.headers["Access-Control-Allow-Origin"]) == (True, PAGE)
        for origin in ("https://other.example", "http://localhost:1"):  # Milepost refuses one, and the engine the other
            assert (await client.post(call, "/llm/tools", headers={"Origin": origin})).status == 403
        assert b"\nllamacpp:prompt_tokens_total" in (await client.get("/metrics")).body
        assert (await document(client, "/props"))["model_path"] == str(model_path("attention"))
        actions = [await client.post({"filename": "a"}, f"/slots/0?action={name}") for name in ("save", "restore")]
        assert [result.status for result in actions] == [200, 403]

        record = RunRecord(os.environ)
        record.update(Running(run.proxy.url, "a.gguf", "folder"))
        for words in ([], ["--backend", f"{run.proxy.url.replace('127.0.0.1', 'localhost')}/llm/v1"]):
            assert await asyncio.to_thread(main, ["doctor", *words]) == 0
            report = capsys.readouterr().out
            assert ("`milepost run` on a.gguf, --steer store" in report, "saves no" in report) == (True, False)
        record.close()


@pytest.mark.real
async def test_a_server_that_only_embeds_is_offered_to_no_agent():
    async with supervised(small_llama("--embeddings", "--pooling", "mean")) as run:
        await run.ready()
        text = await welcome.welcome(run.sidecar, run.proxy)
    assert ("Milepost is serving" in text, "Claude Code" in text) == (True, False)


@pytest.mark.real
async def test_a_router_loads_reloads_and_unloads_for_its_owner_and_loses_no_conversation(tmp_path):
    presets = tmp_path / "presets.ini"
    model = f"model = {model_path('hybrid')}\nctx-size = 4096\n"
    presets.write_text(f"[0-embedder]\n{model}embeddings = on\n[a]\n{model}")
    command = [str(word) for word in llama_command("--models-preset", presets, *NO_RAM_TIER)]
    async with supervised(command, {**STORE, "probe-timeout": "60"}) as run:
        client = run.client
        await run.ready()
        assert "ANTHROPIC_MODEL=a " in await welcome.welcome(run.sidecar, run.proxy)
        assert (await client.post(turn(model="b"))).error["message"] == "model 'b' not found"  # the router's words

        presets.write_text(f"[b]\n{model}")
        assert [card["id"] for card in (await document(client, "/models?reload=1"))["data"]] == ["b"]
        async with client.open(None, "/models/sse", "GET") as events:

            async def change(action, status):
                assert (await client.post({"model": "b"}, f"/models/{action}")).status == 200
                while f'"status":"{status}"'.encode() not in await events.content.readline():
                    pass

            await change("load", "loaded")
            earlier, _ = await usage(client, turn(model="b"))
            await change("unload", "unloaded")
        _, cached = await usage(client, turn("Yes.", "Go on.", model="b"))
        assert cached >= 0.95 * earlier
        assert run.engines[-1].environ()["LLAMA_ARG_BATCH"] == "512"

        # As the web UI finds a reply again after a reload, and stops it.
        await client.post(talk("Hello", model="b", stream=True, max_tokens=1), headers={"X-Conversation-Id": "c"})
        (found,) = json.loads((await client.post({"conversation_ids": ["c"]}, "/v1/streams/lookup")).body)
        calls = [await client.post(None, "/v1/stream?conv_id=c", method) for method in ("GET", "DELETE", "GET")]
        assert (found["conversation_id"], [call.status for call in calls]) == ("c", [200, 204, 404])


@pytest.mark.real
async def test_a_script_that_names_a_sliding_window_model_is_started_once_more_with_a_smaller_batch(tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/w.gguf").symlink_to(model_path("window"))
    command = script(f'echo >> starts; cd models; exec {llama_server()[0]} -t 1 -c 2048 -m w.gguf -ub 256 "$@"')
    async with supervised(command, STORE) as run:
        await run.ready()
        (engine,) = run.engines
        assert engine.cmdline()[-2:] == ["--batch-size", "256"]
    assert (tmp_path / "starts").read_text() == "\n\n"


def test_a_run_is_found_while_it_lives_and_its_key_is_private(tmp_path):
    assert find_running(os.environ) == []
    living, crashed = RunRecord(os.environ), RunRecord(os.environ)
    living.update(Running("http://127.0.0.1:1", "a", "folder", admin_key="old"))
    living.update(reloaded := Running("http://127.0.0.1:1", "a", "folder", admin_key="new"))
    crashed.update(Running("http://127.0.0.1:2", "b", "folder"))
    crashed._file.close()
    assert find_running(os.environ) == [reloaded]
    (file,) = (tmp_path / "state/milepost/running").iterdir()
    assert (stat.S_IMODE(file.stat().st_mode), "new" in repr(reloaded)) == (0o600, False)
    living.close()
    assert not file.exists()


def test_the_help_of_run_shows_its_own_defaults(capsys):
    with pytest.raises(SystemExit):
        main(["run", "--help"])
    shown = " ".join(capsys.readouterr().out.split())
    assert all(f"(default: {default}" in shown for default in ("the engine's own)", "store if", "30m)", "a quarter"))
    assert "8800" not in shown
