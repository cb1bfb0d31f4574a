"""`milepost run`, as a process in front of a real llama-server."""

import asyncio
import json
import os
import shutil
import signal
import stat

import aiohttp
import psutil
import pytest

from milepost.cli import main
from milepost.engines.llamacpp.probe import LONG
from rig.make_models import model_path
from rig.run_server import RunServer, llama_command, tokens_read, user_environment
from tests.support.client import client_of, until
from tests.support.conversations import prose, talk

pytestmark = pytest.mark.real

OPENING = prose("stop", 2000)


def turn(*later, **fields):
    return talk(OPENING, *later, **{"max_tokens": 2, "temperature": 0, **fields})


async def usage(client, body, **options):
    result = await client.post(body, **options)
    assert result.status == 200, result.body
    counts = json.loads(result.body)["usage"]
    return counts["prompt_tokens"], counts["prompt_tokens_details"]["cached_tokens"]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_a_conversation_outlives_ctrl_c_and_a_new_port_but_not_a_changed_model(launch, tmp_path):
    model = shutil.copy(model_path("hybrid"), tmp_path)
    command = llama_command("-m", model, "-c", 16384, "--api-key", "users-own")
    key = {"headers": {"Authorization": "Bearer users-own"}}
    first = await launch(RunServer(command, folder=tmp_path, ready_path="/healthz"))
    async with client_of(first.url) as client:
        earlier, _ = await usage(client, turn(), **key)  # sent without waiting for the model
        assert (await client.post(turn())).status == 401
    (engine,) = first.engines
    words = engine.cmdline()
    assert not {"users-own", engine.environ()["LLAMA_API_KEY"], str(first.port)} & {*words}
    async with client_of(f"http://127.0.0.1:{words[words.index('--port') + 1]}") as direct:
        assert (await direct.post(turn(), **key)).status == 401
    await until(lambda: "Milepost is serving" in first.log())
    assert await first.press_ctrl_c() == 0
    assert has_ended(engine)
    assert "CLAUDE_CODE_MAX_CONTEXT_TOKENS=16384" in first.log()
    assert "users-own" not in first.log()
    (folder,) = (tmp_path / "cache/milepost/models").glob("hybrid-*")
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700

    second = await launch(RunServer(command, folder=tmp_path))
    async with client_of(second.url) as client:
        prompt, cached = await usage(client, turn("Yes.", "Go on."), **key)
        assert cached >= 0.95 * earlier
        (engine,) = second.engines
        assert await tokens_read(engine) - (prompt - cached) < len(LONG)  # the long probe is not repeated

        shutil.copy(model_path("attention"), tmp_path / "new")
        os.replace(tmp_path / "new", model)  # noqa: PTH105
        engine.kill()
        prompt, cached = await usage(client, turn("Yes.", "Go on."), **key)
        assert cached == 0


async def test_a_crash_fails_only_the_reply_in_progress_and_the_next_turn_resumes_from_its_file(launch, tmp_path):
    run = await launch(RunServer(llama_command("-m", model_path("hybrid"), "-c", 32768, "-np", 1), folder=tmp_path))
    async with client_of(run.url) as client:
        earlier, _ = await usage(client, turn())
        await usage(client, talk("A side request, which has the conversation saved.", max_tokens=1))
        async with client.open(turn("Yes.", "Go on.", stream=True, max_tokens=9000, ignore_eos=True)) as response:
            await response.content.readany()
            queued = client.start(talk("This waits for the slot.", max_tokens=1))
            await client.metric_reaches("waiting", 1)
            run.engines[0].kill()
            with pytest.raises(aiohttp.ClientPayloadError):
                await response.read()
        _, cached = await usage(client, turn("Yes.", "Go on."))
        assert cached >= 0.95 * earlier
        assert (await queued).status == 200


async def test_a_router_resumes_after_a_crash_and_kill_9_leaves_not_even_its_children(launch, tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/a.gguf").symlink_to(model_path("attention"))
    run = await launch(RunServer(llama_command("--models-dir", "models", "-c", 8192), folder=tmp_path))
    async with client_of(run.url) as client:
        earlier, _ = await usage(client, turn(model="a"))
        await usage(client, talk("A side request, which has the conversation saved.", model="a", max_tokens=1))
        run.engines[0].kill()
        _, cached = await usage(client, turn("Yes.", "Go on.", model="a"))
        assert cached >= 0.95 * earlier
    assert len(run.engines) == 2
    family = psutil.Process(run.process.pid).children(recursive=True)
    run.engines[1].suspend()  # so that it cannot leave of its own accord
    await run.stop(signal.SIGKILL)
    await until(lambda: all(map(has_ended, family)))


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--cache-rom", "1"], "invalid argument: --cache-rom"), (["-m", "absent.gguf"], "absent.gguf")],
)
async def test_a_wrong_command_ends_it_with_the_engines_message(flags, message, tmp_path):
    run = RunServer(llama_command(*flags), folder=tmp_path)
    with pytest.raises(RuntimeError, match="exited"):
        await run.start()
    assert run.process.returncode == 1
    assert message in run.log()


async def test_it_stops_when_its_terminal_is_closed(tmp_path):
    run = RunServer(llama_command("-m", model_path("attention"), "-c", 2048), folder=tmp_path)
    terminal, line = os.openpty()
    process = await asyncio.create_subprocess_exec(*run.command, env=run.env, stdout=line, stderr=line)
    try:
        os.close(line)
        shown = b""
        while b"OpenCode:" not in shown:
            shown += await asyncio.to_thread(os.read, terminal, 65536)
        os.close(terminal)
        process.send_signal(signal.SIGHUP)
        assert await asyncio.wait_for(process.wait(), 20) == 0
    finally:
        if process.returncode is None:
            process.kill()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run", "no engine given"),
        ("run llama-server -m a.gguf", "put -- before"),
        ("run -- ./serve.sh", "name that with --engine"),
        ("run -- ./llama-server -m a.gguf", "cannot run './llama-server': No such file"),
        ("run --admin-key b -- llama-server --api-key a,b", "must differ from each of the engine's keys"),
        ("run -- llama-server --connect", "cannot keep the engine's --connect"),
        ("run -- llama cli -m a.gguf", "name that with --engine"),
        ("run -- llama-server --host a.sock", "one TCP address"),
        ("run -- llama-server --port", "--port needs a value"),
        ("run -- llama-server --port eighty", "--port: expected a whole number"),
    ],
)
def test_a_mistake_is_one_line(words, message, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("milepost.cli.run.start_log", lambda *_: None)  # the log is the whole process's
    for name, value in user_environment(tmp_path).items():
        monkeypatch.setenv(name, value)
    assert main(words.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
