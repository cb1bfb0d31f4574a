"""The command line of `vllm serve`, for `milepost run`."""

import json
import re
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import ClassVar

from milepost.engines.launch import HOST, LOOPBACK, PORT, Flag, Launcher

DETAILS = Flag(("--enable-prompt-tokens-details",), switch=True, negations=("--no-enable-prompt-tokens-details",))
EVENTS = "--kv-events-config"
# With port 0 it binds only VLLM_HOST_IP, and says which port it took.
PRIVATE_EVENTS = {"enable_kv_cache_events": True, "endpoint": "tcp://*:0", "replay_endpoint": "tcp://*:0"}
# These may spread the engine over several machines, which must then reach VLLM_HOST_IP. So may a config file.
DISTRIBUTING = ("--nnodes", "-n", "--data-parallel-address", "-dpa", "--kv-transfer-config", "--config")


class VllmLauncher(Launcher):
    program = re.compile(r"vllm(\.entrypoints\..*)?")
    public: ClassVar[Mapping[str, Flag]] = {
        "host": HOST,
        "port": PORT,
        "api-key": Flag(("--api-key",), "VLLM_API_KEY", several=True),
        "tls-cert": Flag(("--ssl-certfile",)),
        "tls-key": Flag(("--ssl-keyfile",)),
    }
    refused = (Flag(("--uds",)), Flag(("--ssl-cert-reqs",)))
    key_variable = "VLLM_API_KEY"
    default_port = 8000

    def model(self) -> str:
        return super().model() or next((word for word in self.command.arguments[1:2] if word[:1] != "-"), "")

    def prepare(self, port: int, key: str, slot_folder: Path | None) -> None:
        super().prepare(port, key, slot_folder)
        if self.command.value(DETAILS) is None:
            self.command.add(*DETAILS.names)
        if self._may_publish_events():
            self.command.add_variable("VLLM_HOST_IP", LOOPBACK)
            self.command.add(EVENTS, json.dumps(PRIVATE_EVENTS))

    def _may_publish_events(self) -> bool:
        """Tell whether Milepost could hear events, and no other machine could: they hold prompts' tokens."""
        command = self.command
        if find_spec("zmq") is None or any(word.replace("_", "-").startswith(EVENTS) for word in command.arguments):
            return False
        backends = command.values(Flag(("--distributed-executor-backend", "--data-parallel-backend")))
        if "ray" in backends or command.values(Flag(DISTRIBUTING)):
            return False
        return command.environ.get("VLLM_HOST_IP", LOOPBACK) == LOOPBACK
