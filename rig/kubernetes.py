"""This module runs a real Kubernetes control plane on loopback. It has no node, so its pods stay Pending."""

import json
import secrets
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from rig.servers import LOOPBACK, Argument, free_port
from rig.tools import kit_program

TIMEOUT = 300  # seconds
CONTROLLERS = "deployment,replicaset,statefulset,serviceaccount,disruption"

Found = TypeVar("Found")


def eventually(look: Callable[[], Found]) -> Found:
    """Return the first thing that `look` finds."""
    deadline = time.monotonic() + TIMEOUT
    while not (found := look()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"nothing after {TIMEOUT} s")
        time.sleep(1)
    return found


@dataclass(frozen=True)
class Cluster:
    folder: Path  # it has the kubeconfig, the logs and the clients' caches

    def call(self, program: str, *arguments: Argument, given: str = "") -> subprocess.CompletedProcess[str]:
        """Run `helm` or `kubectl`, which know of no other cluster."""
        env = {"HOME": str(self.folder), "KUBECONFIG": str(self.folder / "kubeconfig")}
        command = [str(word) for word in (kit_program(program), *arguments)]
        return subprocess.run(command, input=given, env=env, capture_output=True, text=True)

    def must(self, program: str, *arguments: Argument, given: str = "") -> str:
        """Return the output of a call that must succeed, and draw no warning from the server."""
        done = self.call(program, *arguments, given=given)
        if done.returncode or "warning" in done.stderr.lower():
            raise RuntimeError(f"{program} {arguments}: {done.stderr}")
        return done.stdout

    def get(self, *arguments: Argument) -> Any:
        return json.loads(self.must("kubectl", "get", *arguments, "--output=json"))


@contextmanager
def control_plane(folder: Path) -> Iterator[Cluster]:
    """Run etcd, the API server, and the controllers that make pods."""
    cluster = Cluster(folder)
    port = free_port()
    clients, peers = (f"http://{LOOPBACK}:{free_port()}" for _ in range(2))
    _write_credentials(folder, port)
    with ExitStack() as stack:

        def start(program: str, *flags: str) -> None:
            log = stack.enter_context((folder / f"{program}.log").open("wb"))
            process = subprocess.Popen([str(kit_program(program)), *flags], cwd=folder, stdout=log, stderr=log)
            stack.callback(process.wait)
            stack.callback(process.kill)

        start(
            "etcd",
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
        )
        start(
            "kube-apiserver",
            f"--etcd-servers={clients}",
            f"--bind-address={LOOPBACK}",
            f"--advertise-address={LOOPBACK}",
            f"--secure-port={port}",
            "--endpoint-reconciler-type=none",  # any other refuses to advertise loopback
            "--cert-dir=.",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-cluster-ip-range=192.0.2.0/24",  # set aside for documentation; nothing is sent there
            "--service-account-issuer=tests",
            "--service-account-key-file=accounts.pem",
            "--service-account-signing-key-file=accounts.pem",
        )
        eventually((folder / "apiserver.crt").exists)
        eventually(lambda: cluster.call("kubectl", "get", "--raw=/readyz").returncode == 0)
        start(
            "kube-controller-manager",
            "--kubeconfig=kubeconfig",
            f"--controllers={CONTROLLERS}",
            "--secure-port=0",
            "--leader-elect=false",
        )
        yield cluster


def _write_credentials(folder: Path, port: int) -> None:
    """Write the key that signs service accounts, an administrator's token, and the kubeconfig that has it."""
    key = rsa.generate_private_key(public_exponent=65537, key_size=2048)
    pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (folder / "accounts.pem").write_bytes(pem)
    token = secrets.token_hex(16)
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    server = {"server": f"https://{LOOPBACK}:{port}", "certificate-authority": str(folder / "apiserver.crt")}
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "tests", "cluster": server}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": "admin"}}],
        "current-context": "tests",
    }
    (folder / "kubeconfig").touch(0o600)
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
