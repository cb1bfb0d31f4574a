"""What is particular to the Compose file for vLLM: its private network, and a GPU for each replica."""

import json
import os
import subprocess
from contextlib import ExitStack

import pytest

from rig.tools import find_program
from tests.acceptance.test_docker import USER, compose_config, services

pytestmark = pytest.mark.real

FILE = "compose.vllm.yaml"


def test_the_engines_are_only_on_an_internal_network():
    described = json.loads(compose_config(FILE, USER).stdout)
    vllm, milepost = described["services"]["vllm"], described["services"]["milepost"]
    (network,) = vllm["networks"]
    assert described["networks"][network]["internal"]
    assert set(milepost["networks"]) == {network, "default"}  # a port on an internal network alone is not published
    assert not vllm.keys() & {"ports", "network_mode", "container_name"}

    flags = dict(flag.split("=", 1) for flag in vllm["command"] if "=" in flag)
    assert "--kv-events-config" not in flags  # they hold prompts, and one Milepost gains nothing from them
    assert "--enable-scale-out" in vllm["command"]  # or it gives the tokens of chats only
    assert f"dns+http://vllm:{flags['--port']}" in milepost["command"]


def test_each_replica_takes_a_gpu_of_its_own_and_one_too_many_says_so(tmp_path):
    find_program("flock")
    for name, script in {"nvidia-smi": "echo 0; echo 1", "vllm": 'echo "$CUDA_VISIBLE_DEVICES $1 $2"; cat'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    vllm = services(FILE)["vllm"]
    words = [*vllm["entrypoint"], *vllm["command"]]
    command = [word.replace("$$", "$").replace("/gpu-locks", str(tmp_path)) for word in words]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}

    with ExitStack() as stack:
        said = [stack.enter_context(subprocess.Popen(command, env=env, **pipes)).stdout.readline() for _ in range(3)]
    assert said == ["0 serve /model\n", "1 serve /model\n", "No GPU is free. Lower --scale.\n"]
