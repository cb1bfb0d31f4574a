"""What `milepost run` makes of SGLang's command line, and how it reaches the server."""

import shlex
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import msgspec
import pytest

from milepost.cli.sidecar import Sidecar
from milepost.config.errors import ConfigError
from tests.cli.test_engine_keys import write
from tests.support.supervised import supervised
from tests.support.wire import chat


@pytest.fixture
def plan(tmp_path):
    with ExitStack() as stack:

        def make(command, **flags):
            return stack.enter_context(closing(Sidecar(shlex.split(command), flags, {"XDG_CACHE_HOME": str(tmp_path)})))

        yield make


def value_of(flag, sidecar):
    words = sidecar.command.words
    assert words.count(flag) == 1
    return words[words.index(flag) + 1]


def config_of(sidecar):
    return msgspec.yaml.decode(Path(value_of("--config", sidecar)).read_bytes())


@pytest.mark.parametrize(
    "command",
    ["sglang serve org/m", "sglang serve --tp 2 --model org/m", "python -m sglang.launch_server --model-path=org/m"],
)
def test_sglang_is_recognised_and_gets_counts_and_a_key_that_others_cannot_see(plan, command):
    sidecar = plan(command)
    assert (sidecar.backend.engine, sidecar.model, sidecar.settings.port) == ("sglang", "org/m", 30000)
    assert "--enable-cache-report" in sidecar.command.words
    assert config_of(sidecar) == {"api-key": sidecar.backend.key}
    assert sidecar.key not in " ".join(sidecar.command.words + sidecar.command.added)


@pytest.mark.parametrize(("flags", "key"), [("", "in-file"), ("--api-key first --api_key=last", "last")])
def test_the_key_and_the_port_of_its_flags_or_its_config_file_become_mileposts(plan, flags, key):
    Path("sglang.yaml").write_text("model-path: org/m\nport: 1234\napi_key: in-file\ntp-size: 2\n")
    sidecar = plan(f"sglang serve --config sglang.yaml {flags}")
    assert (sidecar.model, sidecar.settings.port, sidecar.settings.api_key) == ("org/m", 1234, key)
    assert config_of(sidecar) == {"model-path": "org/m", "tp-size": 2, "api-key": sidecar.key}
    assert key not in " ".join(sidecar.command.words)


def test_a_script_keeps_its_own_config_file_unless_clients_need_a_key(plan):
    assert "--config" not in plan("./start.sh", engine="sglang").command.words
    assert "api-key" in config_of(plan("./start.sh", engine="sglang", **{"api-key": "secret"}))


def test_a_second_way_in_is_refused(plan):
    with pytest.raises(ConfigError, match="--grpc-port"):
        plan("sglang serve m --grpc-port 50051")


# It stands in for `sglang serve`: its flags beat its config file.
SGLANG = """
import argparse, pathlib, msgspec
from aiohttp import web

parser = argparse.ArgumentParser()
for flag in ("--host", "--port", "--config"):
    parser.add_argument(flag)
given, _ = parser.parse_known_args()
key = msgspec.yaml.decode(pathlib.Path(given.config).read_bytes())["api-key"]

async def answer(request):
    if request.headers.get("Authorization") != f"Bearer {key}":
        return web.Response(status=401)
    return web.json_response({"data": [{"id": "mock"}]})

app = web.Application()
app.router.add_route("*", "/{path:.*}", answer)
web.run_app(app, host=given.host, port=int(given.port))
"""


@pytest.mark.real
async def test_sglang_is_started_once_and_serves_through_its_private_key(log):
    async with supervised([sys.executable, write("sglang", SGLANG), "serve", "mock"], engine="sglang") as run:
        assert (await run.client.post(chat())).status == 200
    assert not [record for record in log if "again" in record["event"]]
