"""This module runs the Compose files under podman, on images that it makes itself.

It works only in the namespaces of scripts/test-compose.sh. There podman's usual folders are scratch ones, and the
network is a loopback of its own, with the bridges that podman adds.
"""

import json
import os
import resource
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rig.kubernetes import eventually
from rig.servers import LOOPBACK, Argument
from rig.tools import COMPOSE_TOOLS, LLAMA_CPP, ROOT, Unavailable, installed_program

SOCKET = Path("/run/podman.sock")
STAND_INS = Path(__file__).with_name("stand_ins.Containerfile")
CGROUP = "milepost-tests"  # a relative parent keeps the containers within the caller's own limits


@dataclass(frozen=True)
class Podman:
    folder: Path  # it has the configuration and the service's log

    @property
    def env(self) -> dict[str, str]:
        """Return an environment in which podman and Compose know of no other engine."""
        return {
            "HOME": str(self.folder),
            "PATH": f"{COMPOSE_TOOLS / 'bin'}:{os.defpath}:/usr/sbin",
            "CONTAINERS_CONF_OVERRIDE": str(self.folder / "containers.conf"),
            "DOCKER_HOST": f"unix://{SOCKET}",
            "DOCKER_BUILDKIT": "0",  # podman has no BuildKit
            "BUILDAH_FORMAT": "docker",
            "PODMAN_IGNORE_CGROUPSV1_WARNING": "1",
        }

    def must(self, program: str, *arguments: Argument, env: Mapping[str, str] | None = None) -> str:
        """Return the output of a call of `podman`, `docker-compose` or `nft` that must succeed."""
        command = [str(word) for word in (installed_program(COMPOSE_TOOLS, program, "compose"), *arguments)]
        done = subprocess.run(command, env={**self.env, **(env or {})}, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{program} {arguments}: {done.stdout[-3000:]}{done.stderr}")
        return done.stdout

    def make_image(self, stand_in: str, name: str) -> None:
        """Make one of the stand-ins, under the name of the image that it replaces."""
        sources = ["--file", str(STAND_INS), "--build-context", f"engine={LLAMA_CPP}", str(COMPOSE_TOOLS)]
        self.must("podman", "build", "--pull=never", "--target", stand_in, "--tag", name, *sources)

    def open_to_containers(self, port: int) -> None:
        """Let containers reach a server on this loopback as one on their host, with no other address for it."""
        chain = "type nat hook prerouting priority dstnat;"
        rule = f"fib daddr type local tcp dport {port} dnat to {LOOPBACK};"
        self.must("nft", f"table ip port_{port} {{ chain forward_it {{ {chain} {rule} }}; }}")


@contextmanager
def podman_service(folder: Path) -> Iterator[Podman]:
    """Run the service behind which podman stands in for a Docker engine."""
    if os.environ.get("MILEPOST_TEST_NAMESPACES") != "private":
        raise Unavailable("podman would change this machine's network and folders; run `make compose`")
    podman = Podman(folder)
    _write_configuration(folder)
    program = installed_program(COMPOSE_TOOLS, "podman", "compose")
    with (folder / "podman.log").open("wb") as log:
        command = [str(program), "system", "service", "--time=0", podman.env["DOCKER_HOST"]]
        process = subprocess.Popen(command, env=podman.env, stdout=log, stderr=log)
    try:
        eventually(SOCKET.exists)
        yield podman
    finally:
        process.terminate()
        process.wait()
        _remove_cgroups()


@dataclass(frozen=True)
class Project:
    """One of the files in docker/, with the variables that its user has set."""

    podman: Podman
    file: str
    variables: Mapping[str, str]

    def compose(self, *arguments: Argument) -> str:
        """Run Compose on the file and its override."""
        files = ["--file", str(ROOT / "docker" / self.file), "--file", str(self._override)]
        return self.podman.must("docker-compose", *files, *arguments, env=self.variables)

    def build(self) -> None:
        """Make the file's images, and write the override: no GPU, no download, and a cgroup within the caller's."""
        self._override.write_text("{}")
        lines = ["services:"]
        for name, service in json.loads(self.compose("config", "--format=json"))["services"].items():
            lines += [f"  {name}:", f"    cgroup_parent: {CGROUP}", "    deploy: !reset null"]
            if "build" in service:
                lines.append("    build: {args: {FETCH_TIKTOKEN: 'false'}}")
            else:
                self.podman.make_image(name.partition("-")[0], service["image"])
        self._override.write_text("\n".join(lines))
        self.compose("build")

    def inspect(self, service: str) -> list[Any]:
        """Describe a service's containers, stopped ones included."""
        containers = self.compose("ps", "--all", "--quiet", service).split()
        return list(json.loads(self.podman.must("podman", "inspect", *containers)))

    def run_in(self, service: str, *command: Argument) -> str:
        """Return the output of a command in a service's container."""
        return self.compose("exec", "-T", service, *command)

    @property
    def _override(self) -> Path:
        return self.podman.folder / f"override.{self.file}"


def _write_configuration(folder: Path) -> None:
    """Write what podman needs without systemd, and without the right to raise limits."""
    settings = folder / ".config/containers"
    settings.mkdir(parents=True, exist_ok=True)
    shutil.copy(COMPOSE_TOOLS / "etc/containers/policy.json", settings)
    limits = {"nofile": resource.RLIMIT_NOFILE, "nproc": resource.RLIMIT_NPROC}
    ulimits = [f"{name}={resource.getrlimit(limit)[1]}" for name, limit in limits.items()]
    (folder / "containers.conf").write_text(f"""
        [containers]
        cgroups = "no-conmon"
        default_ulimits = {json.dumps(ulimits)}
        log_driver = "k8s-file"

        [network]
        firewall_driver = "nftables"
        network_backend = "netavark"
        network_config_dir = "{folder}/networks"

        [engine]
        cgroup_manager = "cgroupfs"
        events_logger = "file"
        helper_binaries_dir = ["{COMPOSE_TOOLS}/lib/podman", "{COMPOSE_TOOLS}/bin"]
        runtime = "runc"  # crun refuses a mix of cgroups 1 and 2
    """)


def _remove_cgroups() -> None:
    """Remove the containers' parent, which runc leaves in each hierarchy."""
    for cgroup in list(Path("/sys/fs/cgroup").rglob(CGROUP)):
        with suppress(OSError):
            cgroup.rmdir()
