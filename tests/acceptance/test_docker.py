"""The Compose files, as Compose itself reads them, with each service as a process on loopback."""

import json
import re
import subprocess
import sys
import tomllib
from contextlib import AsyncExitStack
from itertools import pairwise
from pathlib import Path

import aiohttp
import pytest
from yarl import URL

from rig.engines import PagedCache, VllmEngine
from rig.make_models import model_path
from rig.redis_servers import RedisServer, until
from rig.servers import MILEPOST, Server
from rig.tools import ROOT, find_program, llama_server

FILES = sorted(path.name for path in (ROOT / "docker").glob("compose*.yaml"))
USER = {
    "MILEPOST_ADMIN_KEY": "sesame",
    "MILEPOST_BACKEND": "http://own:8080",
    "MODEL_FILE": "/m.gguf",
    "MODEL_DIR": "/m",
    "CONTEXT": "4096",
}


def compose_config(name, env):
    command = [find_program("docker-compose"), "-f", ROOT / "docker" / name, "config", "--format", "json"]
    return subprocess.run(command, env=env, capture_output=True, text=True)


def services(name):
    return json.loads(compose_config(name, USER).stdout)["services"]


def backend_tables():
    return json.loads(compose_config("compose.gpu.yaml", USER).stdout)["configs"]["backends"]["content"]


@pytest.fixture
async def stack():
    async with AsyncExitStack() as entered:
        yield entered


def test_the_dockerfile_passes_hadolint():
    linted = subprocess.run([Path(sys.executable).with_name("hadolint"), ROOT / "Dockerfile"], capture_output=True)
    assert linted.returncode == 0, linted.stdout


@pytest.mark.real
@pytest.mark.parametrize("name", FILES)
def test_compose_publishes_only_milepost_on_loopback_and_requires_an_admin_key(name):
    published = {
        service: [port["host_ip"] for port in each["ports"]]
        for service, each in services(name).items()
        if "ports" in each
    }
    assert published == {"milepost": ["127.0.0.1"]}
    assert "MILEPOST_ADMIN_KEY" in compose_config(name, USER | {"MILEPOST_ADMIN_KEY": ""}).stderr


@pytest.mark.real
def test_the_gpu_file_tells_milepost_the_cache_flags_that_it_gives_the_engines():
    described = services("compose.gpu.yaml")
    for table in tomllib.loads(backend_tables())["backend"]:
        flags = dict(pairwise(described[URL(table.pop("url")).host]["command"]))
        assert table.pop("kv-unified") == ("--kv-unified" in flags)
        assert table == {key: int(flags[f"--{key}"]) for key in ("cache-ram", "ctx-checkpoints", "batch-size")}


@pytest.mark.parametrize("name", FILES)
async def test_each_compose_file_s_command_and_environment_serve_a_chat_and_show_its_chain(
    name, ram, stack, launch, llama, tmp_path
):
    described = services(name)
    (tmp_path / "checkpoints").mkdir()
    places = {"/checkpoints": tmp_path / "checkpoints", "/state": tmp_path / "state", "0.0.0.0": "127.0.0.1"}
    places["/model.gguf"] = model_path("hybrid").absolute()
    places |= {"/slots": ram, "/backends.toml": tmp_path / "backends.toml"}

    def here(word):
        return re.sub("|".join(map(re.escape, places)), lambda found: str(places[found[0]]), word)

    if "redis" in described:
        places["redis:6379"] = (await launch(RedisServer(*described["redis"]["command"][1:], folder=tmp_path))).name
    if name == "compose.yaml":
        places["own:8080"] = (await llama("hybrid")).name
    if "vllm" in described:
        vllm = await stack.enter_async_context(VllmEngine(PagedCache()))
        places["vllm:8000"] = f"127.0.0.1:{vllm.port}"
    for engine in (service for service in described if service.startswith("llama")):
        program, libraries = llama_server()
        command = [program, *map(here, described[engine]["command"]), "-t", 1]
        places[f"{engine}:8080"] = (await launch(Server(command, tmp_path, label=engine, env=libraries))).name
    if name == "compose.gpu.yaml":
        places["/backends.toml"].write_text(here(backend_tables()))
    from_image = dict(re.findall(r"(MILEPOST_\w+)=(\S+)", (ROOT / "Dockerfile").read_text()))
    env = {key: here(value) for key, value in (from_image | described["milepost"]["environment"]).items()}
    command = [MILEPOST, *map(here, described["milepost"]["command"])]
    proxy = await launch(Server(command, tmp_path, label="milepost", ready_path="/readyz", env=env))

    async with aiohttp.ClientSession(proxy.url) as http:

        async def admin(path):
            return await (await http.get(f"/admin/{path}", headers={"x-api-key": "sesame", "Host": "nas:8800"})).json()

        body = {"messages": [{"role": "user", "content": "How far is the next milepost?"}], "max_tokens": 4}
        assert (await http.post("/v1/chat/completions", json=body)).status == 200
        assert (await http.get("/admin/chains")).status == 401

        async def listed():
            return (await admin("chains"))["items"]

        await until(listed)

        async def keeps_its_state_as_described():  # a slow answer from Redis has it offline for a moment
            return (await admin("stats"))["state"] == ("shared" if "redis" in described else "local")

        await until(keeps_its_state_as_described)
        if name == "compose.gpu.yaml":

            async def saving():
                return all("save_restore" in backend["abilities"] for backend in (await admin("backends"))["items"])

            await until(saving)
