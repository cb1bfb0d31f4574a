"""This module runs a real vLLM on the CPU, on one of the models of `hf_models`."""

import asyncio
import json
import sys
from pathlib import Path

import aiohttp

from rig.hf_models import hf_model_path
from rig.servers import LOOPBACK, Argument, ServerWithChildren, counter
from rig.tools import VLLM, installed_program

FLAGS = (
    "--served-model-name=tiny",
    "--dtype=bfloat16",
    "--max-model-len=16384",
    "--enforce-eager",
    "--distributed-executor-backend=uni",
    "--gpu-memory-utilization=0.05",  # on a CPU, the share of RAM that must be free
    "--enable-prompt-tokens-details",
    "--enable-scale-out",  # for the routes that give a request's tokens
    "--enable-auto-tool-choice",
    "--tool-call-parser=hermes",
)
ENVIRONMENT = {
    "VLLM_HOST_IP": LOOPBACK,
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_SERVER_DEV_MODE": "1",  # for /reset_prefix_cache
    "VLLM_CACHE_ROOT": str(VLLM / "cache"),
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "PYTHONPATH": "",
    "PYTHONDONTWRITEBYTECODE": "",  # it is installed uncompiled, so the first start compiles for the rest
}
# vLLM binds VLLM_HOST_IP for `*`, whereas it would connect to a named address. /kv_event_sources gives the ports.
EVENTS = {"enable_kv_cache_events": True, "endpoint": "tcp://*:0", "replay_endpoint": "tcp://*:0"}
RESET_SECONDS = 30
START_SECONDS = 900  # several may start at once
# With data-parallel ranks vLLM opens a TCPStore, which listens on every interface unless it is handed a socket.
LAUNCHER = f"""
import socket
from vllm.distributed import utils
from vllm.entrypoints.cli.main import main

def on_loopback(host, port, listen_socket=None, create=utils.create_tcp_store, **options):
    if options.get("is_master") and listen_socket is None:
        listen_socket = socket.create_server(("{LOOPBACK}", port))
        port = listen_socket.getsockname()[1]
    return create(host, port, listen_socket, **options)

utils.create_tcp_store = on_loopback
main()
"""


async def reset_prefix_cache(engine: str) -> None:
    """Empty the cache of a vLLM that runs with VLLM_SERVER_DEV_MODE=1, as soon as no request holds a block."""
    async with asyncio.timeout(RESET_SECONDS), aiohttp.ClientSession(raise_for_status=True) as http:
        while True:
            async with http.post(f"{engine}/reset_prefix_cache") as response:
                if (await response.json())["success"]:
                    return
            await asyncio.sleep(0.1)


class VllmServer(ServerWithChildren):
    """This is `vllm serve`, with its model named "tiny". `flags` override the defaults.

    `cache` is the size of the KV cache in bytes: "10M" holds 20,480 tokens of the attention model.
    `events` publishes KV events.
    """

    start_seconds = START_SECONDS

    def __init__(self, kind: str, *flags: Argument, folder: Path, cache: str = "10M", events: bool = False) -> None:
        program = installed_program(VLLM, "vllm", make_target="vllm")
        command: list[Argument] = [program.with_name("python"), "-c", LAUNCHER]
        command += ["serve", hf_model_path(kind), *FLAGS, "--kv-cache-memory-bytes", cache]
        if events:
            command += ["--kv-events-config", json.dumps(EVENTS)]
        super().__init__([*command, *flags], folder, label="vllm", env=ENVIRONMENT)

    async def tokens_read(self) -> int:
        """Return the prompt tokens that it has computed since it started, by its own counter."""
        return round(await counter(self.url, "vllm:prompt_tokens_by_source_total", source="local_compute"))

    async def reset_prefix_cache(self) -> None:
        await reset_prefix_cache(self.url)
