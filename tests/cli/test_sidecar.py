"""What `milepost run` makes of an engine's command line."""

import os
import shlex
from pathlib import Path

import pytest

from milepost.cli.model_folder import ModelFolder
from milepost.cli.sidecar import Sidecar


@pytest.fixture
def plan(tmp_path):
    def make(command, flags=None, **variables):
        homes = {"XDG_CACHE_HOME": str(tmp_path), "XDG_CONFIG_HOME": str(tmp_path)}
        sidecar = Sidecar(shlex.split(command), flags or {}, homes | variables)
        sidecar.close()
        return sidecar

    return make


def test_the_engines_public_flags_become_mileposts_however_they_are_given(plan):
    Path("keys").write_text("# ours\nsecret\n")
    sidecar = plan(
        "llama-server -m a.gguf --port=8081 --api_key_file keys --ssl-cert-file c.pem",
        LLAMA_ARG_HOST="::1",
        LLAMA_ARG_PORT="1",
        MILEPOST_ADMIN_KEY="admin",
    )
    settings, command = sidecar.settings, sidecar.command
    assert (settings.host, settings.port, settings.api_key) == ("::1", 8081, "secret")
    assert settings.tls_cert == Path("c.pem")
    assert command.words[:5] == ["llama-server", "-m", "a.gguf", "--host", "127.0.0.1"]
    assert not {"LLAMA_ARG_HOST", "LLAMA_ARG_PORT", "MILEPOST_ADMIN_KEY"} & command.environ.keys()
    assert command.environ["LLAMA_API_KEY"] == settings.backends[0].key != "secret"


@pytest.mark.parametrize(("command", "port"), [("llama-server", 9931), ("vllm serve m", 8000), ("mlx_lm.server", 8080)])
def test_a_command_with_no_port_is_served_where_its_clients_already_look(plan, command, port):
    assert plan(command).settings.port == port


def test_mileposts_own_flag_beats_the_engines(plan):
    assert plan("llama-server --port 1", {"port": "2"}).settings.port == 2


@pytest.mark.parametrize(
    ("flags", "variables"),
    [
        ("-ctxcp 5", {}),
        ("--swa_checkpoints 5", {}),
        ("--ctx-checkpoints=5", {}),
        ("", {"LLAMA_ARG_CTX_CHECKPOINTS": "5"}),
    ],
)
def test_a_flag_that_the_user_set_is_read_and_not_added(plan, flags, variables):
    sidecar = plan(f"llama-server -m a.gguf {flags}", **variables)
    assert sidecar.backend.options["ctx_checkpoints"] == 5
    assert "checkpoints" not in str(sidecar.command.added)


def test_the_engines_config_file_counts_as_set(plan, tmp_path):
    (tmp_path / "llama.cpp").mkdir()
    (tmp_path / "llama.cpp/config.ini").write_text("ctx-checkpoints = 5 ; few\n[*]\nnp = 2\nno-cache-idle-slots = on\n")
    options = plan("llama-server -m a.gguf").backend.options
    assert (options["ctx_checkpoints"], options["kv_unified"], options["cache_idle_slots"]) == (5, False, False)


@pytest.mark.parametrize(("flags", "unified"), [("", True), ("-no-kvu", True), ("-np 2", False), ("-np 2 -kvu", True)])
def test_the_pool_is_unified_as_the_engine_decides_it(plan, flags, unified):
    assert plan(f"llama-server -m a.gguf {flags}").backend.options["kv_unified"] is unified


def test_a_wrappers_flags_are_not_the_engines_and_a_script_hides_them(plan):
    assert "batch_size" not in plan("wrapper -b 7 llama-server -m a.gguf").backend.options
    script = plan("./serve.sh -m a.gguf", {"engine": "llama.cpp"})
    assert (script.backend.options, script.backend.command) == ({}, ())
    assert "--slot-save-path" in script.command.words


def test_the_users_own_slot_folder_is_kept_and_no_store_means_no_folder(plan):
    own = plan("llama-server -m a.gguf --slot-save-path slots")
    assert own.settings.checkpoint_dir == Path("slots")
    assert own.command.words.count("--slot-save-path") == 1
    assert "--slot-save-path" not in plan("llama-server -m a.gguf", {"steer": "hints"}).command.words


@pytest.mark.parametrize("program", ["llama-server", "./serve.sh"])
@pytest.mark.parametrize("steer", ["store", "hints"])
def test_tenants_get_an_engine_with_no_prompt_cache_and_slots_that_can_be_erased(plan, program, steer):
    sidecar = plan(f"{program} -m a.gguf", {"tenant": ["ann=hers"], "steer": steer, "engine": "llama.cpp"})
    assert {"--cache-ram 0", f"--slot-save-path {sidecar.folder.path}"} <= {*sidecar.command.added}
    assert sidecar.backend.options["cache_ram"] == 0


def test_the_users_own_prompt_cache_is_kept_even_with_tenants(plan):
    assert plan("llama-server -cram 64", {"tenant": ["ann=hers"]}).backend.options["cache_ram"] == 64
    assert "--cache-ram" not in plan("llama-server", {"api-key": "one"}).command.words


def test_vllm_gets_a_key_its_counts_and_a_private_socket(plan):
    sidecar = plan("vllm serve some/model --api-key secret --port 8000")
    command = sidecar.command
    assert (sidecar.settings.api_key, sidecar.settings.port, sidecar.settings.steer) == ("secret", 8000, "hints")
    assert {"--enable-prompt-tokens-details", "--uds"} <= {*command.words}
    assert (command.environ["VLLM_HOST_IP"], command.environ["VLLM_API_KEY"]) == ("127.0.0.1", sidecar.backend.key)


def test_mlx_lm_is_found_as_a_module_and_its_cache_size_is_read(plan):
    backend = plan("python -m mlx_lm.server --model m --prompt-cache-size 3").backend
    assert (backend.engine, backend.options) == ("mlx-lm", {"prompt_cache_size": 3})


def fill(folder, **ages):
    for name, age in ages.items():
        path = folder.path / f"milepost-0-{name}.bin"
        path.write_bytes(bytes(100))
        os.utime(path, (1000 - age, 1000 - age))


def test_idle_models_lose_their_oldest_files_to_keep_within_one_budget(tmp_path):
    idle, running = ModelFolder(tmp_path, "a"), ModelFolder(tmp_path, "b")
    fill(idle, marker=9, old=5, older=6, new=1)
    idle.close()
    assert running.share_of(1000) == 600
    assert running.share_of(500) == 300
    assert {path.name for path in idle.path.glob("*.bin")} == {"milepost-0-marker.bin", "milepost-0-new.bin"}


def test_running_models_share_the_budget_and_never_touch_each_others_files(tmp_path):
    first, second = ModelFolder(tmp_path, "a"), ModelFolder(tmp_path, "a")
    fill(first, one=1, two=2, three=3)
    assert (first.share_of(400), second.share_of(400)) == (200, 100)
    assert len(list(first.path.glob("*.bin"))) == 3
