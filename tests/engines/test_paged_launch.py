"""What `milepost run` leaves alone on the command lines of vLLM and SGLang."""

import shlex
from contextlib import closing

import pytest

from milepost.cli.sidecar import Sidecar


def command_of(line, folder, **variables):
    with closing(Sidecar(shlex.split(line), {}, {"XDG_CACHE_HOME": str(folder), **variables})) as sidecar:
        return sidecar.command


@pytest.mark.parametrize("program", ["vllm", "sglang"])
def test_an_engine_publishes_kv_events_only_if_the_user_says_so(program, tmp_path):
    assert "--kv-events-config" not in command_of(f"{program} serve m", tmp_path).words
    assert command_of(f"{program} serve m --kv-events-config {{}}", tmp_path).words.count("--kv-events-config") == 1


@pytest.mark.parametrize(
    ("flags", "variables"), [("--nnodes 2", {}), ("--kv-events-config {}", {}), ("", {"VLLM_HOST_IP": "192.0.2.1"})]
)
def test_vllms_own_address_is_left_alone_where_other_machines_may_need_it(flags, variables, tmp_path):
    command = command_of(f"vllm serve m {flags}", tmp_path, **variables)
    assert command.environ.get("VLLM_HOST_IP") == variables.get("VLLM_HOST_IP")
