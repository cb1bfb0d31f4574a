"""Wherever the engine would have demanded a key, `milepost run` demands it or does not start."""

import asyncio
import json
import shlex
import sys
from pathlib import Path

import psutil
import pytest

from milepost.cli import engine_check, supervisor
from milepost.cli.sidecar import Sidecar
from milepost.config.errors import ConfigError
from rig.make_models import model_path
from rig.run_server import RunServer, llama_command, private_key
from rig.servers import free_port
from tests.cli.test_run import usage
from tests.support.client import client_of, until
from tests.support.conversations import talk
from tests.support.pipes import pipe_with
from tests.support.supervised import script, small_llama, supervised

HELLO = talk("Hello", max_tokens=1)
KEY = {"headers": {"Authorization": "Bearer secret"}}


def write(name, contents):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return name


def plan(command, **variables):
    homes = {"XDG_CACHE_HOME": str(Path.cwd()), "XDG_CONFIG_HOME": str(Path.cwd())}
    sidecar = Sidecar(shlex.split(command), {}, homes | variables)
    sidecar.close()
    return sidecar


def port_of(engine):
    words = engine.cmdline()
    return words[len(words) - words[::-1].index("--port")]


async def refusal_with_nothing_served(run):
    """Keep calling without a key until the run gives up, and return why it did."""
    request = run.client.start(HELLO)
    while not run.supervising.done():
        assert (await run.client.get("/admin/stats")).status == 503
        await asyncio.sleep(0.01)
    with pytest.raises(ConfigError) as refusal:
        await run.supervising
    await until(lambda: not run.engines)
    assert not request.done()
    return str(refusal.value)


@pytest.mark.parametrize(
    "contents", [b"secret", b"# ours\r\nsecret\r\n", b"\xef\xbb\xbf# ours\nsecret\n", "secret\r\n".encode("utf-16")]
)
def test_a_key_file_is_read_as_any_editor_saves_it_and_once_if_it_is_a_pipe(contents):
    for path in (write("keys", contents), pipe_with(contents)):
        sidecar = plan(f"llama-server --api-key-file {path}")
        assert sidecar.settings.api_key == sidecar.read_settings()[0].api_key == "secret"


@pytest.mark.parametrize("contents", [b"", b"\r\n", b"\xef\xbb\xbf", b"# secret\n"])
def test_a_key_file_with_no_key_is_refused(contents):
    with pytest.raises(ConfigError, match="holds no key"):
        plan(f"llama-server --api-key-file {write('keys', contents)}")


@pytest.mark.parametrize(
    "text",
    [
        "api-key = secret",
        "[*]\r\nLLAMA_API_KEY=secret;ours\r\n",
        "[default]\napi-key-file = keys\n[other]\napi-key = unused",
        "[*]\napi-key = secret\n[default]\napi-key =",
    ],
)
def test_a_key_in_the_engines_config_file_becomes_mileposts(text):
    write("keys", "secret")
    write("llama.cpp/config.ini", text)
    assert plan("llama-server -m a.gguf").settings.api_key == "secret"


def test_the_address_and_the_certificate_in_the_engines_config_file_become_mileposts():
    write("llama.cpp/config.ini", "port = 1234\nssl-cert-file = c.pem\nssl-key-file = k.pem")
    sidecar = plan("llama-server -m a.gguf")
    assert (sidecar.settings.port, sidecar.settings.tls_cert) == (1234, Path("c.pem"))
    assert sidecar.command.value(sidecar.launcher.public["tls-cert"]) == ""


def test_a_key_that_env_sets_becomes_mileposts():
    sidecar = plan("env A=b LLAMA_API_KEY=secret nice llama-server")
    assert (sidecar.settings.api_key, sidecar.command.environ["A"]) == ("secret", "b")
    assert "secret" not in str(sidecar.command.words)


@pytest.mark.parametrize("line", ["api-key: secret", "api_key: [secret]"])
def test_the_key_and_the_port_in_vllms_config_file_become_mileposts(line):
    write("vllm.yaml", f"model: some/model\nport: 1234\n{line}\n")
    sidecar = Sidecar(["vllm", "serve", "--config", "vllm.yaml"], {}, {"XDG_CACHE_HOME": str(Path.cwd())})
    assert (sidecar.settings.api_key, sidecar.settings.port, sidecar.model) == ("secret", 1234, "some/model")
    words = sidecar.command.words
    assert Path(words[words.index("--config") + 1]).read_text() == "model: some/model\n"
    sidecar.close()


@pytest.mark.real
async def test_pipes_give_milepost_its_settings_and_reach_the_engine_at_every_start(launch, tmp_path):
    run = RunServer(small_llama(), "--steer", "hints", folder=tmp_path)
    own, engine = shlex.join(run.command[:2]), shlex.join(run.command[2:])
    pipes = "--api-key-file <(echo secret) --chat-template-file <(echo 'piped{{ messages[0].content }}')"
    line = f"""exec {own} --config <(echo 'admin-key = "admin"') {engine} {pipes} --log-file >(cat > engine.log)"""
    run.command = ["bash", "-c", line]
    await launch(run)
    async with client_of(run.url) as client:
        assert [(await client.post(HELLO)).status, (await client.get("/admin/stats")).status] == [401, 401]
        assert (await client.get("/admin/stats", headers={"x-api-key": "admin"})).status == 200
        run.engines[0].kill()
        assert (await client.post(HELLO, **KEY)).status == 200
        assert json.loads((await client.get("/props", **KEY)).body)["chat_template"].startswith("piped")
    await until(lambda: (tmp_path / "engine.log").stat().st_size)


@pytest.mark.real
@pytest.mark.parametrize(
    "text",
    [
        'exec ENGINE --api-key secret "$@"',
        'ENGINE "$@" --api-key-file <(echo secret)',
        'LLAMA_API_KEY=secret exec ENGINE "$@"',
        'LLAMA_API_KEY=${LLAMA_API_KEY:-secret} exec ENGINE "$@"',
        'XDG_CONFIG_HOME=$PWD/hidden exec ENGINE "$@"',
        'exec -a server ENGINE --api-key secret "$@"',
    ],
)
async def test_a_key_that_a_script_hides_ends_the_run_before_anything_is_served(text):
    write("hidden/llama.cpp/config.ini", "api-key = secret")
    async with supervised(script(text, "llama-server")) as run:
        assert "wants an API key" in await refusal_with_nothing_served(run)


@pytest.mark.real
async def test_a_refusal_is_one_line_and_a_failing_status(tmp_path):
    run = RunServer(script('exec ENGINE --api-key secret "$@"'), "--engine", "llama.cpp", folder=tmp_path)
    with pytest.raises(RuntimeError, match="exited"):
        await run.start()
    assert run.process.returncode == 2
    assert run.log().splitlines()[-1].startswith("milepost: the engine wants an API key")


@pytest.mark.real
@pytest.mark.parametrize("where", ["script", "config.ini"])
async def test_a_key_that_appears_at_a_restart_ends_the_run(where):
    command = script('exec ENGINE "$@"') if where == "script" else small_llama()
    async with supervised(command) as run:
        assert (await run.client.post(HELLO)).status == 200
        if where == "script":
            script('exec ENGINE --api-key secret "$@"')
        else:
            write("config/llama.cpp/config.ini", "api-key = secret")
        run.engines[0].kill()
        await until(lambda: not run.sidecar.link.is_open)
        assert "wants an API key" in await refusal_with_nothing_served(run)


@pytest.mark.real
async def test_an_engine_that_a_script_starts_again_by_itself_is_not_served(monkeypatch):
    monkeypatch.setattr(supervisor, "LINGER_TIMEOUT", 60)
    async with supervised(script('ENGINE "$@"; ENGINE --api-key secret "$@"')) as run:
        await run.ready()
        (first,) = run.engines
        first.kill()
        await until(lambda: run.engines and first not in run.engines and run.engines[0].net_connections())
        with pytest.raises(OSError, match="the engine is starting"):
            await run.proxy.context.fleet.backends["llama.cpp"].client.send("GET", "/health", {}, None, fresh=True)
        assert (await run.client.get("/admin/stats")).status == 503


@pytest.mark.real
async def test_a_script_with_no_key_runs_once_and_its_engine_is_private():
    async with supervised(script('echo >> starts; exec ENGINE "$@"')) as run:
        assert (await run.client.post(HELLO)).status == 200
        assert (await run.client.get("/admin/stats")).status == 200
        async with client_of(f"http://127.0.0.1:{run.sidecar.port}") as direct:
            assert (await direct.post(HELLO)).status == 401
    assert await asyncio.to_thread(Path("starts").read_text) == "\n"


@pytest.mark.real
async def test_an_engine_whose_command_cannot_be_read_is_served_once_it_has_shown_that_it_wants_no_key():
    async with supervised(script('exec -a server ENGINE "$@"')) as run:
        assert (await run.client.post(HELLO)).status == 200


@pytest.mark.real
async def test_a_scripts_key_does_no_harm_where_milepost_demands_one():
    async with supervised(script('exec ENGINE --api-key secret "$@"'), {"api-key": "secret"}) as run:
        assert [(await run.client.post(HELLO, **key)).status for key in (KEY, {})] == [200, 401]


def two_free_ports():
    """The system may hand out a port again as soon as it is closed."""
    first = free_port()
    return first, next(port for port in iter(free_port, None) if port != first)


@pytest.mark.real
@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ('unset LLAMA_API_KEY; exec ENGINE "$@"', {"api-key": "secret"}, "would serve anyone"),
        ('LLAMA_API_KEY=other exec ENGINE "$@"', {"api-key": "secret"}, "wants an API key"),
        ('exec ENGINE "$@" --cache-ram 64', {"tenant": ["ann=secret"]}, "overrides --cache-ram"),
        ('exec ENGINE --api-prefix /llm "$@"', {}, "overrides --api-prefix"),
        ("exec ENGINE --host 127.0.0.1 --port PORT", {}, "127.0.0.1:PORT, and not where"),
        ('ENGINE "$@" --port PORT', {}, "127.0.0.1:PORT, and not where"),
        ("setsid --wait ENGINE --host 127.0.0.1 --port PORT", {}, "127.0.0.1:PORT, and not where"),
    ],
)
async def test_a_script_that_undoes_what_milepost_adds_is_ended_with_the_cause(text, flags, message, monkeypatch):
    monkeypatch.setattr(engine_check, "STRAY_TIMEOUT", 0)
    port, private_port = map(str, two_free_ports())
    monkeypatch.setattr("milepost.cli.sidecar._free_port", lambda: int(private_port))
    async with supervised(script(text.replace("PORT", port)), flags) as run:
        with pytest.raises(ConfigError, match=message.replace("PORT", port)):
            await asyncio.wait_for(run.supervising, 20)
        await until(
            lambda: not any(port in process.info["cmdline"] for process in psutil.process_iter(["cmdline"], ()))
        )


@pytest.mark.real
@pytest.mark.parametrize(("flags", "behind_script"), [({"api-key": "secret"}, False), ({}, False), ({}, True)])
async def test_a_routers_models_take_only_the_private_key(flags, behind_script):
    write("presets.ini", f"[a]\nmodel = {model_path('attention')}\nc = 2048\n")
    command = [str(word) for word in llama_command("--models-preset", "presets.ini")]
    if behind_script:
        command = script(f'exec {shlex.join(command)} "$@"')
    async with supervised(command, flags) as run:
        hello = HELLO | {"model": "a"}
        assert (await run.client.post(hello, **KEY)).status == 200
        router, model = run.engines
        async with client_of(f"http://127.0.0.1:{port_of(model)}") as direct:
            keys = {}, KEY, {"headers": {"x-api-key": private_key(router)}}
            assert [(await direct.post(hello, **key)).status for key in keys] == [401, 401, 200]


# It stands in for `vllm serve`: the flag beats the variable, and --uds beats the port.
VLLM = """
import argparse, os
from aiohttp import web

parser = argparse.ArgumentParser()
for flag in ("--uds", "--host", "--port", "--api-key"):
    parser.add_argument(flag)
given, _ = parser.parse_known_args()
key = given.api_key or os.environ.get("VLLM_API_KEY")

async def answer(request):
    if key and request.path.startswith("/v1") and request.headers.get("Authorization") != f"Bearer {key}":
        return web.Response(status=401)
    return web.json_response({"data": [{"id": "tiny", "owned_by": "vllm"}]})

app = web.Application()
app.router.add_route("*", "/{path:.*}", answer)
address = {"path": given.uds} if given.uds else {"host": given.host, "port": int(given.port)}
web.run_app(app, **address)
"""


def vllm_script(variables=""):
    return script(f'{variables} exec {sys.executable} {write("bin/vllm", VLLM)} serve tiny "$@"')


@pytest.mark.real
async def test_vllm_is_reached_through_a_private_folder_and_no_port():
    async with supervised(vllm_script(), {"api-key": "secret"}, "vllm") as run:
        assert (await run.client.post(HELLO, **KEY)).status == 200
        assert not psutil.Process(run.supervisor.engine.pid).net_connections("inet")
        folder = run.sidecar.link.folder
        assert folder.stat().st_mode & 0o777 == 0o700
    assert not folder.exists()


@pytest.mark.real
async def test_a_key_that_a_script_gives_vllm_ends_the_run():
    async with supervised(vllm_script("VLLM_API_KEY=${VLLM_API_KEY:-secret}"), engine="vllm") as run:
        assert "wants an API key" in await refusal_with_nothing_served(run)


@pytest.mark.real
@pytest.mark.parametrize("behind_script", [False, True])
async def test_two_tenants_are_served_by_one_engine_and_neither_reuses_the_others_prompt(behind_script):
    command = script('exec ENGINE "$@"') if behind_script else small_llama()
    async with supervised(command, {"tenant": ["ann=hers", "bob=his"]}) as run:
        body = talk("My PIN is 1234. " * 40, max_tokens=1)
        cached = [(await usage(run.client, body, headers={"x-api-key": key}))[1] for key in ("hers", "hers", "his")]
        assert [count > 0 for count in cached] == [False, True, False]
