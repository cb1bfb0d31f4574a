"""This module runs a real SGLang on the CPU, on the attention model of `hf_models`, under `milepost run`."""

import sys
from pathlib import Path

from rig.hf_models import hf_model_path
from rig.run_server import RunServer
from rig.servers import LOOPBACK, Argument
from rig.tools import SGLANG, installed_program

CACHE_TOKENS = 4096
FLAGS = (
    "--served-model-name=tiny",
    "--device=cpu",
    "--attention-backend=torch_native",
    "--disable-overlap-schedule",
    "--disable-decode-cuda-graph",
    "--disable-prefill-cuda-graph",
    "--grammar-backend=none",
    f"--max-total-tokens={CACHE_TOKENS}",
    f"--context-length={CACHE_TOKENS}",
    "--mem-fraction-static=0.5",
    "--watchdog-timeout=900",
    "--skip-server-warmup",
    "--sleep-on-idle",
)
ENVIRONMENT = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": LOOPBACK,
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "PYTHONPATH": "",
    "PYTHONDONTWRITEBYTECODE": "",  # it is installed uncompiled, so the first start compiles for the rest
}


class SglangRun(RunServer):
    """This is `milepost run FLAGS -- python -m sglang.launch_server`, with its model named "tiny".

    It has one rank, since the ports at which several meet would listen on every interface.
    """

    start_seconds = 900

    def __init__(self, *flags: Argument, folder: Path) -> None:
        python = installed_program(SGLANG, "python", make_target="sglang")
        # A file in place of the port at which even one rank would meet itself.
        variables = {**ENVIRONMENT, "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/rendezvous"}
        command: list[Argument] = ["env", *(f"{name}={value}" for name, value in variables.items())]
        command += [python, "-m", "sglang.launch_server", "--model-path", hf_model_path("attention"), *FLAGS]
        super().__init__(command, *flags, folder=folder)
