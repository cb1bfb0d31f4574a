"""The routers that `fleet` compares. Each peer is installed on first use, in an environment of its own."""

import subprocess
import sys
import venv
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from benchmarks.reference import Fleet
from rig.servers import LOOPBACK, Argument, MilepostServer, Server, free_port
from rig.tools import TOOLS


@dataclass(frozen=True, slots=True)
class Peer:
    package: str
    version: str
    arguments: tuple[str, ...] = ()

    def install(self) -> Path:
        """Return the peer's program. A script names its Python by a full path, so that is resolved first."""
        home = TOOLS.resolve() / "peers" / f"{self.package}-{self.version}"
        program = home / "bin" / self.package
        if not program.exists():
            print(f"Installing {self.package} {self.version} into {home}", file=sys.stderr)
            venv.create(home, with_pip=True, symlinks=True)
            subprocess.run([home / "bin" / "pip", "install", "--quiet", f"{self.package}=={self.version}"], check=True)
        return program


# Left to itself, SMG would ask a model hub for a tokenizer named "tiny". Over HTTP it routes by text and needs none.
SMG = Peer("smg", "1.13.0", ("launch", "--disable-tokenizer-autoload"))
VLLM_ROUTER = Peer("vllm-router", "0.1.17")

CACHE_AWARE = "--policy cache_aware"
# The default thresholds suit hundreds of requests in flight, and would never move one of two.
TUNED = f"{CACHE_AWARE} --balance-abs-threshold 1 --balance-rel-threshold 1.1 --cache-threshold 0.6"

PEERS = {
    "round-robin": (SMG, "--policy round_robin"),
    "smg": (SMG, CACHE_AWARE),
    "smg-tuned": (SMG, TUNED),
    "vllm-router": (VLLM_ROUTER, CACHE_AWARE),
    "vllm-router-tuned": (VLLM_ROUTER, TUNED),
}
ROUTERS = ("milepost", *PEERS)


class PeerServer(Server):
    def __init__(self, name: str, flags: Sequence[str], fleet: Fleet) -> None:
        peer, policy = PEERS[name]
        command: list[Argument] = [peer.install(), *peer.arguments, *policy.split(), *flags]
        command += ["--worker-urls", *fleet.urls, "--prometheus-host", LOOPBACK, "--prometheus-port", free_port()]
        super().__init__(command, fleet.folder, label=name, ready_path="/workers")
        self.workers = len(fleet.urls)

    async def is_ready(self, response: aiohttp.ClientResponse) -> bool:
        """A peer serves as soon as it has one worker, which would then be handed every opening turn."""
        if response.status != 200:
            return False
        return sum(bool(worker["is_healthy"]) for worker in (await response.json())["workers"]) == self.workers


def router_server(name: str, flags: Sequence[str], fleet: Fleet) -> Server:
    flags = [flag.replace("{slots}", str(fleet.slot_folder)) for flag in flags]
    if name == "milepost":
        return MilepostServer(fleet.urls, *flags, folder=fleet.folder)
    return PeerServer(name, flags, fleet)
