"""What `milepost run` reads from a llama.cpp command before it starts it: the port, the program and the batch."""

import shlex
import shutil
from pathlib import Path

import pytest

from milepost.cli.sidecar import Sidecar
from milepost.engines.launch import Command
from milepost.engines.llamacpp.launch import LlamaLauncher
from rig.tools import llama_server

WINDOW = b"GGUF gemma3.attention.sliding_window"
PLAIN = b"GGUF llama.block_count"


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def make(command, flags=None, **variables):
        homes = dict.fromkeys(("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME", "PATH"), str(tmp_path))
        sidecar = Sidecar(shlex.split(command), flags or {}, homes | variables)
        sidecar.close()
        return sidecar

    return make


def write(name, contents):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(contents)


@pytest.mark.parametrize(("old", "port"), [(False, 9931), (True, 8080)])
@pytest.mark.real
def test_the_default_port_is_the_one_that_this_build_names(plan, monkeypatch, old, port):
    monkeypatch.setattr(LlamaLauncher, "default_port", 1)
    program, variables = llama_server(old)
    assert plan(f"{program} -m a.gguf", {"steer": "hints"}, **variables).settings.port == port


@pytest.mark.real
def test_a_script_is_not_run_for_its_port_which_is_that_of_the_engine_on_the_path(plan):
    write("start.sh", b"#!/bin/sh\necho > ran\n")
    Path("start.sh").chmod(0o755)
    on_path = str(Path(llama_server(old=True)[0]).parent)
    assert plan("./start.sh", {"engine": "llama.cpp"}, PATH=on_path).settings.port == 8080
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("flags", "port"),
    [
        ("--fim-qwen-1.5b-default", 8012),
        ("--gpt-oss-20b-default", 8013),
        ("--fim-qwen-7b-spec --port 1", 1),
        ("--port 1 --embd-gemma-default", 8011),
        ("--spec-default --port 1", 1),
    ],
)
def test_a_flag_that_stands_for_a_model_sets_the_port_in_its_turn(plan, flags, port):
    sidecar = plan(f"llama-server {flags}", LLAMA_ARG_PORT="2")
    assert sidecar.settings.port == port
    assert (sidecar.model == "router") == flags.startswith("--spec")


@pytest.mark.parametrize("start", ["llama serve", "nice ./llama server", "conda run -n llama llama-server"])
def test_llama_serve_is_the_server_and_gets_its_flags_after_the_command(plan, start):
    shutil.copy(shutil.which("true"), "llama")
    sidecar = plan(f"{start} -m a.gguf -np 2 --port 1")
    assert sidecar.command.program == start.split()
    assert (sidecar.settings.port, sidecar.backend.options["kv_unified"]) == (1, False)


def test_a_running_llama_serve_is_recognised_and_llamas_other_commands_are_not():
    assert LlamaLauncher.of_process(["/bin/llama", "serve", "--port", "1"], {}).port() == "1"
    assert LlamaLauncher.of_process(["/bin/llama", "cli", "--port", "1"], {}) is None


@pytest.mark.parametrize(
    ("command", "origins", "hosts"),
    [
        ("llama-server", (), ()),
        ("llama-server --cors-origins localhost", (), ()),
        ("llama-server --cors-origins *", ("*",), ()),
        ("llama-server --cors-origins 'https://A.b, http://c.d:1'", ("https://a.b", "http://c.d:1"), ("a.b", "c.d")),
        ("""vllm serve m --allowed-origins '["https://a.b"]'""", ("https://a.b",), ("a.b",)),
    ],
)
def test_the_pages_that_the_engine_is_told_to_take_are_taken_besides_mileposts_own(plan, command, origins, hosts):
    settings = plan(command, {"allow-origin": ["https://own.example"]}).settings
    assert (settings.allowed_origins, settings.allowed_hosts) == (("https://own.example", *origins), hosts)


@pytest.mark.parametrize(
    ("flags", "owners", "users"),
    [
        ({}, "a", [("key-2", "b"), ("key-3", "c")]),
        ({"user": ["ann=b"]}, "a", [("ann", "b"), ("key-3", "c")]),
        ({"tenant": ["ann=c"]}, "a", [("key-2", "b")]),
        ({"api-key": "own"}, "own", []),
    ],
)
def test_of_several_keys_the_first_is_the_owners_and_the_others_are_users(plan, flags, owners, users):
    write("keys", b"b\r\nc\r\na\r\n")
    sidecar = plan("llama-server --api-key a,b --api-key-file keys", flags)
    for settings in (sidecar.settings, sidecar.read_settings()[0]):
        assert (settings.api_key, [(user.name, user.key) for user in settings.users]) == (owners, users)


def test_a_prefix_in_the_engines_config_file_becomes_mileposts(plan):
    write("llama.cpp/config.ini", b"api-prefix = /llm/")
    sidecar = plan("llama-server")
    assert (sidecar.link.public.api_prefix, "--api-prefix " in sidecar.command.added) == ("/llm", True)


@pytest.mark.parametrize(
    ("flags", "added"),
    [
        ("-m window.gguf", "--batch-size 512"),
        ("-m window.gguf -ub 1024", "--batch-size 1024"),
        ("-m window.gguf -b 2048", None),
        ("-m plain.gguf", None),
        ("-hf some/window:Q4_0", "--batch-size 512"),
        ("-hf some/plain:Q4_0", None),
        ("-hf some/absent", "--batch-size 512"),
        ("-m plain.gguf -mu http://127.0.0.1/a.gguf", "--batch-size 512"),
        ("-ub 64 --gpt-oss-20b-default", "--batch-size 2048"),
        ("--models-dir models", "--batch-size 512"),
        ("--models-preset plain.ini", "LLAMA_ARG_BATCH=512"),
        ("--models-preset embedder.ini", None),
    ],
)
def test_the_batch_is_one_physical_batch_unless_the_model_is_seen_to_have_no_window(plan, flags, added):
    for name, contents in (("window", WINDOW), ("plain", PLAIN)):
        write(f"{name}.gguf", contents)
        write(f"huggingface/hub/models--some--{name}/snapshots/0/model.gguf", contents)
    write("plain.ini", b"[a]\nmodel = window.gguf\n")
    write("embedder.ini", b"[a]\r\nembeddings = on\r\nub = 2048\r\n")
    additions = plan(f"llama-server {flags}").command.added
    assert next((words for words in additions if words.startswith(("--batch", "LLAMA_ARG_BATCH"))), None) == added


def test_the_batch_is_limited_without_the_store_too(plan):
    write("window.gguf", WINDOW)
    assert "--batch-size 512" in plan("llama-server -m window.gguf", {"steer": "hints"}).command.added


@pytest.mark.parametrize(
    ("flags", "is_saved"),
    [
        ("-m window.gguf", True),
        ("-m window.gguf -np 2 --kv-unified", True),
        ("--vision-gemma-4b-default", True),
        ("-m plain.gguf -b 2048 -np 2 --swa-full", True),
        ("-m window.gguf -b 2048", False),
        ("-m window.gguf -np 2", False),
        ("-m window.gguf --swa-full", False),
        ("--gpt-oss-20b-default", False),
    ],
)
def test_an_engine_that_the_store_may_refuse_keeps_its_own_caches(plan, monkeypatch, flags, is_saved):
    monkeypatch.setattr(LlamaLauncher, "_help", "--checkpoint-min-step")
    write("window.gguf", WINDOW)
    write("plain.gguf", PLAIN)
    sidecar = plan(f"llama-server {flags}")
    assert ("--ctx-checkpoints" in sidecar.command.arguments) == is_saved
    as_typed = LlamaLauncher(Command(["llama-server", *flags.split()], 1, sidecar.command.environ))
    assert as_typed.can_lend_memory() == is_saved


@pytest.mark.parametrize(
    ("variables", "public"),
    [({"AIP_MODE": "PREDICTION", "AIP_HTTP_PORT": "7"}, 7), ({"AIP_MODE": "PREDICTION"}, 8080)],
)
def test_on_vertex_ai_milepost_takes_the_platform_s_port_and_the_engine_the_private_one(plan, variables, public):
    sidecar = plan("llama-server -m a.gguf --port 1", **variables)
    assert (sidecar.settings.port, sidecar.command.environ["AIP_HTTP_PORT"]) == (public, str(sidecar.port))


def test_the_platform_s_port_counts_only_in_its_mode_for_predictions(plan):
    assert plan("llama-server -m a.gguf --port 1", AIP_MODE="OTHER", AIP_HTTP_PORT="7").settings.port == 1
