"""What `milepost run` makes of `ollama serve`, and of a request's wishes, with no server."""

import os
import stat
from contextlib import closing
from pathlib import Path

import pytest

from milepost.cli.sidecar import Sidecar
from milepost.config.errors import ConfigError
from milepost.engines.base import ModelUse
from milepost.engines.ollama import api
from milepost.engines.ollama.launch import address_in

FOLDER = "LLAMA_ARG_SLOT_SAVE_PATH"


@pytest.fixture
def sidecar_of(tmp_path):
    def make(words=("ollama", "serve"), flags=None, **variables):
        homes = {f"XDG_{name}_HOME": str(tmp_path / name) for name in ("CACHE", "STATE", "CONFIG")}
        return closing(Sidecar(words, flags or {}, {"PATH": os.defpath, **homes, **variables}))

    return make


@pytest.mark.parametrize(
    ("value", "address"),
    [
        ("0.0.0.0", ("0.0.0.0", 11434)),
        (":8000", ("0.0.0.0", 8000)),
        ("localhost:8000", ("localhost", 8000)),
        ("http://localhost", ("localhost", 80)),
        ("https://127.0.0.1:8000/path", ("127.0.0.1", 8000)),
        ("[::1]:8000", ("::1", 8000)),
        ("[::1]", ("::1", 11434)),
        ("::", ("::", 11434)),
        ("localhost:99999", ("localhost", 11434)),
        ("localhost:", ("localhost", 11434)),
    ],
)
def test_its_address_is_read_as_ollama_reads_it(value, address):
    assert address_in(value) == address


@pytest.mark.parametrize(
    ("variables", "flags", "port"),
    [
        ({}, {}, 11434),
        ({"OLLAMA_HOST": ' "127.0.0.1:8000" '}, {}, 8000),
        ({"OLLAMA_HOST": "127.0.0.1:8000"}, {"port": "8001"}, 8001),
    ],
)
def test_milepost_takes_its_address_and_gives_it_a_private_one(sidecar_of, variables, flags, port):
    with sidecar_of(flags=flags, **variables) as sidecar:
        assert (sidecar.settings.host, sidecar.settings.port) == ("127.0.0.1", port)
        assert sidecar.command.words == ["ollama", "serve"]
        assert sidecar.command.environ["OLLAMA_HOST"] == f"127.0.0.1:{sidecar.port}"


def test_the_pages_that_ollama_takes_may_call_milepost(sidecar_of):
    with sidecar_of(OLLAMA_ORIGINS="https://Chat.example,chrome-extension://*") as sidecar:
        assert sidecar.settings.allowed_origins == ("https://chat.example", "chrome-extension://*")


def test_a_command_that_is_no_server_is_refused(sidecar_of):
    with pytest.raises(ConfigError, match="ollama serve"):
        sidecar_of(["ollama", "run", "tiny"])


def test_runners_get_an_empty_folder_that_they_cannot_write_to_and_not_the_stores(sidecar_of):
    with sidecar_of() as sidecar:
        gate = Path(sidecar.command.environ[FOLDER])
        assert not gate.is_relative_to(sidecar.settings.checkpoint_dir)
        assert stat.S_IMODE(gate.stat().st_mode) == 0o500
        assert not list(gate.iterdir())
    assert not gate.exists()


@pytest.mark.parametrize(
    ("flags", "variables", "reason"),
    [
        ({"steer": "hints"}, {}, None),
        ({"tenant": ["a=0123456789abcdef0123"]}, {}, "tenants"),
        ({}, {"OLLAMA_KEEP_ALIVE": "0"}, "unloads"),
        ({}, {"OLLAMA_KEEP_ALIVE": "500ms"}, "unloads"),
    ],
)
def test_runners_get_no_folder_where_nothing_can_be_saved(sidecar_of, flags, variables, reason):
    with sidecar_of(flags=flags, **variables) as sidecar:
        assert FOLDER not in sidecar.command.environ
        why_not = sidecar.link.why_no_saves
        assert reason in why_not.title if reason else why_not is None


def test_a_snap_gets_no_folder_since_its_runners_would_not_find_it_and_would_not_start(sidecar_of, tmp_path):
    (tmp_path / "snap").touch(0o755)
    (tmp_path / "ollama").symlink_to("snap")
    with sidecar_of(PATH=str(tmp_path)) as sidecar:
        assert FOLDER not in sidecar.command.environ


@pytest.mark.parametrize(
    ("value", "seconds"),
    [(0, 0), (0.0, 0), ("0", 0), ("0s", 0), ("1h30m", 5400), ("1.5ms", 0.0015), (-1, None), ("-1m", None)]
    + [(wrong, None) for wrong in (None, "", "soon", False, [0], "0" * 10_000 + "x")],
    ids=lambda value: str(value)[:10],
)
def test_keep_alive_is_read_in_each_of_its_forms(value, seconds):
    assert api.keep_alive_seconds(value) == seconds


@pytest.mark.parametrize(
    ("path", "fields", "use"),
    [
        ("/api/show", {}, ModelUse.NONE),
        ("/api/generate", {"prompt": ""}, ModelUse.LOADS),
        ("/api/generate", {"keep_alive": "0s"}, ModelUse.UNLOADS),
        ("/api/generate", {"prompt": "p", "keep_alive": 0}, ModelUse.RUNS),
        ("/api/chat", {"messages": [], "keep_alive": 0}, ModelUse.UNLOADS),
        ("/api/embed", {"keep_alive": 0}, ModelUse.RUNS),
    ],
)
def test_only_a_request_without_a_prompt_loads_or_unloads(path, fields, use):
    assert api.use_of(path, fields) is use


def test_only_the_options_that_restart_a_runner_call_for_another():
    def wanted(options, path="/api/chat"):
        return api.runner_wanted(path, {"options": options})

    assert wanted({}) == wanted({"temperature": 0}) == wanted("wrong") == wanted({"num_ctx": 8}, "/v1/messages")
    assert wanted({}) != wanted({"num_ctx": 8})
