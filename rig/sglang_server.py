"""This module runs a real SGLang on the CPU, on the attention model of `hf_models`.

It has one rank, since the ports at which several meet would listen on every interface.
"""

import json
import secrets
import signal
import sys
from contextlib import suppress
from pathlib import Path

import aiohttp
import psutil

from rig.hf_models import hf_model_path
from rig.run_server import RunServer
from rig.servers import LOOPBACK, Argument, ServerWithChildren, counter, free_port
from rig.tools import SGLANG, installed_program

CACHE_TOKENS = 4096
MAX_CONTEXT = 16384
START_SECONDS = 900
FLUSH_SECONDS = 30
FLAGS = (
    "--served-model-name=tiny",
    "--device=cpu",
    "--attention-backend=torch_native",
    "--disable-overlap-schedule",
    "--disable-decode-cuda-graph",
    "--disable-prefill-cuda-graph",
    "--grammar-backend=none",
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


def _command(folder: Path, cache_tokens: int) -> list[Argument]:
    python = installed_program(SGLANG, "python", make_target="sglang")
    # A file in place of the port at which even one rank would meet itself.
    rendezvous = f"file://{folder}/rendezvous-{secrets.token_hex(4)}"
    variables = {**ENVIRONMENT, "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": rendezvous}
    command: list[Argument] = ["env", *(f"{name}={value}" for name, value in variables.items())]
    command += [python, "-m", "sglang.launch_server", "--model-path", hf_model_path("attention"), *FLAGS]
    return [*command, f"--max-total-tokens={cache_tokens}", f"--context-length={min(cache_tokens, MAX_CONTEXT)}"]


def shared_memory_files(process: psutil.Process) -> list[Path]:
    """List the files in which an SGLang's scheduler reports its load, which it leaves behind when it stops."""
    return [Path(region.path) for region in process.memory_maps() if region.path.startswith("/dev/shm/sglang_")]


class SglangServer(ServerWithChildren):
    """This is `python -m sglang.launch_server`, with its model named "tiny". `events` publishes KV events."""

    start_seconds = START_SECONDS

    def __init__(self, *flags: Argument, folder: Path, cache_tokens: int = CACHE_TOKENS, events: bool = False) -> None:
        command = [*_command(folder, cache_tokens), "--enable-metrics", "--enable-cache-report"]
        if events:
            endpoints = {name: f"tcp://{LOOPBACK}:{free_port()}" for name in ("endpoint", "replay_endpoint")}
            command += ["--kv-events-config", json.dumps({"publisher": "zmq", "bind": True, **endpoints})]
        super().__init__([*command, *flags], folder, label="sglang")

    async def tokens_read(self) -> int:
        """Return the prompt tokens that it has computed since it started, by its own counter."""
        return round(await counter(self.url, "sglang:realtime_tokens_total", mode="prefill_compute"))

    async def reset_prefix_cache(self) -> None:
        """Empty its cache, as soon as no request is running."""
        async with aiohttp.request("POST", f"{self.url}/flush_cache?timeout={FLUSH_SECONDS}") as response:
            response.raise_for_status()

    async def stop(self, how: signal.Signals = signal.SIGTERM) -> None:
        left_behind: list[Path] = []
        if self.process and self.alive:
            with suppress(psutil.NoSuchProcess):
                left_behind = shared_memory_files(psutil.Process(self.process.pid))
        await super().stop(how)
        for path in left_behind:
            path.unlink(missing_ok=True)


class SglangRun(RunServer):
    """This is `milepost run FLAGS -- python -m sglang.launch_server`, with its model named "tiny"."""

    start_seconds = START_SECONDS

    def __init__(self, *flags: Argument, folder: Path) -> None:
        super().__init__(_command(folder, CACHE_TOKENS), *flags, folder=folder)
